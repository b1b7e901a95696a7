"""The fused norm and rotation equal the model's own, and stand in only where they do."""

import pytest
import torch
from transformers.models.cohere import modeling_cohere
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama import modeling_llama

from tests import tiny
from thalweg.lm._kernels._chooser import fast_kernels
from thalweg.lm._kernels._cpu import rms_norm, rotary


def with_gradients(function, *inputs):
    inputs = [part.clone().requires_grad_() for part in inputs]
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    loss = sum((out * torch.arange(out.numel()).view(out.shape).cos()).sum() for out in outputs)
    return outputs, torch.autograd.grad(loss, inputs)


@pytest.mark.parametrize("seed", range(5))
def test_the_kernels_equal_their_formulas(seed):
    generator = torch.Generator().manual_seed(seed)
    rows, length, half = torch.randint(1, 9, (3,), generator=generator).tolist()

    def draw(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    x, weight = draw(rows, 3, length, 2 * half).transpose(1, 2) * 10.0 ** (seed - 3), draw(2 * half)
    torch.testing.assert_close(
        with_gradients(lambda x, w: rms_norm(x, w, 1e-5, 1.0), x, weight),
        with_gradients(
            lambda x, w: x * (x.square().mean(-1, True) + 1e-5).rsqrt() * (1 + w), x, weight
        ),
    )
    cos, sin = draw(2, 1, length, 2 * half)
    query, key = x.transpose(1, 2), draw(rows, 1, length, 2 * half)
    torch.testing.assert_close(
        with_gradients(lambda q, k: rotary(q, k, cos, sin), query, key),
        with_gradients(
            lambda q, k: modeling_llama.apply_rotary_pos_emb(q, k, cos, sin), query, key
        ),
    )


def test_only_code_that_agrees_is_replaced_and_only_for_a_while():
    class CentredRMSNorm(modeling_llama.LlamaRMSNorm):
        def forward(self, x):
            return super().forward(x - x.mean(-1, keepdim=True))

    norms = [modeling_llama.LlamaRMSNorm(8), Gemma2RMSNorm(8), CentredRMSNorm(8)]
    root = torch.nn.ModuleList([*norms, tiny.model("cohere", layers=1).cpu()])
    sources = (modeling_llama, modeling_cohere)
    own, x = [source.apply_rotary_pos_emb for source in sources], torch.arange(16.0).view(2, 8)
    stock = [norm(x) for norm in norms]
    with fast_kernels(root):
        assert ["forward" in vars(norm) for norm in norms] == [True, True, False]
        # Cohere pairs neighbours, and not the two halves.
        assert [source.apply_rotary_pos_emb in own for source in sources] == [False, True]
        torch.testing.assert_close([norm(x) for norm in norms], stock)
    assert [source.apply_rotary_pos_emb for source in sources] == own
    assert not any("forward" in vars(norm) for norm in norms)
