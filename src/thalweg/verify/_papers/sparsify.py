"""Nearly Space-Optimal Graph and Hypergraph Sparsification in Insertion-Only Data Streams.

scikit-learn's digits, as a complete similarity graph, stream through the sparsifier and through
merge-and-reduce without the online filter. All store at most four budgets. For that memory the
strongest tree has one level, so each baseline merges into one store and halves it when it is full.
"""

import functools
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.spatial.distance import pdist
from sklearn.datasets import load_digits

from thalweg._io import Source
from thalweg._report import Block, Grid, Paragraph
from thalweg.compare import Arm, compare
from thalweg.compare.internal import View
from thalweg.sparsify import (
    GraphSparsifier,
    HypergraphSparsifier,
    MinCutSketch,
    OnlineSampler,
    spectral_error,
)
from thalweg.sparsify.internal import (
    NODE,
    PAIRS,
    Edges,
    coins,
    leverages,
    make_key,
    make_sketch,
    match_degrees,
    reduce_to,
    solve_rate,
)
from thalweg.verify._adaptive_stream import react_to_hypergraph
from thalweg.verify._paper import Claim, Evidence, NotTestedError, Paper, find_data

OURS, PLAIN, TUNED = "GraphSparsifier", "plain tree", "tuned tree"
EPSILON, PER_NODE, HOLD = 0.5, 16, 0.15
CUT_EPSILONS = (0.2, 0.1, 0.05)


@dataclass(frozen=True)
class _Scale:
    digits: int
    seeds: int
    rounds: int


QUICK, FULL = _Scale(1797, 2, 30), _Scale(1797, 8, 60)


@dataclass(frozen=True)
class Stream:
    """A graph's edges in the order of their arrival."""

    n: int
    pairs: np.ndarray
    weights: np.ndarray

    def __getitem__(self, chosen: Any) -> "Stream":
        return Stream(self.n, self.pairs[chosen], self.weights[chosen])

    def edges(self) -> Edges:
        """Return them as the baselines take them."""
        return Edges.exact(PAIRS, self.pairs.astype(NODE, order="C"), self.weights)

    def adjacency(self) -> sparse.csr_array:
        """Return their sum."""
        return self.edges().adjacency(self.n)


def digits_graph(count: int = 1797) -> Stream:
    """Return the complete graph with ``w = exp(-d² / (0.1 median d²))``, sorted by node."""
    squares = pdist(load_digits().data[:count], "sqeuclidean")
    pairs = np.column_stack(np.triu_indices(count, 1))
    return Stream(count, pairs, np.exp(-squares / (0.1 * np.median(squares))))


def _pencil(graph: sparse.csr_array) -> Callable[[sparse.csr_array], np.ndarray]:
    """Return the function from H to the dense, symmetric form of ``L_G⁺ L_H``, node 0 grounded."""
    factor = linalg.cholesky(sparse.csgraph.laplacian(graph).toarray()[1:, 1:])
    white = linalg.solve_triangular(factor, np.eye(len(factor)))
    return lambda other: white.T @ (sparse.csgraph.laplacian(other).tocsr()[1:, 1:] @ white)


def _dense_error(graph: sparse.csr_array) -> Callable[[sparse.csr_array], float]:
    pencil = _pencil(graph)
    return lambda other: float(np.abs(linalg.eigvalsh(pencil(other)) - 1).max())


def _tree(stream: Stream, seed: int, *, tuned: bool) -> sparse.csr_array:
    """Merge and reduce: by independent coins, or by our pivotal draw and degree matching."""

    def reduce(edges: Edges, count: int, key: np.uint64) -> Edges:
        if len(edges) <= count:
            return edges
        if tuned:
            return reduce_to(edges, stream.n, count, key)[0]
        scores = np.minimum(leverages(make_sketch(edges, stream.n, key), edges), 1)
        chances = np.minimum(solve_rate(scores, count) * scores, 1)
        return edges.survivors(np.flatnonzero(coins(make_key(key), len(edges)) < chances), chances)

    budget, edges, store, done = PER_NODE * stream.n, stream.edges(), Edges.empty(hyper=False), 0
    while done < len(edges):
        store = reduce(store, 2 * budget, make_key(seed, done))
        arrived = edges.part(done, done + 4 * budget - len(store))
        store, done = Edges.joined([store, arrived]), done + len(arrived)
    store = reduce(store, budget, make_key(seed, done))
    return (match_degrees(store, edges.degrees(stream.n)) if tuned else store).adjacency(stream.n)


