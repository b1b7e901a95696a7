"""Gradient ascent from a sample to its adversarial "twin" (WILD-Diffusion, ICLR 2026)."""

import contextlib
import contextvars
import numbers
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from thalweg._checks import check_integer, check_number
from thalweg.diffusion._items import Key, sample_of, with_sample
from thalweg.errors import InputError, TrainingError

LossFn = Callable[[Any], Tensor]
Bounds = tuple[float, float] | Literal["auto"] | None
Radius = float | Literal["auto"] | None

# The automatic radius, as a fraction of the data's standard deviation, and the paper's constants.
_RADIUS, _STEP_SIZE, _GAMMA = 0.4, 0.01, 1.0
# True inside an ascent, so that one loss can serve both it and the training step.
ASCENDING = contextvars.ContextVar("ascending", default=False)
# The tolerance for a sample that was scaled to the clamp range and exceeds it by rounding.
_ROUNDING = 1e-5


def worst_case(
    loss_fn: LossFn,
    batch: Any,
    *,
    key: Key = None,
    steps: int = 5,
    step_size: float | None = None,
    gamma: float | None = None,
    radius: Radius = "auto",
    clamp: Bounds = "auto",
    seed: int = 0,
) -> Tensor:
    """Return each sample's twin: an adversarial point near it on which the loss is high.

    From ``z = x``, each step is ``z += radius / steps * d / rms(d)`` and then the clamp, where
    ``d`` is the gradient of the sample's loss at ``z``. The paper's step, ``z += step_size * (d -
    gamma * (z - x))``, depends on the loss's scale, and under many losses moves nothing. A sample
    whose gradient is ever not finite is returned as it came. The model's mode and its ``.grad`` are
    left alone.

    Args:
        loss_fn: Maps a batch to ``[B]`` or ``[B, ...]`` losses. A sample's loss is the sum over its
            elements. What it draws from torch's global generator is the same at each step.
        batch: A tensor, a tuple or a dict, as a ``DataLoader`` gives it.
        key: The field to perturb. None means the tensor itself, or a tuple's first element.
        steps: The number of gradient ascent steps.
        step_size: The step size (zeta) of the paper's update; 0.01 by default.
        gamma: The weight of the paper's penalty on the distance from ``x``; 1 by default.
        radius: How far a twin may lie from its sample, in RMS. None takes the paper's step.
            ``"auto"`` is 0.4 of the batch's standard deviation, or None if ``step_size`` or
            ``gamma`` is given.
        clamp: The minimum and maximum value of a twin. ``"auto"`` is the batch's own range.
        seed: Seeds the random draws of ``loss_fn``. The caller's random state is not changed.

    Returns:
        The twins, detached, with the samples' shape, dtype and device.

    Raises:
        ValueError: If there is not one loss per sample, or a sample lies outside ``clamp``.
        TypeError: If the samples are not floating-point tensors.

    Example:
        >>> x = torch.tensor([[0.5], [0.0], [1.0]])
        >>> worst_case(lambda x: x**2, x, radius=0.25, steps=2).tolist()
        [[0.75], [0.0], [1.0]]
    """
    check_integer("seed", seed, least=0)
    ascent = Ascent(loss_fn, key, steps, step_size, gamma, radius, clamp)
    ascent.check(samples := sample_of(batch, key).detach(), "The batch")
    low, high = map(float, samples.aminmax())
    return ascent.suited(float(samples.float().std(correction=0)), low, high)(batch, seed)


