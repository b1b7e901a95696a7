"""SVD-denoised search (Kannan, Shin and Woodruff, ICLR 2026, arXiv:2604.03831)."""

import warnings
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from thalweg._checks import check_choice, check_integer, check_number
from thalweg._estimators import VersionedEstimator, draw_seed
from thalweg._io.arrays import check_memory
from thalweg.errors import InputError
from thalweg.neighbors._diagnosis import Diagnosis, Posterior
from thalweg.neighbors._model import choose_subspace, encode, split
from thalweg.neighbors._rows import Rows
from thalweg.neighbors._search import Found, import_faiss, nearest, nearest_by_faiss, shortest
from thalweg.neighbors._spectrum import Spikes
from thalweg.neighbors._subspace import Frame, find_frame

_STORED_PROBES, _QUERY_PROBES = 500, 2000


class DenoisedNeighbors(ClassNamePrefixFeaturesOutMixin, TransformerMixin, VersionedEstimator):
    """Finds the nearest neighbours of the clean data, given noisy data.

    It estimates the noise level and the rank from the spectrum, and searches by Euclidean distance
    between ``g * V (x - mean)``, where ``V`` are the principal directions and ``g`` shrinks the
    weak ones. The noise must be independent and of equal variance in all columns.

    Args:
        n_neighbors: The number of neighbours to return by default.
        rank: The number of directions, or ``"auto"``.
        noise: The standard deviation of the noise in one cell, or ``"auto"``.
        method: ``"shrink"`` scales weak directions down, and ``"project"`` keeps or drops them.
            ``"split"`` is the paper's: each half of the rows is searched in the other's subspace.
        backend: ``"auto"`` is the built-in exact search; ``"faiss"`` is FAISS's flat search.
        batch_size: The maximum number of rows that are read at once.
        random_state: Seeds the split into halves, and the draws of :meth:`diagnose`.

    Attributes:
        rank_: The number of directions, or the number of columns if the raw data is searched.
        noise_: The noise's standard deviation; 0 where the raw data is searched.
        mean_: The mean of the fitted rows, of shape (d,).
        n_samples_fit_: The number of stored rows.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> clean = rng.normal(size=(500, 3)) @ rng.normal(size=(3, 64))
        >>> index = DenoisedNeighbors(2).fit(clean + rng.normal(0, 0.1, clean.shape))
        >>> index.rank_, round(index.noise_, 2), index.diagnose().regime
        (3, 0.1, 'recoverable')
        >>> index.kneighbors(clean[7:9], return_distance=False)[:, 0].tolist()
        [7, 8]
    """

    _FORMAT = 1

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        rank: int | str = "auto",
        noise: float | str = "auto",
        method: str = "shrink",
        backend: str = "auto",
        batch_size: int = 8192,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.rank = rank
        self.noise = noise
        self.method = method
        self.backend = backend
        self.batch_size = batch_size
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the subspace, and store the rows' coordinates in it.

        Args:
            X: (n, d): an array, a data frame, a memmap, or anything with a shape and row slices.
            y: Not used.

        Raises:
            ValueError: If an option is out of range, or ``X`` is sparse or not finite.
        """
        rank, noise = self._check_options()
        seed = draw_seed(self.random_state)
        rows = Rows(X, self.batch_size)
        frame, columns = find_frame(rows)
        shrink = self.method == "shrink"
        found = choose_subspace(rows, frame, columns, rank=rank, noise=noise, shrink=shrink)
        if found.warning:
            warnings.warn(found.warning, stacklevel=2)
        raw = found.directions is None
        codes = encode(
            rows, frame, _scaled_basis(found.directions, found.gains), found.precision(rows)
        )
        halved = self.method == "split" and not raw
        halves = split(rows, frame, len(found.gains), seed, codes.dtype) if halved else []
        # No attribute is set until here, so that a failed fit leaves the previous one intact.
        validate_data(self, X, skip_check_array=True)
        self.n_samples_fit_, self.n_features_in_ = rows.shape
        self.rank_, self.noise_, self.mean_ = len(found.gains), found.noise * frame.unit, frame.mean
        self._unit, self._directions, self._gains = frame.unit, found.directions, found.gains
        self._observed, self._aspect = found.observed, columns / max(rows.shape[0] - 1, 1)
        self._codes, self._halves, self._blank, self._seed = codes, halves, found.blank, seed
        return self

    @property
    def components_(self) -> np.ndarray:
        """The orthonormal directions, (rank_, d)."""
        return np.eye(self.rank_) if self._directions is None else self._directions

    def transform(self, X: Any) -> np.ndarray:
        """Return the denoised coordinates, (m, rank_), to feed any Euclidean index."""
        rows = self._rows(X)
        out = np.empty((rows.shape[0], self.rank_), rows.dtype)
        self._frame.project(rows, _scaled_basis(self._directions, self._gains), out)
        return np.multiply(out, self._unit, out=out)

    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """Return the distances and the indices of each query's neighbours, nearest first.

        Args:
            X: Queries of shape (m, d). None queries every stored row, and excludes the row itself.
            n_neighbors: The number of neighbours; by default the estimator's own.
            return_distance: False returns the indices alone.

        Raises:
            ValueError: If there are not that many neighbours, or ``X`` does not fit the data.
        """
        check_is_fitted(self)
        count = self._count(n_neighbors, leave_out=X is None)
        if X is None:
            distances, ids = self._search_stored(np.arange(self.n_samples_fit_), count)
        else:
            distances, ids = self._search_new(self._rows(X), count)
        return (distances, ids) if return_distance else ids

    def kneighbors_graph(
        self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> sparse.csr_matrix:
        """Return the neighbours as a sparse (m, n) matrix of ones, or of distances, by ``mode``."""
        check_choice("mode", mode, ("connectivity", "distance"))
        distances, ids = self.kneighbors(X, n_neighbors)
        values = distances.ravel() if mode == "distance" else np.ones(ids.size)
        starts = np.arange(0, ids.size + 1, ids.shape[1])
        return sparse.csr_matrix((values, ids.ravel(), starts), (len(ids), self.n_samples_fit_))

    def diagnose(self, X: Any = None) -> Diagnosis:
        """Return the ``expected_recall`` of the first answer, the ``noise_ratio`` and a ``regime``.

        It draws plausible clean data four times, and counts how often the answer is the nearest
        neighbour there. That is too low for queries that are near-copies of stored rows.

        Args:
            X: Queries, of which at most 2,000 are used. None uses 500 stored rows.
        """
        check_is_fitted(self)
        rows = None if X is None else self._rows(X)
        if self._observed is None:
            return Diagnosis.of(np.nan, np.nan)
        generator = np.random.default_rng(self._seed)
        if rows is None:
            own = np.sort(generator.permutation(self.n_samples_fit_)[:_STORED_PROBES])
            queries, answers = self._codes[own], self._search_stored(own, 1)[1]
        else:
            rows = rows.select(generator.permutation(rows.shape[0]) < _QUERY_PROBES)
            basis = _scaled_basis(self._directions, self._gains)
            queries = encode(rows, self._frame, basis, self._codes.dtype)
            own, answers = np.full(len(queries), -1), self._search_new(rows, 1)[1]
        spikes = Spikes.of(self._observed, self._aspect)
        posterior = Posterior(spikes, self._gains, self.noise_ / self._unit, generator)
        recall, ratio = posterior.agreement(self._codes, queries, own, answers[:, 0])
        return Diagnosis.of(0.0 if self._blank else recall, ratio)

    def _search_stored(self, own: np.ndarray, count: int) -> Found:
        """Search for some stored rows, given in ascending order."""
        spaces = [half["codes"] for half in self._halves] or [self._codes]
        everyone = len(own) == self.n_samples_fit_
        return self._search([codes if everyone else codes[own] for codes in spaces], count, own)

    def _search_new(self, rows: Rows, count: int) -> Found:
        bases: list[np.ndarray | None] = [half["basis"] for half in self._halves]
        bases = bases or [_scaled_basis(self._directions, self._gains)]
        queries = [encode(rows, self._frame, basis, self._codes.dtype) for basis in bases]
        return self._search(queries, count, np.full(rows.shape[0], -1))

    def _search(self, queries: list[np.ndarray], count: int, skip: np.ndarray) -> Found:
        """Return distances and indices, given the queries' codes in each searched space."""
        check_memory(16 * len(skip) * count, "The list of neighbours", "Ask for fewer at once.")
        search = nearest_by_faiss if self.backend == "faiss" else nearest
        if not self._halves:
            squares, ids = search(self._codes, queries[0], count, skip)
        else:
            parts = []
            for half, codes in zip(self._halves, queries, strict=True):
                members = half["members"]
                local = np.where(np.isin(skip, members), np.searchsorted(members, skip), -1)
                squares, ids = search(half["codes"][members], codes, count, local)
                parts.append((squares, members[ids]))
            squares, ids = map(np.hstack, zip(*parts, strict=True))
            squares, ids = shortest(squares, ids, count)
        return np.sqrt(squares) * self._unit, ids

    def _count(self, n_neighbors: int | None, *, leave_out: bool) -> int:
        count = self.n_neighbors if n_neighbors is None else n_neighbors
        check_integer("n_neighbors", count, least=1)
        if count > (most := self.n_samples_fit_ - leave_out):
            others = ", as each is left out of its own list" if leave_out else ""
            raise InputError(
                f"n_neighbors={count} is more than the {most} that {self.n_samples_fit_} stored "
                f"rows allow{others}."
            )
        return int(count)

    def _rows(self, X: Any) -> Rows:
        check_is_fitted(self)
        rows = Rows(X, self.batch_size)
        validate_data(self, X, reset=False, skip_check_array=True)
        return rows

    def _check_options(self) -> tuple[int | None, float | None]:
        """Return the rank and the noise, with None for "auto"."""
        check_integer("n_neighbors", self.n_neighbors, least=1)
        check_integer("batch_size", self.batch_size, least=1)
        check_choice("method", self.method, ("shrink", "project", "split"))
        check_choice("backend", self.backend, ("auto", "faiss"))
        if self.backend == "faiss":
            import_faiss()
        rank = noise = None
        if self.rank != "auto":
            check_integer('rank, unless "auto",', self.rank, least=1)
            rank = int(self.rank)
        if self.noise != "auto":
            check_number('noise, unless "auto",', self.noise)
            noise = float(self.noise)
        return rank, noise

    @property
    def _frame(self) -> Frame:
        return Frame(self.mean_, self._unit)

    @property
    def _n_features_out(self) -> int:
        return self.rank_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _scaled_basis(directions: np.ndarray | None, gains: np.ndarray) -> np.ndarray | None:
    return None if directions is None else gains[:, None] * directions
