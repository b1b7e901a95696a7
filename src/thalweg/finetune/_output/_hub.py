"""``--push-to-hub``: upload the model's files to a repository, which is private by default."""

import contextlib
import fnmatch
import json
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import RepositoryNotFoundError

from thalweg.errors import InputError, StorageError, ThalwegError
from thalweg.finetune._config import FinetuneConfig
from thalweg.finetune._notices import LOG
from thalweg.finetune._output._result import ADAPTER, CARD, LOADED, OPTIONS

# Files of an earlier model in the repository that would be loaded with this one, or in its place.
_STALE = (*LOADED, "model-*.safetensors", "adapter_config.json", f"{ADAPTER}/*")
# Earlier versions of transformers stored the path of the model and tokenizer under these keys.
_PLACES = ("_name_or_path", "name_or_path")


def check_push(config: FinetuneConfig) -> None:
    """Refuse, before any training, a push that has no login or would make the model public."""
    if config.push_to_hub is not None:
        with _asking(config.push_to_hub, InputError, "Log in with: hf auth login"):
            _repository(HfApi(), config)


def push(config: FinetuneConfig, record: dict[str, Any]) -> None:
    """Upload the files of a finished run's model in one commit, if that was asked for."""
    if config.push_to_hub is None:
        return
    folder, api = Path(config.out or ""), HfApi()
    if "files" not in record:
        raise InputError(f"{folder}: its run is too old to list the model's files. Use hf upload.")
    names = [name for name in record["files"] if name != OPTIONS]
    names = [name for name in names if name != CARD or (folder / name).is_file()]
    advice = f"The model is saved in {folder}, and the same command pushes it without training."
    with _asking(config.push_to_hub, StorageError, advice):
        repo, there = _repository(api, config)
        url = api.create_repo(repo, private=not config.hub_public, exist_ok=True)
        stale = {name for pattern in _STALE for name in fnmatch.filter(there, pattern)}
        changes = [CommitOperationDelete(name) for name in sorted(stale - set(names))]
        changes += [CommitOperationAdd(name, _without_paths(folder / name)) for name in names]
        api.create_commit(repo, changes, commit_message="Upload a model fine-tuned with thalweg")
    LOG.info("Pushed to %s", url)


def _repository(api: HfApi, config: FinetuneConfig) -> tuple[str, list[str]]:
    """Return the repository's full name, and the files that it has now."""
    if not get_token():
        raise InputError("--push-to-hub needs a token. Run hf auth login, or set HF_TOKEN.")
    user, repo = api.whoami(), str(config.push_to_hub)
    if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise InputError(
            "--push-to-hub needs a token with write access, and this one is read-only."
        )
    repo = repo if "/" in repo else f"{user['name']}/{repo}"
    try:
        found = api.model_info(repo)
    except RepositoryNotFoundError:
        return repo, []
    if not found.private and not config.hub_public:
        raise InputError(f"{repo}: is a public repository. Add --hub-public, or name another.")
    return repo, [file.rfilename for file in found.siblings or []]


@contextlib.contextmanager
def _asking(repo: str, kind: type[ThalwegError], advice: str) -> Iterator[None]:
    try:
        yield
    except ThalwegError:
        raise
    except Exception as error:  # The client passes on the errors of whichever HTTP library it has.
        reason = " ".join(str(error).split())[:400]
        raise kind(f"{repo}: cannot be pushed to ({reason}). {advice}") from error


def _without_paths(path: Path) -> Path | bytes:
    """Return the file to upload, with any local paths removed if it is a config."""
    if not path.name.endswith("config.json"):
        return path
    removed = []

    def clean(fields: dict[str, Any]) -> dict[str, Any]:
        for key, value in fields.items():
            placed = isinstance(value, str) and key.endswith(("_file", "_path"))
            kinds = (PurePosixPath, PureWindowsPath)
            if placed and (key in _PLACES or any(kind(value).is_absolute() for kind in kinds)):
                removed.append(key)
                fields[key] = "" if key in _PLACES else None
        return fields

    cleaned = json.loads(path.read_bytes(), object_hook=clean)
    return (json.dumps(cleaned, indent=2) + "\n").encode() if removed else path
