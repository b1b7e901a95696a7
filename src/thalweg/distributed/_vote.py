"""Majority vote on signs, sent as bits (Zhou and Pu, ICLR 2026)."""

import functools

import torch
import torch.distributed as dist
from torch import Tensor

from thalweg._ranks import place_or_alone

# Multiplying eight bytes of 0 or 1 by this moves byte i's bit to bit 56 + i, without carries.
_GATHER_BITS = 0x0102040810204080
# A count is kept in one signed byte of a 64-bit word.
_RANKS_A_LANE = 127


def majority_vote(tensor: Tensor, *, process_group: dist.ProcessGroup | None = None) -> Tensor:
    """Return ``sign(sum over ranks of sign(tensor))``, the same on every rank.

    A zero or a NaN abstains, and a tie gives 0. Each rank sends one bit an element, and a second
    only if some rank abstains somewhere in the tensor. Every rank of the group must call this,
    with tensors of one shape.

    Args:
        tensor: This rank's values, in any real type. It is not changed.
        process_group: The ranks that vote. None means the default group if one is initialised, and
            else this process alone.

    Returns:
        An int8 tensor of -1, 0 and 1, of the input's shape and on its device.

    Example:
        >>> majority_vote(torch.tensor([0.3, -2.0, 0.0, float("nan")])).tolist()
        [1, -1, 0, 0]
    """
    positive, negative = tensor > 0, tensor < 0
    ranks = place_or_alone(process_group)[1]
    if ranks == 1 or tensor.numel() == 0:
        return positive.to(torch.int8) - negative.to(torch.int8)

    abstains = (positive == negative).any().to(torch.uint8).reshape(1)
    dist.all_reduce(abstains, op=dist.ReduceOp.MAX, group=process_group)
    planes = [positive, negative] if abstains.item() else [positive]
    ballot = torch.stack([pack_bits(plane) for plane in planes])
    ballots = [torch.empty_like(ballot) for _ in range(ranks)]
    dist.all_gather(ballots, ballot, group=process_group)

    counts = count_bits(ballots)[:, : tensor.numel()]
    against = counts[1] if len(planes) == 2 else ranks - counts[0]
    return (counts[0] - against).sign_().to(torch.int8).reshape(tensor.shape)


def pack_bits(flags: Tensor) -> Tensor:
    """Pack booleans 8 to a byte, first element in the lowest bit, padded with zeros."""
    padded = flags.new_zeros(-(-flags.numel() // 8) * 8)
    padded[: flags.numel()] = flags.reshape(-1)
    return (padded.view(torch.int64) * _GATHER_BITS >> 56).to(torch.uint8)


def count_bits(ballots: list[Tensor]) -> Tensor:
    """Count the ballots that set each bit: bytes ``(planes, n)`` give counts ``(planes, 8n)``."""
    if len(ballots) > _RANKS_A_LANE:
        return count_bits(ballots[:_RANKS_A_LANE]).int() + count_bits(ballots[_RANKS_A_LANE:])
    table = _spread_table(ballots[0].device)
    lanes = table.new_zeros(ballots[0].numel())
    for ballot in ballots:
        lanes += table.index_select(0, ballot.reshape(-1).int())
    return lanes.view(torch.int8).reshape(len(ballots[0]), -1)


@functools.cache
def _spread_table(device: torch.device) -> Tensor:
    """For each byte, the word whose i-th byte is its i-th bit: one addition counts 8 votes."""
    bits = torch.arange(256)[:, None] >> torch.arange(8) & 1
    return bits.to(torch.int8).view(torch.int64).reshape(256).to(device)
