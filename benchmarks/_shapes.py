"""Llama models of published shapes, with random weights and no download."""

import torch
import transformers

_NAMES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
_NAMES += ("num_key_value_heads", "vocab_size", "tie_word_embeddings")
SHAPES = {
    "tiny": (2, 64, 128, 4, 2, 512, True),
    "small": (2, 512, 1536, 8, 2, 4096, False),
    "1B": (16, 2048, 8192, 32, 8, 128256, True),
    "8B": (32, 4096, 14336, 32, 8, 128256, False),
}
# Drawing billions of numbers on a CPU would take minutes, so the weights repeat these many.
_DRAWN = 2**22 + 1


def hollow(name: str, dtype: torch.dtype) -> torch.nn.Module:
    """Return a model on the ``meta`` device."""
    config = transformers.LlamaConfig(**dict(zip(_NAMES, SHAPES[name], strict=True)))
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


@torch.no_grad()
def random_model(name: str, dtype: torch.dtype, device: torch.device) -> torch.nn.Module:
    """Return a model with the same weights on any device."""
    model, generator = hollow(name, dtype), torch.Generator().manual_seed(0)
    count = min(_DRAWN, model.num_parameters())
    drawn, start = (0.02 * torch.randn(count, generator=generator)).to(device, dtype).repeat(2), 0
    for weight in model.parameters():
        values = torch.empty_like(weight, device=device)
        for part in values.view(-1).split(count):
            part.copy_(drawn[start : start + len(part)])
            start = (start + len(part) + 7) % count
        values = values if values.ndim > 1 else values.fill_(1)
        torch.utils.swap_tensors(weight, torch.nn.Parameter(values))
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
    return model
