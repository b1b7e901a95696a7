"""What the hooked optimizers' update takes for a moment on a device."""

from thalweg._torch import vocabulary_rows
from thalweg.optim._rounding import DEVICE_TABLE
from thalweg.optim._spectral_rule import RANK
from thalweg.optim._update import _DEVICE_CHUNK

# The float32 copies of a chunk in the plain passes, and of a thin factor, padding included.
_CHUNK_COPIES, _THIN_COPIES = 5, 12


def device_update_bytes(*, layer: int, matrix: int, sides: int, width: int, held: int) -> int:
    """Return a bound that holds for the plain passes, and so for the fused ones.

    Args:
        layer: The elements of the gradients that wait for their layer's last.
        matrix: The elements of the layers' largest parameter.
        sides: The sum of the rows and columns of a layer's matrices.
        width: That of the vocabulary's matrices.
        held: The bytes of a weight.
    """
    block = vocabulary_rows(width) * width
    chunk = 4 * _CHUNK_COPIES * min(_DEVICE_CHUNK, max(matrix, block))
    noise = 4 * DEVICE_TABLE if held < 4 else 0
    return max(layer * held + 4 * _THIN_COPIES * RANK * sides, block * (4 + held)) + chunk + noise
