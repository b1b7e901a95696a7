"""Writing the result as an ordinary ``transformers`` folder."""

import contextlib
import shutil
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers.utils import cached_file

from thalweg._io import storage_errors
from thalweg.errors import InputError, ThalwegError
from thalweg.finetune._config import FinetuneConfig
from thalweg.finetune._notices import Notices

# Serving engines look for these, and save_pretrained does not write them.
_SIDE_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "tokenizer.model",
)
_FOR_SAMPLING = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "top_h",
    "typical_p",
    "epsilon_cutoff",
    "eta_cutoff",
)
_FOR_BEAMS = ("early_stopping", "length_penalty")
# On an accelerator a shard is copied to the host whole.
_SHARD = "2GB"


def write_side_files(
    folder: Path,
    model: Any,
    tokenizer: Any,
    stop_ids: list[int],
    settings: FinetuneConfig,
    notify: Notices,
) -> None:
    """Write all of the result but its weights. Done before step 1, so that it fails early."""
    _mend_generation(model.generation_config, stop_ids, notify)
    try:
        with storage_errors(folder):
            folder.mkdir(exist_ok=True)
            model.config.save_pretrained(folder)
            model.generation_config.save_pretrained(folder)
        # The tokenizers library reports a failed write as a bare Exception.
        with storage_errors(folder, Exception):
            tokenizer.save_pretrained(folder)
    except ThalwegError:
        raise
    except (ValueError, TypeError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{settings.model}: its configuration cannot be saved: {cause}") from error
    for name in _SIDE_FILES:
        source = None
        with contextlib.suppress(OSError):  # Most models have none of them.
            source = cached_file(settings.model, name)
        if source is not None and not (folder / name).exists():
            with storage_errors(folder / name):
                shutil.copyfile(source, folder / name)


def _mend_generation(config: Any, stop_ids: list[int], notify: Notices) -> None:
    """Make generation stop where training taught it to, and drop what blocks saving."""
    had = config.eos_token_id
    stops = list(dict.fromkeys([*([had] if isinstance(had, int) else had or []), *stop_ids]))
    config.eos_token_id = stops if len(stops) > 1 else stops[0]
    if config.pad_token_id is not None and config.pad_token_id < 0:
        config.pad_token_id = None
    idle = [] if config.do_sample else list(_FOR_SAMPLING)
    idle += [] if (config.num_beams or 1) > 1 else _FOR_BEAMS
    if idle := [name for name in idle if getattr(config, name, None) is not None]:
        for name in idle:
            setattr(config, name, None)
        notify(
            f"Left {', '.join(idle)} out of the generation config: with its do_sample and "
            "num_beams they do nothing, and transformers refuses to save them."
        )


def write_weights(folder: Path, model: Any) -> None:
    """Write the weights as safetensors."""
    with storage_errors(folder, SafetensorError):
        model.save_pretrained(folder, max_shard_size=_SHARD)
        # safetensors writes for its owner alone, and a server often runs as another user.
        for path in folder.glob("*.safetensors"):
            shutil.copymode(folder / "config.json", path)
