"""Arbitrary-order block SignSGD (Zhou and Pu, ICLR 2026)."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from thalweg._checks import check_choice, check_number
from thalweg._torch import send, sharded_modules
from thalweg.errors import InputError
from thalweg.optim._blocks import ORDERS, Schedule, check_blocks, split_blocks
from thalweg.optim._hooked import HookedOptimizer, take_over


class ABSignSGD(HookedOptimizer):
    """Sign descent on one block of parameters a step, with no state for any weight.

    ``w <- (1 - lr * weight_decay) * w - lr * sign(g)`` for the active block; the others get
    neither step nor decay. Only that block requires gradients, so backward stops there. Gradients
    accumulate as usual, and the sign is taken once. 16-bit weights are rounded stochastically.
    Sign steps never shrink by themselves, so let the rate fall to zero.

    With several processes, the weights start as the first rank's, and ``reduce`` combines the
    gradients. A gradient that is not finite on any rank skips the step on all, with a warning, and
    the block stays active.

    Args:
        model: Any module, not wrapped in DDP. The optimizer manages its ``requires_grad`` until
            :meth:`close`; what is frozen now stays frozen.
        lr: How far each weight moves in a step.
        order: ``"depth"`` visits blocks near the output more often, since backward to them is
            short. ``"cyclic"`` goes from last to first. ``"random"`` shuffles every round.
        depth_bias: Under ``"depth"``, block ``i`` of ``N`` has the period
            ``N + depth_bias * (N - i)``.
        blocks: Lists of parameter names, input side first. None means one block for each entry
            of the largest ``nn.ModuleList``, or for each module if there is no such list.
        embeddings: Whether the automatic blocks include what lies outside that list: what comes
            before it as block 0, and what comes after it in the last block.
        weight_decay: Decoupled decay.
        process_group: The ranks. None means the default group where one is initialised.
        seed: Seeds the random order and the rounding. Give every rank the same.
        lr_scales: A factor on the rate for each parameter that it names.
        reduce: ``"vote"`` takes the majority of the ranks' signs, and sends a bit or two a weight.
            ``"mean"`` takes the sign of their mean gradient, as one process with all the rows does.

    Attributes:
        blocks: The parameter names of each block.
        active: The block that the next step updates.
        skipped_steps: How many steps met a gradient that was not finite.
        skipped_tensors: How many gradients those steps left out, since this object was built.

    Raises:
        ValueError: If an option is out of range, or nothing is trainable.
        TypeError: If ``model`` is not a module, is wrapped in DDP, or is sharded.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
        >>> optimizer = ABSignSGD(model, lr=1e-3, order="cyclic")
        >>> optimizer.blocks[optimizer.active]
        ['1.weight', '1.bias']
        >>> model(torch.ones(4)).sum().backward()
        >>> optimizer.step()
        >>> optimizer.active
        0

    Reference:
        Yijie Zhou and Shi Pu, "Arbitrary-Order Block SignSGD for Memory-Efficient LLM
        Fine-Tuning", ICLR 2026. https://openreview.net/forum?id=NQsdnYkCar
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float = 1e-4,
        *,
        order: str = "depth",
        depth_bias: float = 10.0,
        blocks: Sequence[Sequence[str]] | None = None,
        embeddings: bool = True,
        weight_decay: float = 0.0,
        process_group: dist.ProcessGroup | None = None,
        seed: int = 0,
        lr_scales: Mapping[str, float] | None = None,
        reduce: str = "vote",
    ) -> None:
        check_choice("order", order, ORDERS)
        check_number("depth_bias", depth_bias)
        take_over(model)
        if sharded_modules(model):
            raise TypeError(
                "ABSignSGD freezes and thaws blocks, which a model under fully_shard does not "
                'follow. Use SpectralAdafactor, or LayerwiseSignSGD with reduce="mean".'
            )
        if blocks is None:
            self.blocks = split_blocks(model, embeddings=embeddings)
        else:
            self.blocks = check_blocks(model, blocks)
        super().__init__(
            model,
            [name for block in self.blocks for name in block],
            lr=lr,
            weight_decay=weight_decay,
            lr_scales=lr_scales,
            process_group=process_group,
            seed=seed,
            reduce=reduce,
        )
        self.skipped_steps = self.skipped_tensors = 0
        self._schedule = Schedule(len(self.blocks), order, float(depth_bias), self._seed)
        self._arm(self._schedule.advance())

    @property
    def active(self) -> int:
        """The index of the block that the next step updates."""
        return self._active

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the active block, free the gradients and arm the next block."""
        loss = self._begin_step(closure)
        gradients = {index: self._take_gradient(index) for index in self._members}
        device = self._parameters[self._members[0]].device
        finite = [g.is_finite(self._parameters[i].device).to(device) for i, g in gradients.items()]
        flags = send(torch.tensor([False, *(g.exists for g in gradients.values())]), device)
        flags[0] = ~torch.stack(finite).all()
        flags = flags.to(torch.uint8)
        if self._ranks > 1:
            dist.all_reduce(flags, op=dist.ReduceOp.MAX, group=self._group)
        broken, *reached = flags.tolist()
        if broken:
            self.skipped_steps += 1
            self.skipped_tensors += sum(reached)
            warnings.warn("ABSignSGD skipped a step: a gradient is non-finite.", stacklevel=2)
            return loss
        for index, anywhere in zip(self._members, reached, strict=True):
            if anywhere:
                self._sign_step(index, gradients.pop(index))
        self._steps += 1
        self._arm(self._schedule.advance())
        return loss

    def _arm(self, block: int) -> None:
        start = sum(map(len, self.blocks[:block]))
        self._active, self._members = block, range(start, start + len(self.blocks[block]))
        self._deferred.clear()
        for index, parameter in enumerate(self._parameters):
            parameter.grad = None
            parameter.requires_grad_(index in self._members)

    def _progress(self) -> dict[str, Any]:
        return {
            "block_sizes": [len(block) for block in self.blocks],
            "schedule": dataclasses.asdict(self._schedule),
            "active": self._active,
            "skipped_steps": self.skipped_steps,
        }

    def _restore(self, own: dict[str, Any]) -> None:
        if own["block_sizes"] != [len(block) for block in self.blocks]:
            raise InputError("The state is for other blocks: pass the same blocks= as before.")
        self._schedule, self.skipped_steps = Schedule(**own["schedule"]), own["skipped_steps"]
        self._arm(own["active"])
