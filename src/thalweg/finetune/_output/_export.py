"""Writing the result: the source checkpoint, with new weights.

Configs and tokenizer files are copied, since saving them through transformers would rewrite them
for its own version alone. Every tensor of the source is written under its name, in its type and in
its shard, a piece at a time, whether or not the model that was trained holds it. Only a quantised
source gives a result with other tensors: those of the model that it was made from.
"""

import json
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from thalweg._io import storage_errors
from thalweg.errors import InputError, StorageError
from thalweg.finetune._config import FinetuneConfig
from thalweg.finetune._model._adapter import write_adapter
from thalweg.finetune._model._changes import PlainWeights, changes_of
from thalweg.finetune._model._load import overflows_in_float16
from thalweg.finetune._model._names import CheckpointNames
from thalweg.finetune._model._origin import Origin, Origins
from thalweg.finetune._model._source import (
    NON_TEXT_MODULES,
    PIECE,
    STORED_TYPES,
    StoredTensor,
    side_files,
    stored_tensors,
)
from thalweg.finetune._notices import Notices
from thalweg.finetune._output._result import ADAPTER
from thalweg.optim.internal import stochastic_round_

_TYPE_NAMES = {dtype: name for name, dtype in STORED_TYPES.items()}
_WEIGHT_TYPES = (torch.float32, torch.bfloat16, torch.float16)
# Elements at the start of each tensor: enough rows to show a wrong order of experts or of heads.
_COMPARED = 2**17
_SHARD_BYTES = 5 * 10**9
_TEMPLATE = "chat_template.jinja"
_HOLD_TEMPLATES = ("tokenizer_config.json", "chat_template.json", "processor_config.json")


class _Unpacked(StoredTensor):
    """A tensor of the result whose values only the loaded model has."""


def write_side_files(
    folder: Path, model: Any, tokenizer: Any, stop_ids: list[int], config: FinetuneConfig
) -> None:
    """Write all of the result but its weights, and check that those can be written.

    It is called before step 1, with the weights as they were loaded, so that a run fails early.

    Raises:
        InputError: If a weight cannot be put back under the source's name.
        StorageError: If the result will not fit on the disk.
    """
    origins = Origins.of(config)
    tensors, files = _result_tensors(model, origins.base), side_files(origins)
    types = _result_types(tensors, config.dtype)
    _check_weights(model, tensors, types, config.model)
    with storage_errors(folder):
        shutil.rmtree(folder, ignore_errors=True)
        for name, path in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)
        had = _read(folder / "generation_config.json").get("eos_token_id")
        _set_stops(folder, tokenizer, stop_ids, had or model.generation_config.eos_token_id)
        if tokenizer.chat_template and (config.chat_template or not _has_template(folder)):
            _set_template(folder, tokenizer.chat_template)
        if changes_of(model).quantised_source:
            _unset_quantisation(folder)
            _set_dtype(folder, str(model.dtype).removeprefix("torch."))
        if config.dtype:
            _set_dtype(folder, config.dtype)
    needed = sum(tensor.size * types[tensor.name].itemsize for tensor in tensors)
    if (free := shutil.disk_usage(folder).free) < needed:
        raise StorageError(
            f"{folder}: the result needs {needed / 2**20:,.0f} MiB of disk space, and "
            f"{free / 2**20:,.0f} MiB is free. Make room, or change --out."
        )


def write_weights(folder: Path, model: Any, config: FinetuneConfig, notify: Notices) -> None:
    """Write the weights beside the side files, as safetensors, and any adapter that was trained."""
    base = Origins.of(config).base
    tensors = _result_tensors(model, base)
    types = _result_types(tensors, config.dtype)
    if overflows_in_float16(model):
        notify("The trained model overflows in float16, so it is saved in float32.")
        types = _result_types(tensors, "float32")
        with storage_errors(folder):
            _set_dtype(folder, "float32")
    waiting = {tensor.name: tensor for tensor in tensors}
    names = CheckpointNames(model, list(waiting))
    if lost := names.unplaced():
        raise InputError(f"{config.model}: no longer has {lost[0]}. Restore it, and run again.")
    with storage_errors(folder):
        places = _write_headers(folder, tensors, types)

        def write(stored: StoredTensor, trained: Tensor | None) -> None:
            path, offset = places[stored.name]
            with path.open("r+b") as file:
                file.seek(offset)
                for piece in _pieces(stored, trained, types[stored.name], config.seed):
                    file.write(piece.contiguous().view(torch.uint8).numpy().data)

        for name, trained in names:
            write(waiting.pop(name), trained)
        for stored in waiting.values():
            write(stored, None)
        for path in {path for path, _ in places.values()}:
            with path.open("r+b") as file:
                os.fsync(file.fileno())
    with storage_errors(folder, SafetensorError):
        write_adapter(folder / ADAPTER, model, base)


