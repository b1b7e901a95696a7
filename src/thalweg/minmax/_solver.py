"""Reshuffling with Richardson-Romberg extrapolation (Emmanouilidis et al., arXiv:2604.10373)."""

import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from thalweg._checks import check_choice, check_integer, check_number, check_version
from thalweg.errors import InputError
from thalweg.minmax._blocks import BLOCKS, History, drifts, half_width
from thalweg.minmax._game import Game, Loss, Operator
from thalweg.minmax._random import forked_rng, reseed

VERSION = 2
# The chains have diverged from each other if the operator's norm at their extrapolation, and its
# deviation from affine between them, are both this many times its norm at the first chain.
_DIVERGENCE_FACTOR = 3
_DIVERGED = (
    "The chains have diverged from each other, so they cannot be extrapolated: the problem has "
    "several roots, or the largest step size is unstable. Lower lr, or start from the first "
    "chain's result."
)
_WEIGHTS = {1: (1.0,), 2: (2.0, -1.0), 3: (3.0, -3.0, 1.0)}


@dataclass(frozen=True)
class _Settings:
    n: int
    lr: float
    batch_size: int
    levels: int
    order: str
    burn_in: int | str
    noise: float


@dataclass(frozen=True)
class _Progress:
    """The state that an epoch changes. It is replaced whole, so a failed epoch changes nothing.

    With a given burn-in, ``totals`` sums the chains after it, and ``history`` has their
    extrapolation. With an automatic one, ``history`` has all chains from the start.
    """

    epoch: int
    chains: Tensor
    totals: Tensor
    history: History
    generator: Tensor


@dataclass(frozen=True)
class _Average:
    """The epochs after the burn-in: their number, each chain's mean, and extrapolated blocks."""

    epochs: int
    means: Tensor
    blocks: Tensor | None


def extrapolate(points: Tensor) -> Tensor:
    """Return the polynomial's value at step 0, through the points of steps 1, 2, ... times lr."""
    return points.new_tensor(_WEIGHTS[points.shape[-2]]) @ points


