"""The folder of a comparison: its plan, its journal and its results."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from thalweg._io import LOCK, check_content, claim_folder, storage_errors, write_json
from thalweg.compare.internal import JOURNAL
from thalweg.errors import InputError
from thalweg.finetune._config import FinetuneConfig
from thalweg.finetune._data._inputs import Inputs
from thalweg.finetune._output._files import (
    MARKER,
    WorkingFolder,
    ignore_in_git,
    read_ours,
    refuse_special,
    restore_gitignore,
)
from thalweg.finetune._output._folder import check_apart
from thalweg.finetune._output._identity import differences

VERSION = 2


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
        """Lock the folder, after checking that it does not overlap the inputs."""
        check_apart(self.path, settings, inputs.data)
        for name in filter(None, (*settings.sources, settings.eval_data)):
            if self.path.resolve().is_relative_to(Path(name).resolve()):
                raise InputError(
                    f"{self.path}: lies inside {name}, where finetune would read its files as "
                    "data. Give --out another folder."
                )
        with claim_folder(self.path, self.plan):
            refuse_special([self.plan, self.result, self.report, self.path / JOURNAL])
            before = ignore_in_git(self.path, [f"{self.rows.name}/"])
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    WorkingFolder(self.rows).clear()
                restore_gitignore(self.path, before)

    def read_plan(self, identity: dict[str, Any], *, force: bool) -> dict[str, Any] | None:
        """Return the plan if it is this comparison's, or None if a new one may begin here."""
        if (plan := read_ours(self.plan)) is not None:
            check_content(self.plan, plan, VERSION)
            then = plan["identity"] | {"optimizer": None}
            # Keys that version 1 did not store are added now, so that a resume cannot change them.
            if not (changes := differences(then, identity)):
                return plan | {"identity": identity | then}
            fault = f"holds a comparison with {'; '.join(changes)}"
        else:
            if self.plan.exists() or (self.path / JOURNAL).exists():
                path = self.plan if self.plan.exists() else self.path / JOURNAL
                raise InputError(
                    f"{path}: is damaged, or is not from a comparison. Move it, or change --out."
                )
            ours = {LOCK, MARKER, self.rows.name, f".{self.plan.name}.partial"}
            if not (others := {path.name for path in self.path.iterdir()} - ours):
                return None
            fault = f"is not empty (it holds {min(others)}), and has no comparison to resume"
        if not force:
            raise InputError(f"{self.path}: {fault}. Give another --out, or pass --force.")
        return None

    def begin(self, plan: dict[str, Any]) -> None:
        """Let a new plan take the place of whatever comparison was here."""
        with storage_errors(self.path):
            # The journal goes first, so that no kill leaves it under another plan.
            for path in (self.path / JOURNAL, self.result, self.report):
                if self.plan.exists():
                    path.unlink(missing_ok=True)
        self.write_plan(plan)

    def write_plan(self, plan: dict[str, Any]) -> None:
        """Save the plan, with the notices that it has gathered."""
        write_json(self.plan, plan)
