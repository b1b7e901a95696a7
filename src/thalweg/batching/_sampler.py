"""A plan as a ``DataLoader``'s batch sampler."""

import itertools
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

from thalweg._checks import check_integer
from thalweg._ranks import launched, place_in
from thalweg.batching._plan import Plan, check_plan, samples_seen
from thalweg.batching._shuffle import shuffled
from thalweg.errors import InputError

Batch = TypeVar("Batch")
# About this many of a rank's indices are worked out at a time; they fit the CPU's cache.
_BLOCK = 8192


class PlanSampler:
    """Yields this rank's micro-batches of a plan, as lists of indices.

    The data is shuffled anew in each epoch, the epochs are concatenated, and each step takes the
    next ``B`` samples. They are split into near-equal micro-batches, the same number on each rank.
    Nothing is padded or dropped, and a step's samples depend on neither the number of ranks nor the
    micro-batch size. The order is computed from the seed, so memory does not grow with the data,
    and resuming costs nothing.

    The sampler stores no position, since loaders prefetch. Resume with ``start_step``. ``len``
    always counts the micro-batches of the whole plan.

    Args:
        plan: The plan to follow. It may be longer or shorter than an epoch.
        dataset_size: The number of samples. A data set that can only be streamed does not work.
        micro_batch_size: The most samples that a rank processes at once. None means its whole part
            of a step.
        rank: This process's rank. None means its rank in the default process group, or 0. It is
            looked up on use, so the sampler may be created before the group.
        world_size: The number of ranks. None means that of the default process group, or 1.
        shuffle: Whether to shuffle. If false, the data is read in order.
        seed: The seed of the shuffle. Use the same on all ranks.
        start_step: The number of finished steps, such as ``scheduler.last_epoch``.

    Raises:
        ValueError: If a batch size before the last is not a multiple of the micro-batch size times
            the number of ranks, or the last is too small to give each micro-batch a sample.

    Example:
        >>> list(PlanSampler(Plan([2, 4]), 5, micro_batch_size=2, shuffle=False))
        [[0, 1], [2, 3], [4, 0]]
    """

    def __init__(
        self,
        plan: Plan,
        dataset_size: int,
        *,
        micro_batch_size: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        start_step: int = 0,
    ) -> None:
        check_plan(plan)
        check_integer("dataset_size", dataset_size, least=1)
        check_integer("seed", seed, least=0)
        given = (("micro_batch_size", micro_batch_size, 1), ("world_size", world_size, 1))
        for name, value, least in (*given, ("rank", rank, 0)):
            if value is not None:
                check_integer(name, value, least=least)
        self.plan, self.dataset_size = plan, int(dataset_size)
        self.micro_batch_size, self.shuffle, self.seed = micro_batch_size, shuffle, int(seed)
        self.start_step, self._rank, self._world_size = start_step, rank, world_size
        self._start()
        if place_in() or None not in (rank, world_size):
            count_passes(self)
        else:
            _passes(plan, micro_batch_size, world_size or 1)

    @property
    def world_size(self) -> int:
        """The number of ranks that share each step."""
        return self._place()[1]

    @property
    def rank(self) -> int:
        """This process's rank."""
        return self._place()[0]

    def __len__(self) -> int:
        return int(count_passes(self).sum())

    def __iter__(self) -> Iterator[list[int]]:
        return self._micro_batches(self._start(), *self._place())

    def steps(self, loader: Iterable[Batch]) -> Iterator[list[tuple[Batch, float]]]:
        """Yield, for each optimizer step, the loader's micro-batches with their loss weights.

        The weighted sum of their mean losses, averaged over the ranks, is the step's mean loss.

        Raises:
            ValueError: If the loader does not draw from this sampler, in order.
        """
        check_loader(self, loader)
        (rank, ranks), passes, batches = self._place(), count_passes(self), iter(loader)
        for step in range(self._start(), len(passes)):
            weights = loss_weights(int(self.plan.batch_sizes[step]), int(passes[step]), rank, ranks)
            taken = list(itertools.islice(batches, len(weights)))
            if len(taken) < len(weights):
                raise InputError(f"The loader ran out in step {step + 1} of {len(passes)}.")
            yield list(zip(taken, weights, strict=True))

    def _start(self) -> int:
        check_integer("start_step", self.start_step, least=0)
        if self.start_step > len(self.plan):
            raise InputError(
                f"start_step {self.start_step} is past the plan's {len(self.plan)} steps. It "
                "counts finished optimizer steps, not micro-batches."
            )
        return int(self.start_step)

    def _place(self) -> tuple[int, int]:
        rank, ranks = self._rank, self._world_size
        if ranks == 1 and rank is None:
            return 0, 1
        if rank is None or ranks is None:
            group = place_in()
            if group is None and max(ranks or 1, launched()) > 1:
                raise InputError(
                    "There are several processes but no process group, so all would read the same "
                    "rows. Call torch.distributed.init_process_group, or give rank and world_size."
                )
            rank = (group or (0, 1))[0] if rank is None else rank
            ranks = ranks or (group or (0, 1))[1]
        if rank >= ranks:
            raise InputError(f"rank must be below world_size {ranks}, got {rank}.")
        return int(rank), int(ranks)

    def _micro_batches(self, step: int, rank: int, ranks: int) -> Iterator[list[int]]:
        seen, passes = samples_seen(self.plan), _passes(self.plan, self.micro_batch_size, ranks)
        while step < len(passes):
            reach = int(np.searchsorted(seen, seen[step] + _BLOCK * ranks))
            block = np.arange(step, min(max(reach, step + 1), len(passes)))
            owners = np.repeat(block, passes[block])
            pieces = rank + ranks * _count_within(passes[block])
            even, spare = np.divmod(self.plan.batch_sizes[owners], passes[owners] * ranks)
            lengths = even + (pieces < spare)
            starts = seen[owners] + pieces * even + np.minimum(pieces, spare)
            positions = np.repeat(starts, lengths) + _count_within(lengths)
            if self.shuffle:
                indices = shuffled(positions, self.dataset_size, self.seed).tolist()
            else:
                indices = (positions % self.dataset_size).tolist()
            for start, end in itertools.pairwise([0, *np.cumsum(lengths).tolist()]):
                yield indices[start:end]
            step += len(block)


