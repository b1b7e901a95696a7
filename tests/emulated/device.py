"""The device "emu", on torch's PrivateUse1 backend: ordinary tensors whose bytes are the host's.

Every kernel is the CPU's, run on aliases of the same bytes. As CUDA does, it refuses to mix
devices and has a generator of its own. It has one stream, so it cannot show a race.
"""

import collections
import contextlib
import functools
import sys
import types
import weakref

import torch
import torch.distributed as dist
from torch._C import DispatchKey
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
# In bytes. A test may set the total, which the device reports and does not enforce.
memory = types.SimpleNamespace(live=0, peak=0, total=8 * 2**30)
_limits = types.SimpleNamespace(apple=False)
_generator, _watchers, _libraries = torch.Generator(), [], []

# What makes the host wait on CUDA, apart from copies between the two.
_WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_coalesce"}
_WAITS |= {"_unique2", "unique_dim", "unique_consecutive", "repeat_interleave"}
_WAITS |= {"_linalg_eigh", "_linalg_svd", "_linalg_check_errors"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
_NOT_ON_APPLE = {"_linalg_eigh", "_linalg_svd", "linalg_qr"}
# These only arrange a sparse tensor's parts.
_SPARSE_SHELL = {"_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors"}
_SPARSE_SHELL |= {"_indices", "_values", "indices", "values", "_nnz", "sparse_dim", "dense_dim"}
_SPARSE_SHELL |= {"is_coalesced", "_coalesced_", "clone", "copy_sparse_to_sparse_", "copy_"}
_SPARSE_SHELL |= {"empty", "empty_like", "sparse_resize_", "resize_as_sparse_", "zero_"}
_SPARSE_SHELL |= {"sparse_resize_and_clear_"}


@contextlib.contextmanager
def watch():
    """Count ``launches``, ``waits`` and ``collectives`` by ``(operation, "folder/file.py:line")``.

    The block also starts ``memory.peak`` afresh.
    """
    kinds = ("launches", "waits", "collectives")
    seen = types.SimpleNamespace(**{kind: collections.Counter() for kind in kinds})
    memory.peak = memory.live
    _watchers.append(seen)
    try:
        yield seen
    finally:
        _watchers[:] = [other for other in _watchers if other is not seen]


def note(kind, name):
    if not _watchers:
        return
    frame, place = sys._getframe(1), "autograd"
    while frame and any(s in frame.f_code.co_filename for s in ("/torch/", "/emulated/device.py")):
        frame = frame.f_back
    if frame:
        place = f"{'/'.join(frame.f_code.co_filename.split('/')[-2:])}:{frame.f_lineno}"
    for seen in _watchers:
        getattr(seen, kind)[name, place] += 1


def _freed(size):
    memory.live -= size


def _storage_over(host):
    place = torch.device("emu", 0)
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), place, host.nbytes())
    memory.live += host.nbytes()
    memory.peak = max(memory.peak, memory.live)
    # A storage's Python object lives as long as the C++ one, so this holds the host's bytes.
    storage._host = host
    weakref.finalize(storage, _freed, host.nbytes())
    return storage


def _point(tensor, storage, like):
    """Make a tensor show a storage with another's geometry, touching no data."""
    geometry = (like.storage_offset(), like.shape, like.stride())
    aten.set_.source_Storage_storage_offset._op_dk(DispatchKey.CPU, tensor, storage, *geometry)
    return tensor


def _sparse(tensor, move):
    parts = (move(tensor._indices()), move(tensor._values()), tensor.shape)
    coalesced = tensor.is_coalesced()
    return torch.sparse_coo_tensor(*parts, is_coalesced=coalesced, check_invariants=False)


def to_device(host):
    if _limits.apple and host.dtype == torch.float64:
        raise TypeError("emu has no float64, like MPS")
    if host.is_sparse:
        return _sparse(host, to_device)
    blank = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return _point(blank, _storage_over(host.untyped_storage()), host)


def to_host(tensor):
    """Return a CPU tensor on the same bytes."""
    if tensor.is_cpu:
        return tensor
    if tensor.is_sparse:
        return _sparse(tensor, to_host)
    host = getattr(tensor.untyped_storage(), "_host", None)
    if host is None:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return alias.set_(host, tensor.storage_offset(), tensor.shape, tensor.stride())


