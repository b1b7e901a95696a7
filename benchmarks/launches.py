"""Counts of one step of an 8B Llama on the ``meta`` device: launches, waits and the update's bytes.

    python benchmarks/launches.py      # a minute; it needs Triton and Liger, and no GPU

These are counts, not times. A launch is one operation of torch or one Triton kernel; on a GPU some
operations take several kernels. Bytes are each launch's inputs and outputs, with no cache.
"""

import collections
import contextlib
import sys
import weakref
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from _measure import Rows, run_parts
from _shapes import hollow
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

from thalweg._torch._devices import KERNEL_DEVICES
from thalweg.lm import Batching, _loss, _probe, causal_lm_loss
from thalweg.lm._kernels import _chooser, _gpu, _varlen
from thalweg.optim import SpectralAdafactor
from thalweg.optim._kernels import _chooser as _update_chooser

ROWS, LENGTH = 4, 1024
aten = torch.ops.aten
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "split"}
_WAITS = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_linalg_eigh"}
_ONLY_WRITE = {"zeros_like", "new_zeros", "new_ones", "full_like", "copy_", "_foreach_copy_"}


def _bytes(values: Any) -> int:
    tensors = (t for t in tree_leaves(values) if isinstance(t, Tensor) and t.is_meta)
    sizes = (
        [n for n, step in zip(t.shape, t.stride(), strict=True) if step] + [t.itemsize]
        for t in tensors
    )
    return sum(torch.Size(size).numel() for size in sizes)


def _part() -> str:
    """Return what the caller is doing. Forming a vocabulary's gradient counts as its update."""
    frame, part = sys._getframe(), "layers"
    while frame := frame.f_back:
        if "thalweg/optim/" in frame.f_code.co_filename:
            return "update"
        part = "head" if frame.f_code.co_filename.endswith("lm/_head.py") else part
    return part


class Count(TorchDispatchMode):
    """Counts what reaches the ``meta`` device, and the most bytes that were alive there."""

    def __init__(self) -> None:
        super().__init__()
        self.launches, self.bytes = collections.Counter(), collections.Counter()
        self.waits = self.live = self.peak = 0

    def launch(self, moved: int) -> None:
        """Count one launch."""
        part = _part()
        self.launches[part] += 1
        self.bytes[part] += moved

    def _allocated(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op._schema.name.split("::")[1], kwargs or {}
        inputs = _bytes((args, kwargs))
        if inputs and name in _WAITS:
            self.waits += 1
            return True if args[0].dtype == torch.bool or name == "equal" else 1.0
        out = op(*args, **kwargs)
        if op.is_view or not (inputs or _bytes(out)):
            return out
        if not op._schema.is_mutable and name not in ("_unsafe_view", "split"):
            for storage in (t.untyped_storage() for t in tree_leaves(out) if _bytes(t)):
                self._allocated(storage.nbytes())
                weakref.finalize(storage, self._allocated, -storage.nbytes())
        if name == "_to_copy" and not inputs and not kwargs.get("non_blocking"):
            self.waits += 1
        if name == "index_add_":
            self.launch(3 * _bytes(args[3]))
        elif name not in _FREE:
            self.launch(inputs + _bytes(out) - (_bytes(args[0]) if name in _ONLY_WRITE else 0))
        return out


@contextlib.contextmanager
def as_a_gpu(count: Count, *, triton: bool, liger: bool) -> Iterator[None]:
    """Have ``meta`` take CUDA's paths. It has no numbers, so the checks at first use just pass."""

    def kernel(function: Any, *args: Any, **_: Any) -> None:
        # The step reads its weights and writes them.
        count.launch(_bytes(args) + (_bytes(args[0]) if function.fn.__name__ == "step" else 0))

    autocast, enabled = torch.autocast, torch.is_autocast_enabled
    patches = [
        (JITFunction, "run", kernel),
        (torch, "autocast", lambda device_type, **options: autocast("cpu", **options)),
        (torch, "is_autocast_enabled", lambda kind="cpu": enabled("cpu")),
        (_loss, "support_of", lambda model: _probe.Support()),
        (_loss, "batching_of", Batching.expected),
        (_varlen, "_checked", lambda *_: True),
        (_gpu, "_checked", lambda *_: _gpu._import() if liger else None),
        (_chooser, "_suits_liger", lambda *_: True),
        (
            _update_chooser,
            "_checked",
            lambda *_: _update_chooser._import_fused() if triton else _update_chooser._plain,
        ),
    ]
    KERNEL_DEVICES.add("meta")
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield


def one_step(size: str, *, triton: bool, liger: bool, recompute: bool) -> dict[str, Any]:
    """Return the counts of a second step, since the first makes the state."""
    model, count = hollow(size, torch.bfloat16), Count()
    ids = torch.arange(ROWS * LENGTH).view(ROWS, LENGTH)
    keep = {
        "keep_layers": 0 if recompute else len(model.model.layers),
        "keep_logits": not recompute,
    }
    with as_a_gpu(count, triton=triton, liger=liger):
        optimizer = SpectralAdafactor(model, weight_decay=0.01)
        for _ in range(2):
            count.launches.clear()
            count.bytes.clear()
            count.waits = count.peak = 0
            with count:
                loss = causal_lm_loss(model, ids, ids, pack=True, **keep)
                loss.backward()
                optimizer.step()
                float(loss.detach())
    return {part: count.launches[part] for part in ("layers", "head", "update")} | {
        "launches": count.launches.total(),
        "waits": count.waits,
        "update's bytes a weight": count.bytes["update"] / model.num_parameters(),
        "peak GiB": (2 * model.num_parameters() + count.peak) / 2**30,
    }


def step() -> Rows:
    """Return the counts with and without each library, and with every layer recomputed."""
    cases = {
        "Triton and Liger": (True, True, False),
        "Triton and Liger, all layers recomputed": (True, True, True),
        "Triton alone": (True, False, False),
        "Neither": (False, False, False),
    }
    return [
        {"": name} | one_step("8B", triton=triton, liger=liger, recompute=recompute)
        for name, (triton, liger, recompute) in cases.items()
    ]


if __name__ == "__main__":
    run_parts("launches", {"step": step}, ("triton", "liger-kernel"))
