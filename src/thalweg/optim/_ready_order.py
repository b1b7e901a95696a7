"""Agreeing on the order of collectives while each rank is inside its own backward pass.

Ranks may finish gradients in different orders, or skip a tensor altogether, as with an expert that
no token chose. Collectives must line up all the same. So in each round every rank names one tensor
that it has finished, or says that it is done. A tensor is due once every rank has named it or is
done. All ranks see the same rounds, and so reach the same order.
"""

import torch
import torch.distributed as dist

_DONE = -1


class ReadyOrder:
    """The rounds of one step."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self._group, self._device = group, device
        self._ranks = dist.get_world_size(group)
        self._named: dict[int, set[int]] = {}
        self._broken: set[int] = set()
        self._done: set[int] = set()

    @property
    def over(self) -> bool:
        """Whether every rank is done."""
        return len(self._done) == self._ranks

    def call(self, index: int = _DONE, *, finite: bool = True) -> list[tuple[int, bool]]:
        """Name a tensor, or none to say done. Return those now due, and whether each is finite."""
        mine = torch.tensor([index, finite], device=self._device)
        everyone = [torch.empty_like(mine) for _ in range(self._ranks)]
        dist.all_gather(everyone, mine, group=self._group)
        for rank, (named, sound) in enumerate(torch.stack(everyone).tolist()):
            if named == _DONE:
                self._done.add(rank)
                continue
            self._named.setdefault(named, set()).add(rank)
            if not sound:
                self._broken.add(named)
        due = [i for i, ranks in self._named.items() if len(ranks | self._done) == self._ranks]
        for named in due:
            del self._named[named]
        return [(named, named not in self._broken) for named in due]