@dataclass(frozen=True)
class Ascent:
    """The options of :func:`worst_case`. The result of :meth:`suited` is called on a batch."""

    loss_fn: LossFn
    key: Key
    steps: int
    step_size: Any
    gamma: Any
    radius: Any
    clamp: Any

    def __post_init__(self) -> None:
        if not callable(self.loss_fn):
            raise TypeError(f"loss_fn must be a function, got {type(self.loss_fn).__name__}.")
        check_integer("steps", self.steps, least=1)
        for name in ("step_size", "gamma", "radius"):
            if (value := getattr(self, name)) is not None and (name, value) != ("radius", "auto"):
                check_number(name, value)
        ends = self.clamp
        pair = isinstance(ends, tuple | list) and len(ends) == 2
        ordered = pair and all(isinstance(end, numbers.Real) for end in ends) and ends[0] <= ends[1]
        if ends not in (None, "auto") and not ordered:
            raise InputError(f'clamp must be (low, high), "auto" or None, got {self.clamp!r}.')

    def suited(self, deviation: float, low: float, high: float) -> "Ascent":
        """Return a copy with all defaults resolved for data of this deviation and range."""
        automatic = _RADIUS * deviation if self.step_size is None and self.gamma is None else None
        return replace(
            self,
            step_size=_STEP_SIZE if self.step_size is None else self.step_size,
            gamma=_GAMMA if self.gamma is None else self.gamma,
            radius=automatic if self.radius == "auto" else self.radius,
            clamp=(low, high) if self.clamp == "auto" else self.clamp,
        )

    def check(self, samples: Tensor, name: str) -> None:
        """Raise ``InputError`` if the samples are empty, not finite, or outside the clamp range."""
        if not samples.numel() or not samples.isfinite().all():
            raise InputError(f"{name} is empty, or holds NaN or infinity.")
        low, high = map(float, samples.detach().aminmax())
        given = self.clamp not in (None, "auto")
        if given and max(self.clamp[0] - low, high - self.clamp[1]) > _ROUNDING:
            raise InputError(
                f"{name} has values from {low:g} to {high:g}, outside clamp={self.clamp}. Scale "
                "it, or leave clamp out, which takes the data's own range."
            )

    @torch.inference_mode(False)
    @torch.enable_grad()
    def __call__(self, batch: Any, seed: int) -> Tensor:
        given = sample_of(batch, self.key).detach()
        # In bf16 or fp16, a small step would be rounded away.
        twins = samples = given.to(torch.promote_types(given.dtype, torch.float32), copy=True)
        sound = torch.ones_like(_by_sample(samples, torch.amax), dtype=torch.bool)
        for _ in range(self.steps):
            with _ascending(seed, given.device):
                slope = self._slope(batch, twins, given.dtype)
            sound &= _by_sample(slope.isfinite(), torch.all)
            twins = twins + self._step(slope, twins - samples)
            if self.clamp is not None:
                twins = twins.clamp(*self.clamp)
            # Reset at every step, since a model that mixes the samples of a batch would spread a
            # NaN.
            twins = torch.where(sound, twins, samples)
        return twins.to(given.dtype)

    def _step(self, slope: Tensor, shift: Tensor) -> Tensor:
        if self.radius is None:
            return self.step_size * (slope - self.gamma * shift)
        # Scaled to 1 first, so that its square neither overflows nor vanishes.
        peak = _by_sample(slope.abs(), torch.amax)
        unit = slope / peak
        unit = unit * _by_sample(unit.square(), torch.mean).rsqrt()
        return torch.where(peak > 0, self.radius / self.steps * unit, 0)

    def _slope(self, batch: Any, point: Tensor, dtype: torch.dtype) -> Tensor:
        point = point.detach().requires_grad_()
        loss = self.loss_fn(with_sample(batch, self.key, point.to(dtype, copy=True)))
        if not isinstance(loss, Tensor) or loss.shape[:1] != point.shape[:1]:
            got = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise InputError(
                f"loss_fn must return a loss for each of the {len(point)} samples, got {got}. A "
                "scalar mean over the batch makes the ascent vanish: use reduction='none'."
            )
        slope = _gradient(loss.sum(), point) if loss.requires_grad else None
        if slope is None:
            raise InputError(
                f"The loss does not depend on the field that is perturbed (key={self.key!r}). Give "
                "loss_fn the same key, and let no detach() or no_grad() come between them."
            )
        return slope


def _gradient(loss: Tensor, point: Tensor) -> Tensor | None:
    try:
        return torch.autograd.grad(loss, point, allow_unused=True)[0]
    except RuntimeError as error:
        if "checkpoint" not in str(error).lower() or ".grad()" not in str(error):
            raise
        raise TrainingError(
            "Re-entrant gradient checkpointing cannot give the gradient of the input alone. Call "
            "torch.utils.checkpoint with use_reentrant=False."
        ) from error


def _by_sample(values: Tensor, reduce: Callable[..., Tensor]) -> Tensor:
    """Reduce each sample to one value, in a shape that broadcasts against the batch."""
    return reduce(values.reshape(len(values), -1), 1).view(-1, *[1] * (values.ndim - 1))


@contextlib.contextmanager
def _ascending(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's generators for one step, and then put them back."""
    if device.type == "cpu" and torch.accelerator.is_available():
        # The loss may move the batch to the accelerator itself, and draw random numbers there.
        device = torch.accelerator.current_accelerator() or device
    others = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(others, device_type=device.type):
        torch.default_generator.manual_seed(int(seed))
        for other in others:
            state = torch.Generator(other).manual_seed(int(seed)).get_state()
            torch.get_device_module(other).set_rng_state(state, other)
        token = ASCENDING.set(True)
        try:
            yield
        finally:
            ASCENDING.reset(token)
