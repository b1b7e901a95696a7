"""Rows that are not in a file, and several sources in one run."""

import json

import datasets
import numpy as np
import pandas as pd
import pytest

from tests import tiny
from thalweg.finetune import evaluate, finetune, preview

pytestmark = pytest.mark.usefixtures("quick_runs")
QUICK = {"max_steps": 2, "lr": 1e-3, "samples": 0}
ROWS = tiny.sums(12)
CHATS = [
    {
        "messages": [
            {"role": "user", "content": f"Q{n}"},
            {"role": "assistant", "content": "A"} | more,
        ]
    }
    for n, more in enumerate([{}, {"reasoning_content": "Hm"}, {}, {"weight": 1}])
]


@pytest.mark.parametrize("rows", [ROWS, CHATS, [*ROWS, {"prompt": "Q", "completion": None}]])
def test_rows_in_memory_give_what_their_file_gives(llama, tmp_path, rows):
    wanted, table = (
        preview(llama, tiny.write_rows(tmp_path / "a.jsonl", rows)),
        datasets.Dataset.from_list(rows),
    )
    table.save_to_disk(tmp_path / "saved")
    for data in (
        rows,
        table,
        pd.DataFrame(rows),
        table.to_pandas(),
        table.data.table,
        tmp_path / "saved",
    ):
        assert preview(llama, data) == wanted, type(data)


def test_splits_are_chosen_by_their_use_or_by_name(llama, tmp_path):
    sizes = {"train": 12, "test": 5, "extra": 7}
    splits = datasets.DatasetDict(
        {k: datasets.Dataset.from_list(ROWS[:n]) for k, n in sizes.items()}
    )
    splits.save_to_disk(saved := tmp_path / "saved")
    for data in (splits, saved):
        found = preview(llama, data, eval_data=data)
        assert (found["train_rows"], found["eval_rows"]) == (12, 5)
    assert preview(llama, f"{saved}:extra")["rows"] == 7
    with pytest.raises(ValueError, match="no such split, only train, test, extra"):
        preview(llama, f"{saved}:dev")
    with pytest.raises(ValueError, match=r"has the splits a, b\. Pass one"):
        preview(llama, datasets.DatasetDict(a=splits["train"], b=splits["test"]))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([ROWS[0], {"prompt": "Q", "completion": {"a": 1}}], r"^<list of 2 rows>, line 2: "),
        ([ROWS[0] | {"image": b"\x89PNG"}], "has 'image'"),
        ([], "<list of 0 rows>: has no rows"),
        (iter(ROWS), "got list_iterator"),
        ({"prompt": ["Q"], "completion": ["A"]}, "got dict"),
        (pd.DataFrame([["Q", "A", "B"]], columns=["prompt", "text", "text"]), "different names"),
    ],
)
def test_a_fault_in_memory_is_named_by_its_row(llama, data, message):
    with pytest.raises(ValueError, match=message):
        preview(llama, data)


def test_a_run_on_rows_in_memory_resumes_and_keeps_no_copy_in_its_record(llama, tmp_path):
    def stop(step):
        if step["step"] == 2:
            raise KeyboardInterrupt

    options = QUICK | {"out": tmp_path / "out", "save_every": 0}
    with pytest.raises(KeyboardInterrupt):
        finetune(llama, ROWS, on_step=stop, **options)
    with pytest.raises(ValueError, match="other data"):
        finetune(llama, ROWS[::-1], **options)
    record = finetune(llama, pd.DataFrame(ROWS), **options)
    assert (record["resumed_from"], record["settings"]["data"]) == (1, "<DataFrame of 12 rows>")
    assert record == json.loads((tmp_path / "out/run.json").read_text())


def test_each_source_has_its_counts_its_weight_and_its_held_out_loss(llama, tmp_path):
    prose = [{"text": f"Line {n} of it. " * (1 + n % 3)} for n in range(20)]
    out, options = tmp_path / "out", {"data_weights": "2.5,0.5", "eval_rows": 2}
    record = finetune(llama, [ROWS, prose], out=out, **QUICK, **options)
    sources = record["data"]["sources"]
    assert [(s["rows"], s["train_rows"], s["eval_rows"]) for s in sources] == [
        (12, 25, 2),
        (20, 9, 2),
    ]
    assert (record["data"]["format"], record["data"]["train_rows"]) == ("mixed", 34)
    for source, rows in zip(sources, (ROWS, prose), strict=True):
        alone = finetune(llama, rows, out=tmp_path / source["format"], eval_rows=2, **QUICK)
        assert source["eval_loss_before"] == pytest.approx(alone["eval_loss_before"], rel=1e-5)
        assert source["eval_loss_after"] != source["eval_loss_before"]
    with pytest.raises(ValueError, match="--data-weights"):
        finetune(llama, [ROWS, prose], out=out, **QUICK, **options | {"data_weights": [1, 1]})
    with pytest.raises(ValueError, match="one DATA at a time"):
        evaluate(llama, [ROWS, prose])


def test_what_one_source_holds_out_no_other_trains_on(llama, tmp_path):
    from thalweg.finetune._config import FinetuneConfig
    from thalweg.finetune._data._inputs import Inputs
    from thalweg.finetune._data._prepare import prepare
    from thalweg.finetune._model._load import inspect_model

    reworded = [row | {"completion": "Another answer"} for row in ROWS[:8]]
    config = FinetuneConfig.from_arguments(model=llama, data=[tiny.sums(40), ROWS + reworded])
    inputs = Inputs.find(config, tmp_path, print)
    data = prepare(config, inspect_model(config), inputs, tmp_path, print)
    assert len(data.held_out) == 8
    assert not np.isin(data.train.index["document"], data.held_out.index["document"]).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": [ROWS, CHATS], "data_weights": "1"}, "one weight for each of the 2"),
        ({"data": [ROWS, CHATS], "data_weights": "1,0"}, "above 0"),
        ({"data": [ROWS, CHATS], "data_weights": "1,x"}, "numbers"),
        ({"data": [ROWS, [{"prompt": "Q", "chosen": "A", "rejected": "B"}]]}, "or none"),
    ],
)
def test_sources_that_do_not_go_together_are_refused(llama, options, message):
    with pytest.raises(ValueError, match=message):
        preview(llama, **options)
