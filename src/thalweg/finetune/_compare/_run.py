"""A comparison from start to finish: plan or resume, run, and write the result."""

import dataclasses
import functools
import itertools
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thalweg._io import write_json
from thalweg._plaintext import duration
from thalweg.compare import Arm
from thalweg.compare.internal import Ledger, Protocol
from thalweg.errors import InputError, MissingExtraError
from thalweg.finetune._compare._folder import VERSION, ComparisonFolder
from thalweg.finetune._compare._process import run_in_subprocess
from thalweg.finetune._compare._result import OptimizerComparison, conclude
from thalweg.finetune._compare._rows import add_validation
from thalweg.finetune._config import ARMS, FinetuneConfig
from thalweg.finetune._data._inputs import Inputs
from thalweg.finetune._data._prepare import prepare, save_prepared
from thalweg.finetune._model._load import choose_device, inspect_model
from thalweg.finetune._model._quantised import import_bitsandbytes
from thalweg.finetune._notices import LOG, Notices
from thalweg.finetune._optimizers._specs import SPECS
from thalweg.finetune._output._files import WorkingFolder
from thalweg.finetune._output._identity import identity_of
from thalweg.finetune._planner._recipe import Recipe
from thalweg.finetune._strategies._distributed import world_size
from thalweg.finetune._train._trainer import Callback

_DOUBLINGS = 4


def rates_around(centre: float, count: int) -> list[float]:
    """Return learning rates at powers of 2 around ``centre``, up to 16x, and then between those.

    Example:
        >>> rates_around(0.1, 4)
        [0.025, 0.05, 0.1, 0.2]
    """

    def exponents() -> Iterator[float]:
        yield 0
        for depth in itertools.count():
            for place in range(1, _DOUBLINGS * 2**depth + 1, 2 if depth else 1):
                yield from (-place / 2**depth, place / 2**depth)

    return sorted(float(f"{centre * 2**e:.3g}") for e in itertools.islice(exponents(), count))


