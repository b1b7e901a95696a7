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
    """Sign descent that updates one block of parameters per step and has no per-weight state.

    The active block gets ``w <- (1 - lr * weight_decay) * w - lr * sign(g)``. The other blocks get
    neither an update nor weight decay. Only the active block requires gradients, so the backward
    pass stops there. Gradient accumulation works as usual, and the sign is taken once per step.
    bf16 and fp16 weights are rounded stochastically. Sign steps never shrink by themselves, so
    decay the learning rate to zero.

    In distributed training, the weights are broadcast from rank 0 at the start, and ``reduce``
    chooses how gradients are combined. If a gradient is not finite on any rank, all ranks skip the
    step with a warning, and the same block stays active.

    Args:
        model: Any module that is not wrapped in DDP. The optimizer manages its ``requires_grad``
            flags until :meth:`close`. Parameters that are frozen now stay frozen.
        lr: The learning rate, which is how far each weight moves in a step.
        order: ``"depth"`` visits blocks near the output more often, since their backward pass is
            short. ``"cyclic"`` goes from last to first. ``"random"`` shuffles every round.
        depth_bias: Under ``"depth"``, block ``i`` of ``N`` has the period
            ``N + depth_bias * (N - i)``.
        blocks: Lists of parameter names, input side first. None means one block for each entry
            of the largest ``nn.ModuleList``, or for each module if there is no such list.
        embeddings: Whether the automatic blocks include the parameters outside that list. Those
            before it form block 0, and those after it join the last block.
        weight_decay: Decoupled weight decay, as in AdamW.
        process_group: The process group. None means the default group, if one is initialised.
        seed: The seed of the random order and of stochastic rounding. Use the same on all ranks.
        lr_scales: A learning rate multiplier for each parameter that it names.
        reduce: ``"vote"`` takes a majority vote of the ranks' signs, which sends one or two bits
            per weight. ``"mean"`` takes the sign of the mean gradient, which matches a single
            process that sees the whole batch.

    Attributes:
        blocks: The parameter names of each block.
        active: The block that the next step updates.
        skipped_steps: How many steps were skipped because a gradient was not finite.
        skipped_tensors: How many gradients those steps discarded since this object was built.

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
                "ABSignSGD freezes and unfreezes blocks, which a model under fully_shard does not "
                'support. Use SpectralAdafactor, or LayerwiseSignSGD with reduce="mean".'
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
        self._activate(self._schedule.advance())

    @property
    def active(self) -> int:
        """The index of the block that the next step updates."""
        return self._active

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the active block, free the gradients and activate the next block."""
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
        self._activate(self._schedule.advance())
        return loss

    def _activate(self, block: int) -> None:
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
        self._activate(own["active"])