def mapped(function, value):
    """Apply a function to each tensor in nested lists and tuples."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return [mapped(function, part) for part in value]
    return value


@functools.cache
def _facts(op):
    """Return the name, the places where a number stands for a tensor, and whether it draws."""
    name = op._schema.name.split("::")[1]
    boxed = [n for n, formal in enumerate(op._schema.arguments) if str(formal.type) == "Tensor"]
    plain = torch._C._should_allow_numbers_as_tensors(name)
    return name, [] if plain else boxed, torch.Tag.nondeterministic_seeded in op.tags


def _check(op, name, tensors, args, kwargs):
    target = kwargs.get("out", args[0] if args else None) if op._schema.is_mutable else None
    mixed = any(t.is_cpu and t.ndim for t in (args[:1] if name in _INDEXING else tensors))
    if mixed or (isinstance(target, torch.Tensor) and target.is_cpu):
        raise RuntimeError(f"Expected all tensors to be on the same device, not emu and cpu: {op}")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected an 'emu' device type for generator but found 'cpu': {op}")
    if _limits.apple and name in _NOT_ON_APPLE:
        raise NotImplementedError(f"emu has no {op}, like MPS")
    note("launches", name)
    indices = [i for i in args[1] if i is not None] if name in _INDEXING else []
    if name in _WAITS or any(i.dtype == torch.bool or i.is_cpu for i in indices):
        note("waits", name)


@contextlib.contextmanager
def _own_generator():
    hosts = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        yield
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


def _run(op, *args, **kwargs):
    (name, boxed, draws), originals = _facts(op), {}

    def alias(tensor):
        host = to_host(tensor)
        originals[id(host)] = tensor
        return host

    given = mapped(alias, args)
    options = {key: mapped(alias, value) for key, value in kwargs.items()}
    _check(op, name, originals.values(), args, kwargs)
    for place in boxed:
        if place < len(given) and isinstance(number := given[place], int | float):
            wide = isinstance(number, float) and any(
                map(torch.is_floating_point, originals.values())
            )
            given[place] = torch.tensor(number, dtype=torch.float64 if wide else None, device="cpu")
    if options.get("device") is not None:
        options["device"] = torch.device("cpu")
    with torch._C._DisableAutocast(), _own_generator() if draws else contextlib.nullcontext():
        result = op(*given, **options)

    def returned(host):
        if (mine := originals.get(id(host))) is None:
            return to_device(host)
        if not mine.is_sparse and (mine.shape, mine.stride()) != (host.shape, host.stride()):
            _point(mine, _storage_over(host.untyped_storage()), host)  # An out= that was resized.
        return mine

    outputs = mapped(returned, result)
    return tuple(outputs) if isinstance(result, tuple) else outputs


def _run_sparse(op, *args, **kwargs):
    if _limits.apple:
        raise NotImplementedError(f"emu has no sparse tensors, like MPS in older torch: {op}")
    if _facts(op)[0] in _SPARSE_SHELL:
        return op._op_dk(DispatchKey.SparseCPU, *args, **kwargs)
    return _run(op, *args, **kwargs)


def _copy(source, target, non_blocking=False):
    crosses = source.device != target.device
    name = "copy" if not crosses else "to_host" if target.is_cpu else "to_device"
    note("waits" if crosses and not non_blocking else "launches", name)
    to_host(target).copy_(to_host(source))
    return target


def _resize(tensor, size, memory_format=None):
    host = to_host(tensor).resize_(size, memory_format=memory_format)
    same = tensor.untyped_storage().nbytes() == host.untyped_storage().nbytes()
    storage = tensor.untyped_storage() if same else _storage_over(host.untyped_storage())
    return _point(tensor, storage, host)


def _empty(size, dtype=None, memory_format=None, **_):
    return to_device(torch.empty(size, dtype=dtype, memory_format=memory_format, device="cpu"))


def _empty_strided(size, stride, dtype=None, **_):
    return to_device(torch.empty_strided(size, stride, dtype=dtype, device="cpu"))


def _attention(q, k, v, mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """One fused kernel, as on CUDA. Left alone, an unknown device gets the float32 math path."""
    if mask is not None and mask.dtype == torch.bool:
        mask = q.new_zeros(mask.shape).masked_fill_(~mask, -torch.inf)
    if dropout_p or q.ndim != 4:
        plain = aten._scaled_dot_product_attention_math
        return plain(q, k, v, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]
    fused = aten._scaled_dot_product_flash_attention_for_cpu
    return fused(q, k, v, 0.0, is_causal, attn_mask=mask, scale=scale)[0]


def _register_kernels():
    kernels, rest = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([kernels, rest])
    rest.fallback(_run, "PrivateUse1")
    rest.fallback(_run_sparse, "SparsePrivateUse1")
    own = {"empty.memory_format": _empty, "empty_strided": _empty_strided}
    for name, kernel in (own | {"_copy_from": _copy, "resize_": _resize}).items():
        kernels.impl(name, kernel, "PrivateUse1")
    kernels.impl("scaled_dot_product_attention", _attention, "AutogradPrivateUse1")
    # As between the CPU and CUDA, a tensor's .data may be set to one on the other device.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        kernels.impl("_has_compatible_shallow_copy_type", lambda a, b: a.layout == b.layout, key)
    # Views change geometry alone, so the CPU's kernels serve as they are.
    views = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")
    sets = ("source_Storage", "source_Storage_storage_offset", "source_Tensor")
    for op in [getattr(aten, n).default for n in views] + [getattr(aten.set_, n) for n in sets]:
        kernels.impl(op, functools.partial(op._op_dk, DispatchKey.CPU), "PrivateUse1")
    # These have a default kernel, which would win over the fallback.
    for name in ("convolution", "convolution_backward", "native_layer_norm", "native_group_norm"):
        op = getattr(aten, name).default
        kernels.impl(op, functools.partial(_run, op), "PrivateUse1")
    shell = ("sparse_dim", "dense_dim", "is_coalesced", "indices", "values", "clone", "copy_")
    sums = [aten.add.Tensor, aten.add_.Tensor, aten.mul.Tensor]
    for op in [getattr(aten, name).default for name in (*shell, "empty_like")] + sums:
        kernels.impl(op, functools.partial(_run_sparse, op), "SparsePrivateUse1")


def _module():
    """Return ``torch.emu``, with the names of ``torch.cuda`` or of ``torch.mps``."""
    module = types.ModuleType("torch.emu")
    vars(module).update(
        dict.fromkeys(("is_available", "is_initialized"), lambda: True),
        **dict.fromkeys(("set_device", "synchronize", "empty_cache"), lambda *_: None),
        **dict.fromkeys(("device", "stream"), lambda _: contextlib.nullcontext()),
        device_count=lambda: 1,
        current_device=lambda: 0,
        _is_in_bad_fork=lambda: False,
        manual_seed_all=_generator.manual_seed,
        get_rng_state=lambda *_: _generator.get_state(),
        set_rng_state=lambda state, *_: _generator.set_state(state),
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
    )
    if _limits.apple:
        module.recommended_max_memory = lambda: memory.total
        module.current_allocated_memory = module.driver_allocated_memory = lambda: memory.live
        return module
    vars(module).update(
        # Gradient checkpointing restores a device's generator only where it finds this.
        _initialized=True,
        Stream=lambda *_, **__: torch.Stream("emu"),
        Event=lambda *_, **__: torch.Event("emu"),
        current_stream=lambda *_: torch.Stream("emu"),
        mem_get_info=lambda *_: (memory.total - memory.live, memory.total),
        **dict.fromkeys(("memory_allocated", "memory_reserved"), lambda *_: memory.live),
        max_memory_allocated=lambda *_: memory.peak,
        reset_peak_memory_stats=lambda *_: setattr(memory, "peak", memory.live),
    )
    return module


def _through_the_host(collective, *args, **kwargs):
    devices = set()
    aliases = mapped(lambda tensor: devices.add(tensor.device.type) or to_host(tensor), args)
    if "emu" in devices:
        note("collectives", collective.__name__)
    return collective(*aliases, **kwargs)


def install(*, apple):
    """Add the device to this process, for good. guard.cpp must be loaded already."""
    _limits.apple = apple
    _setup_privateuseone_for_python_backend("emu", backend_module=_module())
    _register_kernels()
    for name in ("all_reduce", "all_gather", "broadcast"):
        setattr(dist, name, functools.partial(_through_the_host, getattr(dist, name)))
    # The device has no allocator, so torch.load and deepcopy must not ask it for a storage.
    torch.serialization.register_package(
        1, lambda _: None, lambda s, place: _storage_over(s) if place.startswith("emu") else None
    )
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda storage: (
        _storage_over(storage._host.clone()) if storage.device.type == "emu" else clone(storage)
    )
