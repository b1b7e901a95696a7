"""How ``thalweg.lm`` passes an optimizer a gradient that is too large to materialise.

The optimizer registers itself as the sink of its parameters. A loss that finds a sink for the
vocabulary matrix passes it an object that forms the gradient on demand, and does not set ``.grad``.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary


class DeferredGradient(Protocol):
    """One term of a matrix's gradient, which can be formed a few rows at a time."""

    def add_rows(self, out: Tensor, start: int) -> None:
        """Add this term's rows ``start : start + len(out)`` to ``out``.

        Those rows of the matrix must not have been updated since the backward pass.
        """

    def is_finite(self) -> Tensor:
        """Return a boolean scalar: whether the term is free of NaN and infinity."""


@dataclass(frozen=True)
class SparseRows:
    """An embedding's gradient, as the rows that were looked up. Rows may repeat."""

    rows: Tensor
    values: Tensor

    def add_rows(self, out: Tensor, start: int) -> None:
        """Add the rows from ``start`` on to ``out``."""
        # Rows out of range are added as zeros, since selecting them would force a device sync.
        offsets = self.rows - start
        places = offsets.clamp(0, len(out) - 1)
        out.index_add_(0, places, (self.values * (places == offsets)[:, None]).to(out.dtype))

    def is_finite(self) -> Tensor:
        """Return whether every value is finite."""
        return self.values.isfinite().all()


class GradientSink(Protocol):
    """An optimizer that takes deferred gradients, and sparse ones, for its parameters."""

    def defer(self, parameter: Tensor, gradient: DeferredGradient) -> None:
        """Keep ``gradient`` until the step."""

    def close(self) -> None:
        """Release the parameters, because another optimizer takes them over."""


# Weak on both sides: the table keeps neither a model nor an optimizer alive.
_SINKS = WeakIdKeyDictionary()


def sink_of(parameter: Tensor) -> GradientSink | None:
    """Return the live sink of a parameter, if it has one."""
    reference = _SINKS.get(parameter)
    return None if reference is None else reference()


def register_sink(sink: GradientSink, parameters: Iterable[Tensor]) -> None:
    """Make ``sink`` the receiver of these parameters' deferred gradients."""
    for parameter in parameters:
        _SINKS[parameter] = weakref.ref(sink)


def unregister_sink(sink: GradientSink, parameters: Iterable[Tensor]) -> None:
    """Undo :func:`register_sink`."""
    for parameter in parameters:
        if sink_of(parameter) is sink:
            del _SINKS[parameter]
