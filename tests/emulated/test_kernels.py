"""The Triton kernels, under the interpreter and through the compiler: ``make test-device``."""

import functools
import math

import pytest
import torch

from tests import emulated
from thalweg._torch._devices import agrees
from thalweg.optim._kernels import _chooser, _plain
from thalweg.optim._residuals import Residual
from thalweg.optim._update import StepSize

needs_triton = pytest.mark.skipif(
    not emulated.HAS_TRITON, reason="make test-device installs Triton"
)
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def test_a_fast_path_that_differs_or_raises_gives_way_with_a_warning():
    place = torch.device("cpu")
    with torch.inference_mode():
        assert agrees("It", place, torch.is_grad_enabled)
    for check, words in ((lambda: False, "results differ"), (lambda: 1 / 0, "ZeroDivisionError")):
        with pytest.warns(UserWarning, match=f"It failed its check on cpu.*{words}.*plain version"):
            assert not agrees("It", place, check)


def passes_of_random_shapes():
    from thalweg.optim._kernels import _fused

    generator = torch.Generator().manual_seed(0)
    for dtype in DTYPES * 2:
        count, *sides = (int(torch.randint(1, n, (), generator=generator)) for n in (4, 300, 300))
        gradient = torch.randn(count, *sides, generator=generator).to("emu", dtype)
        for turned in (gradient, gradient.mT):
            ours, plain = (_chooser._results(passes, turned) for passes in (_fused, _plain))
            for got, wanted in zip(ours, plain, strict=True):
                # Two roundings of one value are at most one spacing apart.
                spacing = torch.finfo(got.dtype).eps if got.itemsize < 4 else 1e-4
                torch.testing.assert_close(got.cpu(), wanted.cpu(), rtol=spacing, atol=1e-3)


def rounding():
    from thalweg.optim._kernels import _fused

    def stepped(weights, lr, key=0):
        weights, size = weights.to("emu")[None], StepSize(lr, 0.0, (key,))
        factor = torch.ones(1, device="emu")
        _fused.step_(weights, torch.ones_like(weights), None, None, factor, size, 0)
        return weights[0].cpu()

    for dtype in DTYPES[1:]:
        every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
        # Triton's interpreter misreads bfloat16's subnormal numbers.
        normal = (every.abs() >= torch.finfo(dtype).tiny) | (dtype == torch.float16)
        every = every.where(every.isfinite() & normal, 0).view(256, 256)
        assert torch.equal(stepped(every, 0.0), every)
        for value in (1.5, -3e-3, 2e-6):
            start = torch.full((128, 256), value, dtype=dtype)
            spacing = float(start[0, 0] - torch.nextafter(start[0, 0], start.new_tensor(-math.inf)))
            fell, again = (stepped(start, spacing / 4, key) != start for key in (0, 1))
            assert (start.double() - stepped(start, spacing / 4)).unique().tolist() == [0, spacing]
            assert fell.float().mean() == pytest.approx(1 / 4, abs=0.01)
            for other in (again, fell.roll(1, 0), fell.roll(1, 1)):
                assert (fell & other).float().mean() == pytest.approx(1 / 16, abs=0.006)


def faults_are_noticed():
    from thalweg.lm._kernels import _gpu, _liger, _varlen
    from thalweg.optim._kernels import _fused

    like = torch.empty(0, device="emu", dtype=torch.bfloat16)
    checks = [
        (_fused, "step_", lambda w, *rest: None, lambda: _chooser._same(_fused, like)),
        (_fused, "clip", lambda lower, rest: (lower, rest), lambda: _chooser._same(_fused, like)),
        (_liger, "swiglu", torch.mul, lambda: _gpu._same(_liger, like)),
        (
            torch.nn.attention.varlen,
            "varlen_attn",
            _ignoring_prefixes(),
            lambda: _varlen._same(like, 4, 2, 8),
        ),
    ]
    for module, name, fault, check in checks:
        assert check()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(module, name, fault)
            assert not check(), name


def _ignoring_prefixes():
    right = torch.nn.attention.varlen.varlen_attn
    return lambda q, k, v, queries, keys, *rest, **more: right(
        q, k, v, queries, queries, *rest, **more
    )


@needs_triton
@pytest.mark.parametrize("check", [passes_of_random_shapes, rounding, faults_are_noticed])
def test_under_the_interpreter(check):
    emulated.call(check, kernels=True)


@needs_triton
@pytest.mark.parametrize("architecture", [80, 89, 90])
def test_the_kernels_compile_as_they_are_launched(architecture, monkeypatch, tmp_path):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction, mangle_type

    from thalweg.optim._kernels import _fused

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compiled = set()

    def compile_it(kernel, *args, grid, warmup, num_warps=4, **constants):
        given = dict(zip(kernel.arg_names, args, strict=False)) | constants
        # As at a launch: 1 and None are constants, and multiples of 16 are known as such.
        free = {name: value for name, value in given.items() if name not in constants}
        fixed = {
            name
            for name, value in free.items()
            if value is None or (type(value) is int and value == 1)
        }
        constants |= {name: free.pop(name) for name in fixed}
        types = {name: mangle_type(free[name]) if name in free else "constexpr" for name in given}
        aligned = {
            (kernel.arg_names.index(name),): [["tt.divisibility", 16]]
            for name, value in free.items()
            if torch.is_tensor(value) or (isinstance(value, int) and value % 16 == 0)
        }
        source = triton.compiler.ASTSource(kernel, types, constants, aligned)
        target = GPUTarget("cuda", architecture, 32)
        built = triton.compile(source, target=target, options={"num_warps": num_warps})
        # What a block may have on sm_89, the least of the three.
        assert built.asm["cubin"] and built.metadata.shared <= 99 * 1024
        compiled.add(kernel.fn.__name__)

    monkeypatch.setattr(JITFunction, "run", compile_it)
    for dtype in DTYPES:
        gradient = torch.empty(2, 4096, 2048, dtype=dtype, device="meta")
        for turned in (gradient, gradient.mT)[: 1 + (dtype == torch.bfloat16)]:
            _chooser._results(_fused, turned)
        step = functools.partial(_fused.step_, gradient, gradient)
        step(None, None, gradient.new_ones(2).float(), StepSize(0.1, 0.0, (0,)), 0)
    gradient = gradient.bfloat16()
    size = StepSize(0.1, 0.0, (0,), Residual(gradient.flatten().to(torch.int8), 0))
    _fused.step_(gradient, gradient, None, None, gradient.new_ones(2).float(), size, 0)
    assert compiled == {"square_sums", "project", "step", "clip"}
