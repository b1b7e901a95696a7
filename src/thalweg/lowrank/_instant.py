"""INSTANT: low-rank backpropagation (Doan et al., ICLR 2026, OpenReview P2q6Y7UweV)."""

import functools
import re
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from thalweg._checks import check_integer, check_number, check_version
from thalweg.errors import InputError
from thalweg.lowrank._audit import Audit, isolated_passes, measure
from thalweg.lowrank._layer import STATE, Layer, Phase, kind_of, reason_to_skip
from thalweg.lowrank._side import Rule, Side

VERSION = 1
_DEEP = 24
_LIVE: "weakref.WeakSet[Instant]" = weakref.WeakSet()


def instant(
    model: nn.Module,
    *,
    energy: float = 0.95,
    oversample: int = 7,
    every: int = 200,
    calibration_steps: int = 5,
    max_ratio: float = 0.5,
    exact_input: bool = False,
    exclude: Iterable[str] = (),
) -> "Instant":
    """Compress the backward pass of a model's linear layers and convolutions, in place.

    A layer keeps ``P x`` in place of its input ``x``, and passes ``Q^T Q g W`` back in place of
    ``g W``. The bases ``P`` and ``Q`` are the leading eigenvectors of the two tensors' Gram
    matrices, over tokens or channels. The forward pass, the parameters and the state dict stay as
    they are, and so do the optimizer and the loop. Errors add up with depth: call
    :meth:`Instant.audit` first.

    Args:
        model: Its ``nn.Linear``, ``nn.Conv2d`` and transformers' ``Conv1D`` layers are converted.
            They stay exact in eval mode, without gradients, and on 2-D inputs. A copy of the model
            has plain layers.
        energy: The fraction of the squared eigenvalues that a basis must capture. 1 compresses
            nothing.
        oversample: How many extra directions each basis keeps beyond that.
        every: The number of optimizer steps from one calibration to the next.
        calibration_steps: How many steps a calibration lasts. They train, with exact input
            gradients.
        max_ratio: A tensor is not compressed if its rank exceeds this fraction of its axis.
        exact_input: Keep input gradients exact by never using ``Q``. It is slower, but errors do
            not add up over layers.
        exclude: Regular expressions. A layer whose name matches one stays exact.

    Raises:
        ValueError: If an option is out of range, nothing can be converted, or something already is.
            The step after the first calibration raises it if nothing has been compressed by then.

    Example:
        >>> model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 10))
        >>> handle = instant(model)
        >>> handle.ranks(), handle.skipped
        ({'0': (None, None)}, {'2': 'it is under 32 wide'})
    """
    for name, share in {"energy": energy, "max_ratio": max_ratio}.items():
        check_number(name, share, positive=True)
        if share > 1:
            raise InputError(f"{name} must be above 0 and at most 1, got {share!r}.")
    check_integer("oversample", oversample, least=0)
    check_integer("calibration_steps", calibration_steps, least=1)
    check_integer("every", every, least=calibration_steps)
    chosen, skipped = _choose(model, [exclude] if isinstance(exclude, str) else list(exclude))
    rule = Rule(float(energy), int(oversample), float(max_ratio))
    timing = int(every), int(calibration_steps)
    return Instant(model, chosen, skipped, rule, timing, Phase(bool(exact_input)))


