"""The files that a run reads."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from thalweg.errors import InputError
from thalweg.finetune._config import FIELDS, FinetuneConfig
from thalweg.finetune._data._datasets import find_rows, write_rows
from thalweg.finetune._data._demo import write_demo
from thalweg.finetune._data._files import find_files
from thalweg.finetune._data._ramp import read_plan
from thalweg.finetune._notices import Notices
from thalweg.finetune._output._files import is_output_folder


@dataclass(frozen=True)
class Inputs:
    """The files of a run's training data, validation data and batch plan.

    Attributes:
        sources: The files of each DATA argument.
        held_out: The files of ``--eval-data``.
        plan: The file of ``--plan``.
        labels: For each file that we wrote in place of a data set, the name that the user knows.
    """

    sources: list[list[Path]]
    held_out: list[Path]
    plan: list[Path]
    labels: dict[str, str]

    @classmethod
    def find(
        cls, config: FinetuneConfig, scratch: Path, notify: Notices, *, to_score: bool = False
    ) -> "Inputs":
        """List the files. Rows that are not in a file are written to ``scratch``.

        With ``to_score``, the held-out split is used if DATA has splits.
        """
        for name in (name for name, field in FIELDS.items() if "path" in field.metadata):
            for path in config.sources if name == "data" else [getattr(config, name)]:
                _check_path(path)
        out, labels = None if config.out is None else Path(config.out), dict[str, str]()

        def find(source: str, *, held_out: bool) -> list[Path]:
            data = Path(source)
            if out is not None and out.resolve() == data.resolve():
                raise InputError(f"{out}: is the input {data}. Give --out another folder.")
            if (rows := find_rows(source, notify, held_out=held_out)) is not None:
                path = write_rows(rows, scratch / f"rows-{len(labels)}.jsonl", source)
                labels[str(path)] = str(source)
                return [path]
            return _without_outputs(
                find_files(data, notify, out=out, held_out=held_out), data, notify
            )

        named = config.sources or [str(write_demo(scratch))]
        sources = [find(source, held_out=to_score) for source in named]
        held_out = find(config.eval_data, held_out=True) if config.eval_data else []
        plan = [] if config.plan is None else [Path(config.plan)]
        if config.plan is not None:
            read_plan(config.plan, notify)
        # A file given for another purpose is not trained on, even if it lies in DATA's folder.
        apart = {path.resolve() for path in held_out + plan}
        sources = [[p for p in files if p.resolve() not in apart] or files for files in sources]
        return cls(sources, held_out, plan, labels)

    @property
    def train(self) -> list[Path]:
        """The files of all the DATA arguments."""
        return [path for files in self.sources for path in files]

    @property
    def data(self) -> list[Path]:
        """The files whose rows a run's own files quote."""
        return self.train + self.held_out

    def named(self, text: str) -> str:
        """Return the text with each temporary file's path replaced by its data set's name."""
        for path, label in self.labels.items():
            text = text.replace(path, label)
        return text

    @contextlib.contextmanager
    def naming(self, notify: Callable[[str], None]) -> Iterator[Callable[[str], None]]:
        """Apply :meth:`named` to errors, and to notices sent through the yielded function."""
        try:
            yield lambda sentence: notify(self.named(sentence))
        except InputError as error:
            error.args = (self.named(str(error)),)
            raise


def _check_path(name: str | None) -> None:
    """Refuse a looping link, an overlong name and the like. A missing file is reported later."""
    try:
        Path(name or "").stat()
    except FileNotFoundError:
        pass
    except (OSError, ValueError) as error:
        raise InputError(f"{name}: cannot be used ({getattr(error, 'strerror', error)}).") from None


def _without_outputs(files: list[Path], data: Path, notify: Notices) -> list[Path]:
    """Leave out the folders of other runs that lie inside a folder of data."""
    inner = {folder for path in files for folder in path.parents if data in folder.parents}
    runs = {folder for folder in inner if is_output_folder(folder)}
    for folder in sorted(runs):
        notify(f"{data}: left out {folder.relative_to(data)} (a run's folder, not data).")
    if not (kept := [path for path in files if runs.isdisjoint(path.parents)]):
        raise InputError(f"{data}: holds only the folders of runs, and no data.")
    return kept
