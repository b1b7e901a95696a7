""":func:`export`, which checks its options before loading any heavy library."""

import os
from pathlib import Path
from typing import Any

from thalweg._checks import check_choice
from thalweg.errors import InputError
from thalweg.finetune._api import PathLike
from thalweg.finetune._config import FinetuneConfig, spell_out

# The types that the gguf package writes, and those that only llama.cpp's own program does.
OWN_TYPES = ("f32", "f16", "bf16", "q8_0")
LLAMA_CPP_TYPES = (
    *("q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "q4_0", "q4_1", "q4_k_s", "q4_k_m"),
    *("q5_0", "q5_1", "q5_k_s", "q5_k_m", "q6_k", "iq4_nl", "iq4_xs"),
)
EXPORT_OPTIONS = ("revision", "chat_template", "memory", "force", "trust_remote_code")


def model_config(model: PathLike, **options: Any) -> FinetuneConfig:
    """Return the options of a job that reads a model and no data."""
    return FinetuneConfig.from_arguments(model=model, demo=True, **options)


def export(
    model: PathLike,
    out: PathLike,
    *,
    quantize: str | None = None,
    base: PathLike | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Write a model as GGUF for llama.cpp and Ollama, or as an ordinary ``transformers`` folder.

    Args:
        model: A hub name or a folder. An adapter is merged into its base model, a quantised
            checkpoint is dequantised, and an unfinished run gives the weights of its checkpoint.
        out: A file that ends in ``.gguf``, or else a new folder.
        quantize: For GGUF: ``f32``, ``f16``, ``bf16`` or ``q8_0``; or a type such as ``q4_k_m``,
            which needs ``llama-quantize`` on the PATH. None keeps the model's own dtype.
        base: For an unfinished run: the model that it began with, if that has moved.
        **options: ``revision``, ``chat_template``, ``memory`` and ``trust_remote_code``, as for
            :func:`finetune`; and ``force``, to replace a GGUF file and its Modelfile.

    Returns:
        A dict with ``out``; the ``modelfile`` for Ollama and the ``type`` of a GGUF file, else
        None; the ``bytes`` written; and the ``step`` of an unfinished run, else None.

    Raises:
        ValueError: If an option, the model or ``out`` cannot be used. For a model that only
            llama.cpp can convert, the message has that command.
        ImportError: If GGUF is asked for without the ``gguf`` extra.
    """
    if unknown := sorted(options.keys() - set(EXPORT_OPTIONS)):
        raise TypeError(f"got an unexpected keyword argument {unknown[0]!r}")
    target = Path(out).expanduser()
    if quantize is not None:
        quantize = str(quantize).lower()
        check_choice("--quantize", quantize, OWN_TYPES + LLAMA_CPP_TYPES)
        if target.suffix.lower() != ".gguf":
            raise InputError(f"--quantize is for GGUF, and {target} does not end in .gguf.")
    config = model_config(model, **options)
    from thalweg.finetune._serve._export import run_export

    return run_export(config, target, quantize, None if base is None else os.fspath(base))


export.__signature__ = spell_out(export, EXPORT_OPTIONS)  # type: ignore[attr-defined]