def _online(stream: Stream, seed: int, oversample: float) -> Stream:
    sampler = OnlineSampler(stream.n, oversample=oversample, seed=seed)
    weights = sampler.update(stream.pairs, stream.weights)
    return Stream(stream.n, stream.pairs, weights)[weights > 0]


def _uniform(stream: Stream, seed: int) -> sparse.csr_array:
    chance = min(1, PER_NODE * stream.n / len(stream.weights))
    return stream[coins(make_key(seed), len(stream.weights)) < chance].adjacency() / chance


def _ours(stream: Stream, seed: int, window: int | None = None) -> GraphSparsifier:
    sparsifier = GraphSparsifier(stream.n, epsilon=EPSILON, window=window, seed=seed)
    return sparsifier.update(stream.pairs, stream.weights)


METHODS: dict[str, Callable[[Stream, int], sparse.csr_array]] = {
    OURS: lambda stream, seed: _ours(stream, seed).result(),
    TUNED: functools.partial(_tree, tuned=True),
    PLAIN: functools.partial(_tree, tuned=False),
    "online, then plain tree": lambda s, seed: _tree(_online(s, seed, 48), seed, tuned=False),
    "uniform": _uniform,
}


def _hypergraph() -> tuple[str, float, float]:
    """Return the data's name, and the errors of the sparsifier and of uniform sampling."""
    generator = np.random.default_rng(0)
    if (path := find_data("tags-math/tags-math.hgr.gz")) is None:
        name, n, popularity = "random sets of Zipf nodes", 200, 1 / np.arange(1, 201)
        rows = generator.choice(n, (50_000, 4), p=popularity / popularity.sum()).tolist()
    else:
        name, n, lines = "tags-math", 1629, itertools.islice(Source(path).lines(), 1, None)
        rows = [[int(node) - 1 for node in line.split()] for line in lines]
    incidence, weights = HypergraphSparsifier(n, budget=2**40).update(rows).result()
    ours = HypergraphSparsifier(n, epsilon=EPSILON).update(rows).result()
    chosen, chance = (
        generator.permutation(len(weights))[: PER_NODE * n],
        PER_NODE * n / len(weights),
    )
    uniform = incidence[chosen], weights[chosen] / chance
    return name, *(spectral_error((incidence, weights), each) for each in (ours, uniform))  # type: ignore[return-value]


def _feedback(n: int, rounds: int) -> tuple[float, float]:
    """Add edges along each result's worst eigenvector. Return the errors, fed so and fed blind."""
    generator, size = np.random.default_rng(0), 25 * n
    sparsifier, pairs = GraphSparsifier(n, epsilon=EPSILON), np.empty((0, 2), int)
    wanted = np.ones(n)
    for _ in range(rounds):
        new = generator.choice(n, (size, 2), p=wanted / wanted.sum())
        pairs = np.concatenate([pairs, new[new[:, 0] != new[:, 1]]])
        stream, result = Stream(n, pairs, np.ones(len(pairs))), sparsifier.update(new).result()
        own, near = (
            sparse.csgraph.laplacian(a).toarray()[1:, 1:] for a in (stream.adjacency(), result)
        )
        values, vectors = linalg.eigh(near, own)
        x = np.append(0, vectors[:, np.abs(values - 1).argmax()])
        wanted = (x - x.mean()) ** 2 + x.var() / 10
    error = _dense_error(stream.adjacency())
    return error(result), error(_ours(stream, 1).result())