class ReshuffleRomberg:
    """Finds a root of ``mean_i F_i(x)`` with constant step sizes, and cancels their bias.

    Chain j takes the steps ``x -= j * lr * mean_{i in batch} F_i(x)``. All chains see the same
    order, drawn anew each epoch. The estimate weighs the means of their epochs' end points by
    (1), (2, -1) or (3, -3, 1), which leaves a bias of the order of ``lr ** levels``. F must be
    smooth and strongly monotone; for ``min_u max_v f`` it is ``(grad_u f, -grad_v f)``.

    Args:
        operator: Given all chains, (levels, d), and a batch's sample indices, it returns the
            batch's mean of F for each chain, in the same shape.
        x0: The starting point, (d,), in float32 or float64. It is not modified.
        n: The number of samples.
        lr: The learning rate of the first chain. Chain j uses ``j * lr``.
        batch_size: The number of samples per step. An epoch's short last batch gets a
            proportionally smaller weight.
        levels: The number of chains: 1, 2 or 3.
        order: ``"reshuffle"``, or for comparison ``"iid"``, which draws with replacement.
        burn_in: The number of initial epochs that are not averaged. ``"auto"`` detects where the
            chains become stationary, anew for each result.
        noise: The paper's smoothing noise, which only its proof needs.
        seed: The seed of the order, the noise, and torch's random numbers inside the operator.

    Raises:
        ValueError: If an option is out of range.

    Example:
        >>> slopes, shifts = torch.tensor([[1.0, 3.0], [1.0, -1.0]], dtype=torch.float64)
        >>> def operator(x, idx):  # its mean over both samples has the root 0
        ...     return slopes[idx].mean() * x + shifts[idx].mean()
        >>> x0 = torch.ones(1, dtype=torch.float64)
        >>> solver = ReshuffleRomberg(operator, x0, 2, lr=0.05).run(500)
        >>> low, high = solver.interval()
        >>> bool(low < 0 < high), bool(solver.estimate().abs() < 0.002)
        (True, True)
    """

    def __init__(
        self,
        operator: Operator,
        x0: Tensor,
        n: int,
        *,
        lr: float,
        batch_size: int = 1,
        levels: int = 2,
        order: str = "reshuffle",
        burn_in: int | str = "auto",
        noise: float = 0.0,
        seed: int = 0,
    ) -> None:
        _check_start(x0)
        for name, count in {"n": n, "batch_size": batch_size, "levels": levels}.items():
            check_integer(name, count, least=1)
        if levels not in _WEIGHTS:
            raise InputError(f"levels must be 1, 2 or 3, got {levels}.")
        if burn_in != "auto":
            check_integer('burn_in, unless "auto",', burn_in, least=0)
            burn_in = int(burn_in)
        check_integer("seed", seed, least=0)
        check_number("lr", lr, positive=True)
        check_number("noise", noise)
        check_choice("order", order, ("reshuffle", "iid"))
        sizes = int(min(batch_size, n)), int(levels)
        self._settings = _Settings(int(n), float(lr), *sizes, order, burn_in, float(noise))
        self._operator, self._seed = operator, int(seed)
        self._game: Game | None = None
        chains, generator = x0.detach().repeat(levels, 1), torch.Generator().manual_seed(self._seed)
        totals = torch.zeros_like(_wide(chains))
        self._now = _Progress(0, chains, totals, History(), generator.get_state())

    @classmethod
    def from_loss(
        cls,
        loss: Loss,
        params: Mapping[str, Tensor],
        n: int,
        *,
        lr: float,
        maximize: Iterable[str] = (),
        trace: bool = False,
        batch_size: int = 1,
        levels: int = 2,
        order: str = "reshuffle",
        burn_in: int | str = "auto",
        noise: float = 0.0,
        seed: int = 0,
    ) -> Self:
        """Return a solver for a loss. Its results are dictionaries, named as ``params`` is.

        Args:
            loss: Given one chain's tensors and a batch's indices, it returns the batch's mean.
            params: The starting tensors, by name. They are not modified.
            n: The number of samples.
            maximize: The names of the tensors to maximize over. The others are minimized over.
            trace: Trace the gradient once and replay it, which is several times as fast on small
                problems, and freezes Python's control flow. If tracing fails, it warns and runs
                untraced.
            lr: The learning rate of the first chain. This and the following are as for the class.
            batch_size: The number of samples per step.
            levels: The number of chains.
            order: ``"reshuffle"`` or ``"iid"``.
            burn_in: The number of initial epochs that are not averaged.
            noise: The paper's smoothing noise.
            seed: The seed of all randomness. The loss gets the same random numbers in all chains.

        Raises:
            ValueError: If ``maximize`` has an unknown name, or the loss is not a scalar, ignores
                its tensors or uses BatchNorm's batch statistics.
        """
        game = Game(loss, params, maximize)
        options: dict[str, Any] = {"batch_size": batch_size, "levels": levels, "order": order}
        options |= {"lr": lr, "burn_in": burn_in, "noise": noise, "seed": seed}
        solver = cls(game.operator, game.start, n, **options)
        solver._game, size = game, solver._settings.batch_size
        game.check_loss(size)
        if trace:
            solver._operator = game.traced(levels, n, {size, n % size or size})
        return solver

    @property
    def epoch(self) -> int:
        """The number of completed epochs."""
        return self._now.epoch

    @property
    def burn_in(self) -> int:
        """The number of completed epochs that are not averaged."""
        return self.epoch - self._average().epochs

    @property
    def chains(self) -> Any:
        """A copy of the chains' last points, (levels, d); by name for a loss."""
        return self._result(self._now.chains)

    def run(self, epochs: int) -> Self:
        """Run this many more epochs.

        Raises:
            FloatingPointError: If a chain is no longer finite. After that, or any other error or
                interruption, the state is that of the last good epoch.
        """
        check_integer("epochs", epochs, least=0)
        with forked_rng(self._now.chains.device):
            for _ in range(epochs):
                self._now = self._next_epoch(self._now)
        return self

    def estimate(self, *, average: bool = True) -> Any:
        """Return the extrapolation of the chains' means.

        With ``average=False``, or during the burn-in, their last points are used instead. It warns
        if the averaged epochs still drift. If the chains have diverged from each other, such as
        into the basins of two roots, it warns and returns the first chain's result. That check
        takes two passes over the data.
        """
        found = self._average()
        points = found.means if average else _wide(self._now.chains)
        if self._chains_diverged(points):
            warnings.warn(
                f"{_DIVERGED} This is the first chain's result.", RuntimeWarning, stacklevel=2
            )
            return self._result(points[0])
        if average and found.blocks is not None:
            self._warn_of_drift(found.blocks)
        return self._result(extrapolate(points))

    def interval(self, level: float = 0.95, *, bias: bool = True) -> tuple[Any, Any]:
        """Return each coordinate's confidence interval, from the means of 16 blocks of epochs.

        It covers the optimisation error on this data set, and not the sampling error of the data.

        Args:
            level: The confidence, for each coordinate alone.
            bias: Widen the interval by how much the last chain changed the estimate. Without that,
                it covers the chains' limit, which is not the root.

        Raises:
            RuntimeError: If fewer than 16 epochs are averaged, or the chains have diverged from
                each other.
            ValueError: If ``bias`` is true with a single chain.
        """
        check_number("level", level, positive=True)
        if level >= 1:
            raise InputError(f"level must lie between 0 and 1, such as 0.95, got {level!r}.")
        if bias and self._settings.levels == 1:
            raise InputError("One chain cannot see its bias. Use levels=2, or pass bias=False.")
        if (found := self._average()).blocks is None:
            given = self._settings.burn_in
            raise RuntimeError(
                f"An interval needs {BLOCKS} epochs after the burn-in. Run "
                f"{BLOCKS + (0 if isinstance(given, str) else given) - self.epoch} more."
            )
        if self._chains_diverged(found.means):
            raise RuntimeError(_DIVERGED)
        self._warn_of_drift(found.blocks)
        centre, reach = extrapolate(found.means), half_width(found.blocks, level)
        if bias:
            reach += (centre - extrapolate(found.means[:-1])).abs()
        return self._result(centre - reach), self._result(centre + reach)

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state, which ``torch.load(weights_only=True)`` can read back."""
        now = asdict(self._now) | {"seed": self._seed}
        return {"version": VERSION, "settings": self._identity()} | now

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a state and its seed, and continue exactly as if the solver had never stopped.

        Under ``burn_in="auto"``, the state's burn-in is taken over too.

        Raises:
            ValueError: If it is of a newer version, or of other settings or shapes.
        """
        check_version(state.get("version"), VERSION)
        settings = self._settings
        if settings.burn_in == "auto":
            settings = replace(settings, burn_in=state.get("settings", {}).get("burn_in"))
        for name, own in (self._identity() | asdict(settings)).items():
            if (saved := state.get("settings", {}).get(name)) != own:
                raise InputError(f"The state has {name}={saved!r}, and this solver has {own!r}.")
        totals, past = self._now.totals, state["history"]
        rest = None if past["rest"] is None else past["rest"].to(totals, copy=True)
        sums = tuple(one.to(totals, copy=True) for one in past["sums"])
        self._now = _Progress(
            state["epoch"],
            state["chains"].to(self._now.chains, copy=True),
            state["totals"].to(totals, copy=True),
            History(sums, past["width"], rest, past["pending"]),
            state["generator"].to("cpu", copy=True),
        )
        self._seed, self._settings = state["seed"], settings

    def _next_epoch(self, now: _Progress) -> _Progress:
        settings, x = self._settings, now.chains.clone()
        generator = torch.Generator().set_state(now.generator)
        draw: dict[str, Any] = {"generator": generator, "device": "cpu"}
        if settings.order == "iid":
            order = torch.randint(settings.n, (settings.n,), **draw)
        else:
            order = torch.randperm(settings.n, **draw)
        batches = order.to(x.device).split(settings.batch_size)
        steps = x.new_tensor([[settings.lr * (j + 1)] for j in range(settings.levels)])
        reseed(x.device, self._seed, now.epoch)
        for rows in batches:
            push = self._operator(x, rows)
            if not isinstance(push, Tensor) or push.shape != x.shape:
                got = tuple(push.shape) if isinstance(push, Tensor) else type(push).__name__
                raise InputError(f"operator must return the shape {tuple(x.shape)}, got {got}.")
            share = len(rows) / settings.batch_size
            x = torch.addcmul(x.detach(), push.detach().to(x.dtype), steps, value=-share)
        if settings.noise:
            jolt = torch.randn(x.shape[1], dtype=x.dtype, **draw).to(x.device)
            x = x + steps**2 * (math.sqrt(len(batches)) * settings.noise) * jolt
        self._check_finite(x)
        totals, history = now.totals, now.history
        if isinstance(settings.burn_in, str):
            history = history.plus(_wide(x))
        elif now.epoch >= settings.burn_in:
            totals, history = totals + _wide(x), history.plus(extrapolate(_wide(x)))
        return _Progress(now.epoch + 1, x, totals, history, generator.get_state())

    def _check_finite(self, chains: Tensor) -> None:
        if not all(finite := chains.isfinite().all(1).tolist()):
            times, lr = finite.index(False) + 1, self._settings.lr
            raise FloatingPointError(
                f"The chain with the step {times * lr:g} ({times} x lr) is not finite after epoch "
                f"{self.epoch + 1}. Lower lr. The state is that of epoch {self.epoch}."
            )

    def _average(self) -> _Average:
        now, burn_in = self._now, self._settings.burn_in
        history = now.history.settled(extrapolate) if isinstance(burn_in, str) else now.history
        if not history.count:
            return _Average(0, _wide(now.chains), None)
        if isinstance(burn_in, str):
            return _Average(history.count, history.mean(), extrapolate(history.block_means()))
        blocks = history.block_means() if history.count >= BLOCKS else None
        return _Average(history.count, now.totals / history.count, blocks)

    def _chains_diverged(self, points: Tensor) -> bool:
        """Whether the operator shows that extrapolating these points leads away from any root."""
        close = torch.finfo(self._now.chains.dtype).eps ** 0.5 * points[0].norm()
        if (points - points[0]).norm() <= close:
            return False
        at_chains = self._mean_operator(points)
        at_estimate = self._mean_operator(extrapolate(points).expand_as(points))[0]
        defect = at_estimate - extrapolate(at_chains)
        return (
            not torch.minimum(at_estimate.norm(), defect.norm())
            <= _DIVERGENCE_FACTOR * at_chains[0].norm()
        )

    def _mean_operator(self, points: Tensor) -> Tensor:
        x, settings, total = points.to(self._now.chains), self._settings, torch.zeros_like(points)
        with forked_rng(x.device):
            reseed(x.device, self._seed, self.epoch)
            for rows in torch.arange(settings.n, device=x.device).split(settings.batch_size):
                total += len(rows) * _wide(self._operator(x.contiguous().clone(), rows).detach())
        return total / settings.n

    def _warn_of_drift(self, blocks: Tensor) -> None:
        rounding = 100 * torch.finfo(self._now.chains.dtype).eps * blocks.abs().max()
        if drifts(blocks, rounding):
            warnings.warn(
                "The first and the second half of the averaged epochs disagree, so the chains had "
                "not settled, and extrapolation enlarges that error. Run longer, or raise burn_in.",
                RuntimeWarning,
                stacklevel=3,
            )

    def _result(self, points: Tensor) -> Any:
        points = points.to(self._now.chains, copy=True)
        return points if self._game is None else self._game.named(points)

    def _identity(self) -> dict[str, Any]:
        layout = None if self._game is None else self._game.layout
        return asdict(self._settings) | {"size": self._now.chains.shape[1], "layout": layout}


def _wide(points: Tensor) -> Tensor:
    return (points.cpu() if points.device.type == "mps" else points).double()


def _check_start(x0: Any) -> None:
    if not isinstance(x0, Tensor) or x0.ndim != 1 or not len(x0):
        got = f"shape {tuple(x0.shape)}" if isinstance(x0, Tensor) else type(x0).__name__
        raise InputError(f"x0 must be a flat tensor, got {got}.")
    if x0.dtype not in (torch.float32, torch.float64):
        raise InputError(f"The start must be in float32 or float64, got {x0.dtype}.")
    if not x0.isfinite().all():
        raise InputError("The start must be finite.")
