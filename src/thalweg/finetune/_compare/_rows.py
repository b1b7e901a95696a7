"""A comparison's three sets of rows: training, validation (to choose learning rates) and test."""

import dataclasses
from typing import cast

import numpy as np

from thalweg.errors import InputError
from thalweg.finetune._config import FinetuneConfig
from thalweg.finetune._data._pairs import Pairs
from thalweg.finetune._data._prepare import Prepared
from thalweg.finetune._data._split import default_count, hold_out
from thalweg.finetune._data._store import Rows


def add_validation(data: Prepared, settings: FinetuneConfig) -> Prepared:
    """Move some training rows in front of the held-out ones, which stay those of ``finetune``."""
    train, test = data.train, data.held_out
    if isinstance(train, Pairs) or isinstance(test, Pairs):
        raise InputError(
            f"{settings.data}: is preference data, whose loss also falls when a model is ruined, "
            "so it cannot rank optimizers. Compare them with --completion-column chosen."
        )
    wanted = settings.eval_rows or default_count(data.summary["rows"])
    held, scored = hold_out(train.index, wanted if wanted < len(train) else 0)
    # --eval-data may repeat rows of DATA.
    scored = scored[~np.isin(train.index["content"][scored], test.index["content"])]
    if not len(scored) or not len(test):
        raise InputError(
            f"{settings.data}: has too few different rows to hold out one set for tuning and "
            "another for the score. Give more data, or a lower --eval-rows."
        )
    both = train.take(scored).followed_by(test)
    counts = {"train_rows": int((~held).sum()), "eval_rows": len(both)}
    summary = {name: value for name, value in data.summary.items() if name != "examples"}
    summary |= counts | {"validation_rows": len(scored), "test_rows": len(test)}
    return dataclasses.replace(data, train=train.take(~held), held_out=both, summary=summary)


def held_out_sets(data: Prepared) -> dict[str, Rows]:
    """Return the two sets that :func:`add_validation` joined."""
    count, both = data.summary["validation_rows"], cast(Rows, data.held_out)
    return {"validation": both.take(slice(count)), "test": both.take(slice(count, None))}
