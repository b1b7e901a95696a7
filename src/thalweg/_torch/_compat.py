"""The private parts of torch that the fine-tuner's passes and optimizers rely on."""

import platform

import torch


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
