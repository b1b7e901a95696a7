"""A run from start to finish: inspect, tokenise, resolve, build, train, export.

The dry run stops after resolving.
"""

import contextlib
import dataclasses
import functools
import gc
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from thalweg._io import write_json
from thalweg.errors import InputError, TrainingError
from thalweg.finetune._build import build_strategy, load_source, resolve
from thalweg.finetune._config import DEFAULT_OPTIMIZER, FinetuneConfig
from thalweg.finetune._data._inputs import Inputs
from thalweg.finetune._data._mixing import with_losses
from thalweg.finetune._data._pairs import Pairs
from thalweg.finetune._data._prepare import Prepared, load_prepared, prepare, save_prepared
from thalweg.finetune._model._load import ModelInfo, choose_device, fit_to_model, inspect_model
from thalweg.finetune._notices import LOG, Notices
from thalweg.finetune._optimizers._specs import spec_of
from thalweg.finetune._output._checkpoint import TrainerState
from thalweg.finetune._output._companions import write_companions
from thalweg.finetune._output._export import write_side_files
from thalweg.finetune._output._folder import RunFolder, check_apart
from thalweg.finetune._output._hub import check_push, push
from thalweg.finetune._output._identity import differences, identity_of, template_hash
from thalweg.finetune._output._record import build_record, concerns, why_ruined
from thalweg.finetune._output._report import write_report
from thalweg.finetune._output._result import check_room, check_room_for_adapter
from thalweg.finetune._output._trackers import require_trackers, tracking
from thalweg.finetune._planner._hardware import Hardware, is_present
from thalweg.finetune._planner._placement import Placement
from thalweg.finetune._planner._recipe import Recipe, check_batch
from thalweg.finetune._strategies._base import Strategy
from thalweg.finetune._strategies._distributed import (
    DistContext,
    dist_context,
    local_rank,
    world_size,
)
from thalweg.finetune._train._chat import replay_rows
from thalweg.finetune._train._evaluation import Evaluator
from thalweg.finetune._train._preference import score_reference
from thalweg.finetune._train._rate_boost import RateBooster, plan_boost
from thalweg.finetune._train._rate_search import find_rate, plan_search
from thalweg.finetune._train._trainer import Callback, Trainer, guess_steps, time_forward
from thalweg.finetune._train._validation import Validator, plan_validation, spread
from thalweg.preference.internal import describe_counts

Plan = dict[str, Any]


def run(config: FinetuneConfig, on_step: Callback | None) -> dict[str, Any]:
    """Start or resume the run that ``config`` describes, and return its record."""
    if not config.out:
        raise InputError("Give --out DIR, the folder for the result; or --dry-run.")
    folder, device = RunFolder(Path(config.out)), choose_device(config.device, local_rank())
    config = fit_to_model(config)
    with dist_context(device) as dist, contextlib.ExitStack() as held:
        job = _Run(config, folder, dist, device)
        record, plan = dist.run_on_main(lambda: job.open(held))
        record = record or job.train(plan, on_step)
        dist.run_on_main(lambda: push(config, record))
        return record


def dry_run(config: FinetuneConfig) -> dict[str, Any]:
    """Return what a run would train on and what it would take. No weights are loaded."""
    config = dataclasses.replace(config, optimizer=config.optimizer or DEFAULT_OPTIMIZER)
    notify, device, config = Notices(), _planned_device(config), fit_to_model(config)
    config.refuse_ignored()
    with tempfile.TemporaryDirectory(prefix="thalweg-") as scratch:
        inputs, info = _inspect(config, Path(scratch), notify)
        data = prepare(config, info, inputs, Path(scratch), notify)
        recipe, placement = resolve(config, info, data, Hardware.detect(device, config))
    recipe.warn(world_size(), notify)
    if recipe.steps is not None:
        spec_of(config).resolve(config, info.skeleton, recipe.steps, notify)
    # Exceeding --memory is an error. Too little free memory is only a notice, since the run may be
    # meant for another machine.
    if shortfall := placement.shortfall():
        if config.memory_bytes is not None and placement.memory_bytes > config.memory_bytes:
            raise InputError(shortfall)
        notify(shortfall)
    described = {key: value for key, value in data.summary.items() if key != "stop_ids"}
    examples = described.pop("examples")
    described |= {"optimizer": config.optimizer, "steps": recipe.steps}
    described |= {"batch_size": recipe.batch_size, "largest_batch": recipe.largest_batch}
    described |= {"tokens_per_step": recipe.tokens_per_step, "device": str(device)}
    return described | placement.describe() | {"examples": examples}