def _thin_cuts(n: int, seeds: int) -> list[dict[str, float]]:
    """Return the worst error of a cut between two dense halves, by the sketch and without it."""
    generator, pairs = np.random.default_rng(0), np.column_stack(np.triu_indices(n, 1))
    across = (pairs[:, 0] < n // 2) != (pairs[:, 1] < n // 2)
    # The cut has half of the edges, and weighs half as much as a node.
    weights = generator.uniform(0.5, 1.5, len(pairs)) * np.where(across, 1 / n, 1)
    stream, least = Stream(n, pairs, weights)[generator.permutation(len(pairs))], weights @ across
    rows = []
    for epsilon in CUT_EPSILONS:
        errors, stored = [], 0
        for seed in range(seeds):
            sketch = MinCutSketch(n, epsilon=epsilon, seed=seed)
            plain = GraphSparsifier(n, budget=round(2 * n / epsilon), seed=seed)
            values = [
                one.update(stream.pairs, stream.weights).min_cut()[0] for one in (sketch, plain)
            ]
            errors.append(np.abs(np.array(values) / least - 1))
            stored = max(stored, sketch.n_stored)
        ours, other = np.max(errors, axis=0).tolist()
        rows.append({"epsilon": epsilon, "stored": stored / n, "error": ours, "plain": other})
    return rows


def _other_parts(stream: Stream, error: Callable[..., float], scale: _Scale) -> dict[str, Any]:
    """Return each part's error, and a line about it."""
    name, hyper, uniform = _hypergraph()
    length = len(stream.weights) // 3
    window, online = _ours(stream, 0, length), _online(stream, 0, 16)
    exact = (
        GraphSparsifier(stream.n, budget=2**40).update(stream.pairs, stream.weights).min_cut()[0]
    )
    value, side = _ours(stream, 0).min_cut()
    true = float(stream.weights[side[stream.pairs[:, 0]] != side[stream.pairs[:, 1]]].sum())
    fed, blind = _feedback(min(400, stream.n), scale.rounds)
    worst, released = react_to_hypergraph(scale.rounds, EPSILON, HOLD)
    parts = {
        "hypergraph": (hyper, f"on {name}, as far as ascent finds; uniform sampling {uniform:.3g}"),
        "window": (
            _dense_error(stream[-length:].adjacency())(window.result()),
            f"for the last {length:,} edges, with {window.n_stored:,} stored",
        ),
        "online": (error(online.adjacency()), f"with {len(online.weights):,} edges kept"),
        "min cut": (
            max(abs(value / exact - 1), true / exact - 1),
            f"{value:.4g} for a cut that weighs {true:.4g}; the least is {exact:.4g}",
        ),
        "feedback": (fed, f"after {scale.rounds} rounds; the same graph fed blind {blind:.3g}"),
        "hypergraph feedback": (
            worst,
            f"at the worst of {scale.rounds} rounds, in which {released} results were released",
        ),
    }
    return {part: {"error": found, "remark": remark} for part, (found, remark) in parts.items()}


def _experiment(full: bool) -> Evidence:
    scale = FULL if full else QUICK
    ordered = digits_graph(scale.digits)
    shuffled = ordered[np.random.default_rng(0).permutation(len(ordered.weights))]
    error = _dense_error(ordered.adjacency())

    def run(method: Any, stream: Stream, _: Any, seed: int) -> dict[str, float]:
        started = time.perf_counter()
        result = method(stream, seed)
        seconds, found = time.perf_counter() - started, error(result)
        return {"validation": found, "test": found, "seconds": seconds}

    # These come first, so that no arm is timed while kernels load.
    figures: dict[str, Any] = {"parts": _other_parts(shuffled, error, scale), "races": {}}
    figures["thin cuts"] = _thin_cuts(min(1000, scale.digits), 2 * scale.seeds)
    blocks: list[Block] = []
    for order, stream in (("sorted", ordered), ("shuffled", shuffled)):
        arms = {name: Arm(functools.partial(run, way, stream)) for name, way in METHODS.items()}
        race = compare(arms, baseline=OURS, direction="min", seeds=scale.seeds)
        seconds = {"seconds": lambda arm: f"{arm.means['seconds']:.2f}"}
        view, figures["races"][order] = (
            View(race, arm="method", score="error", extra=seconds),
            race.to_dict(),
        )
        blocks += [Paragraph(f"The {order} stream. {view.method()}"), view.table()]
    rows = [(name, f"{p['error']:.3g}", p["remark"]) for name, p in figures["parts"].items()]
    described = (
        f"The digits as a graph of {ordered.n:,} nodes and all {len(ordered.weights):,} edges, "
        f"cut to {PER_NODE} edges a node, with {scale.seeds} seeds; errors by dense eigenvalues. "
        "The trees are our own. The paper's results are bounds, which no run can prove or refute."
    )
    return Evidence(described, figures, [*blocks, Grid(("part", "error", ""), rows)])


def _against(figures: dict[str, Any], peer: str, value: str) -> dict[str, tuple[float, float]]:
    """Return our mean and a peer's, for each order of the stream."""
    found = {}
    for order, race in figures["races"].items():
        if (arm := race["arms"][peer])["verdict"] == "failed":
            raise NotTestedError(f"The {peer} failed: {arm['failures'][0]['error']}")
        found[order] = race["arms"][OURS]["means"][value], arm["means"][value]
    return found


def _listed(pairs: dict[str, tuple[float, float]]) -> str:
    return ", ".join(f"{a:.2f} against {b:.2f} ({order})" for order, (a, b) in pairs.items())


def _beats_plain(figures: dict[str, Any]) -> tuple[bool, str]:
    errors = _against(figures, PLAIN, "test")
    return all(a <= 0.7 * b for a, b in errors.values()), f"Error {_listed(errors)}."


def _sooner_than_tuned(figures: dict[str, Any]) -> tuple[bool, str]:
    errors, times = (_against(figures, TUNED, value) for value in ("test", "seconds"))
    holds = all(a <= 1.1 * b for a, b in errors.values()) and all(
        3 * a <= b for a, b in times.values()
    )
    return holds, f"Error {_listed(errors)}; seconds {_listed(times)}."


def _beats_tuned(figures: dict[str, Any]) -> tuple[bool, str]:
    _against(figures, TUNED, "test")
    spans = {order: race["arms"][TUNED]["interval"] for order, race in figures["races"].items()}
    listed = ", ".join(
        f"{low:+.2f} to {high:+.2f} ({order})" for order, (low, high) in spans.items()
    )
    return all(
        low > 0 for low, _ in spans.values()
    ), f"The tuned tree's error minus ours: {listed}."


def _space(figures: dict[str, Any]) -> tuple[bool, str]:
    raise NotTestedError("A factor of log n cannot be seen at any size that one machine holds.")


def _cut_in_linear_space(figures: dict[str, Any]) -> tuple[bool, str]:
    rows = figures["thin cuts"]
    listed = {
        name: ", ".join(f"{row[name]:{form}}" for row in rows)
        for name, form in {"epsilon": "g", "stored": ".0f", "error": ".3f", "plain": ".3f"}.items()
    }
    return all(
        row["error"] <= row["epsilon"] and row["stored"] * row["epsilon"] <= 8 for row in rows
    ), (
        f"At ε = {listed['epsilon']} it stores {listed['stored']} edges a node, and a planted cut "
        f"is at most {listed['error']} off; in a sparsifier of that capacity, {listed['plain']}."
    )


def _part(name: str, sentence: str, paper: str) -> Claim:
    def judge(figures: dict[str, Any]) -> tuple[bool, str]:
        part = figures["parts"][name]
        return part["error"] <= EPSILON, f"Error {part['error']:.3g}, {part['remark']}."

    return Claim(sentence, paper, f"In one run, the error is at most {EPSILON}.", judge)


_BOUND = "A bound; we have no experimental figure."
PAPER = Paper(
    authors="Cohen-Addad, Woodruff, Xie and Zhou, ICLR 2026",
    link="https://arxiv.org/abs/2510.18180",
    experiment=_experiment,
    claims=[
        Claim(
            "At equal memory, online sampling in front of merge-and-reduce beats a plain tree.",
            _BOUND,
            "The mean error is at most 0.7 times the plain tree's, sorted and shuffled.",
            _beats_plain,
        ),
        Claim(
            "It reaches the error of a tuned tree sooner.",
            _BOUND,
            "At most 1.1 times its mean error in a third of its time, sorted and shuffled.",
            _sooner_than_tuned,
        ),
        Claim(
            "It is also more accurate than a tuned tree.",
            _BOUND,
            "The 95% interval of the gap in error excludes 0, sorted and shuffled.",
            _beats_tuned,
        ),
        Claim(
            "It needs nearly the least space possible.",
            "(n/ε²) log n · poly(log log n) bits for a graph.",
            "None: this is an asymptotic bound.",
            _space,
        ),
        _part(
            "hypergraph",
            "It sparsifies hypergraphs.",
            "(rn/ε²) log² n log r · poly(log log m) bits.",
        ),
        _part("window", "It sparsifies a sliding window.", _BOUND),
        _part("online", "It sparsifies with decisions that are final.", _BOUND),
        _part("min cut", "It finds a near-minimum cut.", _BOUND),
        _part("feedback", "It withstands a stream that reacts to its results.", _BOUND),
        _part(
            "hypergraph feedback", "So it does on a hypergraph, with results that are held.", _BOUND
        ),
        Claim(
            "A minimum cut needs space of order n/ε only.",
            _BOUND,
            "On every seed the error is at most ε, with at most 8n/ε edges stored.",
            _cut_in_linear_space,
        ),
    ],
)
