"""A run's identity, which decides whether it can resume: its options and its inputs' hashes."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch

from thalweg.errors import InputError
from thalweg.finetune._config import FIELDS, FinetuneConfig, flag
from thalweg.finetune._data._files import fingerprint
from thalweg.finetune._data._inputs import Inputs
from thalweg.finetune._model._load import ModelInfo
from thalweg.finetune._model._origin import ADAPTER_CONFIG

_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
_CONFIGS = ("generation_config.json", "tokenizer*", "*_tokens*.json", "vocab.*", "merges.txt")
_DESCRIBED = {
    "model_files": "other model files (MODEL)",
    "revision": "another revision of the model (MODEL)",
    "template": "another chat template",
}


def identity_of(
    config: FinetuneConfig, inputs: Inputs, info: ModelInfo, processes: int
) -> dict[str, Any]:
    """Return all that a resumed run must have in common with its first start.

    Call this before tokenising, which gives a model that has no chat template a plain one.
    """
    template, folder = config.chat_template, Path(config.model)
    local = folder.is_dir()
    files = sorted(
        p for pattern in _WEIGHTS + _CONFIGS for p in folder.glob(pattern) if p.is_file()
    )
    described = folder / ("config.json" if info.origins.adapter is None else ADAPTER_CONFIG)
    return config.identity() | {
        "model": _sampled_hash(folder) if local else config.model,
        "model_files": fingerprint([described, *files]) if local else None,
        "revision": info.origins.commit,
        "template": template_hash(info.tokenizer.chat_template),
        "data": fingerprint(inputs.train),
        "eval_data": fingerprint(inputs.held_out),
        "chat_template": template if template in (None, "plain") else fingerprint([Path(template)]),
        "plan": fingerprint(inputs.plan) if inputs.plan else None,
        "processes": processes,
    }


def template_hash(template: Any) -> str:
    """Return a hash of a chat template, of several by name, or of None."""
    return hashlib.sha256(json.dumps(template, sort_keys=True).encode()).hexdigest()


def differences(then: dict[str, Any], now: dict[str, Any], *, finished: bool = False) -> list[str]:
    """Describe each way in which the stored run differs from the one that is asked for now.

    A hub model's revision counts only once a run is finished. Until then the loaded weights are
    compared, so that an edit to the model's card does not keep a run from resuming.
    """
    # Version 1 stored no revision under some releases of transformers.
    found, free = [], set() if finished and then.get("revision") else {"revision"}
    # The number of processes matters to a majority vote, and to INSTANT, which has a state for
    # each. Version 1 had no --reduce.
    if then.get("reduce") == "mean" and not then.get("instant"):
        free.add("processes")
    # Version 1 had a default margin of 10, and the same command must still mean the same run.
    if then.get("margin") == 10 and not now.get("margin") and "reduce" not in then:
        free.add("margin")
    # An option that an earlier release lacked had its default there.
    defaults = {n: FIELDS[n].default for n in now if n in FIELDS and n not in _DESCRIBED}
    for name, was in (defaults | then).items():
        if now.get(name) == was or name in free:
            continue
        if name in _DESCRIBED:
            found.append(_DESCRIBED[name])
        elif name in FIELDS and FIELDS[name].metadata.get("resume") == "content":
            found.append(f"other {name.replace('_', ' ')} files ({flag(name)})")
        else:
            was, asked = ("auto" if value is None else value for value in (was, now.get(name)))
            found.append(f"{name if name == 'processes' else flag(name)} {was}, not {asked}")
    return list(dict.fromkeys(found))


def weights_hash(model: Any, version: int) -> str:
    """Return a hash of the loaded weights, as this version of a plan stores it."""
    digest = hashlib.sha256()
    for parameter in model.parameters():
        values = parameter.detach().flatten()
        if version == 1:
            digest.update(values[:256].float().cpu().numpy().tobytes())
        else:
            digest.update(values.cpu().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _sampled_hash(folder: Path) -> str:
    """Return a hash of samples of a model's files, which is all that version 1 stored."""
    digest = hashlib.sha256()
    for pattern in ("config.json", "tokenizer.json", *_WEIGHTS):
        for path in sorted(folder.glob(pattern)):
            try:
                with path.open("rb") as file:
                    size = path.stat().st_size
                    for start in range(0, size, max(2**16, size // 64)):
                        file.seek(start)
                        digest.update(file.read(2**16))
            except OSError as error:
                raise InputError(f"{path}: cannot be read ({error.strerror}).") from error
    return digest.hexdigest()
