"""EquivariantLinear beside nn.Linear and EMLP, graph layers by their nodes, and the analyser.

All on one thread. The part ``emlp`` needs ``pip install emlp==1.0.3 jax==0.4.38 six``, best in an
environment of its own.
"""

import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
from _measure import Rows, in_turn, run_parts, scaled
from torch import nn

from thalweg.equivariant import Action, EquivariantLinear, EquivariantMLP, _linear, separation
from thalweg.equivariant._table import table_of
from thalweg.equivariant._tuples import tuples_of
from thalweg.verify import _graphs

CHANNELS, BATCH, REPEATS = 16, 64, 15


def cube() -> Action:
    """Return the six quarter turns of a Rubik's cube, on its 48 moving facets."""
    cells = np.indices((7, 7, 7)).reshape(3, -1).T - 3
    sizes = np.sort(np.abs(cells), axis=1).tolist()
    facets = cells[[size in ([0, 2, 3], [2, 2, 3]) for size in sizes]]
    places, turns = {tuple(facet): place for place, facet in enumerate(facets)}, []
    for axis, side in np.ndindex(3, 2):
        a, b, turned = (axis + 1) % 3, (axis + 2) % 3, facets.copy()
        layer = facets[:, axis] * (-1) ** side >= 2
        turned[layer, a], turned[layer, b] = -facets[layer, b], facets[layer, a]
        turns.append([places[tuple(facet)] for facet in turned])
    return Action(turns)


def apart(action: Action) -> Action:
    """Return the action on a square's rows and, independently, on its columns."""
    moves, still = action.generators, np.tile(np.arange(action.size), (len(action.generators), 1))
    return Action(np.vstack([moves, still])) * Action(np.vstack([still, moves]))


def board(n: int) -> Action:
    """Return the rotations and reflections of a square board."""
    cells = np.arange(n * n).reshape(n, n)
    return Action([np.rot90(cells).ravel(), cells.T.ravel()])


ACTIONS = {
    "symmetric(16)": lambda: Action.symmetric(16),
    "symmetric(64)": lambda: Action.symmetric(64),
    "cyclic(64)": lambda: Action.cyclic(64),
    "torus, 8 by 8": lambda: apart(Action.cyclic(8)),
    "Rubik's cube": cube,
    "7 by 7 board": lambda: board(7),
    "8 by 8 board": lambda: board(8),
    "20 rings of 3": lambda: Action.cyclic(3) * Action([np.arange(20)]),
    "rows and columns, 16 by 16": lambda: apart(Action.symmetric(16)),
    "symmetric(12) ** 2": lambda: Action.symmetric(12) ** 2,
    "symmetric(6) ** 3": lambda: Action.symmetric(6) ** 3,
}


def passes(layer: nn.Module, *shape: int, count: int = 1) -> Callable[[], None]:
    """Return a function that goes forward and backward, to the weights and to the input."""
    x, slope = torch.randn(shape, requires_grad=True), torch.randn(shape)

    def run() -> None:
        for _ in range(count):
            torch.autograd.grad(layer(x), [x, *layer.parameters()], slope)

    return run


def built(name: str) -> EquivariantLinear:
    """Return a layer that is built from nothing."""
    table_of.cache_clear()
    tuples_of.cache_clear()
    return EquivariantLinear(action := ACTIONS[name](), action, CHANNELS, CHANNELS)


def milliseconds(jobs: dict[str, Any], repeats: int, count: int = 1) -> dict[str, list[float]]:
    """Return each job's times, for one of the ``count`` passes that it takes."""
    taken = in_turn(jobs, repeats)
    return {name: scaled(taken[name], 1000 / count) for name in jobs}


def layers() -> Rows:
    """Our layer beside the unconstrained one of its size."""
    rows = []
    for name in ACTIONS:
        layer = built(name)
        size, count = layer.source.size, 5 if layer.source.size <= 64 else 1
        dense = nn.Linear(size * CHANNELS, size * CHANNELS)
        jobs = {"ours": passes(layer, BATCH, size, CHANNELS, count=count)}
        jobs["nn.Linear"] = passes(dense, BATCH, size * CHANNELS, count=count)
        row = {"action": name, "orbits": len(layer.weight), "path": type(layer.mixer).__name__}
        row |= milliseconds({"build": functools.partial(built, name)}, 5)
        rows.append(row | milliseconds(jobs, REPEATS, count))
    return rows


def emlp() -> Rows:
    """Our layer beside EMLP's. Its build is timed once, since it keeps what it has solved."""
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    try:
        from emlp import groups, reps
        from emlp.nn.pytorch import Linear
    except ImportError:
        sys.exit(__doc__)
    rows = []
    for name, group in (("symmetric(16)", groups.S(16)), ("cyclic(64)", groups.Z(64))):
        started = time.perf_counter()
        peer = Linear(CHANNELS * reps.V(group), CHANNELS * reps.V(group))
        # Its first pass compiles.
        (theirs := passes(peer, BATCH, CHANNELS * group.d))()
        row = {"action": name, "EMLP's build": 1000 * (time.perf_counter() - started)}

        def first_pass(name: str = name, size: int = group.d) -> None:
            passes(built(name), BATCH, size, CHANNELS)()

        row |= milliseconds({"build": first_pass}, 5)
        ours = passes(built(name), BATCH, group.d, CHANNELS)
        rows.append(row | milliseconds({"ours": ours, "EMLP": theirs}, REPEATS))
    return rows


def graphs() -> Rows:
    """The closed form by the number of nodes, beside the path that any other group takes."""
    rows = []
    for n in (16, 32, 64, 128, 256):
        edges, shape = Action.symmetric(n) ** 2, (4, n * n, CHANNELS)
        jobs = {"closed": passes(EquivariantLinear(edges, edges, CHANNELS, CHANNELS), *shape)}
        if n <= 64:
            with mock.patch.object(_linear, "tuples_of", lambda *_: None):
                jobs["generic"] = passes(
                    EquivariantLinear(edges, edges, CHANNELS, CHANNELS), *shape
                )
        rows.append({"nodes": n} | milliseconds(jobs, REPEATS))
    return rows


def analyser() -> Rows:
    """The time of ``separation``, which always goes on to saturation."""
    rows = []
    for n in (7, 8):
        found = _graphs.all_graphs(n) if n == 7 else _graphs.connected(_graphs.all_graphs(n))
        nodes, x = Action.symmetric(n), found.reshape(len(found), -1, 1)
        net = EquivariantMLP(nodes**2, nodes**0, 1, 1, depth=9, lift=False)
        row = {"nodes": n, "graphs": len(found)}
        row["confused"] = _graphs.equal_pairs(separation(net, x).labels.tolist())
        rows.append(row | milliseconds({"ours": functools.partial(separation, net, x)}, 5))
    return rows


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {"layers": layers, "graphs": graphs, "analyser": analyser, "emlp": emlp}
    run_parts("equivariant", parts, ("emlp", "jax") if "emlp" in sys.argv else ())
