"""The files that a run reads."""

from dataclasses import dataclass
from pathlib import Path

from thalweg.errors import InputError
from thalweg.finetune._config import FIELDS, FinetuneConfig
from thalweg.finetune._data._demo import write_demo
from thalweg.finetune._data._files import find_files
from thalweg.finetune._data._ramp import read_plan
from thalweg.finetune._notices import Notices
from thalweg.finetune._output._files import is_output_folder


@dataclass(frozen=True)
class Inputs:
    """The files to train on, to score on, and to take the batches from."""

    train: list[Path]
    held_out: list[Path]
    plan: list[Path]

    @classmethod
    def find(cls, config: FinetuneConfig, scratch: Path, notify: Notices) -> "Inputs":
        """List the files. The demo's rows are put in ``scratch``."""
        for name in (name for name, field in FIELDS.items() if "path" in field.metadata):
            _check_path(getattr(config, name))
        out = None if config.out is None else Path(config.out)

        def find(data: Path, *, held_out: bool) -> list[Path]:
            if out is not None and out.resolve() == data.resolve():
                raise InputError(f"{out}: is the input {data}. Give --out another folder.")
            return _without_outputs(
                find_files(data, notify, out=out, held_out=held_out), data, notify
            )

        train = find(
            write_demo(scratch) if config.data is None else Path(config.data), held_out=False
        )
        held_out = find(Path(config.eval_data), held_out=True) if config.eval_data else []
        plan = [] if config.plan is None else [Path(config.plan)]
        if config.plan is not None:
            read_plan(config.plan, notify)
        # A file given for another purpose is not trained on, even if it lies in DATA's folder.
        apart = {path.resolve() for path in held_out + plan}
        return cls([path for path in train if path.resolve() not in apart] or train, held_out, plan)

    @property
    def data(self) -> list[Path]:
        """The files whose rows a run's own files quote."""
        return self.train + self.held_out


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
