"""Export a model from the checkpoint of an unfinished run, which may still be running."""

import contextlib
import dataclasses
import os
import shutil
from pathlib import Path
from typing import Any

import torch

from thalweg._io import storage_errors
from thalweg.errors import InputError
from thalweg.finetune._build import build_strategy, load_source, resolve
from thalweg.finetune._config import FinetuneConfig
from thalweg.finetune._data._prepare import load_prepared
from thalweg.finetune._model._load import choose_device, inspect_model
from thalweg.finetune._notices import LOG, Notices
from thalweg.finetune._output._export import write_side_files
from thalweg.finetune._output._files import SHARDS
from thalweg.finetune._output._folder import RunFolder
from thalweg.finetune._planner._hardware import Hardware
from thalweg.finetune._strategies._distributed import DistContext

# What decides which weights a checkpoint holds, and how they become a result.
_RESTORED = (
    *("optimizer", "embeddings", "order", "lora_rank", "lora_alpha", "load_in_4bit"),
    *("dtype", "seed"),
)


def export_unfinished(
    run: RunFolder,
    plan: dict[str, Any],
    asked: FinetuneConfig,
    base: str | None,
    folder: Path,
    notify: Notices,
) -> int:
    """Write the result that the run would have if it ended now, and return its step."""
    config, state = _config_of(run, plan, asked, base, folder), folder.with_name(run.state.name)
    with storage_errors(state):
        while not _hold_checkpoint(run, state):
            LOG.info("The run has just saved again, so its newer checkpoint is taken")
    info, data = inspect_model(config), load_prepared(run.work, plan["data"])
    info.tokenizer.chat_template = plan["chat_template"]
    # No step is taken, so the shortest row is enough for the memory estimate.
    data = dataclasses.replace(data, train=data.train.take(data.train.index["end"].argsort()[:1]))
    # 4-bit weights match those that the run began with only on the training device.
    device = choose_device(None, 0) if config.load_in_4bit else torch.device("cpu")
    recipe, placement = resolve(config, info, data, Hardware.detect(device, config))
    placement.check_fits()
    LOG.info("Loading %s, and the checkpoint in %s", config.model, run.path)
    with contextlib.ExitStack() as held:
        job = (DistContext(), notify, held)
        model, source = load_source(placement, info, data, device, plan["version"], *job)
        if source != plan["source_weights"]:
            raise InputError(
                f"{config.model}: its weights are not those that the run in {run.path} began "
                "with. Name that model with --base."
            )
        write_side_files(folder, model, info.tokenizer, plan["data"]["stop_ids"], config)
        strategy = build_strategy(model, device, placement, *job)
        strategy.start(dataclasses.replace(recipe, version=plan["version"]), fresh=False)
        step = strategy.restore(state).step
        strategy.finish()
        strategy.export(folder)
    return step


def _hold_checkpoint(run: RunFolder, state: Path) -> bool:
    """Link the checkpoint's files beside ``state``, and return whether they are of one save.

    A running job replaces these files, and they are read in many pieces, so links pin one version.
    """
    shards, saved = state.with_name(SHARDS), run.state.stat()
    state.unlink(missing_ok=True)
    shutil.rmtree(shards, ignore_errors=True)
    # Shards vanish only once state.pt is another file.
    try:
        _link(run.state, state)
        for folder in (run.work / SHARDS).glob(f"{run.state.stem}-*"):
            shutil.copytree(folder, shards / folder.name, copy_function=_link)
    except OSError:
        if os.path.samestat(saved, run.state.stat()):
            raise
    return os.path.samestat(saved, run.state.stat())


def _link(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # They lie on two file systems, or on one without links.
        shutil.copyfile(source, target)


def _config_of(
    run: RunFolder, plan: dict[str, Any], asked: FinetuneConfig, base: str | None, folder: Path
) -> FinetuneConfig:
    if asked.chat_template is not None:
        raise InputError(f"{run.path}: is an unfinished run, which keeps its own chat template.")
    source = plan.get("source", {})
    model = base or source.get("model")
    if model is None or (base is None and Path(model).is_absolute() and not Path(model).is_dir()):
        where = "does not record its source model" if model is None else f"began with {model}"
        raise InputError(f"{run.path}: {where}, which is needed. Name its place with --base MODEL.")
    known = plan["identity"] | plan["settled"]
    return dataclasses.replace(
        asked,
        model=model,
        revision=asked.revision or (None if base else source.get("revision")),
        out=str(folder.parent),
        minutes=None,
        max_steps=1,
        batch_size=1,
        # The plan has the template itself. This says only that it replaces the source's.
        chat_template=None if known["chat_template"] is None else "plain",
        **{name: known[name] for name in _RESTORED if name in known},
    )
