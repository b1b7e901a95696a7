"""The outcome of comparing optimizers: the verdicts, the choice, and the command to run."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thalweg._plaintext import duration, printable
from thalweg._report import Card
from thalweg.compare import Comparison
from thalweg.compare.internal import View
from thalweg.finetune._config import ARMS, FIELDS, OPTIMIZERS, FinetuneConfig

_FEW_STEPS = 10


@dataclass(frozen=True)
class OptimizerComparison(Comparison):
    """A comparison of held-out losses.

    Attributes:
        recommended: The optimizer with the lowest loss among those shown to beat the baseline, or
            else the baseline.
        command: The ``thalweg finetune`` command for an epoch with it, quoted for a POSIX shell.
        loss_before: The untrained model's loss on the rows of the final score.
        notices: What the user should know beside the arms' own warnings.
        setting: The model, the data, the minutes, the batch, the device and the numbers of rows.
    """

    recommended: str
    command: str
    loss_before: float
    notices: list[str]
    setting: dict[str, Any]

    def __str__(self) -> str:
        return f"{super().__str__()}\n\n{self._advice()}:\n  {printable(self.command)}"

    def to_dict(self) -> dict[str, Any]:
        """Return what ``comparison.json`` holds."""
        own = ("recommended", "command", "loss_before", "notices", "setting")
        return super().to_dict() | {name: getattr(self, name) for name in own}

    def _conditions(self) -> str:
        setting = self.setting
        return (
            f"Each run trained for {duration(60 * setting['minutes'])} on {setting['device']}, at "
            f"batch size {setting['batch_size']}. Learning rates were chosen on "
            f"{setting['validation_rows']} held-out rows and scored on {setting['test_rows']} "
            f"others, where the untrained model has a loss of {self.loss_before:.5g}."
        )

    def _advice(self) -> str:
        return f"Train an epoch with {self.recommended}, at a learning rate chosen for that length"

    def _view(self) -> View:
        return View(
            self,
            title=f"Optimizers for {Path(self.setting['model']).name}",
            arm="optimizer",
            score="held-out loss",
            curve=("Training loss", "seconds of training"),
            extra={"peak memory": lambda arm: f"{arm.means['peak_memory_bytes'] / 2**20:,.0f} MiB"},
            notices=self.notices,
            conditions=self._conditions(),
            advice=[Card([(self._advice(), self.command)])],
        )


def conclude(
    comparison: Comparison, settings: FinetuneConfig, plan: dict[str, Any], said: list[str]
) -> OptimizerComparison:
    """Choose an optimizer, and add what the arms' verdicts do not say."""
    better = [name for name, arm in comparison.items() if arm.verdict == "better"]
    choice = min(better, key=lambda n: comparison[n].means["test"], default=comparison.baseline)
    before, notices = plan["before"]["test"], list(said)
    for name in comparison:
        notices += [f"{name}: {sentence}" for sentence in plan["optimizers"][name]["notices"]]
    if few := [
        n for n, arm in comparison.items() if arm.means.get("steps", _FEW_STEPS) < _FEW_STEPS
    ]:
        notices.append(
            f"Runs of {', '.join(few)} took fewer than {_FEW_STEPS} steps, which says little about "
            "real training. Give more --minutes."
        )
    if comparison[choice].means["test"] >= before:
        notices.append(f"THE MODEL DID NOT IMPROVE under {choice}, even at its best learning rate.")
    data = plan["data"]
    setting = {name: getattr(settings, name) for name in ("model", "data", "minutes")}
    setting |= {name: data[name] for name in ("batch_size", "train_rows", "validation_rows")}
    setting |= {"test_rows": data["test_rows"], "device": plan["identity"]["device"]}
    # Options that only another arm took would be refused.
    chosen = ARMS[choice]
    others = (n for name, own in OPTIMIZERS.items() if name != chosen["optimizer"] for n in own)
    # The trials' length is not the real run's, and so neither is their learning rate.
    reset = (*others, "seed", "force", "minutes")
    tuned: dict[str, Any] = {name: FIELDS[name].default for name in reset}
    tuned |= chosen | {"batch_size": data["batch_size"]}
    tuned["out"] = str(Path(settings.out or "") / "tuned")
    return OptimizerComparison(
        **vars(comparison),
        recommended=choice,
        command=dataclasses.replace(settings, **tuned).command(),
        loss_before=before,
        notices=notices,
        setting=setting,
    )
