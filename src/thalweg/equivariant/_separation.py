"""Which inputs an architecture can tell apart, and the error that follows, before any training."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import ArrayLike

from thalweg._checks import check_number
from thalweg.equivariant import _floor
from thalweg.equivariant._action import Action
from thalweg.equivariant._colours import by_means, by_multisets, by_values
from thalweg.equivariant._labels import in_order, joined
from thalweg.equivariant._network import EquivariantMLP
from thalweg.equivariant._table import table_of
from thalweg.errors import InputError

# Below this, the order of a sum's terms would tell an input from its own permutation.
_ROUNDING = 1e-13


@dataclass(frozen=True)
class _LastLayer:
    """A last layer with no readout. It sees colours, or the input if it is the only layer."""

    sees: np.ndarray
    source: Action
    target: Action
    tol: float


@dataclass(frozen=True, eq=False)
class Separation:
    """What a network of unbounded width can tell apart among the given inputs.

    Labels are numbered in order of first appearance.

    Attributes:
        entry_labels: (inputs, target.size). Entries with one label are equal under all weights.
        labels: (inputs,). Two inputs have one label if no entry tells them apart.
        saturation_depth: The ``depth`` beyond which more layers no longer change ``entry_labels``.
        classes_by_depth: The number of entry labels at each depth from 1 to that one.
    """

    entry_labels: np.ndarray = field(repr=False)
    labels: np.ndarray = field(repr=False)
    saturation_depth: int
    classes_by_depth: list[int]
    _last: _LastLayer | None = field(repr=False)

    def floor(self, y: ArrayLike | torch.Tensor) -> float:
        """Return the lowest mean squared error that any weights and width reach on these inputs.

        Args:
            y: The targets, of shape (inputs, target.size, channels).

        Raises:
            ValueError: If ``y`` has another shape, or is not finite.
        """
        wanted, colours, last = _real("y", y), self.entry_labels, self._last
        if wanted.ndim != 3 or wanted.shape[:2] != colours.shape or not wanted.size:
            inputs, entries = colours.shape
            raise InputError(
                f"y must have shape ({inputs}, {entries}, channels), got {wanted.shape}."
            )
        if last is None:
            return _floor.within_colours(wanted, colours) / wanted.size
        table = table_of(last.source, last.target)
        if last.sees.ndim == 3:
            return _floor.of_one_layer(wanted, last.sees, table, last.tol) / wanted.size
        error = _floor.beyond_counts(wanted, colours, last.sees, table)
        return (error + _floor.within_colours(wanted, colours)) / wanted.size


def separation(
    net: EquivariantMLP, x: ArrayLike | torch.Tensor, *, tol: float = 1e-9
) -> Separation:
    """Find which of the inputs ``x`` a network of this architecture can tell apart.

    The weights and the width are ignored. Each entry gets a colour, which every layer refines by
    the multiset of colours in each of the entry's neighbourhoods. That is exact for unbounded
    width and an activation that is no polynomial; with a polynomial, less may be told apart.

    The result speaks of these inputs alone. Generic real inputs all differ, and have a floor of 0:
    that shows no obstruction in the sample, and does not show that the network is universal.

    Args:
        net: The architecture.
        x: Inputs of shape (inputs, source.size, in_channels).
        tol: Values and means count as equal unless a gap between them exceeds this fraction of
            their channel's largest magnitude. If ``x`` was rounded to float32, use 1e-6. Values
            below 1e-13 are raised to that.

    Raises:
        ValueError: If ``x`` has another shape, or is not finite.

    Example:
        A ring of six nodes, and two triangles, look the same to layers on pairs of nodes.

        >>> ring = np.roll(np.eye(6), 1, axis=0)
        >>> triangles = np.kron(np.eye(2), np.roll(np.eye(3), 1, axis=0))
        >>> graphs = np.stack([ring + ring.T, triangles + triangles.T]).reshape(2, 36, 1)
        >>> nodes, counts = Action.symmetric(6), [[[0]], [[2]]]
        >>> for hidden in (nodes**2, nodes**3):
        ...     net = EquivariantMLP(nodes**2, nodes**0, 1, 1, hidden=hidden)
        ...     print(separation(net, graphs).floor(counts))
        1.0
        0.0
    """
    if not isinstance(net, EquivariantMLP):
        raise InputError(f"net must be an EquivariantMLP, got {type(net).__name__}.")
    check_number("tol", tol)
    tol = max(tol, _ROUNDING)
    values = _real("x", x)
    if values.shape[1:] != (net.source.size, net.in_channels) or not len(values):
        raise InputError(
            f"x must have shape (inputs, {net.source.size}, {net.in_channels}) and at least one "
            f"input, got {values.shape}."
        )
    largest = np.abs(values).max(axis=(0, 1))
    values /= np.where(largest > 0, largest, 1)
    counts, saturation, previous = [], 1, None
    for depth, (sees, source, output) in enumerate(_by_depth(net, values, tol), start=1):
        counts.append(int(output.max()) + 1)
        if previous is not None and not np.array_equal(previous, output):
            saturation = depth
        if depth <= net.depth:
            colours, last = output, _LastLayer(sees, source, net.target, tol)
        previous = output
    labels = in_order(joined(colours.T))
    return Separation(
        colours, labels, saturation, counts[:saturation], None if net.readout else last
    )


def _by_depth(
    net: EquivariantMLP, x: np.ndarray, tol: float
) -> Iterator[tuple[np.ndarray, Action, np.ndarray]]:
    """Yield for each depth what the last layer sees, on which action, and the output's colours."""

    def through(sees: np.ndarray, source: Action, target: Action) -> np.ndarray:
        if sees.ndim == 3:
            return by_means(sees, source, target, tol)
        return by_multisets(sees, source, target)

    first = by_values(x, tol) if net.lift else x
    yield first, net.source, through(first, net.source, net.target)
    hidden = through(first, net.source, net.hidden)
    while True:
        yield hidden, net.hidden, through(hidden, net.hidden, net.target)
        # The outputs may stay the same for one depth and then change, so stop only when the hidden
        # colours no longer get finer.
        finer = through(hidden, net.hidden, net.hidden)
        if finer.max() == hidden.max():
            return
        hidden = finer


def _real(name: str, values: ArrayLike | torch.Tensor) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        values = (values.double() if values.is_floating_point() else values).numpy()
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, got {array.dtype}.")
    if not (finite := np.isfinite(array)).all():
        place = tuple(np.argwhere(~finite)[0].tolist())
        raise InputError(f"{name} must be finite, got {array[place]} at {place}.")
    return array.astype(np.float64)