class Instant:
    """The handle that :func:`instant` returns. The model keeps it alive.

    Attributes:
        skipped: For each linear layer or convolution that stays exact, its name and the reason.
    """

    def __init__(
        self,
        model: nn.Module,
        chosen: dict[str, Any],
        skipped: dict[str, str],
        rule: Rule,
        timing: tuple[int, int],
        phase: Phase,
    ) -> None:
        # The references are weak, so that the weights are freed as soon as the model is dropped.
        self._model, self._modules = weakref.ref(model), weakref.WeakValueDictionary(chosen)
        self.skipped = skipped
        self._rule, (self._every, self._window), self._phase = rule, timing, phase
        self._layers = {n: Layer(m, kind_of(m) or object, rule, phase) for n, m in chosen.items()}
        self._steps, self._warned, phase.owner = 0, False, self
        _register_step_hook()
        _LIVE.add(self)

    def ranks(self) -> dict[str, tuple[int | None, int | None]]:
        """Return each layer's rank for its input and for its gradient; None before a fit."""
        return {name: (layer.x.rank, layer.g.rank) for name, layer in self._layers.items()}

    def audit(
        self, closure: Callable[[], Tensor], *, calibration: Callable[[], Tensor] | None = None
    ) -> Audit:
        """Compare a compressed backward pass with an exact one, without side effects.

        Gradients, buffers, the random state and the calibration are left as they were. It needs
        memory for two sets of gradients.

        Args:
            closure: Returns the loss on a batch, in training mode, without calling backward.
            calibration: The same for another batch, whose sequences are at least as long. Until the
                first calibration is over, the bases are fitted on this batch. Without it they are
                fitted on ``closure``'s batch, which makes the result optimistic.

        Raises:
            ValueError: If the closure reaches no converted layer in training mode.
        """
        model, phase, before = self._live_model(), self._phase, self.state_dict()
        early, flags = self._steps < self._window, (phase.used, phase.passed_over, phase.compressed)
        try:
            with isolated_passes(model) as run:
                if early:
                    phase.calibrating = True
                    run(calibration or closure)
                    self._refit()
                phase.calibrating, phase.bypassed, phase.used = False, True, False
                exact = run(closure, exact=True)
                phase.bypassed = False
                compressed = run(closure)
            if not phase.used and self._rule.energy < 1:
                raise InputError("The closure compressed no layer. Is the model in training mode?")
            return measure(exact, compressed, self.ranks(), in_sample=early and calibration is None)
        finally:
            self.load_state_dict(before)
            phase.bypassed, (phase.used, phase.passed_over, phase.compressed) = False, flags

    def step(self) -> None:
        """Count a step. Call it only in a loop without a torch optimizer, whose steps count."""
        if self._steps % self._every == self._window - 1:
            self._refit()
            self._warn_of_depth()
        for side in self._sides():
            side.forget()
        self._steps += 1
        phase, ran = self._phase, self._phase.used or self._phase.passed_over
        phase.calibrating = self._steps % self._every < self._window
        phase.used = phase.passed_over = False
        if self._steps == self._window + 1 and ran and not phase.compressed:
            raise InputError(self._why_nothing_is_compressed())

    def _why_nothing_is_compressed(self) -> str:
        if ranks := [side.rank for side in self._sides() if side.rank is not None]:
            cause = (
                f"even the lowest rank, {min(ranks)}, is over max_ratio={self._rule.max_ratio:g} "
                "of its axis. Use longer sequences or wider layers, lower energy or oversample"
            )
        else:
            cause = (
                "its layers get 2-D inputs, and only sequences and images are compressed. Use those"
            )
        return f"instant compresses nothing in this model: {cause}, or train without it."

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the step count, the bases and any Gram sums. Each rank has its own."""
        places = {side: place for place, side in enumerate(self._sides())}
        layers = {name: [places[one.x], places[one.g]] for name, one in self._layers.items()}
        found = {"version": VERSION, "steps": self._steps, "layers": layers}
        return found | {"sides": [side.state() for side in places]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load a :meth:`state_dict` that was saved with the same layers."""
        check_version(state.get("version"), VERSION)
        if odd := sorted(set(state["layers"]) ^ set(self._layers)):
            raise InputError(f"The state is of other layers: only one of the two has {odd[0]!r}.")
        sides = [Side(self._rule) for _ in state["sides"]]
        for side, saved in zip(sides, state["sides"], strict=True):
            side.restore(saved)
        for name, layer in self._layers.items():
            layer.x, layer.g = (sides[place] for place in state["layers"][name])
        self._steps, self._phase.newest = state["steps"], None
        self._phase.calibrating = self._steps % self._every < self._window

    def remove(self) -> None:
        """Undo the conversion, restoring every layer's original class."""
        _LIVE.discard(self)
        for name, module in self._modules.items():
            del vars(module)[STATE]
            module.__class__ = self._layers[name].plain
        self._modules.clear()

    def _live_model(self) -> nn.Module:
        if (model := self._model()) is None or not self._modules:
            raise InputError("This handle was removed, or its model is gone.")
        return model

    def _sides(self) -> list[Side]:
        return list({side: None for layer in self._layers.values() for side in (layer.x, layer.g)})

    def _refit(self) -> None:
        for side in self._sides():
            side.fit()
            side.sums = None

    def _warn_of_depth(self) -> None:
        deep = sum(layer.passes_on for layer in self._layers.values())
        if deep > _DEEP and not (self._phase.exact_input or self._warned):
            self._warned = True
            warnings.warn(
                f"{deep} compressed layers pass gradients on, and their errors add up: the first "
                "may get little but noise. Check with audit(), and then train fewer blocks or set "
                "exact_input=True.",
                stacklevel=3,
            )

    def _on_optimizer_step(self, optimizer: Any) -> None:
        # This counts once per forward pass, since a wrapper and its inner optimizer both report.
        if self._phase.used or self._phase.passed_over:
            owners = self._model() or nn.ModuleList(self._modules.values())
            first = next((p for p in owners.parameters() if p.requires_grad), None)
            if any(p is first for group in optimizer.param_groups for p in group["params"]):
                self.step()


@functools.cache
def _register_step_hook() -> None:
    def hook(optimizer: Any, args: Any, kwargs: Any) -> None:
        for handle in list(_LIVE):
            handle._on_optimizer_step(optimizer)

    register_optimizer_step_post_hook(hook)


def _choose(model: Any, exclude: list[str]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the modules to convert, and the reason for each candidate that is not."""
    try:
        patterns = [re.compile(pattern) for pattern in exclude]
    except (re.error, TypeError) as error:
        raise InputError(
            f"exclude must hold regular expressions, got {exclude!r}: {error}."
        ) from None
    modules = dict(model.named_modules())
    if any(STATE in vars(module) for module in modules.values()):
        raise InputError("instant was already applied to this model. Call remove() on its handle.")
    reasons = {}
    for module in modules.values():
        if isinstance(module, nn.MultiheadAttention):
            reasons[module.out_proj] = "nn.MultiheadAttention never calls it"
        if hasattr(module, "get_output_embeddings"):
            reasons[module.get_output_embeddings()] = "it is the output embedding"
    chosen, skipped = {}, {}
    for name, module in modules.items():
        if (kind := kind_of(module)) is not None:
            excluded = "it is excluded" if any(p.search(name) for p in patterns) else None
            if reason := reasons.get(module) or excluded or reason_to_skip(module, kind):
                skipped[name] = reason
            else:
                chosen[name] = module
    if not chosen:
        why = "".join(f" {name}: {reason}." for name, reason in list(skipped.items())[:3])
        raise InputError(f"The model has no linear layer or convolution to convert.{why}")
    return chosen, skipped
