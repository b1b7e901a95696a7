"""Checking whether a model supports sequence packing and per-layer micro-batches."""

import contextlib
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from thalweg._torch import find_layers
from thalweg.lm._packing import Pack, attending_by_row, longest_packed_row
from thalweg.lm._passes import IGNORED, patched
from thalweg.lm._probe import evaluating, holds, support_of, tolerance_for
from thalweg.lm._products import float32_compute
from thalweg.lm._recompute import MicroBatches, by_place_and_name, recomputing

# The first two rows share a prefix, and the third is a micro-batch of its own.
_ROWS, _LENGTH, _PREFIX = 3, 13, 9


@dataclass(frozen=True)
class Batching:
    """The ways of batching that were checked to leave a model's results unchanged.

    Attributes:
        micro_batches: Whether its layers may process a batch in micro-batches.
        longest_packed_row: The longest sequence length that may be packed, or 0 if none may.
        whole: The arguments of its layers that have no batch dimension.
        full_logits: Whether it needs its own loss, which materialises all the logits.
    """

    micro_batches: bool = False
    longest_packed_row: float = 0
    whole: frozenset[int | str] = frozenset()
    full_logits: bool = False

    @classmethod
    def expected(cls, model: Any) -> "Batching":
        """Return the most that a model might support, judging only by its configuration."""
        return cls(True, longest_packed_row(model))

    def tokens(self, input_ids: Tensor, labels: Tensor, micro_batch_size: int) -> list[int]:
        """Return how many positions each micro-batch computes under ``pack=True``."""
        rows, length = input_ids.shape
        targets = nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
        if length <= self.longest_packed_row and (
            pack := Pack.of(input_ids, targets, micro_batch_size)
        ):
            return list(map(len, pack.groups))
        return [
            length * min(micro_batch_size, rows - at) for at in range(0, rows, micro_batch_size)
        ]


_KNOWN: "weakref.WeakKeyDictionary[nn.Module, tuple[object, Batching]]" = (
    weakref.WeakKeyDictionary()
)


def batching_of(model: Any) -> Batching:
    """Return whether a ``transformers`` model supports sequence packing and micro-batches.

    At first use, both are compared with the model's standard forward pass on a few tokens.
    State-space layers, for example, carry state from one sequence into the next, so their sequences
    are padded and not packed.
    """
    support = support_of(model)
    if not support.tiled or find_layers(model) is None:
        return Batching(full_logits=not support.tiled)
    key = (support, longest_packed_row(model))
    if model not in _KNOWN or _KNOWN[model][0] != key:
        upcast = float32_compute(model) if support.float32 else contextlib.nullcontext()
        with evaluating(model), upcast:
            _KNOWN[model] = (key, _probe(model, tolerance_for(model, support.float32)))
    return _KNOWN[model][1]


def _probe(model: Any, tolerance: float) -> Batching:
    table = model.get_input_embeddings().weight
    ids = torch.arange(_ROWS * _LENGTH, device=table.device).view(_ROWS, _LENGTH) * 7 + 5
    ids[1, :_PREFIX] = ids[0, :_PREFIX]
    ids %= len(table)
    targets, whole = ids.clone(), set[int | str]()
    targets[:, :_PREFIX] = IGNORED
    by_row = MicroBatches([2, 1], packed=False, whole=whole)

    def note(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for key, value in by_place_and_name(args, kwargs).items():
            first = value[0] if isinstance(value, tuple) and value else value
            if isinstance(first, Tensor) and by_row.axis(first) is None:
                whole.add(key)

    with contextlib.ExitStack() as stack:
        for layer in find_layers(model) or []:
            stack.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        stock = _last_states(model, {"input_ids": ids})[targets != IGNORED]

    def close(ours: Tensor, theirs: Tensor = stock, within: float = tolerance) -> bool:
        return bool((ours - theirs).abs().max() <= within * theirs.abs().max())

    def in_micro_batches() -> bool:
        with recomputing(model, 0, _no_swaps, by_row, _no_swaps):
            return close(_last_states(model, {"input_ids": ids})[targets != IGNORED])

    def packs(splits: bool) -> bool:
        other = ids.clone()
        other[0, _PREFIX:] = (other[0, _PREFIX:] + 1) % len(table)
        ours, changed = (_packed_states(model, rows, targets, splits) for rows in (ids, other))
        # bf16 or fp16 rounding can hide a leak between rows, so changing one row is tested too.
        later = slice(_LENGTH - _PREFIX, None)
        return close(ours) and close(changed[later], ours[later], tolerance / 10)

    splits, longest = holds(in_micro_batches), longest_packed_row(model)
    packed = longest > 0 and holds(lambda: packs(splits))
    return Batching(splits, longest if packed else 0, frozenset(whole))


def _packed_states(model: Any, ids: Tensor, targets: Tensor, splits: bool) -> Tensor:
    pack: Any = Pack.of(ids, targets, 2)
    pieces = MicroBatches(list(map(len, pack.groups)), packed=True) if splits else None

    def switch(piece: int) -> contextlib.AbstractContextManager[None]:
        return attending_by_row(model, [pack.groups[piece]])

    with attending_by_row(model, pack.groups), recomputing(model, 0, _no_swaps, pieces, switch):
        return _last_states(model, pack.inputs)[pack.targets != IGNORED]


def _last_states(model: Any, inputs: dict[str, Tensor]) -> Tensor:
    with patched(model.get_output_embeddings(), "forward", lambda hidden: hidden):
        return model(**inputs, use_cache=False, return_dict=True).logits.float()


def _no_swaps(*_: object) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()
