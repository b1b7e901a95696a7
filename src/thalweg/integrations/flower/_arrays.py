"""A round's arrays, split into a flat vector that is extrapolated and others that are averaged."""

import functools
import io
import math
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

import numpy as np
import torch
from flwr.app import Array, ArrayRecord
from torch import Tensor

from thalweg.distributed.internal import Replies
from thalweg.errors import InputError


class Round:
    """The arrays that were sent, and running sums of the replies.

    Attributes:
        shapes: The shapes of the arrays that are extrapolated, by key.
        x: Those arrays concatenated, in at least float32.
        replies: The sums over their differences.
    """

    def __init__(
        self, sent: ArrayRecord, keys: Collection[str], average_only: Sequence[str]
    ) -> None:
        if unknown := [key for key in keys if key not in sent]:
            raise InputError(
                f"The clients returned an array {unknown[0]!r} that was not sent. Arrays are "
                "matched by key, so return them under the keys that they came with."
            )
        self._sent = {key: _view(array) for key, array in sent.items() if key in keys}
        if odd := [key for key, array in self._sent.items() if array.dtype.kind not in "fiub"]:
            raise InputError(f"Array {odd[0]!r} is {self._sent[odd[0]].dtype}, not real numbers.")
        self.shapes = {
            key: array.shape
            for key, array in self._sent.items()
            if array.dtype.kind == "f" and not any(fnmatchcase(key, one) for one in average_only)
        }
        if odd := [key for key in self.shapes if not np.isfinite(self._sent[key]).all()]:
            raise InputError(
                f"Array {odd[0]!r} is not finite. If it is a constant, such as a mask, name it in "
                "average_only. Otherwise the run has diverged."
            )
        parts = [np.empty(0, np.float32), *(self._sent[key].ravel() for key in self.shapes)]
        self.x = torch.from_numpy(np.concatenate(parts))
        self._difference = torch.empty_like(self.x)
        self._parts = self._split(self._difference)
        self._sums = {k: np.zeros(v.shape) for k, v in self._sent.items() if k not in self.shapes}
        self.replies = Replies(self.x)

    def _split(self, flat: Tensor) -> dict[str, np.ndarray]:
        parts = flat.split([self._sent[key].size for key in self.shapes]) if self.shapes else []
        pairs = zip(self.shapes.items(), parts, strict=True)
        return {key: part.numpy().reshape(shape) for (key, shape), part in pairs}

    @np.errstate(over="ignore", invalid="ignore")
    def add(self, node: int, arrays: ArrayRecord, weight: float) -> str | None:
        """Add a reply. If it is invalid, change nothing and return what is wrong with it."""
        changes = {}
        for key, sent in self._sent.items():
            reply = _view(arrays[key])
            if reply.shape != sent.shape:
                return f"{key!r} has shape {reply.shape}, not {sent.shape}"
            if key in self.shapes:
                np.subtract(sent, reply, out=self._parts[key], dtype=self._parts[key].dtype)
                continue
            # An entry that came back as it was stays exactly so, even if it is infinite.
            changes[key] = np.where(reply == sent, 0.0, np.subtract(reply, sent, dtype=float))
            if not np.isfinite(changes[key]).all():
                return f"{key!r} is not finite"
        if not self.replies.add(node, self._difference, weight):
            return "an array is not finite"
        for key, change in changes.items():
            self._sums[key] += weight * change
        return None

    def record(self, x: Tensor) -> ArrayRecord:
        """Return ``x`` and the averages, in the order and the types of the arrays sent."""
        arrays = self._split(x)
        for key, total in self._sums.items():
            sent, change = self._sent[key], total / self.replies.weight
            whole = sent.dtype.kind != "f"
            arrays[key] = sent + (np.rint(change).astype(np.int64) if whole else change)
        typed = {key: np.asarray(arrays[key], sent.dtype) for key, sent in self._sent.items()}
        return ArrayRecord({key: Array(array) for key, array in typed.items()})


def _view(array: Array) -> np.ndarray:
    """Return ``array.numpy()``, read-only and without its copy where the layout is plain."""
    try:
        header, dtype = _header(array.dtype, tuple(array.shape))
    except (TypeError, ValueError):
        return array.numpy()
    if array.stype != "numpy.ndarray" or not array.data.startswith(header):
        return array.numpy()
    count = math.prod(array.shape)
    return np.frombuffer(array.data, dtype, count, len(header)).reshape(array.shape)


@functools.lru_cache(maxsize=1024)
def _header(name: str, shape: tuple[int, ...]) -> tuple[bytes, np.dtype]:
    """Return how ``np.save`` begins such an array in C order, and its type."""
    dtype, file = np.dtype(name), io.BytesIO()
    fields = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, fields)
    return file.getvalue(), dtype