@dataclass
class OptimizerSearch:
    """The stages of a comparison. ``settings`` has what all runs share."""

    settings: FinetuneConfig
    optimizers: list[str]
    trials: int
    seeds: int
    on_step: Callback | None

    def __post_init__(self) -> None:
        self._notify, self._folder = Notices(), ComparisonFolder(Path(self.settings.out or ""))
        self._budget = 60 * (self.settings.minutes or 0)
        self._seconds: list[float] = []
        self._left = 0

    def run(self, *, retry_failed: bool) -> OptimizerComparison:
        """Do the runs that are still missing, and return the result."""
        if world_size() > 1:
            raise InputError("A comparison times one process at a time. Start it without torchrun.")
        with tempfile.TemporaryDirectory(prefix="thalweg-") as scratch:
            return self._run(Path(scratch), retry_failed=retry_failed)

    def _run(self, scratch: Path, *, retry_failed: bool) -> OptimizerComparison:
        settings, folder = self.settings, self._folder
        self._device = choose_device(settings.device, 0)
        self._inputs = Inputs.find(settings, scratch, self._notify)
        self._info = inspect_model(settings)
        if not self._info.is_plain:
            raise InputError(
                f"{settings.model}: is an adapter or is quantised, so the optimizers would not "
                "start from the same weights. Give the folder that thalweg export makes of it."
            )
        # The budget changes the speed, and so the result of a run that goes by the clock.
        identity = identity_of(settings, self._inputs, self._info, 1)
        identity |= {"device": str(self._device), "memory": settings.memory}
        with folder.claim(settings, self._inputs):
            plan = folder.read_plan(identity, force=settings.force)
            self._announce(fresh=plan is None)
            self._plan = plan = plan or self._begin(identity)
            for sentence in plan["notices"]:
                self._notify(sentence)
            protocol = Protocol(
                arms={name: self._arm(name) for name in self.optimizers},
                baseline=self.optimizers[0], direction="min", level=0.95,
                trials=self.trials, seeds=self.seeds, seed=settings.seed,
            )  # fmt: skip
            ledger = Ledger(folder.path, "min", retry_failed=retry_failed)
            self._left = protocol.runs_left(ledger)
            if self._left:
                # The data is read here, or an error in it would be recorded as a failed run.
                _ = self._summary
                folder.write_plan(plan)
                LOG.info("%s runs to go: about %s", self._left, duration(self._left * self._pace))
            comparison = protocol.conduct(ledger, None, self._finished)
            result = conclude(comparison, settings, plan, self._notify.said)
            write_json(folder.result, result.to_dict())
            result.to_html(folder.report)
        return result

    def _announce(self, *, fresh: bool) -> None:
        """Leave out what cannot run, and say how long the rest takes."""
        missing = []
        for name in list(self.optimizers):
            try:
                SPECS[ARMS[name]["optimizer"]].require()
                if "load_in_4bit" in ARMS[name]:
                    import_bitsandbytes()
            except MissingExtraError as error:
                if len(self.optimizers) == 1:
                    raise
                self.optimizers.remove(name)
                missing.append(f"Leaving out {name}: {error}")
        count = len(self.optimizers) * (self.trials + self.seeds)
        LOG.info(
            "Total time: %s of training (%s runs of %s)%s",
            duration(count * self._budget), count, duration(self._budget),
            ", plus loading and scoring" if fresh else "; finished runs are not repeated",
        )  # fmt: skip
        for sentence in missing:
            self._notify(sentence)

    @functools.cached_property
    def _summary(self) -> dict[str, Any]:
        """Tokenise the data, and return a summary of the rows with the batch size to use."""
        LOG.info("Reading %s", self.settings.data)
        settings, rows, inputs = self.settings, self._folder.rows, self._inputs
        WorkingFolder(rows).create(inputs.data)
        data = prepare(settings, self._info, inputs, rows, self._notify)
        data = add_validation(data, settings)
        save_prepared(data, rows)
        WorkingFolder(rows).restrict()
        return data.summary | {"batch_size": Recipe.of(settings, data.train, 1).batch_size}

    def _begin(self, identity: dict[str, Any]) -> dict[str, Any]:
        """Choose the batch size and the automatic learning rates, once for all resumes."""
        earlier = len(self._notify.said)
        summary = self._summary
        LOG.info("Scoring the model before training")
        started = time.monotonic()
        plan = run_in_subprocess(self._job(batch_size=summary["batch_size"]), _ignore)
        plan["notices"] = self._notify.said[earlier:] + plan["notices"]
        plan |= {"identity": identity, "data": summary, "overhead": time.monotonic() - started}
        plan["version"] = VERSION
        self._folder.begin(plan)
        return plan

    def _job(self, **changes: Any) -> dict[str, Any]:
        settings = dataclasses.asdict(self.settings) | changes
        return {"settings": settings, "folder": str(self._folder.rows), "data": self._summary}

    def _arm(self, name: str) -> Arm:
        plan = self._plan
        if name not in plan["optimizers"]:
            # The comparison is older than this optimizer.
            survey = run_in_subprocess(self._job(batch_size=plan["data"]["batch_size"]), _ignore)
            plan["optimizers"][name] = survey["optimizers"][name]
            self._folder.write_plan(plan)
        own = plan["optimizers"][name]

        def show(share: float) -> None:
            done, left = len(self._seconds), self._left - share
            if self.on_step is not None:
                place = {"optimizer": name, "run": done + 1, "runs": done + self._left}
                whole = (done + share) / (done + self._left)
                self.on_step(place | {"done": whole, "seconds_left": left * self._pace})

        def train(tuned: dict[str, Any], seed: int) -> dict[str, Any]:
            settled = {"batch_size": plan["data"]["batch_size"], "order": own["order"]}
            job = self._job(**ARMS[name], seed=seed, **settled, **tuned)
            job |= {"steps": own["steps"]} | {k: plan[k] for k in ("source_weights", "version")}
            result = run_in_subprocess(job, show)
            for notice in result.pop("notices"):
                plan["notices"].append(f"{name} at lr {tuned['lr']:g}: {notice}")
                self._notify(plan["notices"][-1])
                self._folder.write_plan(plan)
            return result

        return Arm(train, {"lr": rates_around(own["lr"], self.trials)})

    @property
    def _pace(self) -> float:
        """The seconds that a run takes, loading and scoring included."""
        seen = self._seconds or [self._budget + self._plan["overhead"]]
        return sum(seen) / len(seen)

    def _finished(self, event: dict[str, Any]) -> None:
        run, self._left = event["run"], event["left"]
        self._seconds.append(run.seconds)
        score = "validation" if event["stage"] == "tune" else "test"
        outcome = (
            run.error or f"{score} loss {run.values[score]:.4f}, {run.values['steps']:.0f} steps"
        )
        LOG.info(
            "%s %s, lr %g: %s", event["stage"].title(), event["arm"], run.settings["lr"], outcome
        )


def _ignore(share: float) -> None:
    """Ignore the progress of a job that has none to show."""
