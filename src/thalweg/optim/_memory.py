"""The temporary accelerator memory that the hooked optimizers' update needs."""

from thalweg._torch import vocabulary_rows
from thalweg.optim._rounding import DEVICE_TABLE
from thalweg.optim._spectral_rule import RANK
from thalweg.optim._update import _DEVICE_CHUNK

# These count the float32 copies of a chunk in the plain passes, and of a padded low-rank factor.
_CHUNK_COPIES, _THIN_COPIES = 5, 12


def device_update_bytes(*, layer: int, matrix: int, sides: int, width: int, held: int) -> int:
    """Return an upper bound in bytes for the plain passes, which also covers the fused ones.

    Args:
        layer: The number of gradient elements that wait for their layer's last gradient.
        matrix: The number of elements in the layers' largest parameter.
        sides: The sum of the rows and columns of a layer's matrices.
        width: The hidden size of the embedding and the output head.
        held: The bytes per stored weight.
    """
    block = vocabulary_rows(width) * width
    chunk = 4 * _CHUNK_COPIES * min(_DEVICE_CHUNK, max(matrix, block))
    noise = 4 * DEVICE_TABLE if held < 4 else 0
    return max(layer * held + 4 * _THIN_COPIES * RANK * sides, block * (4 + held)) + chunk + noise
