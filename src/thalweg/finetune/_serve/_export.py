"""``thalweg export``: write a plain model folder if MODEL is not one, and then any GGUF file."""

import contextlib
import dataclasses
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from thalweg._checks import import_extra
from thalweg._io import atomic_write, check_target, publish, storage_errors
from thalweg.errors import InputError, StorageError
from thalweg.finetune._config import FinetuneConfig
from thalweg.finetune._data._encoder import Encoder
from thalweg.finetune._model._load import ModelInfo, inspect_model, load_model
from thalweg.finetune._model._source import download_weights, weight_files
from thalweg.finetune._notices import LOG, Notices
from thalweg.finetune._output._export import write_side_files, write_weights
from thalweg.finetune._output._folder import RunFolder
from thalweg.finetune._serve._api import LLAMA_CPP_TYPES
from thalweg.finetune._serve._modelfile import modelfile
from thalweg.finetune._serve._unfinished import export_unfinished

_OWN_TYPE = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", None: "f32"}


def run_export(
    config: FinetuneConfig, out: Path, quantize: str | None, base: str | None
) -> dict[str, Any]:
    """Write MODEL to ``out``, and return what was written."""
    notify, as_gguf = Notices(), out.suffix.lower() == ".gguf"
    run = RunFolder(Path(config.model))
    plan = run.read_plan()
    if base is not None and plan is None:
        raise InputError(f"--base is for an unfinished run, and {config.model} holds none.")
    if as_gguf:
        import_extra("gguf", extra="gguf", purpose="Writing GGUF")
        for path in (out, _modelfile_of(out)):
            check_target(path, force=config.force)
            if path.exists() and not path.is_file():
                raise InputError(f"{path}: is not an ordinary file. Name another.")
    else:
        _check_new_folder(out)
    with _scratch(out) as scratch:
        plain, step = scratch / "model", None
        if plan is not None:
            step = export_unfinished(run, plan, config, base, plain, notify)
            info = inspect_model(dataclasses.replace(config, model=str(plain), revision=None))
        else:
            info = inspect_model(config)
        if as_gguf:
            written = _to_gguf(config, info, out, quantize, scratch, notify)
            return written | {"step": step}
        if plan is None:
            _write_plain(config, info, plain, notify)
        size = sum(path.stat().st_size for path in plain.rglob("*") if path.is_file())
        with storage_errors(out):
            plain.replace(out.resolve())
    return {"out": str(out), "modelfile": None, "type": None, "bytes": size, "step": step}


def _modelfile_of(out: Path) -> Path:
    return out.with_suffix(".Modelfile")


def _check_new_folder(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out}: exists. Name a new folder, or a file that ends in .gguf.")
    if not (folder := out.resolve().parent).is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"{folder}: is not a folder that can be written to.")


@contextlib.contextmanager
def _scratch(out: Path) -> Iterator[Path]:
    """Yield a temporary folder beside ``out``, so that results can be renamed into place."""
    with storage_errors(out):
        folder = tempfile.TemporaryDirectory(".partial", ".thalweg-", out.resolve().parent)
    with folder as name:
        yield Path(name)


def _stops(info: ModelInfo, notify: Notices) -> list[int]:
    """Return the tokens that end an answer, of which the first ends a turn of the template."""
    encoder = Encoder(info.tokenizer, info.stop_ids, notify)
    if info.tokenizer.chat_template:
        # A template that cannot be trained with may still be served.
        with contextlib.suppress(InputError):
            encoder.learn_template()
    return encoder.stop_ids


def _write_plain(config: FinetuneConfig, info: ModelInfo, folder: Path, notify: Notices) -> None:
    LOG.info("Loading %s", config.model)
    model = load_model(config, info, torch.device("cpu"), notify)
    write_side_files(folder, model, info.tokenizer, _stops(info, notify), config)
    write_weights(folder, model, config, notify)


def _to_gguf(
    config: FinetuneConfig,
    info: ModelInfo,
    out: Path,
    quantize: str | None,
    scratch: Path,
    notify: Notices,
) -> dict[str, Any]:
    from thalweg.finetune._serve._gguf import GGUFModel
    from thalweg.finetune._serve._gguf_vocabulary import UnsupportedError

    own, stops = _OWN_TYPE[info.dtype], _stops(info, notify)
    kind, program = quantize or own, shutil.which("llama-quantize")
    if kind in LLAMA_CPP_TYPES and program is None:
        whole = str(out.with_suffix(f".{own}.gguf"))
        raise InputError(
            f"--quantize {kind} needs llama.cpp's llama-quantize, which is not on the PATH. "
            f"Install llama.cpp, or use q8_0; or export to {whole} and, where it is installed, "
            f"run: {shlex.join(['llama-quantize', whole, str(out), kind.upper()])}"
        )
    origin, made = info.origins.base, scratch / "whole.gguf"
    try:
        converted = GGUFModel(info, stops, out.stem)
        if not info.is_plain:
            _write_plain(config, info, scratch / "model", notify)
            origin = dataclasses.replace(origin, name=str(scratch / "model"), revision=None)
        download_weights(origin)
        check_target(out, force=config.force, inputs=weight_files(origin))
        LOG.info("Writing %s", out)
        with storage_errors(out):
            converted.write(made, origin, own if kind in LLAMA_CPP_TYPES else kind)
    except UnsupportedError as error:
        raise _refusal(config, info, out, kind, str(error)) from None
    if kind in LLAMA_CPP_TYPES:
        made = _quantise(str(program), made, kind, out)
    check_target(out, force=config.force)
    with storage_errors(out):
        with contextlib.suppress(OSError):
            shutil.copymode(out, made)
        publish(made, out.resolve())
    with atomic_write(_modelfile_of(out), force=config.force) as file:
        file.write(modelfile(out.name, info.tokenizer, stops, notify).encode())
    paths = {"out": str(out), "modelfile": str(_modelfile_of(out))}
    return paths | {"type": kind, "bytes": out.stat().st_size}


def _quantise(program: str, whole: Path, kind: str, out: Path) -> Path:
    LOG.info("Quantising to %s with %s", kind, program)
    small = whole.with_name("quantised.gguf")
    done = subprocess.run(
        [program, whole, small, kind.upper()], capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        reason = " ".join(done.stderr.strip().splitlines()[-2:])
        raise StorageError(f"{out}: llama-quantize failed ({reason}). Try --quantize q8_0.")
    return small


def _refusal(config: FinetuneConfig, info: ModelInfo, out: Path, kind: str, why: str) -> InputError:
    """Return the error for a model that we cannot convert, with the commands that can."""
    steps, folder = [], config.model
    if not (info.is_plain and info.origins.base.is_local and info.origins.base.name == folder):
        folder = str(out.with_suffix(""))
        steps.append(["thalweg", "export", config.model, folder])
    two_steps = kind in LLAMA_CPP_TYPES
    first = str(out.with_suffix(".bf16.gguf") if two_steps else out)
    options = ["--outfile", first, "--outtype", "bf16" if two_steps else kind]
    steps.append(["python", "llama.cpp/convert_hf_to_gguf.py", folder, *options])
    if two_steps:
        steps.append(["llama-quantize", first, str(out), kind.upper()])
    return InputError(
        f"{config.model}: {why}, so it needs the converter in a clone of llama.cpp. Run: "
        + " && ".join(map(shlex.join, steps))
    )
