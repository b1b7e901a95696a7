"""Initialise the special tokens that the data trains but that the model has never learned.

A base model often has the tokens of a chat template, such as ``<|im_end|>``, with the same rows as
dozens of spare ones. No hidden state can then make one likelier than the others, so with frozen
embeddings the model never learns to stop, and with trained ones it does so slowly.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from thalweg.finetune._model._changes import note_token_rows
from thalweg.finetune._notices import Notices

# The unit is a typical row's distance from the mean row. In SmolLM2-135M, <|im_end|> has
# near-duplicates at 0.02; in its Instruct version, which has learned the token, the nearest row is
# at 0.2.
_DUPLICATE_DISTANCE = 0.05
# How far a token is moved, in the same unit. A model soon learns to aim at a random direction, and
# this much lets even a narrow one lift the token above all of its duplicates together.
_STEP = 2.0
_ROWS_AT_ONCE, _SAMPLE = 2048, 1024


@torch.no_grad()
def separate_untrained_tokens(
    model: Any, tokenizer: Any, trained: Collection[int], notify: Notices
) -> None:
    """Perturb the LM head's row of each added token in ``trained`` with two near-duplicates."""
    added = sorted(set(trained) & tokenizer.added_tokens_decoder.keys())
    table = getattr(model.get_output_embeddings(), "weight", None)
    if table is None or not (added := [token for token in added if token < len(table)]):
        return
    sample = table[:: max(1, len(table) // _SAMPLE)].float()
    spread = float((sample - sample.mean(dim=0)).norm(dim=1).median())
    untrained = _with_duplicates(table, added, _DUPLICATE_DISTANCE * spread)
    for token in untrained:
        way = torch.randn(table.shape[1], generator=torch.Generator().manual_seed(token))
        table[token] += (_STEP * spread * way / way.norm()).to(table)
    if untrained:
        note_token_rows(model, table, untrained)
        names = ", ".join(tokenizer.convert_ids_to_tokens(untrained))
        notify(f"The model was never trained on {names}; each gets an embedding of its own.")


def _with_duplicates(table: Tensor, tokens: list[int], distance: float) -> list[int]:
    rows, near = table[tokens].float(), torch.zeros(len(tokens), device=table.device)
    for part in table.split(_ROWS_AT_ONCE):
        near += (torch.cdist(rows, part.float()) < distance).sum(dim=1)
    return [token for token, count in zip(tokens, near.tolist(), strict=True) if count > 2]
