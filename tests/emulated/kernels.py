"""CUDA's fast paths on emu: Triton's interpreter, and a stand-in for FlashAttention."""

import functools
import itertools

import numpy as np
import torch
from torch.nn.attention import varlen

from tests.emulated import device
from thalweg._torch._devices import KERNEL_DEVICES


def _varlen_attn(query, key, value, queries, keys, most_queries, most_keys, **options):
    """What FlashAttention documents: the causal mask is aligned at each sequence's last key."""
    assert options["window_size"] == (-1, 0) and queries.dtype == keys.dtype == torch.int32
    assert options["enable_gqa"] or query.shape[1] == key.shape[1]
    spans, outputs = (itertools.pairwise(device.to_host(e).tolist()) for e in (queries, keys)), []
    for (a, b), (c, d) in zip(*spans, strict=True):
        assert b - a <= most_queries and d - c <= most_keys
        q, k, v = (part.transpose(0, 1)[None] for part in (query[a:b], key[c:d], value[c:d]))
        mask = q.new_ones(b - a, d - c, dtype=torch.bool).tril(d - c - b + a)
        attend = torch.nn.functional.scaled_dot_product_attention
        outputs.append(attend(q, k, v, mask, scale=options["scale"], enable_gqa=True))
    return torch.cat(outputs, 2).squeeze(0).transpose(0, 1)


def _typed(number):
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    return tl.tensor(TensorHandle(np.array([number], np.float32), tl.float32), tl.float32)


def _on_the_host(run, kernel, *args, **kwargs):
    device.note("launches", kernel.fn.__name__)
    options = {name: device.mapped(device.to_host, value) for name, value in kwargs.items()}
    options["grid"] = kwargs["grid"]
    args = device.mapped(device.to_host, args)
    if not kernel.fn.__module__.startswith("liger_kernel"):
        return run(kernel, *args, **options)
    # Liger computes in bfloat16, which the interpreter gets wrong, and needs its floats typed.
    narrow = [a for a in args if torch.is_tensor(a) and a.dtype == torch.bfloat16]
    wide = {id(a): a.float() for a in narrow}
    run(kernel, *(_typed(a) if type(a) is float else wide.get(id(a), a) for a in args), **options)
    for tensor in narrow:
        tensor.copy_(wide[id(tensor)])


def install():
    """Without Triton, this adds only the attention."""
    KERNEL_DEVICES.add("emu")
    varlen.varlen_attn = _varlen_attn
    try:
        import triton.language as tl
        from triton.language.extra import libdevice
        from triton.runtime.interpreter import InterpretedFunction
    except ImportError:
        return
    # Liger's norm calls this, and the interpreter has no libdevice.
    libdevice.rsqrt = lambda x: tl.rsqrt(x)
    run = functools.partial(_on_the_host, InterpretedFunction.run)
    InterpretedFunction.run = lambda *args, **kwargs: run(*args, **kwargs)
