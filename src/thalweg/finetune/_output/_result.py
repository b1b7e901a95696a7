"""Putting a finished model's files into DIR, in place of those that an earlier run wrote."""

import contextlib
import fnmatch
import shutil
from pathlib import Path
from typing import Any

from thalweg._io import publish, storage_errors
from thalweg.errors import InputError
from thalweg.finetune._data._files import fingerprint
from thalweg.finetune._output._files import is_plain_file, refuse_special

# A file's size and hash, by its path inside DIR.
Listing = dict[str, dict[str, Any]]
ADAPTER = "adapter"
# These describe the model and are not part of it. They never replace a user's files of the same
# names.
CARD, OPTIONS = "README.md", "run.yaml"
_WEIGHTS = "model.safetensors"
# A loader takes these in place of the result's files, or on top of them.
LOADED = (
    *(_WEIGHTS, "model.safetensors.index.json", "generation_config.json", "chat_template.jinja"),
    *("chat_template.json", "additional_chat_templates/*.jinja", "tokenizer.json"),
    *("tokenizer.model", "special_tokens_map.json", "added_tokens.json"),
)


def list_files(folder: Path, paths: list[Path] | None = None) -> Listing:
    """Return the sizes and hashes of some of a folder's files, or of all."""
    found = sorted(filter(is_plain_file, folder.rglob("*") if paths is None else paths))
    return {
        path.relative_to(folder).as_posix(): {
            "size": path.stat().st_size,
            "hash": fingerprint([path]),
        }
        for path in found
    }


def written_by(record: dict[str, Any], folder: Path) -> Listing:
    """Return the model's files of the finished run in a folder."""
    if "files" in record:
        return record["files"]
    # Version 1 kept no list. Its files are those that a loader reads, with the shards they name.
    paths = [path for pattern in LOADED for path in folder.glob(pattern)]
    index = folder / "model.safetensors.index.json"
    named = index.read_text(errors="replace") if is_plain_file(index) else ""
    shards = [path for path in folder.glob("model-*.safetensors") if f'"{path.name}"' in named]
    return list_files(folder, paths + shards)


def missing_file(record: dict[str, Any], folder: Path) -> str | None:
    """Name a file of a finished run's model that is gone, or weights that are cut short."""
    if "files" not in record:
        # Of version 1. A record that was copied away alone claims no model beside it.
        wanted = {"config.json": "config.json", _WEIGHTS: "model*.safetensors"}
        alone = not any((folder / name).exists() for name in ("config.json", "metrics.jsonl"))
        gone = (name for name, pattern in wanted.items() if not any(folder.glob(pattern)))
        return None if alone else next(gone, None)
    for name, was in record["files"].items():
        path = folder / name
        if name in (CARD, OPTIONS):
            continue
        if not path.is_file() or (path.suffix == ".safetensors" and not _is_unchanged(path, was)):
            return name
    return None


def refuse_adapter(folder: Path) -> None:
    """Refuse a folder from which ``from_pretrained`` would load an adapter."""
    if (path := folder / "adapter_config.json").exists():
        raise InputError(
            f"{path}: transformers would load this adapter on top of the result. Move it and its "
            "weights, or give another --out."
        )


def is_free(folder: Path, name: str, earlier: Listing) -> bool:
    """Whether a folder has nothing of this name, or only what an earlier run wrote."""
    path = folder / name
    if not (path.exists() or path.is_symlink()):
        return True
    return name in earlier and is_plain_file(path) and _is_unchanged(path, earlier[name])


def check_room_for_adapter(folder: Path, earlier: Listing) -> None:
    """Refuse to begin a run whose adapter would be written over, or among, the user's files."""
    place = folder / ADAPTER
    plain = place.is_dir() and not place.is_symlink()
    for path in sorted(place.iterdir()) if plain else [place]:
        if not is_free(folder, path.relative_to(folder).as_posix(), earlier):
            raise InputError(f"{path}: was not written by a run, and is in the way. Move it.")


def check_room(folder: Path, result: Path, earlier: Listing) -> None:
    """Refuse files that the result cannot replace, and others' that would be loaded with it."""
    refuse_adapter(folder)
    names = {path.relative_to(result).as_posix() for path in result.rglob("*") if path.is_file()}
    if not fnmatch.filter(names, "*.safetensors"):
        names.add(_WEIGHTS)
    refuse_special(folder / name for name in names)
    for path in (path for pattern in LOADED for path in folder.glob(pattern)):
        name = path.relative_to(folder).as_posix()
        if name not in names and not (name in earlier and _is_unchanged(path, earlier[name])):
            raise InputError(
                f"{path}: was not written by a run, and would be loaded with the result. Move it, "
                "or give another --out."
            )


def publish_result(folder: Path, result: Path, earlier: Listing) -> None:
    """Move the result's files into the folder, and remove what is left of the earlier one."""
    with storage_errors(folder):
        for name, was in earlier.items():
            path = folder / name
            # A list that was edited must not lead outside the folder.
            inside = path.resolve().is_relative_to(folder.resolve())
            if inside and not (result / name).exists() and _is_unchanged(path, was):
                path.unlink(missing_ok=True)
                if path.parent == folder / ADAPTER and not any(path.parent.iterdir()):
                    path.parent.rmdir()
        for path in sorted(result.rglob("*")):
            target = folder / path.relative_to(result)
            if path.is_dir():
                target.mkdir(exist_ok=True)
                continue
            with contextlib.suppress(OSError):
                shutil.copymode(target, path)
            publish(path, target)


def _is_unchanged(path: Path, was: dict[str, Any]) -> bool:
    same_size = path.is_file() and path.stat().st_size == was["size"]
    return same_size and fingerprint([path]) == was["hash"]
