"""A run from start to finish: prepare or resume, train, and write the result."""

import contextlib
import dataclasses
import functools
import gc
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from thalweg._io import write_json
from thalweg.errors import InputError, TrainingError
from thalweg.finetune._config import FinetuneConfig
from thalweg.finetune._data._pairs import Pairs
from thalweg.finetune._data._prepare import load_prepared, save_prepared, sides
from thalweg.finetune._data._store import Rows
from thalweg.finetune._model._load import (
    ModelInfo,
    choose_device,
    inspect_model,
    weights_fingerprint,
)
from thalweg.finetune._notices import LOG, Notices
from thalweg.finetune._optimizers._rates import automatic_rate, weight_scale
from thalweg.finetune._output._checkpoint import Progress, load_checkpoint
from thalweg.finetune._output._export import write_side_files, write_weights
from thalweg.finetune._output._folder import VERSION, RunFolder, differences
from thalweg.finetune._output._record import build_record, concerns
from thalweg.finetune._output._report import write_report
from thalweg.finetune._planner._inputs import Inputs, Outline, tokenise
from thalweg.finetune._planner._recipe import guess_steps, settle_order, warn_of_lone_pairs
from thalweg.finetune._strategies._distributed import DistContext, dist_context, local_rank
from thalweg.finetune._strategies._resident import Learner
from thalweg.finetune._train._evaluation import SampleGenerator, general_rows, mean_loss
from thalweg.finetune._train._preference import score_pairs, score_reference
from thalweg.finetune._train._trainer import Loop, OnStep
from thalweg.preference._census import describe_counts


def run(settings: FinetuneConfig, on_step: OnStep | None) -> dict[str, Any]:
    """Do, resume or just report the run that ``settings`` describe, and return its record."""
    if not settings.out:
        raise InputError("Give --out DIR, the folder for the result; or --dry-run.")
    device = choose_device(settings.device, local_rank())
    with dist_context(device) as team, contextlib.ExitStack() as held:
        job = _Run(settings, RunFolder(Path(settings.out)), team, device)
        record, plan = team.run_on_main(lambda: job.open(held))
        return record or job.train(plan, on_step)


