"""Every private part of torch that thalweg uses. ``tests/test_private.py`` reports any change."""

import platform
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree

BatchNorm = nn.modules.batchnorm._BatchNorm
# The attributes in which a module keeps the hooks that run before a pass, a save or a load.
PRE_HOOK_DICTS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
)
# The methods through which a stock layer computes its output.
FORWARD_METHODS = ("forward", "_conv_forward")

# One launch for a list of tensors.
foreach_add_, foreach_copy_ = torch._foreach_add_, torch._foreach_copy_
foreach_lerp_, foreach_mul_ = torch._foreach_lerp_, torch._foreach_mul_
foreach_norm, foreach_sign = torch._foreach_norm, torch._foreach_sign

# Unlike torch.compiler.disable, this does not import the compiler until the function is called.
disable_compiler = torch._disable_dynamo
# A context in which a tensor subclass acts as a plain tensor.
plain_tensors = torch._C.DisableTorchFunctionSubclass
tree_leaves = _pytree.tree_leaves


def version_of(tensor: Tensor) -> int:
    """Return a counter that rises whenever the tensor is changed in place."""
    return tensor._version


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor of which this is a view, or else the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def storage_users(storage: torch.UntypedStorage) -> int:
    """Return how many tensors and storage objects point at this memory."""
    return torch._C._storage_Use_Count(storage._cdata)


def sparse_indices(sparse: Tensor) -> Tensor:
    """Return a sparse tensor's indices, even if some repeat, which ``indices()`` refuses."""
    return sparse._indices()


def sparse_values(sparse: Tensor) -> Tensor:
    """Return the values that belong to :func:`sparse_indices`."""
    return sparse._values()


def active_ddp() -> Any:
    """Return the ``DistributedDataParallel`` whose forward pass is running, or None."""
    return DistributedDataParallel._active_ddp_module


def is_replica(module: nn.Module) -> bool:
    """Whether ``DataParallel`` made this module as a copy for one pass."""
    return "_is_replica" in vars(module)


def is_flattened(parameter: Tensor) -> bool:
    """Whether FSDP1 has made this parameter part of a flat parameter."""
    return hasattr(parameter, "_fsdp_flattened")


def onednn_linear(left: Tensor, right: Tensor) -> Tensor:
    """Return ``left @ right.T`` through oneDNN, where ``torch.backends.mkldnn`` is available."""
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


def backward_id() -> int:
    """Return a number that tells this backward pass from others, or -1 outside of any."""
    return torch._C._current_graph_task_id()


def accumulates_gradients() -> bool:
    """Whether the running backward pass fills ``.grad``, which ``autograd.grad`` does not."""
    return torch.autograd._is_checkpoint_valid()


def keeps_graph() -> bool:
    """Whether the running backward pass has ``retain_graph``, so that another may follow it."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def checkpoint_restores_generator(device: torch.device) -> bool:
    """Whether torch's gradient checkpointing replays a device's random numbers. On MPS it fails."""
    if device.type in ("cpu", "meta"):
        return True
    return bool(getattr(torch.get_device_module(device), "_initialized", False))


def cpu_has_bf16_products() -> bool:
    """Whether the processor's flags show bf16 matrix instructions: AVX512-BF16, AMX or Arm's."""
    if not torch.backends.mkldnn.is_available():
        return False
    if platform.machine().lower() in ("aarch64", "arm64"):
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    # On x86 that query also counts the emulation in plain AVX-512, which is many times slower.
    return torch.cpu._is_avx512_bf16_supported()