def _result_tensors(model: Any, base: Origin) -> list[StoredTensor]:
    """Describe the source's tensors; for a quantised one, those that it had before."""
    stored = stored_tensors(base)
    if not changes_of(model).quantised_source:
        return stored
    plain, firsts = PlainWeights(model), dict[object, str]()
    for name in plain.held:
        firsts.setdefault(plain.parameters.get(name, name), name)
    untied = {name: plain.held[name].to("meta") for name in firsts.values()}
    tensors: list[StoredTensor] = []
    total = 0
    for name, tensor in revert_weight_conversion(model, untied).items():
        total += tensor.nbytes
        shard = Path(str(total // _SHARD_BYTES))
        tensors.append(_Unpacked(name, shard, tensor.dtype, tuple(tensor.shape)))
    for tensor in (t for t in stored if any(map(NON_TEXT_MODULES.match, t.name.split(".")))):
        if tensor.dtype.itemsize == 1:
            raise InputError(
                f"{base}: its vision or audio part is quantised too ({tensor.name}), and cannot be "
                "put into the result. Use the unquantised original."
            )
        tensors.append(tensor)
    return tensors


def _result_types(tensors: list[StoredTensor], asked: str | None) -> dict[str, torch.dtype]:
    """Return each tensor's dtype. ``asked`` replaces the main one; wider tensors keep theirs."""
    types = {tensor.name: tensor.dtype for tensor in tensors}
    if asked is None:
        return types
    sizes, new = Counter[torch.dtype](), getattr(torch, asked)
    for tensor in tensors:
        sizes[tensor.dtype] += tensor.size
    main = max(_WEIGHT_TYPES, key=sizes.__getitem__)
    replaced = {main, torch.bfloat16, torch.float16}
    return {name: new if dtype in replaced else dtype for name, dtype in types.items()}


def _check_weights(
    model: Any, tensors: list[StoredTensor], types: dict[str, torch.dtype], source: str
) -> None:
    """Check that exporting the untrained weights would reproduce the source checkpoint."""
    waiting = {tensor.name: tensor for tensor in tensors}
    names = CheckpointNames(model, list(waiting))
    wrong = names.unplaced()
    inexact = changes_of(model).inexact
    wrong += [name for name, held in names if not _resembles(held, waiting.pop(name), inexact)]
    wrong += [name for name, stored in waiting.items() if isinstance(stored, _Unpacked)]
    if wrong:
        raise InputError(
            f"{source}: transformers changes {len(wrong)} of its weights, such as {wrong[0]}, in a "
            "way that cannot be undone for the result. Load the model, save it with "
            "save_pretrained, and train that folder."
        )
    for stored in waiting.values():
        if types[stored.name] == torch.float16 != stored.dtype and any(
            (piece.half().isinf() & piece.isfinite()).any() for piece in stored.pieces()
        ):
            raise InputError(f"{source}: {stored.name} overflows in float16. Use another --dtype.")


def _resembles(held: Tensor | None, stored: StoredTensor, inexact: bool) -> bool:
    if held is None or tuple(held.shape) != stored.shape:
        return False
    if not stored.size or isinstance(stored, _Unpacked) or (inexact and held.ndim < 2):
        return True
    first = next(stored.pieces())[:_COMPARED].float()
    mine = held.flatten()[: len(first)].to("cpu", torch.float32)
    # Loading may have rounded the values, and given a few untrained tokens new rows.
    close = torch.isclose(mine, first, rtol=2**-7, atol=2**-24, equal_nan=True)
    # An adapter or 4 bits change every value, but far less than a wrong order of rows does.
    return float(close.float().mean()) >= 0.9 or (
        inexact and float(torch.cosine_similarity(mine, first, dim=0)) > 0.5
    )


def _write_headers(
    folder: Path, tensors: list[StoredTensor], types: dict[str, torch.dtype]
) -> dict[str, tuple[Path, int]]:
    """Begin a file for each of the source's, and return where each tensor's bytes go."""
    sources = list(dict.fromkeys(tensor.file for tensor in tensors))
    places, total = {}, 0
    for number, source in enumerate(sources, 1):
        shard = f"-{number:05}-of-{len(sources):05}" if len(sources) > 1 else ""
        path, entries, end = folder / f"model{shard}.safetensors", {}, 0
        mine = [tensor for tensor in tensors if tensor.file == source]
        # The widest types first, so that every tensor is aligned.
        for tensor in sorted(mine, key=lambda tensor: -types[tensor.name].itemsize):
            dtype, start = types[tensor.name], end
            end += tensor.size * dtype.itemsize
            entry: dict[str, Any] = {"dtype": _TYPE_NAMES[dtype], "shape": tensor.shape}
            entries[tensor.name] = entry | {"data_offsets": (start, end)}
        header = json.dumps({"__metadata__": {"format": "pt"}} | entries).encode()
        header += b" " * (-len(header) % 8)
        path.write_bytes(len(header).to_bytes(8, "little") + header)
        for name, entry in entries.items():
            places[name] = (path, 8 + len(header) + entry["data_offsets"][0])
        total += end
    if len(sources) > 1:
        shards = {name: path.name for name, (path, _) in sorted(places.items())}
        index = {"metadata": {"total_size": total}, "weight_map": shards}
        _write(folder / "model.safetensors.index.json", index)
    return places


def _pieces(
    stored: StoredTensor, trained: Tensor | None, dtype: torch.dtype, seed: int
) -> Iterator[Tensor]:
    """Yield one tensor of the result, flattened and in its type."""
    if trained is None or not (stored.size or isinstance(stored, _Unpacked)):
        yield from (piece.to(dtype) for piece in stored.pieces())
        return
    pieces = (piece.cpu() for piece in trained.flatten().split(PIECE))
    if trained.dtype == dtype or not trained.is_floating_point() or isinstance(stored, _Unpacked):
        yield from (piece.to(dtype) for piece in pieces)
        return
    for index, (new, old) in enumerate(zip(pieces, stored.pieces(), strict=True)):
        piece = new.to(dtype)
        if dtype.itemsize == 2 and new.dtype == torch.float32:
            # Rounding to nearest would erase a small update.
            stochastic_round_(piece, new.clone(), (seed, stored.offset or 0, index))
        # A weight that training did not change keeps the precision that loading rounded away.
        yield torch.where(new == old.to(new.dtype), old.to(dtype), piece)


def _set_stops(folder: Path, tokenizer: Any, stop_ids: list[int], had: Any) -> None:
    """Add the stop tokens that training used to the generation config."""
    had = [had] if isinstance(had, int) else list(had or [])
    stops = list(dict.fromkeys([*had, *stop_ids]))
    path = folder / "generation_config.json"
    if stops != had or not path.exists():
        config = _read(folder / "config.json")
        own = {key: config.get(key) for key in ("bos_token_id", "pad_token_id")}
        given = _read(path) or {key: value for key, value in own.items() if value is not None}
        _write(path, given | {"eos_token_id": stops if len(stops) > 1 else stops[0]})
    path = folder / "tokenizer_config.json"
    if (given := _read(path)).get("eos_token", tokenizer.eos_token) is None:
        _write(path, given | {"eos_token": tokenizer.eos_token})


def _has_template(folder: Path) -> bool:
    found = (_read(folder / name).get("chat_template") for name in _HOLD_TEMPLATES)
    return (folder / _TEMPLATE).exists() or any(found)


def _set_template(folder: Path, template: str) -> None:
    """Put the template in every place where a reader might find the old one."""
    shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
    (folder / _TEMPLATE).write_text(template, encoding="utf-8", newline="")
    for name in _HOLD_TEMPLATES:
        if "chat_template" in (given := _read(folder / name)):
            _write(folder / name, given | {"chat_template": template})


def _set_dtype(folder: Path, dtype: str) -> None:
    def changed(config: Any) -> Any:
        if not isinstance(config, dict):
            return config
        named = {key: dtype for key in ("dtype", "torch_dtype") if config.get(key)}
        return {key: changed(value) for key, value in config.items()} | named

    given = _read(folder / "config.json")
    config = changed(given)
    if not (config.get("dtype") or config.get("torch_dtype")):
        config["torch_dtype"] = dtype  # Both transformers 4 and 5 read this name.
    if config != given:
        _write(folder / "config.json", config)


def _unset_quantisation(folder: Path) -> None:
    config = _read(folder / "config.json")
    for part in (config, config.get("text_config") or {}):
        part.pop("quantization_config", None)
    _write(folder / "config.json", config)


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _write(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