class _Run:
    """The stages of a run. ``plan`` holds what was decided at its first start, in plain types."""

    def __init__(
        self, settings: FinetuneConfig, folder: RunFolder, team: DistContext, device: torch.device
    ) -> None:
        self.settings, self.folder, self.team, self.device = settings, folder, team, device
        self.notify, self.began = Notices(quiet=not team.is_main), time.monotonic()

    @functools.cached_property
    def info(self) -> ModelInfo:
        return inspect_model(self.settings)

    def open(self, held: contextlib.ExitStack) -> tuple[dict[str, Any] | None, dict[str, Any]]:
        """On the leader: return a finished run's record, or else the plan to train by."""
        settings, folder = self.settings, self.folder
        scratch = held.enter_context(tempfile.TemporaryDirectory(prefix="thalweg-"))
        inputs = Inputs.find(settings, Path(scratch), self.notify)
        folder.check_apart(settings.model, inputs.train + inputs.held_out + inputs.plan)
        identity = inputs.identity(settings)
        if settings.force or not folder.record.exists() or folder.work.exists():
            held.enter_context(folder.claim())
        if not settings.force and (record := folder.read_record()):
            folder.check_same(record.get("identity", {}), identity)
            folder.clear_work()
            LOG.warning("%s is already finished; nothing was changed.", folder.path)
            return record, {}
        plan = folder.read_plan()
        # The same command again must resume, even if it began with --force.
        if plan and not (settings.force and differences(plan["identity"], identity)):
            folder.check_same(plan["identity"], identity)
            return None, plan
        folder.open_draft(force=settings.force)
        LOG.info("Reading %s", settings.data or "the docstrings of this Python")
        data = tokenise(inputs, settings, self.info, folder.draft, self.notify)
        save_prepared(data, folder.draft)
        if "pairs" in data.summary:
            LOG.info("Pairs: %s", describe_counts(data.summary["pairs"]))
        plan = {"version": VERSION, "identity": identity, "data": data.summary}
        return None, plan | {"chat_template": self.info.tokenizer.chat_template}

    def train(self, plan: dict[str, Any], on_step: OnStep | None) -> dict[str, Any]:
        """On every process: train by the plan, and return the record."""
        record = self._train(plan, on_step)
        # The model is gone by now, so drawing the report does not add to the peak.
        gc.collect()
        return self.team.run_on_main(lambda: self._close(record))

    def _train(self, plan: dict[str, Any], on_step: OnStep | None) -> dict[str, Any]:
        resuming, folder, team = "settled" in plan, self.folder, self.team
        place = folder.work if resuming else folder.draft
        asked = dataclasses.replace(self.settings, **plan.get("settled", {}))
        outline = Outline.of(load_prepared(place, plan["data"]), asked, self.info, self.device)
        model = self._load(outline, plan, place)
        sampler = SampleGenerator(
            self.info, sides(outline.data.held_out)[0], asked.samples, plan["data"]
        )
        if not resuming:
            plan = self._begin(plan, outline, model, sampler)
        data = load_prepared(folder.work, plan["data"])
        settings = dataclasses.replace(outline.settings, **plan["settled"])

        learner = Learner(model, settings, outline.footprint, team, self.notify)
        progress = load_checkpoint(folder.state, learner, team.rank) if resuming else Progress()
        resumed_from = progress.step if resuming else None
        progress.notices = self.notify.carry_on(progress.notices)
        team.run_on_main(lambda: folder.rewind_metrics(progress.step))
        self._announce(settings, plan, outline, resumed_from)
        batches = outline.batches(data.train)
        if settings.instant and not resuming:
            learner.audit([batches[0], batches[min(1, plan["steps"] - 1)]])
        loop = Loop(
            learner, batches, settings, plan["steps"], progress,
            folder, team, self.device, self.began, on_step,
        )  # fmt: skip
        loop.run()
        learner.finish()

        LOG.info("Scoring and saving the result")
        after = self._score(model, data.held_out, sampler, trained=True)
        if after["general_loss"] is None and plan["before"]["general_loss"] is not None:
            raise TrainingError("The run diverged. Start again with --force and a lower --lr.")
        team.run_on_main(lambda: write_weights(folder.result, model, self.settings, self.notify))
        loop.update_totals()
        used = dataclasses.asdict(settings) | {
            "micro_batch_size": learner.micro_batch_size,
            "max_length": plan["data"]["max_length"],
            "dtype": str(model.dtype).removeprefix("torch."),
            "device": str(self.device),
        }
        return build_record(plan, used, progress, after, sampler.cases) | {
            "resumed_from": resumed_from,
            "weight_bytes": sum(parameter.nbytes for parameter in model.parameters()),
        }

    def _load(self, outline: Outline, plan: dict[str, Any], place: Path) -> Any:
        """Load the model, with every check that could otherwise fail after the last step."""
        settings, sizes = self.settings, outline.footprint
        self.team.run_on_main(lambda: self.folder.check_disk(sizes.checkpoint, sizes.weights))
        LOG.info("Loading %s", settings.model)
        model = outline.load(self.info, self.device, self.notify)
        source = weights_fingerprint(model)
        if plan.setdefault("source_weights", source) != source:
            raise InputError(
                f"{settings.model}: its weights are not those that the run in {self.folder.path} "
                "began with. Restore them, or delete that folder to start again."
            )
        tokenizer, stops = self.info.tokenizer, plan["data"]["stop_ids"]
        tokenizer.chat_template = plan["chat_template"]
        result = place / self.folder.result.name
        self.team.run_on_main(lambda: write_side_files(result, model, tokenizer, stops, settings))
        return model

    def _begin(
        self, plan: dict[str, Any], outline: Outline, model: Any, sampler: SampleGenerator
    ) -> dict[str, Any]:
        """Score the untrained model, settle the rest of the plan, and make the draft the run."""
        LOG.info("Scoring the model before training")
        held_out = outline.data.held_out
        if paired := isinstance(held_out, Pairs):
            warn_of_lone_pairs(outline.settings, self.team.size, self.notify)
            score_reference(model, outline, self.team)
            self.team.run_on_main(lambda: save_prepared(outline.data, self.folder.draft))
        before = self._score(model, held_out, sampler, trained=False)

        def settle() -> dict[str, Any]:
            settings = outline.settings
            steps = outline.steps or guess_steps(
                model, outline.data.train, settings, self.team.size
            )
            order = settle_order(settings, model, steps, self.notify).order
            scale, base_steps = weight_scale(model), outline.base_steps(steps)
            lr = settings.lr or automatic_rate(settings.optimizer, scale, base_steps, pairs=paired)
            settled = {"batch_size": settings.batch_size, "order": order, "lr": lr}
            whole = plan | {"settled": settled, "steps": steps, "before": before}
            write_json(self.folder.draft / self.folder.plan.name, whole)
            self.folder.adopt_draft()
            return whole

        return self.team.run_on_main(settle)

    def _score(
        self, model: Any, held_out: Rows | Pairs, sampler: SampleGenerator, *, trained: bool
    ) -> dict[str, Any]:
        if isinstance(held_out, Pairs):
            scores = score_pairs(model if trained else None, held_out, self.settings, self.team)
        else:
            scores = {"eval_loss": mean_loss(model, held_out, self.team)}
        return scores | {
            "general_loss": mean_loss(model, general_rows(self.info), self.team),
            "answers": self.team.run_on_main(lambda: sampler.answer(model, self.notify)),
        }

    def _announce(
        self,
        settings: FinetuneConfig,
        plan: dict[str, Any],
        outline: Outline,
        resumed_from: int | None,
    ) -> None:
        if not self.team.is_main:
            return
        data = plan["data"]
        LOG.info(
            "Data: %s, %s rows to train on and %s held out, up to %s tokens each",
            *(data[key] for key in ("format", "train_rows", "eval_rows", "max_length")),
        )
        growth = f" to {outline.largest_batch}" * (outline.ramp is not None)
        LOG.info(
            "Training with %s: %s%s steps, batch %s%s, lr %g%s, about %.0f MiB on %s",
            settings.optimizer, "about " * (outline.steps is None), plan["steps"],
            settings.batch_size, growth, settings.lr, " (auto)" * (self.settings.lr is None),
            outline.memory_bytes / 2**20, self.device,
        )  # fmt: skip
        if resumed_from is not None:
            LOG.info("Resuming after step %s", resumed_from)

    def _close(self, record: dict[str, Any]) -> dict[str, Any]:
        for sentence in concerns(record):
            self.notify(sentence)
        record["notices"] = self.notify.said
        write_report(self.folder.report, record, self.folder.read_metrics())
        self.folder.publish_result()
        write_json(self.folder.record, record)
        self.folder.clear_work()
        return record
