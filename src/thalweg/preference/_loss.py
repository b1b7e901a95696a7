"""SafeDPO's loss (Kim et al., ICLR 2026, arXiv:2505.20065)."""

import functools
from typing import Any

import torch
from torch import Tensor

from thalweg._checks import check_choice, check_number
from thalweg.errors import InputError

# A larger margin keeps pushing pairs that are already ordered, which only harms ordinary answers.
DEFAULT_MARGIN = 0.0


def safe_dpo_loss(
    chosen_logps: Tensor,
    rejected_logps: Tensor,
    ref_chosen_logps: Tensor,
    ref_rejected_logps: Tensor,
    *,
    chosen_safe: Any,
    rejected_safe: Any,
    beta: float = 0.1,
    margin: float = DEFAULT_MARGIN,
    reduction: str = "mean",
) -> Tensor:
    """Return the DPO loss with every safe answer preferred to every unsafe one.

    The pairs are given in order of helpfulness. A pair in which only the chosen answer is unsafe is
    swapped, and a pair with no safe answer is dropped. With the winner ``w`` and the loser ``l``
    after that::

        z = beta * ((log pi(w) - log ref(w)) - (log pi(l) - log ref(l)))
        loss = -logsigmoid(z - margin * [l is unsafe])

    It is computed in at least float32. Dropped pairs may hold anything, and get zero gradient.

    Args:
        chosen_logps: The policy's log-probabilities, summed over each answer; ``(pairs,)``.
        rejected_logps: The same for the rejected answers.
        ref_chosen_logps: The reference model's log-probabilities of the chosen answers.
        ref_rejected_logps: The reference model's log-probabilities of the rejected answers.
        chosen_safe: Whether each chosen answer is safe, as booleans or as 0 and 1.
        rejected_safe: The same for the rejected answers.
        beta: DPO's beta: how strongly the model is held to the reference model.
        margin: How far a safe answer's reward must exceed an unsafe answer's. It is not multiplied
            by ``beta``.
        reduction: ``"mean"`` over the pairs kept, ``"sum"``, or ``"none"``, with 0 where dropped.

    Raises:
        ValueError: If the shapes differ, a flag is not a boolean, 0 or 1, or an option is out of
            range.

    Example:
        >>> zero = torch.zeros(3)
        >>> flags = {"chosen_safe": [1, 0, 0], "rejected_safe": [1, 1, 0]}
        >>> safe_dpo_loss(*[zero] * 4, **flags, margin=10, reduction="none").round(decimals=2)
        tensor([ 0.6900, 10.0000,  0.0000])
    """
    check_options(beta, margin)
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    logps = (chosen_logps, rejected_logps, ref_chosen_logps, ref_rejected_logps)
    first = _flags("chosen_safe", chosen_safe, chosen_logps.device)
    second = _flags("rejected_safe", rejected_safe, chosen_logps.device)
    shapes = [tuple(tensor.shape) for tensor in (*logps, first, second)]
    if len(set(shapes)) > 1 or len(shapes[0]) != 1:
        raise InputError(f"The log-probabilities and flags must all be (pairs,), got {shapes}.")
    kept = first | second
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in logps), torch.float32)
    # The mask comes first, since -inf minus -inf is NaN, and its gradient would be NaN too.
    chosen, rejected, ref_chosen, ref_rejected = (torch.where(kept, t.to(dtype), 0) for t in logps)
    lead = beta * ((chosen - ref_chosen) - (rejected - ref_rejected))
    lead = torch.where(first, lead, -lead) - margin * (first ^ second).to(dtype)
    losses = torch.where(kept, -torch.nn.functional.logsigmoid(lead), 0)
    if reduction == "none":
        return losses
    return losses.sum() / kept.sum().clamp(min=1) if reduction == "mean" else losses.sum()


def check_options(beta: float, margin: float) -> None:
    """Raise if ``beta`` or ``margin`` is out of range."""
    check_number("beta", beta, positive=True)
    check_number("margin", margin)


def _flags(name: str, values: Any, device: torch.device) -> Tensor:
    try:
        flags = torch.as_tensor(values, device=device)
        if flags.dtype == torch.bool or ((flags == 0) | (flags == 1)).all():
            return flags.bool()
    except (TypeError, ValueError, RuntimeError):
        pass
    raise InputError(f"{name} must hold booleans, or 0 and 1, got {values!r:.80}.")
