"""Every private part of transformers that thalweg uses. Nothing here imports that library.

``tests/test_private.py`` reports any of them that a new release moves.
"""

from typing import Any

import torch

# Setting the public attribute would also change the configs of a model's other towers.
ATTENTION_ATTRIBUTE = "_attn_implementation_internal"


def attention_of(config: Any) -> str | None:
    """Return the name of a config's attention implementation."""
    return config._attn_implementation


def float32_patterns(model: Any, dtype: torch.dtype) -> list[str]:
    """Return the patterns of the tensors that ``from_pretrained`` keeps in float32."""
    always, in_float16 = model._keep_in_fp32_modules_strict, model._keep_in_fp32_modules
    return [*(always or ()), *((in_float16 or ()) if dtype == torch.float16 else ())]


def forget_conversions(model: Any) -> None:
    """Drop the model's record of how its checkpoint's tensors were converted as they loaded."""
    vars(model).pop("_weight_conversions", None)


def count_input_tokens(trainer: Any, batch: Any) -> None:
    """Add a batch to a ``Trainer``'s ``num_input_tokens_seen``."""
    trainer._track_num_input_tokens(batch)


def mark_scheduler_as_own(trainer: Any) -> None:
    """Have a ``Trainer`` make its scheduler anew at the next ``train()``, as it does its own."""
    trainer._created_lr_scheduler = True
