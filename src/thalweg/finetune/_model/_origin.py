"""Where MODEL's files come from: a folder or the hub, and for an adapter also its base model."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from thalweg.errors import InputError
from thalweg.finetune._config import FinetuneConfig

ADAPTER_CONFIG = "adapter_config.json"


@dataclass(frozen=True)
class Origin:
    """A folder, or a repository on the hub at a branch, a tag or a commit."""

    name: str
    revision: str | None = None

    def __str__(self) -> str:
        return self.name

    @property
    def is_local(self) -> bool:
        """Whether this is a folder."""
        return Path(self.name).is_dir()

    @property
    def absolute(self) -> str:
        """The name by which it is found from any working directory."""
        return str(Path(self.name).resolve()) if self.is_local else self.name

    def fetch(self, file: str, *, download: bool = True) -> Path | None:
        """Return one of its files, or None if it has no such file."""
        if self.is_local:
            return path if (path := Path(self.name, file)).is_file() else None
        try:
            found = cached_file(
                self.name, file, revision=self.revision, local_files_only=not download
            )
        except (OSError, ValueError):
            return None
        return Path(found) if found else None


@dataclass(frozen=True)
class Origins:
    """The checkpoint, and the adapter that goes on top of it with its ``adapter_config.json``."""

    base: Origin
    adapter: Origin | None
    adapter_config: dict[str, Any]

    @classmethod
    def of(cls, config: FinetuneConfig, *, download: bool = False) -> "Origins":
        """Look MODEL up. Only the first lookup may ``download``, so that all later ones agree."""
        given = Origin(config.model, config.revision)
        if (path := given.fetch(ADAPTER_CONFIG, download=download)) is None:
            return cls(given, None, {})
        # transformers would put the adapter on top, whether or not it is merged already.
        if any(given.fetch(name, download=download) for name in _WHOLE_MODEL[given.is_local]):
            raise InputError(
                f"{given}: holds an adapter ({ADAPTER_CONFIG}) beside a whole model, which may or "
                "may not have it merged. Move the adapter's files to a folder of their own."
            )
        try:
            settings = json.loads(path.read_bytes())
            name = settings["base_model_name_or_path"]
        except (ValueError, LookupError, TypeError):
            name = None
        if not isinstance(name, str) or not name:
            raise InputError(f"{path}: names no base model. Set base_model_name_or_path in it.")
        base = Origin(name, settings.get("revision"))
        if (base.is_local or name.startswith((".", "/"))) and not Path(name, _CONFIG).is_file():
            raise InputError(
                f"{path}: its base model, {name}, is not there. Correct base_model_name_or_path."
            )
        return cls(base, given, settings)

    def describe(self) -> dict[str, str | None]:
        """Return the options that name MODEL from any working directory."""
        given = self.adapter or self.base
        return {"model": given.absolute, "revision": given.revision}

    @property
    def commit(self) -> str | None:
        """The commit of MODEL on the hub; None for a folder."""
        given, file = (self.adapter, ADAPTER_CONFIG) if self.adapter else (self.base, _CONFIG)
        path = None if given.is_local else given.fetch(file, download=False)
        # The hub's cache has a folder for each commit.
        return None if path is None else path.parent.name

    @property
    def tokenizer(self) -> Origin:
        """The adapter, if it comes with a tokenizer, and else the base model."""
        if self.adapter is not None and self.adapter.fetch("tokenizer_config.json"):
            return self.adapter
        return self.base

    @property
    def folders(self) -> list[Path]:
        """The folders of the base model and the adapter, where those are local."""
        return [Path(one.name) for one in (self.base, self.adapter) if one and one.is_local]


_CONFIG = "config.json"
# The key is whether the origin is a folder. On the hub, looking for the weights would download
# them.
_WHOLE_MODEL = {
    True: (
        *("model.safetensors", "model.safetensors.index.json"),
        *("pytorch_model.bin", "pytorch_model.bin.index.json"),
    ),
    False: (_CONFIG,),
}
