"""The loss of any plan, by a functional scaling law (Wang et al., ICLR 2026, arXiv:2602.14208)."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import overload

import numpy as np
from numpy.typing import ArrayLike

from thalweg._checks import check_number
from thalweg.batching._bins import Bins, PlanBinner, fade
from thalweg.batching._curve import Curve, check_steps
from thalweg.batching._plan import Plan, as_numbers, check_plan
from thalweg.batching._traits import Traits
from thalweg.errors import InputError

_DETAIL, _STEPS_AT_ONCE = 600, 256


@dataclass(frozen=True)
class ScalingLaw:
    """Predicts the loss after k steps with learning rate factors ``f`` and batch sizes ``B``.

    Time is ``T_k = f_1 + ... + f_k``, and ``M_i`` is the midpoint of step i. With
    ``F(x) = (1 + x / tau) ** -gamma``::

        L_k = floor + signal * (T_k + t0) ** -s
              + sum over i <= k of (f_i / B_i) ** rho * (noise + coupling * (M_i + t0) ** -s)
                                   * (F(T_k - T_i) - F(T_k - T_(i-1)))

    The defaults give the paper's form.

    Attributes:
        floor: The irreducible loss.
        signal: The scale of the loss that training can remove.
        s: The exponent with which that loss falls.
        noise: The scale of the gradient noise.
        gamma: The exponent with which old noise is forgotten, between 0 and 1.
        tau: The time scale of that forgetting.
        coupling: The scale of the noise that falls with the loss.
        rho: The exponent of learning rate over batch size in the noise. It is 1 for SGD.
        t0: A time offset, which accounts for the model's state at the start.
        batch_range: The smallest and the largest batch size in the pilot runs.
        joint: Whether a pilot run changed both its learning rate and its batch size after warm-up.

    Example:
        >>> law = ScalingLaw(floor=1.0, signal=1.0, s=0.5, noise=4.0, gamma=0.5)
        >>> round(law.predict(Plan([4] * 99)), 3)
        2.001
    """

    floor: float
    signal: float
    s: float
    noise: float
    gamma: float
    tau: float = 1.0
    coupling: float = 0.0
    rho: float = 1.0
    t0: float = 0.0
    batch_range: tuple[int, int] | None = None
    joint: bool | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        for name in ("floor", "signal", "s", "noise", "gamma", "tau", "coupling", "rho", "t0"):
            check_number(name, getattr(self, name), positive=name in ("s", "gamma", "tau", "rho"))
        if self.gamma >= 1:
            raise InputError(f"gamma must be below 1, got {self.gamma!r}.")

    @property
    def beta(self) -> float:
        """The paper's capacity exponent, ``1 / (1 - gamma)``."""
        return 1 / (1 - self.gamma)

    @property
    def hard(self) -> bool:
        """Whether the paper would call the task hard, and so switch late. This is only a hint."""
        return bool(self.s <= self.gamma)

    @classmethod
    def fit(cls, curves: Iterable[Curve], *, skip: float = 0.05) -> "ScalingLaw":
        """Fit the law to pilot runs, whose factors all refer to the same peak learning rate.

        Give it a run with a small batch size, one with a large batch size, and one that switches.
        It warns if no pilot run switches its batch size or lowers its learning rate.

        Args:
            curves: The loss curves of the pilot runs.
            skip: The fraction of each run to leave out at its start. Warm-up is always left out.

        Raises:
            ValueError: If fewer than 12 points are left, or a loss is not above 0.
        """
        from thalweg.batching._fit import fit_law

        curves = [curves] if isinstance(curves, Curve) else list(curves)
        values = fit_law(curves, skip)
        # The steps after a plan's last measurement did not inform the fit.
        traits = [Traits.of(curve.plan, int(curve.steps[-1])) for curve in curves]
        if not any(trait.switches or trait.decays for trait in traits):
            warnings.warn(
                "No pilot switches its batch size or lowers its learning rate, so gamma, on which "
                "the time of a switch depends, is poorly determined. Add a pilot that does.",
                stacklevel=2,
            )
        sizes = min(trait.smallest for trait in traits), max(trait.largest for trait in traits)
        return cls(**values, batch_range=sizes, joint=any(trait.joint for trait in traits))

    @overload
    def predict(self, plan: Plan, steps: None = None) -> float: ...
    @overload
    def predict(self, plan: Plan, steps: ArrayLike) -> np.ndarray: ...
    def predict(self, plan: Plan, steps: ArrayLike | None = None) -> float | np.ndarray:
        """Return the final loss of a plan, or its loss after each of these numbers of steps.

        It warns if the pilot runs do not cover the plan: if a batch size is outside their range, or
        if the plan changes the learning rate and the batch size together and none of them did.

        Raises:
            ValueError: If a step lies outside the plan.
        """
        check_plan(plan)
        wanted = as_numbers("steps", [len(plan)] if steps is None else np.ravel(steps))
        check_steps(wanted, plan)
        warn_if_extrapolating(self, plan)
        unique, places = np.unique(wanted.astype(np.int64), return_inverse=True)
        binner, losses = PlanBinner(plan, detail=_DETAIL, power=self.rho), np.empty(len(unique))
        at_once, recent = (1, _DETAIL) if binner.rough else (_STEPS_AT_ONCE, 0)
        for start in range(0, len(unique), at_once):
            part = slice(start, start + at_once)
            losses[part] = loss_of(self, binner.bins(unique[part], recent=recent))
        return float(losses[0]) if steps is None else losses[places].reshape(np.shape(steps))


def loss_of(law: ScalingLaw, bins: Bins) -> np.ndarray:
    """Return the loss at the bins' times."""
    terms = bins.terms(fade(bins.lags(), law.tau, law.gamma), law.s, law.rho, law.t0)
    sizes = np.array([law.floor, law.signal, law.noise, law.coupling])
    return terms[:, sizes > 0] @ sizes[sizes > 0]


def warn_if_extrapolating(law: ScalingLaw, plan: Plan) -> None:
    """Warn if the pilot runs do not cover the plan. The warning points at the caller's caller."""
    traits = Traits.of(plan, len(plan))
    if law.batch_range is not None:
        low, high = law.batch_range
        if traits.smallest < low or traits.largest > high:
            outside = traits.smallest if traits.smallest < low else traits.largest
            warnings.warn(
                f"A batch of {outside:,} is outside the pilots' range of {low:,} to {high:,}, so "
                "the prediction may be far off. Add a pilot at that size.",
                stacklevel=3,
            )
    if traits.joint and law.joint is False:
        warnings.warn(
            "This plan changes the learning rate and the batch size together, and no pilot did. "
            "The law counts time as for SGD, so under Adam the prediction may be far off. Add such "
            "a pilot.",
            stacklevel=3,
        )
