"""What a run reads, and what it can know before it loads any weights."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from thalweg.batching import Plan
from thalweg.errors import InputError
from thalweg.finetune._config import FinetuneConfig
from thalweg.finetune._data._batches import Batches
from thalweg.finetune._data._demo import write_demo
from thalweg.finetune._data._files import find_files, fingerprint
from thalweg.finetune._data._pairs import Pairs
from thalweg.finetune._data._prepare import Prepared, prepare
from thalweg.finetune._data._ramp import PlannedBatches, base_batch, read_plan, seesaw_plan
from thalweg.finetune._data._store import Rows
from thalweg.finetune._model._load import ModelInfo, check_passes, load_model, source_identity
from thalweg.finetune._model._lora import import_peft
from thalweg.finetune._model._tokens import separate_untrained_tokens
from thalweg.finetune._notices import Notices
from thalweg.finetune._planner._memory import Footprint
from thalweg.finetune._planner._recipe import (
    check_accumulation,
    check_batches,
    count_steps,
    memory_shortfall,
    settle_batch,
    settle_micro_batch,
    warn_of_ties,
)
from thalweg.finetune._strategies._distributed import world_size
from thalweg.finetune._strategies._heap import trim_heap_in_passes


@dataclass(frozen=True)
class Inputs:
    """The files to train on, to score on, and to take the batches from."""

    train: list[Path]
    held_out: list[Path]
    plan: list[Path]

    @classmethod
    def find(cls, settings: FinetuneConfig, scratch: Path, notify: Notices) -> "Inputs":
        """List the files, and make the checks that cost nothing. The demo is put in ``scratch``."""
        check_batches(settings, world_size())
        out = None if settings.out is None else Path(settings.out)
        data = write_demo(scratch) if settings.data is None else Path(settings.data)
        train = find_files(data, notify, out=out)
        held_out = (
            find_files(Path(settings.eval_data), notify, out=out, held_out=True)
            if settings.eval_data
            else []
        )
        # A file given as held-out data is not trained on, even if it lies in DATA's folder.
        apart = {path.resolve() for path in held_out}
        train = [path for path in train if path.resolve() not in apart] or train
        if settings.optimizer == "lora":
            import_peft()
        if settings.plan is None:
            return cls(train, held_out, [])
        largest = int(read_plan(settings.plan, notify).batch_sizes.max())
        check_accumulation(settings, largest, world_size())
        plan = Path(settings.plan)
        return cls([path for path in train if path.resolve() != plan.resolve()], held_out, [plan])

    def identity(self, settings: FinetuneConfig) -> dict[str, Any]:
        """Return all that a resumed run must have in common with its first start."""
        template = settings.chat_template
        return settings.identity() | {
            "model": source_identity(settings.model),
            "data": fingerprint(self.train),
            "eval_data": fingerprint(self.held_out),
            "chat_template": template
            if template in (None, "plain")
            else fingerprint([Path(template)]),
            "plan": fingerprint(self.plan) if self.plan else None,
            "processes": world_size(),
        }


@dataclass(frozen=True)
class Outline:
    """The tokenised rows, the settings with their batches filled in, and what they come to."""

    data: Prepared
    settings: FinetuneConfig
    footprint: Footprint
    steps: int | None
    memory_bytes: int
    ramp: Plan | None

    @classmethod
    def of(
        cls, data: Prepared, settings: FinetuneConfig, info: ModelInfo, device: torch.device
    ) -> "Outline":
        """Size the batches and the run for these rows."""
        footprint, processes = Footprint.of(info, settings, device), world_size()
        longest, ramp = int(data.train.index["end"].max()), None
        if settings.plan is not None:
            ramp = read_plan(settings.plan, Notices(quiet=True))
            settled = dataclasses.replace(settings, batch_size=base_batch(ramp))
        else:
            settled = settle_batch(settings, footprint, data.train, processes)
        if settings.seesaw:
            ramp = seesaw_plan(settled, len(data.train))
        largest = (settled.batch_size or 1) if ramp is None else int(ramp.batch_sizes.max())
        settled = settle_micro_batch(settled, footprint, longest, largest, processes)
        rows = settled.micro_batch_size or 1
        if ramp is not None:
            return cls(data, settled, footprint, len(ramp), footprint.forecast(rows, longest), ramp)
        # Without a plan, a step never runs on into the next epoch.
        memory = footprint.forecast(min(rows, len(data.train)), longest)
        return cls(data, settled, footprint, count_steps(settled, len(data.train)), memory, None)

    @property
    def largest_batch(self) -> int:
        """The most rows in a step."""
        first = self.settings.batch_size or 1
        return first if self.ramp is None else int(self.ramp.batch_sizes.max())

    def base_steps(self, steps: int) -> int:
        """Return the steps that the run would take at its first batch; the rate goes by them."""
        if self.ramp is None:
            return steps
        return -(-self.ramp.total_samples // (self.settings.batch_size or 1))

    def batches(self, rows: Rows | Pairs) -> Batches | PlannedBatches:
        """Return each step's share of these rows."""
        if self.ramp is None:
            return Batches(rows, self.settings.batch_size or 1, self.settings.seed)
        return PlannedBatches(rows, self.ramp, self.settings.seed)

    def load(self, info: ModelInfo, device: torch.device, notify: Notices) -> Any:
        """Load the model, if the run fits the memory and the model suits the lean passes."""
        if shortfall := memory_shortfall(self.memory_bytes, device):
            raise InputError(shortfall)
        model = load_model(self.settings, info, device, notify)
        separate_untrained_tokens(model, info.tokenizer, self.data.trained_ids(), notify)
        trim_heap_in_passes(model, self.footprint.heap_slack)
        check_passes(model, self.settings.model, notify)
        return model


def tokenise(
    inputs: Inputs, settings: FinetuneConfig, info: ModelInfo, folder: Path, notify: Notices
) -> Prepared:
    """Tokenise the inputs into ``folder``."""
    warn_of_ties(settings, world_size(), notify)
    return prepare(settings, info, (inputs.train, inputs.held_out), folder, notify)
