"""The placement: how a run spends its memory budget on speed. It is chosen at each start."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from thalweg._torch import vocabulary_rows
from thalweg.errors import InputError
from thalweg.finetune._config import FinetuneConfig
from thalweg.finetune._model._mapped import FILE_WINDOW
from thalweg.finetune._model._quantised import PACKED_BYTES
from thalweg.finetune._optimizers._specs import spec_of
from thalweg.finetune._planner._hardware import Hardware
from thalweg.finetune._planner._memory import MemoryEstimate
from thalweg.finetune._planner._shapes import ModelShapes
from thalweg.lm import Batching
from thalweg.lm.internal import TILE
from thalweg.optim.internal import device_update_bytes

MIB = 2**20
# What a pass aims to take under --memory lean, as a share of the weights and the state.
_LEAN_SHARE, _LEAN_LEAST = 0.15, 32 * MIB
# On a CPU: the kernels' code and caches; and how far the heap's holes may exceed a pass's tensors.
_RUNTIME, _HEAP_LEAST, _HEAP_SHARE = 48 * MIB, 64 * MIB, 0.1
# From this many tokens on, a larger micro-batch gains less than recomputation costs.
_ENOUGH_TOKENS = {True: 512, False: 2048}
_MANY_DEVICES = 8
# From this many steps on, the noise of rounding to bf16 begins to show in the validation loss.
_LONG_RUN = 500


@dataclass(frozen=True)
class Workload:
    """What the placement must fit.

    Attributes:
        shapes: The model's.
        dtype: The type of the result's weights.
        source_bytes: The bytes of a weight in the source checkpoint.
        largest: The ids and labels of one process's largest step.
        sides: How many of those rows make one row of the batch: 2 for pairs.
        batching: How the model takes a batch. Before its weights load, this is a guess.
        processes: How many share the step.
        as_stored: Whether the weights are the checkpoint's own, so can be read one at a time.
        steps: The length of the run, or a guess at it.
        layer_saved: The bytes that a layer was seen to save for a token, once the weights are in.
    """

    shapes: ModelShapes
    dtype: torch.dtype
    source_bytes: int
    largest: tuple[Tensor, Tensor]
    sides: int
    batching: Batching
    processes: int = 1
    as_stored: bool = True
    steps: int = 1
    layer_saved: int | None = None


@dataclass(frozen=True)
class Passes:
    """How one step runs, and the ``bytes`` that it takes on top of the weights and the state."""

    micro_batch_size: int
    keep_layers: int
    keep_logits: bool
    bytes: int


@dataclass(frozen=True)
class Placement:
    """All that changes a run's speed, and its weights by rounding at most.

    Attributes:
        config: What was asked.
        hardware: What it runs on.
        workload: What it must fit.
        strategy: ``resident``, ``streamed`` or ``sharded``.
        wide: Whether 16-bit weights are held in float32, and rounded once at the end.
        residuals: Whether each bf16 weight has eight more bits beside it.
    """

    config: FinetuneConfig
    hardware: Hardware
    workload: Workload
    strategy: str = "resident"
    wide: bool = False
    residuals: bool = False

    @classmethod
    def choose(cls, config: FinetuneConfig, hardware: Hardware, workload: Workload) -> "Placement":
        """Return the fastest placement within the budget, or else the smallest."""
        allowed = _allowed(config, workload)
        if config.strategy is not None:
            if config.strategy not in allowed:
                raise InputError(f"--strategy {config.strategy}: {_why_not(config, workload)}.")
            allowed = [config.strategy]
        options = [cls(config, hardware, workload, strategy) for strategy in allowed]
        smallest = min(options, key=lambda placement: placement.memory_bytes)
        return next((option for option in options if option.fits), smallest).widened()

    def widened(self) -> "Placement":
        """Return this with float32 weights if they are faster, or else residuals in a long run."""
        narrow = dataclasses.replace(self, wide=False, residuals=False)
        if narrow.budget is None or self.strategy != "resident" or self.config.load_in_4bit:
            return narrow
        options = []
        if self.hardware.on_cpu and self.workload.dtype.itemsize < 4 and not self.bf16_products:
            options.append(dataclasses.replace(narrow, wide=True))
        if narrow.rounding_adds_up:
            options.append(dataclasses.replace(narrow, residuals=True))
        # Either gains more than the same memory would by reducing gradient checkpointing, so it is
        # given up only before the micro-batches shrink.
        for option in options:
            as_large = option.largest.micro_batch_size >= narrow.largest.micro_batch_size
            if as_large and option.memory_bytes <= narrow.budget:
                return option
        return narrow

    @property
    def rounding_adds_up(self) -> bool:
        """Whether a long run rounds each of its steps to bf16."""
        work, exact = self.workload, self.wide or self.residuals
        rounds = work.dtype == torch.bfloat16 and spec_of(self.config).moves_weights
        return rounds and not exact and work.steps >= _LONG_RUN

    @property
    def budget(self) -> int | None:
        """The bound on the peak; None for the least that the run can take."""
        if self.config.memory == "lean":
            return None
        asked, usable = self.config.memory_bytes, self.hardware.usable
        # An accelerator's allocator needs room beside the tensors.
        most = usable if self.hardware.on_cpu else self.hardware.automatic
        return self.hardware.automatic if asked is None else min(asked, most or asked)

    @property
    def fits(self) -> bool:
        """Whether the forecast is within what was asked for, and what the machine has."""
        return self.memory_bytes <= self._limit

    @property
    def in_file(self) -> bool:
        """Whether the whole model lies in a working file, and not in the host's memory."""
        if self.strategy == "streamed" and not self.hardware.on_cpu:
            return self._weight_bytes > self.hardware.host
        return self.strategy != "resident"

    @property
    def moves_layers(self) -> bool:
        """Whether each layer comes to an accelerator for its turn, and then leaves."""
        return self.strategy == "streamed" and not self.hardware.on_cpu

    @property
    def bf16_products(self) -> bool:
        """Whether a CPU computes with bf16 weights as they are."""
        return self.hardware.bf16_products and self.workload.dtype == torch.bfloat16

    @property
    def estimate(self) -> MemoryEstimate:
        """The run's sizes."""
        work = self.workload
        held = 4 if self.wide else work.dtype.itemsize
        computed = 4 if self.hardware.on_cpu and not self.bf16_products else held
        spec, shapes, tile = spec_of(self.config), work.shapes, TILE
        optimizer = spec.memory(shapes, self.config, held)
        if not self.hardware.on_cpu:
            tile = vocabulary_rows(shapes.width)
        if not self.hardware.on_cpu and not spec.needs_ddp:
            transient = device_update_bytes(
                # Replicas copy a layer's gradients into one buffer.
                layer=shapes.largest_layer * min(2, work.processes),
                matrix=shapes.largest_matrix,
                sides=shapes.matrix_sides // shapes.layers,
                width=shapes.width,
                held=held,
            )
            optimizer = dataclasses.replace(optimizer, transient=transient)
        if self.residuals:
            state, checkpoint = (
                n + shapes.parameters for n in (optimizer.state, optimizer.checkpoint)
            )
            optimizer = dataclasses.replace(optimizer, state=state, checkpoint=checkpoint)
        saved = work.shapes.saved * computed
        if work.dtype in self.hardware.plain_attention:
            # The scores and their softmax, in float32, against each key of the longest row.
            saved += 2 * 4 * work.shapes.heads * work.largest[0].shape[1]
        weights, saved = self._weights_held(held), work.layer_saved or saved
        return MemoryEstimate(
            shapes, optimizer, weights, held, computed, saved, work.batching.full_logits, tile
        )

    @property
    def largest(self) -> Passes:
        """How the largest step runs."""
        return self.passes(*self.workload.largest)

    @property
    def memory_bytes(self) -> int:
        """The forecast peak: on a CPU the whole process's, elsewhere the device's tensors."""
        return self._peak(self.largest.bytes)

    def passes(self, ids: Tensor, labels: Tensor) -> Passes:
        """Return the fastest way to run these rows within the budget, or else the smallest.

        As the budget falls, layers are recomputed, then the logits, and then micro-batches shrink.
        """
        estimate, spec, work = self.estimate, spec_of(self.config), self.workload
        rows, layers, room = max(1, len(ids) // work.sides), work.shapes.layers, self._room
        sizes = _halvings(min(rows, self.config.micro_batch_size or rows))
        if spec.in_backward and not work.batching.micro_batches:
            sizes = [rows]
        logits = spec.trains_embeddings and self.config.embeddings and self.budget is not None
        tokens = {size: work.batching.tokens(ids, labels, size * work.sides) for size in sizes}

        def option(size: int, keep_layers: int, keep_logits: bool) -> Passes:
            # An optimizer that steps in backward takes all its micro-batches in one pass.
            in_pass = sum(tokens[size]) if spec.in_backward else max(tokens[size])
            taken = estimate.of_pass(in_pass, max(tokens[size]), keep_layers, keep_logits)
            return Passes(size, keep_layers, keep_logits, taken)

        large = [
            size for size in sizes if max(tokens[size]) >= _ENOUGH_TOKENS[self.hardware.on_cpu]
        ]
        # A layer that kept its activations would keep its weights on the device with them.
        layers = 0 if self.moves_layers else layers
        options = [] if spec.in_backward else [option(size, layers, logits) for size in large]
        for size in sizes:
            # A kept layer takes all the rows of a pass at once, whatever the micro-batch.
            most = 0 if spec.in_backward and size < rows else layers
            for keep_logits in dict.fromkeys((logits, False)):
                options += [option(size, keep, keep_logits) for keep in range(most, -1, -1)]
        smallest = min(options, key=lambda passes: passes.bytes)
        return next((passes for passes in options if passes.bytes <= room), smallest)

    def shortfall(self) -> str | None:
        """Return why the run does not fit, with only the advice that would help; or None."""
        if self.fits:
            return None
        needed, limit, usable = self.memory_bytes, self._limit, self.hardware.usable
        # A process's own size varies a little from one start to the next.
        least = math.ceil(needed / MIB) + (8 if self.hardware.on_cpu else 0)
        if limit == self.config.memory_bytes and (usable in (None, limit) or needed <= usable):
            cause = f"--memory gives it {limit / MIB:,.0f} MiB"
            advice = [f"give --memory {least}MiB"]
        else:
            cause, advice = f"{usable / MIB:,.0f} MiB is available", ["free some memory"]  # type: ignore[operator]
        estimate = self.estimate
        sizes = {"the weights": estimate.weights, "the optimizer's state": estimate.optimizer.state}
        if self.strategy != "resident":
            sizes[f"the weights that it holds while {self.strategy}"] = sizes.pop("the weights")
        parts = (f"{size / MIB:,.0f} MiB for {name}" for name, size in sizes.items() if size > MIB)
        shares = f", with {listed}" if (listed := " and ".join(parts)) else ""
        message = f"The run needs at least {least:,} MiB of memory{shares}, and {cause}."
        if len(_allowed(self.config, self.workload)) == 1:
            reason = _why_not(self.config, self.workload)
            message += f" The weights must stay whole, since {reason}."
        return f"{message} To make it fit, {', or '.join(advice + self._remedies())}."

    def _remedies(self) -> list[str]:
        """Return the changes to the command that would make it fit."""
        config, work, found = self.config, self.workload, []
        if self._peak(self.estimate.optimizer.transient) < self._limit:
            in_backward = spec_of(config).in_backward and len(work.largest[0]) > 1
            found.append("lower --max-length" + (" or --batch-size" if in_backward else ""))
        free = dataclasses.replace(config, strategy=None)
        others = {
            "use --dtype bfloat16": (config, dataclasses.replace(work, dtype=torch.bfloat16)),
            "use the default optimizer": (
                dataclasses.replace(free, optimizer=None, load_in_4bit=False),
                work,
            ),
            "leave out --strategy": (free, work),
        }
        if not self.hardware.on_cpu and work.processes < _MANY_DEVICES:
            many = dataclasses.replace(work, processes=_MANY_DEVICES)
            others[f"shard it over {_MANY_DEVICES} such devices with torchrun"] = (free, many)
        fits = (Placement.choose(one, self.hardware, other).fits for one, other in others.values())
        return found + [words for words, helps in zip(others, fits, strict=True) if helps]

    def check_fits(self) -> None:
        """Refuse a run that does not fit."""
        if (shortfall := self.shortfall()) is not None:
            raise InputError(shortfall)

    @property
    def disk_bytes(self) -> int:
        """A new checkpoint, or the result, is written beside the last one and the best one."""
        checkpoint, config = self.estimate.optimizer.checkpoint, self.config
        best = 0 if config.keep == "last" or config.eval_rows == 0 else checkpoint
        working = self._weight_bytes if self.in_file else 0
        return working + checkpoint + best + max(checkpoint, self._weight_bytes)

    def describe(self) -> dict[str, Any]:
        """Return what the dry run and ``run.json`` say of the placement, for the largest step."""
        estimate, largest, peak = self.estimate, self.largest, self.memory_bytes
        names = {4: "float32", 2: str(self.workload.dtype).removeprefix("torch.")}
        staged = self.hardware.process + (FILE_WINDOW if self.in_file else self._weight_bytes)
        return {
            "strategy": self.strategy,
            "micro_batch_size": largest.micro_batch_size,
            "recomputed_layers": estimate.shapes.layers - largest.keep_layers,
            "weight_dtype": names[estimate.held],
            "residuals": self.residuals,
            "product_dtype": names[estimate.computed],
            "weight_bytes": self._weight_bytes,
            "memory_budget_bytes": self.config.memory_bytes,
            "memory_bytes": peak,
            "host_memory_bytes": peak if self.hardware.on_cpu else staged,
            "disk_bytes": self.disk_bytes,
        }

    def _weights_held(self, held: int) -> int:
        """Return the bytes of the weights that count against the budget at the peak."""
        shapes = self.workload.shapes
        if self.strategy == "sharded":
            # Two whole layers, one's gradient on its way, and the vocabulary with its gradient.
            whole = (2 * held + 8) * shapes.largest_layer + (2 * held + 4) * shapes.outside
            return shapes.parameters * held // self.workload.processes + whole
        if self.moves_layers:
            # One layer computes, while the next arrives and the last one leaves.
            return (shapes.outside + 3 * shapes.largest_layer) * held
        if self.config.load_in_4bit:
            return int((shapes.parameters - shapes.linear) * held + shapes.linear * PACKED_BYTES)
        return FILE_WINDOW if self.in_file else shapes.parameters * held

    @property
    def _limit(self) -> float:
        return min(self.config.memory_bytes or math.inf, self.hardware.usable or math.inf)

    @property
    def _weight_bytes(self) -> int:
        return self.workload.shapes.parameters * self.workload.dtype.itemsize

    @property
    def _room(self) -> float:
        """The bytes that a pass may take."""
        estimate = self.estimate
        lean = max(_LEAN_SHARE * estimate.resident, _LEAN_LEAST, 2 * estimate.optimizer.transient)
        if self.budget is None:
            return lean
        room: float = self.budget - estimate.resident
        if self.hardware.on_cpu:
            room = (room - self.hardware.process - _RUNTIME - _HEAP_LEAST) / (1 + _HEAP_SHARE)
        # The automatic budget is only an aim, so it does not make a run slower than lean.
        return max(room, lean) if self.config.memory is None and self._lean_fits(lean) else room

    def _lean_fits(self, lean: float) -> bool:
        return self.hardware.usable is None or self._peak(lean) <= self.hardware.usable

    def _peak(self, in_pass: float) -> int:
        estimate, work = self.estimate, self.workload
        if not self.hardware.on_cpu:
            return int(estimate.resident + in_pass)
        training = estimate.resident + (1 + _HEAP_SHARE) * in_pass + _HEAP_LEAST
        # The source's file stays mapped until the last weight is converted.
        copies = {estimate.held, work.source_bytes}
        loading = work.shapes.parameters * sum(copies)
        if self.residuals:
            # At a resume, the checkpoint's residuals are mapped beside those in memory.
            loading = max(loading, estimate.resident + work.shapes.parameters + _HEAP_LEAST)
        if self.config.load_in_4bit:
            # A checkpoint that is in 4 bits already is used as it is mapped.
            mapped = work.shapes.parameters * work.source_bytes if work.source_bytes > 1 else 0
            loading = estimate.weights + estimate.optimizer.transient + mapped + _HEAP_LEAST
        if self.in_file:
            # A layer's experts are stacked in memory, on their way into the file and out of it.
            loading = FILE_WINDOW + 3 * work.shapes.stacked * max(copies)
        return int(self.hardware.process + _RUNTIME + max(training, loading))


def _allowed(config: FinetuneConfig, workload: Workload) -> list[str]:
    """Return the strategies that a run may take, the faster first."""
    other = "streamed" if workload.processes == 1 else "sharded"
    able = other in spec_of(config).strategies and workload.shapes.layers > 1
    return ["resident", other] if able and workload.as_stored else ["resident"]


def _why_not(config: FinetuneConfig, workload: Workload) -> str:
    """Say why a run cannot take the strategy that it asks for, or any but the resident one."""
    wanted = config.strategy if config.strategy not in (None, "resident") else None
    other = "streamed" if workload.processes == 1 else "sharded"
    if wanted not in (None, other):
        return "one process streams its weights, and several under torchrun shard them"
    if not workload.as_stored:
        return f"an adapter or a quantised model cannot be {other}"
    if workload.shapes.layers < 2:
        return f"this architecture has no list of layers, and so cannot be {other}"
    return f"--optimizer {config.optimizer} cannot train a {other} model"


def _halvings(size: int) -> list[int]:
    """Return a size, its half rounded up, and so on down to 1."""
    return [size] if size == 1 else [size, *_halvings(-(-size // 2))]