def _planned_device(config: FinetuneConfig) -> torch.device:
    """Return the device of a dry run, which this machine may lack if its memory is given."""
    kind = (config.device or "").partition(":")[0]
    if kind not in ("cuda", "mps", "xpu") or is_present(torch.device(kind)):
        return choose_device(config.device, local_rank())
    if config.memory_bytes is None:
        raise InputError(
            f"There is no {kind} device here. To plan for one, give --memory its size."
        )
    return torch.device(kind)


def _inspect(config: FinetuneConfig, scratch: Path, notify: Notices) -> tuple[Inputs, ModelInfo]:
    """Find the files and the model, with the cheapest checks first."""
    check_batch(config, world_size())
    inputs = Inputs.find(config, scratch, notify)
    spec_of(config).require()
    return inputs, inspect_model(config)


class _Run:
    """The stages of a run. A ``plan`` is a JSON dict of what was decided at its first start."""

    def __init__(
        self, config: FinetuneConfig, folder: RunFolder, dist: DistContext, device: torch.device
    ) -> None:
        self.config, self.folder, self.dist, self.device = config, folder, dist, device
        self.notify, self.began = Notices(quiet=not dist.is_main), time.monotonic()

    @functools.cached_property
    def info(self) -> ModelInfo:
        return inspect_model(self.config)

    def open(self, held: contextlib.ExitStack) -> tuple[dict[str, Any] | None, Plan]:
        """On rank 0, return the record of a finished run, or else the plan to train with."""
        config, folder = self.config, self.folder
        scratch = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="thalweg-")))
        require_trackers(config)
        check_push(config)
        self.inputs, self.info = _inspect(config, scratch, self.notify)
        check_apart(folder.path, config, self.inputs.data + self.inputs.plan)
        identity = identity_of(config, self.inputs, self.info, self.dist.size)

        def asked(earlier: dict[str, Any] | None) -> dict[str, Any]:
            # Version 1 had another default, and the same command must still mean the same run.
            default = "layerwise" if earlier and earlier["version"] == 1 else DEFAULT_OPTIMIZER
            return identity | {"optimizer": config.optimizer or default}

        # A finished run may be in a read-only folder, so it is read without taking the lock.
        if config.force or folder.read_record() is None or folder.work.exists():
            held.enter_context(folder.claim())
        record, plan = None if config.force else folder.read_record(), folder.read_plan()
        if plan and self.info.tokenizer.chat_template:
            # Version 1 stored the template itself, and no hash of it.
            plan["identity"].setdefault("template", template_hash(plan["chat_template"]))
        # Repeating the command must resume the run, even if the command has --force.
        if plan and not differences(plan["identity"], asked(plan)):
            return None, plan
        if record:
            folder.check_same(record, asked(record), finished=True)
            if plan is None:
                folder.clear_work()
            LOG.warning("%s is already finished; nothing was changed.", folder.path)
            return record, {}
        if plan and not config.force:
            folder.check_same(plan, asked(plan), finished=False)
        return None, self._tokenise(asked(None))

    def _tokenise(self, identity: dict[str, Any]) -> Plan:
        config = dataclasses.replace(self.config, optimizer=identity["optimizer"])
        inputs, folder = self.inputs, self.folder
        config.refuse_ignored()
        folder.open_draft(inputs.data, force=config.force)
        chats = bool(self.info.tokenizer.chat_template) and config.chat_template is None
        if config.replay and not chats:
            raise InputError("--replay needs a chat model, with its own chat template.")
        LOG.info("Reading %s", ", ".join(config.sources) or "the docstrings of this Python")
        data = prepare(config, self.info, inputs, folder.draft, self.notify)
        save_prepared(data, folder.draft)
        if "pairs" in data.summary:
            LOG.info("Pairs: %s", describe_counts(data.summary["pairs"]))
        plan: Plan = folder.new_plan()
        plan |= {"identity": identity, "data": data.summary, "chats": chats}
        if config.trains_adapters:
            check_room_for_adapter(folder.path, plan["replaces"])
        plan["source"] = self.info.origins.describe()
        return plan | {"chat_template": self.info.tokenizer.chat_template}

    def train(self, plan: Plan, on_step: Callback | None) -> dict[str, Any]:
        """On every process: train by the plan, and return the record."""
        with contextlib.ExitStack() as held:
            record = self._train(plan, on_step, held)
        # The model is gone by now, so drawing the report does not add to the peak.
        gc.collect()
        return self.dist.run_on_main(lambda: self._close(plan, record))

    def _train(
        self, plan: Plan, on_step: Callback | None, held: contextlib.ExitStack
    ) -> dict[str, Any]:
        resuming, folder, dist = "settled" in plan, self.folder, self.dist
        place = folder.work if resuming else folder.draft
        config = dataclasses.replace(
            self.config, optimizer=plan["identity"]["optimizer"], **plan.get("settled", {})
        )
        if not config.plain_dpo:
            config = dataclasses.replace(config, margin=plan["identity"].get("margin", 0.0))
        if plan["version"] == 1 and spec_of(config).takes_signs:
            config = dataclasses.replace(config, reduce="vote")
        data = load_prepared(place, plan["data"])
        hardware = self._hardware()
        try:
            recipe, placement = resolve(config, self.info, data, hardware)
        finally:
            # After a refusal rank 0 deletes the draft, which the others may still be reading.
            dist.all_reduce_sum(0)
        strategy = self._build(plan, placement, data, place, held)
        if not resuming:
            self._begin(plan, recipe, data, strategy)
            data = load_prepared(folder.work, plan["data"])
        recipe = dataclasses.replace(
            recipe,
            config=dataclasses.replace(recipe.config, **plan["settled"]),
            rows=data.train,
            version=plan["version"],
            replay=list(map(np.array, plan.get("replay", []))),
        )
        strategy.start(recipe, fresh=not resuming)
        booster = RateBooster(strategy, plan["lr_boost"]) if plan.get("lr_boost") else None
        state = strategy.restore(folder.state) if resuming else TrainerState()
        resumed_from = state.step if resuming else None
        state.notices = self.notify.carry_on(state.notices)
        folder.follow(plan)
        dist.run_on_main(lambda: folder.metrics.rewind(state.step))
        if plan.get("lr_search") and plan["lr_search"]["best"] is None:
            if not resuming:
                strategy.save(folder.state, state)
            recipe = self._with_rate_found(plan, recipe, data, strategy)

        self._announce(plan, recipe, strategy.placement, resumed_from)
        callbacks: list[Callback] = [folder.metrics, *filter(None, [on_step])]
        if dist.is_main:
            callbacks.insert(
                1, held.enter_context(tracking(recipe.config, plan, state.step, self.notify))
            )
        validator = self._validator(plan, recipe, data, strategy, state)
        run = (strategy, recipe, plan["steps"], state, dist, folder, callbacks, self.began)
        trainer = Trainer(*run, validator, booster)
        trainer.train()
        return self._finish(plan, trainer, data) | {"resumed_from": resumed_from}

    def _with_rate_found(
        self, plan: Plan, recipe: Recipe, data: Prepared, strategy: Strategy
    ) -> Recipe:
        def store() -> None:
            self.dist.run_on_main(lambda: write_json(self.folder.plan, plan))

        run = (strategy, recipe, data.held_out, self.dist, self.folder)
        plan["settled"]["lr"] = lr = find_rate(plan["lr_search"], *run, store)
        store()
        return dataclasses.replace(recipe, config=dataclasses.replace(recipe.config, lr=lr))

    def _validator(
        self, plan: Plan, recipe: Recipe, data: Prepared, strategy: Strategy, state: TrainerState
    ) -> Validator | None:
        if (planned := plan.get("validation")) is None:
            return None
        rows = spread(data.held_out, planned["rows"])
        found = Validator(strategy, recipe, rows, planned["every"], state, self.dist, self.folder)
        found.start(plan["before"]["eval_loss"] if len(rows) == len(data.held_out) else None)
        return found

    def _finish(self, plan: Plan, trainer: Trainer, data: Prepared) -> dict[str, Any]:
        """Score and export the weights that are kept, and return the record."""
        strategy, recipe, state = trainer.strategy, trainer.recipe, trainer.state
        kept = state.step if trainer.validator is None else trainer.validator.restore_kept()
        strategy.finish()
        LOG.info("Scoring and saving the result")
        evaluator, before = Evaluator(self.info, data, recipe.config, self.notify), plan["before"]
        after = evaluator.score(strategy, trained=True, chats=bool(before.get("chat")))
        self._refuse_ruined(plan, after)
        strategy.export(self.folder.result)
        if not state.validations and len(data.held_out):
            state.validations = [
                {"step": step, "eval_loss": scores["eval_loss"], "rows": len(data.held_out)}
                for step, scores in ((0, before), (state.step, after))
            ]
        # Under version 1, a file of this name in the folder is the user's.
        if plan["version"] > 1:
            self.dist.run_on_main(lambda: self.folder.metrics.write_validations(state.validations))
        trainer.update_totals()
        record = build_record(plan, recipe, strategy.placement, state, after, evaluator.cases)
        record["settings"]["device"] = str(self.device)
        record["data"] = with_losses(record["data"], data.held_out, before, after)
        return record | evaluator.compare(before, after) | {"kept_step": kept}

    def _hardware(self) -> Hardware:
        """Return the hardware with the smallest budget, so that all ranks use one placement."""
        found = self.dist.gather(Hardware.detect(self.device, self.config))
        return self.dist.run_on_main(lambda: min(found, key=lambda one: one.automatic or 0))

    def _build(
        self,
        plan: Plan,
        placement: Placement,
        data: Prepared,
        place: Path,
        held: contextlib.ExitStack,
    ) -> Strategy:
        """Load the model, with every check that could otherwise fail after the last step."""
        config, folder = self.config, self.folder
        placement.check_fits()
        self.dist.run_on_main(lambda: folder.check_disk(placement.disk_bytes))
        LOG.info("Loading %s", config.model)
        run = (self.dist, self.notify, held)
        model, source = load_source(placement, self.info, data, self.device, plan["version"], *run)
        if plan.setdefault("source_weights", source) != source:
            raise InputError(
                f"{config.model}: its weights are not those that the run in {folder.path} began "
                "with. Restore them, or delete that folder to start again."
            )
        tokenizer, stops = self.info.tokenizer, plan["data"]["stop_ids"]
        tokenizer.chat_template = plan["chat_template"]
        result = place / folder.result.name
        self.dist.run_on_main(lambda: write_side_files(result, model, tokenizer, stops, config))
        self.dist.run_on_main(lambda: check_room(folder.path, result, plan.get("replaces", {})))
        return build_strategy(model, self.device, placement, *run)

    def _begin(self, plan: Plan, recipe: Recipe, data: Prepared, strategy: Strategy) -> None:
        """Score the untrained model, complete the plan, and turn the draft into the checkpoint."""
        LOG.info("Scoring the model before training")
        recipe.warn(self.dist.size, self.notify)
        if isinstance(data.held_out, Pairs):
            score_reference(strategy, recipe, data.held_out)
            self.dist.run_on_main(lambda: save_prepared(data, self.folder.draft))
        evaluator = Evaluator(self.info, data, recipe.config, self.notify)
        before = evaluator.score(strategy, trained=False, chats=plan["chats"])
        steps = recipe.steps or guess_steps(strategy, recipe, time_forward(strategy, recipe))
        steps = self.dist.run_on_main(lambda: steps)
        rest = {"steps": steps, "before": before, "replay": []}
        rest["validation"] = plan_validation(recipe, data.held_out, steps)
        if wanted := recipe.replay_count(steps):
            LOG.info("Generating the source model's answers for --replay")
            rest["replay"] = replay_rows(strategy, self.info, data.summary["stop_ids"], wanted)
            if not rest["replay"]:
                raise InputError(
                    "--replay: the model's context is too short for the replay prompts."
                )

        def complete_plan() -> Plan:
            rest["settled"] = recipe.complete(strategy.model, steps, self.notify)
            rest["lr_search"] = plan_search(recipe, steps, strategy.model)
            rest["lr_boost"] = plan_boost(recipe, steps, strategy.model)
            self.folder.adopt_draft(plan | rest)
            return rest

        plan |= self.dist.run_on_main(complete_plan)

    def _refuse_ruined(self, plan: Plan, after: dict[str, Any]) -> None:
        reason = why_ruined(plan, after)
        if reason is not None and not self.config.export_anyway:
            command = dataclasses.replace(self.config, export_anyway=True).command()
            raise TrainingError(
                f"The run ended clearly worse than it began: {reason}. No result in "
                f"{self.folder.path} was written or replaced. Start again with --force, and a "
                f"lower --lr or fewer epochs. These weights stay in {self.folder.work}; to export "
                f"them anyway, run: {command}"
            )

    def _announce(
        self, plan: Plan, recipe: Recipe, placement: Placement, resumed_from: int | None
    ) -> None:
        if not self.dist.is_main:
            return
        data, config, how = plan["data"], recipe.config, placement.describe()
        LOG.info(
            "Data: %s, %s rows to train on and %s held out, up to %s tokens each",
            *(data[key] for key in ("format", "train_rows", "eval_rows", "max_length")),
        )
        LOG.info(
            "Training with %s: %s%s steps, batch %s%s, lr %g%s",
            config.optimizer, "about " if recipe.steps is None else "", plan["steps"],
            recipe.batch_size, "" if recipe.ramp is None else f" to {recipe.largest_batch}",
            config.lr, " (auto)" if self.config.lr is None else "",
        )  # fmt: skip
        LOG.info(
            "Memory: about %.0f MiB on %s, with %s %s weights and gradient checkpointing on up to "
            "%s layers",
            how["memory_bytes"] / 2**20, self.device, how["strategy"], how["weight_dtype"],
            how["recomputed_layers"],
        )  # fmt: skip
        if placement.rounding_adds_up:
            self.notify(
                "Each step is rounded to bf16, which adds a little noise to a run this long. With "
                "one more byte of memory for each weight, a resident run avoids that; fewer steps "
                "of a larger --batch-size reduce it."
            )
        if resumed_from is not None:
            LOG.info("Resuming after step %s", resumed_from)

    def _close(self, plan: Plan, record: dict[str, Any]) -> dict[str, Any]:
        folder, private = self.folder, self.inputs.data
        for sentence in concerns(record):
            self.notify(sentence)
        write_companions(folder.result, self.config, record, plan.get("replaces", {}), self.notify)
        record |= {"notices": self.notify.said, "files": folder.publish(plan)}
        write_report(folder.report, record, folder.metrics.read(), private)
        write_json(folder.record, record, no_wider_than=private)
        folder.clear_work()
        return record
