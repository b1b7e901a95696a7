"""Adaptive regularization of embedding tables (Li and Lyu, ICLR 2026, arXiv:2511.06374)."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from thalweg._checks import check_number
from thalweg.errors import InputError
from thalweg.optim._attachment import attach_tables, release_tables
from thalweg.optim._groups import add_checked_group, check_fraction
from thalweg.optim._row_rule import Rule, as_rows
from thalweg.optim._state import check_stamp, load_uncast, stamp, state_dtype
from thalweg.optim._table import Table

STATE_VERSION = 1


class _Regularized(torch.optim.Optimizer):
    """The base of :class:`AdamAR` and :class:`AdagradAR`, which differ only in their moments."""

    _KIND: ClassVar[str]

    def __init__(self, params: ParamsT, defaults: dict[str, Any], compiled: bool) -> None:
        super().__init__(params, defaults)
        self._compiled = bool(compiled)
        self._start_tables()

    def _start_tables(self) -> None:
        self._tables: dict[Tensor, Table] = {}
        # A model that outlives its optimizer must not keep decay that nobody will apply.
        weakref.finalize(self, release_tables, self._tables).atexit = False

    def _check(self, group: dict[str, Any]) -> None:
        """Raise if one of the subclass's options is out of range."""
        raise NotImplementedError

    def _moments(self, group: dict[str, Any]) -> dict[str, float]:
        """Return the names and initial values of the moments, with the second moment last."""
        raise NotImplementedError

    def _check_all(self, group: dict[str, Any]) -> None:
        check_fraction("alpha", group["alpha"])
        check_number("eps", group["eps"], positive=True)
        if group.get("weight_decay"):
            raise InputError(f"{self._KIND} has no weight_decay: a group's alpha takes its place.")
        self._check(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Validate and add a parameter group. Call :meth:`attach` again for its tables."""
        add_checked_group(self, param_group, self._check_all)

    def attach(self, model: nn.Module) -> Self:
        """Defer the weight decay of sparse embedding tables, so a step costs only the rows used.

        A row is then brought up to date when it is looked up. All rows are brought up to date when
        the weight is saved, loaded, copied or used in any other way. Only a view that was taken
        before a step needs :meth:`flush`. If another kind of layer shares a table's weight, or its
        class has a custom ``forward``, its decay is not deferred, which is exact but slower.

        Args:
            model: A module with ``nn.Embedding`` or ``nn.EmbeddingBag`` layers that have
                ``sparse=True``.
        """
        attach_tables(model, {table.weight: table for _, table in self._each()})
        return self

    def flush(self) -> None:
        """Apply all deferred decay. It is harmless when there is none."""
        for table in self._tables.values():
            table.flush()

    def _each(self) -> Iterator[tuple[dict[str, Any], Table]]:
        pairs = ((group, p) for group in self.param_groups for p in group["params"])
        for index, (group, parameter) in enumerate(pairs):
            if parameter not in self._tables:
                self._tables[parameter] = Table(parameter, index, compiled=self._compiled)
            yield group, self._tables[parameter]

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, and return the loss of ``closure`` if there is one."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            # A scheduler may change alpha, and a value out of range would make unused rows grow.
            check_fraction("alpha", group["alpha"])
        for group, table in self._each():
            if (grad := (weight := table.weight).grad) is None or not weight.numel():
                continue
            firsts = self._moments(group)
            if not (state := self.state[weight]):
                for name, first in firsts.items():
                    state[name] = torch.full_like(weight, first, dtype=state_dtype(weight))
                never = torch.zeros(len(as_rows(weight)), dtype=torch.int64, device=weight.device)
                state.update(step=0, last_touch=never)
            rule = Rule.of(group, state["step"] + 1)
            table.step(grad, [as_rows(state[name]) for name in firsts], state["last_touch"], rule)
            state["step"] += 1
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Flush, and return the state in plain types that load with ``weights_only=True``."""
        self.flush()
        return super().state_dict() | {"thalweg": stamp(self, self._KIND, STATE_VERSION)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a :meth:`state_dict`. Raises ``ValueError`` if another optimizer saved it."""
        check_stamp(state_dict, stamp(self, self._KIND, STATE_VERSION))
        self.flush()
        load_uncast(self, state_dict)

    def __getstate__(self) -> dict[str, Any]:
        self.flush()
        return super().__getstate__() | {"_compiled": self._compiled}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_tables" not in vars(self):
            self._start_tables()


class AdamAR(_Regularized):
    """Adam with a weight decay that grows with the time since an embedding row was last used.

    A row is ``p[i]`` of a parameter with two or more dimensions; any other parameter is one row.
    At a parameter's step ``k``, every row, with ``s`` the last step that gave it a gradient other
    than zero, gets ``p <- (1 - min(1, alpha * (k - s - 1))) * p - lr * u``. ``u`` is Adam's update.
    With a sparse gradient, ``u`` and the moments are those of the touched rows alone.

    Unused rows are erased: they shrink to 1% after ``3 / sqrt(alpha)`` steps. That includes
    pretrained rows, and dead units of dense layers unless their group has ``alpha=0``. So shuffle
    the data.

    Args:
        params: Parameters, or groups of them, which may set any option but ``compiled``.
        lr: The learning rate. It does not scale the decay.
        alpha: The strength of the decay, at least 0 and below 1. Start at
            ``25 / steps_per_epoch**2``, and try three times and a third of that. With 0 and dense
            gradients this is ``torch.optim.Adam``.
        betas: The coefficients of the moving averages of the gradient and of its square.
        eps: Added to the square root of the second moment.
        seed: The seed of stochastic rounding for bf16 and fp16 weights, whose moments are float32.
        compiled: Use a compiled loop for sparse float32 and float64 gradients on a CPU.

    Raises:
        ValueError: If an option is out of range.

    Example:
        >>> table = nn.Embedding.from_pretrained(torch.ones(2, 1), freeze=False, sparse=True)
        >>> optimizer = AdamAR(table.parameters(), lr=0.1, alpha=0.25).attach(table)
        >>> for _ in range(3):
        ...     optimizer.zero_grad()
        ...     table(torch.tensor([0])).sum().backward()
        ...     optimizer.step()
        >>> table(torch.tensor([1])).item()  # 1 * 0.75 * 0.5
        0.375
    """

    _KIND = "AdamAR"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        *,
        alpha: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        seed: int = 0,
        compiled: bool = True,
    ) -> None:
        defaults = {"lr": lr, "alpha": alpha, "betas": betas, "eps": eps, "seed": seed}
        super().__init__(params, defaults, compiled)

    def _check(self, group: dict[str, Any]) -> None:
        if not isinstance(betas := group["betas"], tuple) or len(betas) != 2:
            raise InputError(f"betas must be a pair of numbers, got {betas!r}.")
        for index, beta in enumerate(betas):
            check_fraction(f"betas[{index}]", beta)

    def _moments(self, group: dict[str, Any]) -> dict[str, float]:
        return {"exp_avg": 0.0, "exp_avg_sq": 0.0}


class AdagradAR(_Regularized):
    """Adagrad with the decay of :class:`AdamAR`, which describes it and its risks.

    ``v <- v + g**2`` and ``u = g / (sqrt(v) + eps)``.

    Args:
        params: Parameters, or groups of them, which may set any option but ``compiled``.
        lr: The learning rate. It does not scale the decay.
        alpha: As for :class:`AdamAR`. With 0 this is ``torch.optim.Adagrad``.
        eps: Added to the square root of ``v``.
        initial_accumulator_value: The initial value of ``v``.
        seed: The seed of stochastic rounding for bf16 and fp16 weights, whose ``v`` is float32.
        compiled: Use a compiled loop for sparse float32 and float64 gradients on a CPU.

    Raises:
        ValueError: If an option is out of range.

    Example:
        >>> table = nn.EmbeddingBag(1000, 8, sparse=True)
        >>> optimizer = AdagradAR(table.parameters(), alpha=25 / 500**2).attach(table)
    """

    _KIND = "AdagradAR"

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        *,
        alpha: float,
        eps: float = 1e-10,
        initial_accumulator_value: float = 0.0,
        seed: int = 0,
        compiled: bool = True,
    ) -> None:
        defaults = {"lr": lr, "alpha": alpha, "eps": eps, "seed": seed}
        defaults["initial_accumulator_value"] = initial_accumulator_value
        super().__init__(params, defaults, compiled)

    def _check(self, group: dict[str, Any]) -> None:
        check_number("initial_accumulator_value", group["initial_accumulator_value"])
        if "betas" in group:
            raise InputError("AdagradAR has no betas; AdamAR does.")

    def _moments(self, group: dict[str, Any]) -> dict[str, float]:
        return {"sum": group["initial_accumulator_value"]}
