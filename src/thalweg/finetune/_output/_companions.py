"""The two files that describe a result: its model card, and the options that made it."""

from pathlib import Path
from typing import Any

from thalweg._io import atomic_write
from thalweg.finetune._config import FinetuneConfig
from thalweg.finetune._config_file import as_yaml
from thalweg.finetune._model._origin import Origins
from thalweg.finetune._notices import Notify
from thalweg.finetune._output._card import model_card
from thalweg.finetune._output._result import CARD, OPTIONS, Listing, is_free


def write_companions(
    result: Path, config: FinetuneConfig, record: dict[str, Any], earlier: Listing, notify: Notify
) -> None:
    """Add both files to the staged result, except where the user has a file of that name."""
    folder = Path(config.out or "")
    for name, text in {
        CARD: model_card(record, Origins.of(config)),
        OPTIONS: as_yaml(config),
    }.items():
        path = folder / name
        # After a kill while publishing, the file in the way is this run's own.
        same = path.is_file() and not path.is_symlink() and path.read_bytes() == text.encode()
        if same or is_free(folder, name, earlier):
            with atomic_write(result / name) as file:
                file.write(text.encode())
        else:
            notify(f"{path} was not written by a run, or was edited, so it is left unchanged.")
