"""The Gram statistics and the basis of one tensor: a layer's input or its output's gradient."""

import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from thalweg._torch import version_of
from thalweg.lowrank._basis import fit_basis


@dataclass(frozen=True)
class Rule:
    """How a rank is chosen, and when it is worth using."""

    energy: float
    oversample: int
    max_ratio: float


class Basis(NamedTuple):
    """A projection ``(rank, length)`` of the token axis, or else of the channels."""

    rows: Tensor
    tokens: bool


class Side:
    """Gram sums and the basis fitted to them. Tensors come as ``(batch, tokens, channels)``."""

    def __init__(self, rule: Rule, *, tokens: bool | None = None) -> None:
        self.rule, self.tokens = rule, tokens
        self.rows: Tensor | None = None
        self.sums: Tensor | None = None
        self.fitted = False
        self._cast: Tensor | None = None
        self._last: tuple[Any, int, Tensor] | None = None

    @property
    def rank(self) -> int | None:
        """The number of rows in the basis, or None if there is no basis."""
        return None if self.rows is None else len(self.rows)

    @torch.no_grad()
    def observe(self, values: Tensor) -> None:
        """Add a batch's Gram matrix to the sums, unless it is not finite."""
        if self.tokens is None:
            self.tokens = values.shape[1] <= values.shape[2]
        with torch.autocast(values.device.type, enabled=False):
            values = values.to(torch.promote_types(values.dtype, torch.float32))
            if self.tokens:
                gram = values.new_zeros((values.shape[1],) * 2).addbmm_(values, values.mT)
            else:
                gram = (flat := values.flatten(0, 1)).T @ flat
        gram = torch.where(gram.isfinite().all(), gram / len(values), 0)
        if self.sums is not None:
            # A shorter batch counts as padded with zeros.
            small, gram = sorted((self.sums.to(gram), gram), key=len)
            gram[: len(small), : len(small)] += small
        self.sums = gram

    def fit(self) -> None:
        """Fit the basis to the sums, if there are any."""
        if self.sums is not None:
            with torch.autocast(self.sums.device.type, enabled=False):
                self.rows = fit_basis(self.sums, self.rule.energy, self.rule.oversample)
            self.fitted, self._cast, self._last = True, None, None

    def basis(self, length: int, like: Tensor) -> Basis | None:
        """Return the basis for a batch of this many tokens, or None if it must run exactly."""
        if self.rows is None:
            return None
        size = length if self.tokens else self.rows.shape[1]
        if size > self.rows.shape[1] or len(self.rows) > self.rule.max_ratio * size:
            return None
        if torch.compiler.is_compiling():
            return Basis(self.rows.to(like)[:, :size], bool(self.tokens))
        if self._cast is None or (self._cast.dtype, self._cast.device) != (like.dtype, like.device):
            self._cast = self.rows.to(like)
        return Basis(self._cast[:, :size], bool(self.tokens))

    def recall(self, source: Tensor) -> Tensor | None:
        """Return this tensor's projection if another layer cached it, as q_proj does for k_proj."""
        if torch.compiler.is_compiling() or self._last is None:
            return None
        reference, version, made = self._last
        return made if reference() is source and version == version_of(source) else None

    def remember(self, source: Tensor, made: Tensor) -> None:
        """Cache a tensor's projection for as long as that tensor lives."""
        if not torch.compiler.is_compiling():
            self._last = (weakref.ref(source, self.forget), version_of(source), made)

    def forget(self, reference: object = None) -> None:
        """Clear the cache. With a weak reference, clear it only if it belongs to that one."""
        if self._last is not None and (reference is None or reference is self._last[0]):
            self._last = None

    def state(self) -> dict[str, Any]:
        """Return a copy of what has been learned."""
        return _copied({name: getattr(self, name) for name in ("tokens", "fitted", "rows", "sums")})

    def restore(self, state: dict[str, Any]) -> None:
        """Load a copy of a :meth:`state`."""
        for name, value in _copied(state).items():
            setattr(self, name, value)
        self._cast = self._last = None


def _copied(values: dict[str, Any]) -> dict[str, Any]:
    return {name: v.clone() if isinstance(v, Tensor) else v for name, v in values.items()}
