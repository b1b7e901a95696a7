"""Agreeing on the order of collectives while each rank is inside its own backward pass.

Ranks may finish gradients in different orders, or skip a tensor altogether, as with an expert that
no token was routed to. Their collectives must still match. So in each round, every rank reports the
tensors that it has finished, or that it is done. A tensor is due once every rank has reported it or
is done. All ranks see the same rounds, and so reach the same order. The rounds use CPU tensors, so
they need no host-device synchronisation.
"""

from collections.abc import Mapping

import torch
import torch.distributed as dist

_FINITE, _BROKEN = 1, 2


def cpu_group(group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """Return a group of the same ranks that carries CPU tensors. All of them must call this."""
    if "gloo" in dist.get_backend_config(group):
        return group
    if group is None:
        return dist.new_group(backend="gloo")
    ranks = dist.get_process_group_ranks(group)
    return dist.new_group(ranks, backend="gloo", use_local_synchronization=True)


class ReadyOrder:
    """The rounds of one step, for ``count`` tensors."""

    def __init__(self, group: dist.ProcessGroup | None, count: int) -> None:
        self._group, self._count = group, count
        self._ranks = dist.get_world_size(group)
        self._named: dict[int, set[int]] = {}
        self._broken: set[int] = set()
        self._done: set[int] = set()

    @property
    def over(self) -> bool:
        """Whether every rank is done."""
        return len(self._done) == self._ranks

    def call(self, finished: Mapping[int, bool]) -> dict[int, bool]:
        """Report finished tensors and whether each is finite, and return those that are now due.

        An empty ``finished`` reports that this rank is done.
        """
        mine = torch.zeros(self._count, dtype=torch.uint8, device="cpu")
        for index, finite in finished.items():
            mine[index] = _FINITE if finite else _BROKEN
        everyone = [torch.empty_like(mine) for _ in range(self._ranks)]
        dist.all_gather(everyone, mine, group=self._group)
        for rank, marks in enumerate(everyone):
            if not (named := marks.nonzero()[:, 0].tolist()):
                self._done.add(rank)
            for index in named:
                self._named.setdefault(index, set()).add(rank)
                if marks[index] == _BROKEN:
                    self._broken.add(index)
        due = [i for i, ranks in self._named.items() if len(ranks | self._done) == self._ranks]
        for index in due:
            del self._named[index]
        return {index: index not in self._broken for index in due}
