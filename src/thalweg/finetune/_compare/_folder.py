"""The folder of a comparison: its plan, its journal and its results."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from thalweg._io import LOCK, claim_folder, read_versioned, storage_errors, write_json
from thalweg.compare._ledger import JOURNAL
from thalweg.errors import InputError
from thalweg.finetune._config import FinetuneConfig
from thalweg.finetune._output._folder import RunFolder, differences
from thalweg.finetune._planner._inputs import Inputs

VERSION = 1


class ComparisonFolder:
    """A comparison's files. The tokens in ``rows`` are made anew by each start that needs them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.plan = path / "plan.json"
        self.result = path / "comparison.json"
        self.report = path / "report.html"
        self.rows = path / ".rows"

    @contextlib.contextmanager
    def claim(self, settings: FinetuneConfig, inputs: Inputs) -> Iterator[None]:
        """Hold the folder, if it lies apart from the inputs."""
        RunFolder(self.path).check_apart(settings.model, inputs.train + inputs.held_out)
        for name in filter(None, (settings.data, settings.eval_data)):
            if self.path.resolve().is_relative_to(Path(name).resolve()):
                raise InputError(
                    f"{self.path}: lies inside {name}, where finetune would read its files as "
                    "data. Give --out another folder."
                )
        with claim_folder(self.path, self.plan):
            try:
                yield
            finally:
                shutil.rmtree(self.rows, ignore_errors=True)

    def read_plan(self, identity: dict[str, Any], *, force: bool) -> dict[str, Any] | None:
        """Return the plan if it is this comparison's, or None if a new one may begin here."""
        if self.plan.exists():
            plan = read_versioned(self.plan, VERSION)
            if not isinstance(plan.get("identity"), dict):
                raise InputError(f"{self.plan}: is not a comparison's. Give another --out.")
            if not (changes := differences(plan["identity"], identity)):
                return plan
            fault = f"holds a comparison with {'; '.join(changes)}"
        else:
            ours = {LOCK, self.rows.name, f".{self.plan.name}.partial"}
            if not (others := {path.name for path in self.path.iterdir()} - ours):
                return None
            fault = f"is not empty (it holds {min(others)}), and is no comparison to resume"
        if not force:
            raise InputError(f"{self.path}: {fault}. Give another --out, or pass --force.")
        return None

    def begin(self, plan: dict[str, Any]) -> None:
        """Let a new plan take the place of whatever comparison was here."""
        with storage_errors(self.path):
            # The journal goes first, so that no kill leaves it under another plan.
            for path in (self.path / JOURNAL, self.result, self.report):
                path.unlink(missing_ok=True)
        self.write_plan(plan)

    def write_plan(self, plan: dict[str, Any]) -> None:
        """Save the plan, with the notices that it has gathered."""
        write_json(self.plan, {"version": VERSION} | plan)
