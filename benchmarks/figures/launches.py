"""The counts of the GPU page."""

from . import block, load, pick, table

COLUMNS = ("", "launches", "layers", "head", "update", "waits", "update's bytes a weight")


def step() -> str:
    """One step of the 8B model, with and without the fast paths."""
    saved = load("launches", "step")
    versions = ", ".join(f"{n} {saved['versions'][n]}" for n in ("torch", "triton", "liger-kernel"))
    setting = (
        f"`{saved.command}` ({versions}). An 8B Llama in bf16 on torch's `meta` device takes four "
        "packed rows of 1,024 tokens with the default optimizer. No layer is recomputed unless the "
        "row says so, and all rows use variable-length attention."
    )
    return block(table(pick(saved["rows"], *COLUMNS)), setting)
