"""Copying to an accelerator without a sync, and checking a fast kernel before it is used."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

# The kinds of device that Triton, Liger and FlashAttention run on. All of them have float64.
KERNEL_DEVICES = {"cuda"}


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a tensor on a device. A copy from the CPU does not wait for the device's queue."""
    # MPS shares the host's memory, and might read the source after it is freed.
    if not tensor.is_cpu or device.type in ("cpu", "mps"):
        return tensor.to(device)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def vocabulary_rows(width: int) -> int:
    """Return how many of a vocabulary's rows a device takes at once.

    It is about twice the width, so that a tile of logits is as large as a layer's own tensors.
    """
    return 1024 * max(1, width // 512)


def sample(*shape: int, like: Tensor) -> Tensor:
    """Return fixed, normally distributed numbers. No random state is touched."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, device="cpu").to(like.device, like.dtype)


def close(ours: Tensor, plain: Tensor, tolerance: float) -> bool:
    """Whether two results differ by at most this fraction of the reference's norm."""
    gap = torch.linalg.vector_norm(ours.float() - plain.float())
    return bool(gap <= tolerance * torch.linalg.vector_norm(plain.float()))


def agrees(name: str, device: torch.device, check: Callable[[], bool]) -> bool:
    """Compare a fast kernel with its plain reference, and warn if it cannot be used.

    The comparison is isolated from the autocast, the gradient mode and the gradient checkpointing
    of the pass that it interrupts.
    """
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
        ):
            if check():
                return True
        reason = "its results differ from the plain version's"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Compilers, drivers and libraries each raise their own kinds.
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
    warnings.warn(
        f"{name} failed its check on {device} ({reason}), so the slower, plain version is used.",
        stacklevel=2,
    )
    return False
