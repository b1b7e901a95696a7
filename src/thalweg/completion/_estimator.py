"""Matrix completion by deep factorization (Shin and Yun, ICLR 2026, arXiv:2603.04703)."""

import numbers
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from thalweg._checks import check_choice, check_integer, check_number
from thalweg._estimators import VersionedEstimator, draw_seed
from thalweg._io.arrays import check_memory
from thalweg.completion._als import Problem
from thalweg.completion._categories import filled_frame, frame_categories, frame_values
from thalweg.completion._descent import check_factors, descend, draw_factors, extended
from thalweg.completion._entries import Entries, as_matrix, centre_and_scale, observed
from thalweg.completion._model import NEGLIGIBLE, Model, Solution
from thalweg.completion._path import fit_als
from thalweg.completion._table import Coding, TableModel, fit_table, is_table
from thalweg.errors import InputError

_MAX_RANK, _MAX_ITER = 30, {"als": 200, "gd": 20_000}
_BLOCK = 2**22


class DeepMatrixImputer(OneToOneFeatureMixin, TransformerMixin, VersionedEstimator):
    """Fills the gaps of a matrix with a product of ``depth`` factors.

    The default solver minimises ``1/2 sum_observed (W_ij - x_ij)^2 + alpha L/2 sum_k s_k^(2/L)``
    over the singular values ``s_k`` of ``W``, which is weight decay on L factors. Depth 2 is the
    nuclear norm. Depth 3 shrinks large values less and small ones more, and so finds the rank.

    In a table, each column is standardised and each category becomes an indicator. What the
    product misses in a column is then corrected by a kernel regression on the other columns.

    Args:
        depth: L, at least 2.
        layout: ``"matrix"`` if all entries share a unit, and ``"table"`` if each column has its
            own. ``"auto"`` sees a table in dense data that has categories, a few long columns, or
            columns of very unlike ranges.
        solver: ``"als"``; or ``"gd"``, the paper's gradient descent, which has no decay and no
            offsets, and works on the dense matrix.
        alpha: For ``"als"``, the decay. ``"auto"`` chooses it on a tenth of the entries.
        max_rank: None is 30 for ``"als"``, and the matrix's shorter side for ``"gd"``.
        fit_intercept: For ``"als"`` on a matrix, whether to add a mean, and an offset for each row
            and column.
        init: For ``"gd"``, the size of the start relative to the entries, or a list of factors.
        step: For ``"gd"``, the longest step, as a share of the factors' norm.
        max_iter: None is 200 sweeps of the last fit for ``"als"``, and 20,000 steps for ``"gd"``.
        tol: For ``"als"``, on the objective's relative change; for ``"gd"``, on the residual.
        warm_start: Start a matrix from the last fit. Rows and columns may have been appended.
        random_state: Decides the held-out entries and the start.

    Attributes:
        layout_: ``"matrix"`` or ``"table"``. For a table, ``W`` holds the standardised columns.
        singular_values_: Of ``W`` without the offsets, descending. For ``"gd"``, all of them.
        rank_: How many of them exceed 1e-4 of the largest.
        alpha_: The decay that was used.
        n_iter_: The sweeps of the last fit, or the steps.
        factors_: For ``"gd"``, the factors from left to right.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> whole = rng.normal(size=(60, 2)) @ rng.normal(size=(2, 40))
        >>> imputer = DeepMatrixImputer()
        >>> filled = imputer.fit_transform(np.where(rng.random(whole.shape) < 0.5, whole, np.nan))
        >>> imputer.rank_, bool(np.abs(filled - whole).max() < 0.01)
        (2, True)
    """

    _FORMAT = 2

    def __init__(
        self,
        depth: int = 3,
        *,
        layout: str = "auto",
        solver: str = "als",
        alpha: float | str = "auto",
        max_rank: int | None = None,
        fit_intercept: bool = True,
        init: float | Sequence[Any] = 1e-3,
        step: float = 0.02,
        max_iter: int | None = None,
        tol: float = 1e-4,
        warm_start: bool = False,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.depth = depth
        self.layout = layout
        self.solver = solver
        self.alpha = alpha
        self.max_rank = max_rank
        self.fit_intercept = fit_intercept
        self.init = init
        self.step = step
        self.max_iter = max_iter
        self.tol = tol
        self.warm_start = warm_start
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the observed entries.

        Args:
            X: (n, m), with NaN in the gaps; or a sparse matrix, whose stored entries are the
                observed ones, zeros too; or a pandas frame, whose columns may hold categories.
            y: Not used.

        Raises:
            ValueError: If an option is out of range, or an entry is infinite or stored twice.
        """
        return self._fit(X, lambda done: None)

    def _fit(
        self, X: Any, on_stage: Callable[[float], None], levels: np.ndarray | None = None
    ) -> Self:
        self._check_options()
        if categories := frame_categories(X):
            levels = np.array([len(known or ()) for known in categories])
        matrix = frame_values(X, categories) if categories else as_matrix(X)
        entries = observed(matrix)
        if not len(entries):
            raise InputError("X has no observed entry, so there is nothing to fill it from.")
        if warm := self.warm_start and hasattr(self, "rank_"):
            self._check_warm(X, entries.shape)
        warm = warm and self.layout_ == "matrix"
        levels = np.zeros(entries.shape[1], int) if levels is None else levels
        generator = np.random.default_rng(draw_seed(self.random_state))
        als, most = self.solver == "als", self.max_iter or _MAX_ITER[self.solver]
        table, factors = None, None
        if self._is_table(matrix, bool(categories) or bool(levels.any()), warm):
            mean, scale = 0.0, 1.0
            table, found = self._fit_table(matrix, levels, most, generator, on_stage)
        else:
            mean, scale = centre_and_scale(entries.values, centre=als and self.fit_intercept)
            entries = entries.standardised(mean, scale)
            if als:
                found = self._als(entries, mean, scale, warm, most, generator, on_stage)
            else:
                factors, found = self._descend(entries, scale, warm, most, generator)
        # Nothing is kept until here, so that a fit that fails leaves the last one whole.
        validate_data(self, X, skip_check_array=True)
        self._table, self._categories = table and table.state(), categories
        self.layout_: str = "table" if table else "matrix"
        self._keep(found, factors, mean, scale)
        self._warn(found, (len(found.model.left), len(found.model.right)), most)
        return self

    def transform(self, X: Any) -> Any:
        """Return any rows, old or new, with their gaps filled and the rest unchanged.

        Each row is fitted on its own to the columns' factor, so the result is dense. It is an
        array, or a data frame if the imputer was fitted on one that holds more than numbers.
        Columns of ids, free text or dates pass through, with their gaps.
        """
        check_is_fitted(self)
        if self._categories:
            validate_data(self, X, reset=False, skip_check_array=True)
            filled = self._fill(frame_values(X, self._categories))
            return filled_frame(X, filled, self._categories)
        matrix = as_matrix(X)
        validate_data(self, X, reset=False, skip_check_array=True)
        return self._fill(matrix)

    def _fill(self, matrix: Any) -> np.ndarray:
        entries, dtype = observed(matrix), np.float32 if matrix.dtype == np.float32 else np.float64
        if sparse.issparse(matrix):
            size = matrix.shape[0] * matrix.shape[1] * np.dtype(dtype).itemsize
            check_memory(size, "The filled matrix", "Use predict_entries, or pass fewer rows.")
        if self._table:
            table = TableModel.from_state(self._table)
            return table.fill(entries.dense(), Model(**self._model), self._ridges).astype(dtype)
        standardised = entries.standardised(self._mean, self._scale)
        model, _ = Model(**self._model).with_rows_solved(standardised, *self._ridges)
        filled, step = np.empty(matrix.shape, dtype), max(1, _BLOCK // matrix.shape[1])
        for start in range(0, len(filled), step):
            rows = slice(start, start + step)
            offsets = model.row_offsets[rows, None] + model.column_offsets
            filled[rows] = (model.left[rows] @ model.right.T + offsets) * self._scale + self._mean
        filled[entries.rows, entries.columns] = entries.values
        return filled

    def predict_entries(self, rows: Any, cols: Any) -> np.ndarray:
        """Return the fitted matrix at two index arrays, which broadcast, without forming it.

        For a table that is the low-rank part alone, without the corrections of ``transform``.

        Raises:
            ValueError: If an index is not a whole number within the fitted matrix, or names a
                column that does not hold numbers.
        """
        check_is_fitted(self)
        model = Model(**self._model)
        rows, cols = (
            _indices("rows", rows, len(model.left)),
            _indices("cols", cols, self.n_features_in_),
        )
        try:
            rows, cols = np.broadcast_arrays(rows, cols)
        except ValueError:
            shapes = f"{rows.shape} and {cols.shape}"
            raise InputError(f"rows and cols must have the same shape, got {shapes}.") from None
        cols, scale, mean = cols.flatten(), self._scale, self._mean
        if self._table:
            if self._categories and any(self._categories[at] is not None for at in set(cols)):
                raise InputError("cols names a column that does not hold numbers. Use transform.")
            coding = Coding(**self._table["coding"])
            cols = np.searchsorted(coding.owners, cols)
            scale, mean = coding.units[cols], coding.means[cols]
        return (model.at(rows.flatten(), cols) * scale + mean).reshape(rows.shape)

    def _is_table(self, matrix: Any, categorical: bool, warm: bool) -> bool:
        possible = self.layout != "matrix" and self.solver == "als" and not sparse.issparse(matrix)
        if not possible and (categorical or self.layout == "table"):
            raise InputError(
                'Categories and layout="table" need solver="als" and no sparse data, and cannot be '
                'fitted with layout="matrix".'
            )
        return possible and (
            categorical or self.layout == "table" or (not warm and is_table(matrix))
        )

    def _fit_table(
        self,
        values: np.ndarray,
        levels: np.ndarray,
        most: int,
        generator: np.random.Generator,
        on_stage: Callable[[float], None],
    ) -> tuple[TableModel, Solution]:
        def solve(entries: Entries, cells: np.ndarray) -> Solution:
            rank = min(self.max_rank or _MAX_RANK, *entries.shape)
            problem = Problem(entries, self.depth, False, rank, generator, cells)
            alpha = None if self.alpha == "auto" else float(self.alpha)
            return fit_als(
                problem, alpha=alpha, warm=None, tol=self.tol, max_iter=most, on_stage=on_stage
            )

        return fit_table(values, levels, solve, generator)

    def _als(
        self,
        entries: Entries,
        mean: float,
        scale: float,
        warm: bool,
        most: int,
        generator: np.random.Generator,
        on_stage: Callable[[float], None],
    ) -> Solution:
        rank = min(self.max_rank or _MAX_RANK, *entries.shape)
        problem = Problem(entries, self.depth, bool(self.fit_intercept), rank, generator)
        # The loss scales with the square of the entries, and the penalty with their power 2/L.
        power, start = 2 - 2 / self.depth, None
        alpha = None if self.alpha == "auto" else float(self.alpha) / scale**power
        if warm:
            old, ratio = Model(**self._model).padded(entries.shape), self._scale / scale
            shifted = old.column_offsets * ratio + (self._mean - mean) / scale
            model = Model(old.left * ratio, old.right, old.row_offsets * ratio, shifted)
            kept = model if self.fit_intercept else Model.of(model.left, model.right)
            start = (kept, self._alpha * ratio**power)
        return fit_als(
            problem, alpha=alpha, warm=start, tol=self.tol, max_iter=most, on_stage=on_stage
        )

    def _descend(
        self, entries: Entries, scale: float, warm: bool, most: int, generator: np.random.Generator
    ) -> tuple[list[np.ndarray], Solution]:
        unit, drawn = scale ** (1 / self.depth), isinstance(self.init, numbers.Real)
        size = float(self.init) if drawn else 1e-3  # type: ignore[arg-type]
        if warm:
            fresh = draw_factors(entries.shape, self.depth, len(self.factors_[1]), size, generator)
            factors = extended([factor / unit for factor in self.factors_], fresh)
        elif drawn:
            width = self.max_rank or min(entries.shape)
            factors = draw_factors(entries.shape, self.depth, width, size, generator)
        else:
            factors = [factor / unit for factor in check_factors("init", self.init, entries.shape)]
            if len(factors) != self.depth:
                raise InputError(f"init has {len(factors)} factors, but depth={self.depth}.")
        factors, found = descend(entries, factors, step=self.step, tol=self.tol, max_iter=most)
        return [factor * unit for factor in factors], found

    def _keep(
        self, found: Solution, factors: list[np.ndarray] | None, mean: float, scale: float
    ) -> None:
        values = found.singular_values
        self._model = {name: np.array(part, order="C") for name, part in vars(found.model).items()}
        self._ridges, self._alpha = (found.ridge, found.offset_ridge), found.alpha
        self._mean: Any = mean
        self._scale: Any = scale
        self.singular_values_, self.n_iter_ = values * scale, found.steps
        self.rank_ = int((values > NEGLIGIBLE * values.max(initial=0)).sum())
        with np.errstate(over="ignore"):
            self.alpha_ = float(found.alpha * np.float64(scale) ** (2 - 2 / self.depth))
        if factors is None:
            self.__dict__.pop("factors_", None)
            self.alpha_ = self.alpha_ if self.alpha == "auto" else float(self.alpha)
        else:
            self.factors_ = factors

    def _warn(self, found: Solution, shape: tuple[int, int], most: int) -> None:
        limit = self.max_rank or (_MAX_RANK if self.solver == "als" else min(shape))
        if self.rank_ == limit < min(shape):
            message = f"The rank reached max_rank={limit}. A higher one may fit better."
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
        if not found.converged:
            cause = f"max_iter={most} was reached" if found.steps == most else "The descent stalled"
            message = f"{cause} before tol={self.tol:g} was met."
            warnings.warn(message, ConvergenceWarning, stacklevel=4)

    def _check_warm(self, X: Any, shape: tuple[int, int]) -> None:
        fix = "Set warm_start=False to start afresh."
        old = (len(self._model["left"]), self.n_features_in_)
        if shape[0] < old[0] or shape[1] < old[1]:
            raise InputError(f"warm_start needs at least the shape {old}, got {shape}. {fix}")
        names = list(getattr(self, "feature_names_in_", []))
        if hasattr(X, "columns") and list(X.columns)[: len(names)] != names:
            raise InputError(f"warm_start needs the old columns first, in their order. {fix}")
        if len(getattr(self, "factors_", [])) != (self.depth if self.solver == "gd" else 0):
            raise InputError(f'warm_start cannot change the solver, or the depth of "gd". {fix}')
        if self.solver == "gd" and self.depth == 2:
            warnings.warn(
                'At depth 2, a warm start of solver="gd" loses plasticity: it keeps the high rank '
                'of the last fit. Use depth 3, solver="als" or a fresh start.',
                stacklevel=4,
            )

    def _check_options(self) -> None:
        check_integer("depth", self.depth, least=2)
        check_choice("layout", self.layout, ("auto", "matrix", "table"))
        check_choice("solver", self.solver, _MAX_ITER)
        check_number("step", self.step, positive=True)
        check_number("tol", self.tol)
        if self.alpha != "auto":
            check_number('alpha, unless "auto",', self.alpha)
        if not isinstance(self.init, list | tuple | np.ndarray):
            check_number("init, unless a list of factors,", self.init, positive=True)
        elif self.solver != "gd":
            raise InputError('A list of factors as init needs solver="gd".')
        for name in ("max_rank", "max_iter"):
            if getattr(self, name) is not None:
                check_integer(f"{name}, unless None,", getattr(self, name), least=1)
        for name in ("fit_intercept", "warm_start"):
            if not isinstance(value := getattr(self, name), bool | np.bool_):
                raise InputError(f"{name} must be True or False, got {value!r}.")

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("version") == 1:
            fitted = {"layout_": "matrix", "_table": None, "_categories": None}
            state = state | {"layout": "auto"} | (fitted if "rank_" in state else {})
        super().__setstate__(state)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan, tags.input_tags.sparse = True, self.layout != "table"
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _indices(name: str, given: Any, size: int) -> np.ndarray:
    indices = np.asarray(given)
    if indices.size and indices.dtype.kind not in "iu":
        raise InputError(f"{name} must be whole numbers, got {indices.dtype}.")
    # -1 is what pandas gives for a label that it does not know, so it must not wrap around.
    if (outside := indices[(indices < 0) | (indices >= size)]).size:
        raise InputError(
            f"{name} must lie from 0 to {size - 1}, got {outside[0]}. For new rows, use transform."
        )
    return indices.astype(np.int64)
