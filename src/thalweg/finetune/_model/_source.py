"""The files of the checkpoint that a run starts from, read a piece of a tensor at a time."""

import json
import math
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from thalweg.errors import InputError
from thalweg.finetune._data._files import refuse_pointer
from thalweg.finetune._model._origin import Origin, Origins

# By their names in a safetensors header.
STORED_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
# The elements of a tensor that are in memory at once.
PIECE = 2**20
# In the order in which transformers prefers them.
_WEIGHTS = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
# The parts of a multimodal model that only images, video or sound pass through.
NON_TEXT_MODULES = re.compile(
    r"(vision|visual|audio|image|video|high_res|multi_modal|aligner|connector|merger|projector)(_|$)"
)
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "tekken.json", "vocab.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json"),
)
# What servers and converters read beside the weights. Loading fetches only some of them.
_SIDE_FILES = (
    *("config.json", "generation_config.json", *TOKENIZER_FILES),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)
_SIDE_PATTERNS = (
    *("*.model", "tokenizer.model.*", "*.tiktoken", "vocab.txt"),
    "additional_chat_templates/*.jinja",
)


@dataclass(frozen=True)
class StoredTensor:
    """One tensor of a checkpoint.

    Attributes:
        offset: Its place in a safetensors file; None in a pickle.
        loaded: Its values, in a pickle from before torch 1.6, which can only be read whole.
    """

    name: str
    file: Path
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int | None = None
    loaded: Tensor | None = None

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def pieces(self) -> Iterator[Tensor]:
        """Yield the flattened tensor in pieces. It is read, since mapped pages count as RSS."""
        if self.offset is None:
            whole = _unpickle(self.file)[self.name] if self.loaded is None else self.loaded
            yield from whole.detach().flatten().split(PIECE)
            return
        with self.file.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, self.size, PIECE):
                piece = torch.empty(min(PIECE, self.size - start), dtype=self.dtype)
                if file.readinto(piece.view(torch.uint8).numpy().data) != piece.nbytes:
                    raise InputError(f"{self.file}: is cut short. Download it again.")
                yield piece


def source_folder(model: Origin) -> Path:
    """Return the model's folder; for a hub model, the one in the cache."""
    # Without asking the hub, which may have a newer revision by the end of a run.
    config = model.fetch("config.json", download=False)
    if config is None:
        raise InputError(f"{model}: its config.json is gone. Restore it.")
    return config.parent


def side_files(origins: Origins) -> dict[str, Path]:
    """Return the configs, the tokenizer's files and any code of the model's own, by name."""
    folder, adapter = source_folder(origins.base), origins.adapter
    places = dict.fromkeys(_SIDE_FILES, origins.base)
    places |= dict.fromkeys(TOKENIZER_FILES, origins.tokenizer)
    if adapter is not None and adapter.fetch("generation_config.json"):
        places["generation_config.json"] = adapter
    files = {name: path for name, place in places.items() if (path := place.fetch(name))}
    configs = [path for name, path in files.items() if name.endswith("config.json")]
    has_code = any(b'"auto_map"' in path.read_bytes() for path in configs)
    for pattern in (*_SIDE_PATTERNS, *(["*.py"] if has_code else [])):
        files = {path.relative_to(folder).as_posix(): path for path in folder.glob(pattern)} | files
    return files


def weight_files(model: Origin) -> list[Path]:
    """Return the files that transformers loads. Those of a hub model must have been fetched."""
    folder = source_folder(model)
    first = next((folder / name for name in _WEIGHTS if (folder / name).is_file()), None)
    if first is None or first.suffix != ".json":
        return [first] if first else []
    shards = json.loads(first.read_bytes())["weight_map"].values()
    return [folder / name for name in sorted(set(shards))]


def download_weights(model: Origin) -> None:
    """Fetch a hub model's weights without loading them; of a folder, see that they are there."""
    refuse_pointers(model)
    first = next(filter(None, map(model.fetch, _WEIGHTS)), None)
    for path in weight_files(model) if first else []:
        if model.fetch(path.name) is None:
            raise InputError(f"{model}: its {path.name} cannot be found.")


def refuse_pointers(model: Origin) -> None:
    """Refuse a folder that was cloned without Git LFS."""
    if model.is_local:
        for path in weight_files(model):
            refuse_pointer(path)


def stored_tensors(model: Origin) -> list[StoredTensor]:
    """Describe every tensor of the checkpoint, in the order of its files."""
    tensors = {tensor.name: tensor for path in weight_files(model) for tensor in _describe(path)}
    if not tensors:
        raise InputError(f"{model}: its weights are gone, and the result is made from them.")
    return list(tensors.values())


def _describe(path: Path) -> list[StoredTensor]:
    if path.suffix != ".safetensors":
        mapped = zipfile.is_zipfile(path)
        return [
            StoredTensor(name, path, t.dtype, tuple(t.shape), loaded=None if mapped else t)
            for name, t in _unpickle(path).items()
            if isinstance(t, Tensor)
        ]
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    found = []
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        if entry["dtype"] not in STORED_TYPES:
            raise InputError(f"{path}: {name} has the type {entry['dtype']}, which is not known.")
        dtype, offset = STORED_TYPES[entry["dtype"]], start + entry["data_offsets"][0]
        found.append(StoredTensor(name, path, dtype, tuple(entry["shape"]), offset))
    return found


def _unpickle(path: Path) -> dict[str, Any]:
    return torch.load(path, map_location="cpu", mmap=zipfile.is_zipfile(path), weights_only=True)
