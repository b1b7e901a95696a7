"""The figures of AlignSAM."""

from . import block, load, ratio, table

PEER, SAM = "pytorch-optimizer SAM", "ours as SAM"
PEAK = "peak tensors ÷ weights"


def speed() -> str:
    """A step's time and memory."""
    rows = (saved := load("align_sam", "step")).named()
    setting = (
        "An MLP of 2.9M weights with one BatchNorm, batches of 64 and 16, fused SGD and one "
        f"thread. Medians and ranges of {len(rows[PEER]['ms a step'])} turns."
    )
    return block(saved.caption(setting, "pytorch-optimizer"), table(saved["rows"]))


def result() -> str:
    """The one result on the method's page."""
    rows = load("align_sam", "step").named()
    speed = ratio(rows[PEER]["ms a step"], rows[SAM]["ms a step"])
    return block(
        f"As plain SAM on an MLP, a step is {speed:.1f} times as fast as pytorch-optimizer's, in "
        f"{rows[SAM][PEAK] / rows[PEER][PEAK]:.2f} times its memory."
    )