def count_passes(sampler: PlanSampler) -> np.ndarray:
    """Return each step's number of micro-batches on a rank."""
    return _passes(sampler.plan, sampler.micro_batch_size, sampler.world_size)


def loss_weights(size: int, passes: int, rank: int, ranks: int) -> list[float]:
    """Return the weights of a rank's micro-batches in a step of ``size`` samples."""
    even, spare = divmod(size, passes * ranks)
    return [(even + (piece < spare)) * ranks / size for piece in range(rank, passes * ranks, ranks)]


def check_loader(sampler: PlanSampler, loader: object) -> None:
    """Raise unless the loader yields this sampler's batches, in order."""
    if getattr(loader, "batch_sampler", sampler) is not sampler:
        raise InputError(
            "The loader does not draw from this sampler. Make it with DataLoader(data, "
            "batch_sampler=sampler), and let nothing shard it again."
        )
    if not getattr(loader, "in_order", True):
        raise InputError("A plan needs its batches in order: leave the loader's in_order True.")
    data = getattr(loader, "dataset", None)
    if hasattr(data, "__len__") and len(data) < sampler.dataset_size:  # type: ignore[arg-type]
        raise InputError(
            f"dataset_size is {sampler.dataset_size}, but the loader's data has "
            f"{len(data)} samples."  # type: ignore[arg-type]
        )


def _passes(plan: Plan, micro: int | None, ranks: int) -> np.ndarray:
    sizes, unit = plan.batch_sizes, (micro or 1) * ranks
    if (off := np.flatnonzero(sizes[:-1] % unit)).size:
        raise InputError(
            f"Step {off[0] + 1} has {sizes[off[0]]} samples, which is not a multiple of {unit} "
            f"(micro-batch {micro or 1} on {ranks} rank{'s' if ranks > 1 else ''}). Make the "
            f"plan with multiple_of={unit}, or choose a micro-batch that divides its sizes."
        )
    passes = np.ones_like(sizes) if micro is None else -(-sizes // unit)
    if (pieces := int(passes[-1]) * ranks) > sizes[-1]:
        raise InputError(
            f"The last step has {sizes[-1]} samples, too few for its {pieces} pieces on {ranks} "
            f"ranks. Make the plan's total a multiple of {ranks}."
        )
    return passes


def _count_within(lengths: np.ndarray) -> np.ndarray:
    """Return 0, 1, ... afresh for each length."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
