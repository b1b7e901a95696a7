"""Layouts, files and the split, as ``preview`` shows them."""

import json
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from tokenizers.processors import TemplateProcessing

from tests import tiny
from tests.finetune.templates import Masker
from thalweg.finetune import preview
from thalweg.finetune._data._split import default_count, hold_out
from thalweg.finetune._data._store import ROW

USER, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
TEXT = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"


@pytest.fixture
def look(llama, tmp_path):
    return lambda rows, **options: preview(
        llama, tiny.write_rows(tmp_path / "rows.jsonl", rows), **options
    )


@pytest.mark.parametrize(
    ("row", "form"),
    [
        ({"prompt": "Q", "completion": "A"}, "prompt-completion"),
        ({"Question ": "Q", "ANSWER": "A", "id": 3}, "prompt-completion"),
        ({"input": "Q", "output": "A"}, "prompt-completion"),
        (
            {"query": "Q", "response": "A", "label": "greeting", "tools": "a saw"},
            "prompt-completion",
        ),
        ({"prompt": "Q", "completion": "A<|im_end|>", "images": []}, "prompt-completion"),
        ({"prompt": json.dumps([USER]), "completion": str([ANSWER])}, "prompt-completion"),
        ({"prompt": "Q", "completion": [USER, ANSWER]}, "prompt-completion"),
        ({"messages": str([USER, ANSWER])}, "chat"),
        ({"instruction": "Q", "response": "A"}, "prompt-completion"),
        ({"instruction": "Q", "input": None, "output": "A", "text": "x"}, "prompt-completion"),
        ({"prompt": [USER], "completion": [ANSWER]}, "prompt-completion"),
        ({"messages": [USER, ANSWER], "prompt": "Q"}, "chat"),
        ({"messages": [USER, ANSWER | {"tool_calls": "[]"}], "tools": "[]"}, "chat"),
        ({"messages": json.dumps([USER, ANSWER])}, "chat"),
        ({"messages": [USER | {"content": [{"type": "text", "text": "Q"}]}, ANSWER]}, "chat"),
        (
            {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
            "chat",
        ),
    ],
)
def test_every_layout_gives_the_same_row(look, row, form):
    found = look([row])
    assert (found["format"], found["rows"], found["skipped"]) == (form, 1, {})
    assert found["examples"][0]["text"] == TEXT
    assert found["examples"][0]["trained"] == ["A<|im_end|>"]
    assert (found["tokens"], found["trained_tokens"]) == (len(tiny.tokenizer()(TEXT).input_ids), 2)


def test_alpaca_input_joins_the_instruction_and_a_number_is_text(look):
    (example,) = look([{"instruction": "Add", "input": "40 2", "output": 42}])["examples"]
    assert "user\nAdd\n\n40 2<|im_end|>" in example["text"]
    assert example["trained"] == ["42<|im_end|>"]


def test_named_columns_win(look):
    row = {"prompt": "x", "completion": "y", "Ask": "Q", "say": "A"}
    assert look([row], prompt_column="ask", completion_column="Say")["examples"][0]["text"] == TEXT
    assert look([row], text_column="say")["examples"][0]["text"] == "A<|endoftext|>"


def test_rows_without_an_answer_are_counted_with_their_lines(look, caplog):
    rows = [{"prompt": "a"}, *tiny.sums(3), {"prompt": "b", "completion": None}]
    found = look([*rows, {"prompt": "c", "completion": "\ud83d"}])
    assert (found["rows"], found["skipped"]["missing answer"]) == (3, 2)
    assert sum(found["skipped"].values()) == 3
    assert "rows.jsonl, line 1, line 5" in caplog.text


@pytest.mark.parametrize("size", [99, 3_000_000])
def test_long_prompts_are_skipped_and_cut_answers_get_no_end(look, caplog, size):
    rows = [{"prompt": "Q", "completion": "7" * size}, {"prompt": "7" * size, "completion": "A"}]
    found = look(rows, max_length=20)
    assert (found["rows"], found["cut"], found["tokens"]) == (1, 1, 20)
    assert found["skipped"] == {"prompt longer than --max-length": 1}
    assert set(found["examples"][0]["trained"][0]) == {"7"}
    assert "Cut 1 row" in caplog.text


def test_by_default_rows_are_cut_only_at_the_models_limit(look, tmp_path, caplog):
    long = {"prompt": "Q", "completion": "7" * 200}
    found = look([*tiny.sums(300), long])
    assert (found["cut"], found["skipped"], found["eval_rows"]) == (0, {}, 6)
    assert 200 < found["max_length"] < 256
    apart = look(tiny.sums(9), eval_data=tiny.write_rows(tmp_path / "long.jsonl", [long]))
    assert apart["max_length"] == found["max_length"] and "Cut" not in caplog.text
    found = look([*tiny.sums(9), long | {"completion": "7" * 300}])
    assert (found["cut"], found["max_length"]) == (1, 256)
    assert "longer than the model's 256 tokens" in caplog.text


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"a": 1, "b": 2}], {}, "line 1: unknown layout; the columns are a, b.*--prompt-column"),
        ([{"messages": [USER, ANSWER]}, {"messages": [{"role": "cat"}]}], {}, "line 2: .*'cat'"),
        ([{"prompt": "Q", "completion": {"a": 1}}], {}, "line 1: 'completion' must be text"),
        ([{"messages": [USER | {"content": [{"type": "image"}]}]}], {}, "line 1: .*image"),
        ([{"prompt": "Q", "completion": "A", "label": 0}], {}, "line 1: its label is 0"),
        ([{"messages": [USER, ANSWER | {"weight": 0.5}]}], {}, "line 1: 'weight' must be"),
        ([{"messages": [USER | {"train": True}, ANSWER]}], {}, "line 1: .*not the assistant's"),
        ([{"prompt": "Q", "completion": "A", "history": [["a"]]}], {}, "line 1: 'history' must"),
        ([{"prompt": "[INST] Q [/INST]", "completion": "A"}], {}, "line 1: .*--chat-template"),
        ([{"prompt": 1, "completion": 2, "question": 3, "answer": 4}], {}, "Choose with"),
        ([*tiny.sums(1), {"text": "x"}], {}, "line 2: .*one layout"),
        ([{"prompt": "Q", "completion": None}], {}, "nothing is left.*missing answer"),
        (tiny.sums(2), {"max_length": 3}, "nothing is left.*--max-length"),
        (tiny.sums(2), {"prompt_column": "ask"}, "no column 'ask'"),
        ([], {}, "no rows"),
    ],
)
def test_bad_data_is_refused_by_file_line_and_cause(look, rows, options, message):
    with pytest.raises(ValueError, match=rf"rows\.jsonl.*{message}"):
        look(rows, **options)


def test_a_cell_of_messages_that_was_cut_short_is_refused(llama, tmp_path):
    (tmp_path / "a.csv").write_text('prompt,completion\nQ,"[{""role"": ""assistant"", ""cont"\n')
    with pytest.raises(ValueError, match="line 2: a cell with messages must be JSON"):
        preview(llama, tmp_path / "a.csv")


def test_tables_and_parquet_give_what_json_gives(look, llama, tmp_path):
    rows = tiny.sums(9)
    table = "Prompt;Completion\r\n" + "".join("{prompt};{completion}\r\n".format(**r) for r in rows)
    (tmp_path / "a.csv").write_bytes(table.encode("utf-16"))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    expected = look(rows)
    for name in ("a.csv", "a.parquet"):
        assert preview(llama, tmp_path / name) == expected


def test_a_folder_leaves_out_its_test_files_and_lists_what_it_cannot_read(llama, tmp_path, caplog):
    (tmp_path / "test").mkdir()
    for name in ("train-0.jsonl", "train-1.json", "validation.jsonl", "dev.json", "test/a.jsonl"):
        tiny.write_rows(tmp_path / name, [{"prompt": name, "completion": n} for n in range(5)])
    for name in ("README.md", "notes.txt", "picture.png"):
        (tmp_path / name).write_text("Not data.")
    tiny.write_rows(tmp_path / "stats.json", [{"size": 10}])
    assert preview(llama, tmp_path)["rows"] == 10
    for name in ("validation", "dev.json", "a.jsonl", "README", "notes", "picture", "stats"):
        assert name in caplog.text


def test_text_is_split_and_not_cut(llama, tmp_path):
    (tmp_path / "a.md").write_text(text := "What is it? It is <|endoftext|> the user.\n" * 2)
    found = preview(llama, tmp_path / "a.md", max_length=16)
    assert (found["format"], found["cut"]) == ("text", 0)
    assert "".join(example["text"] for example in found["examples"]) == text + "<|endoftext|>"
    assert found["trained_tokens"] == found["tokens"] - found["rows"]


def test_held_out_data_of_its_own_is_not_split_and_its_overlap_is_named(look, tmp_path, caplog):
    other = tiny.write_rows(tmp_path / "other.jsonl", tiny.sums(13)[8:])
    found = look(tiny.sums(10), eval_data=other)
    assert (found["train_rows"], found["eval_rows"]) == (10, 5)
    assert "2 rows of --eval-data are also trained on" in caplog.text
    assert look(tiny.sums(10), eval_rows=0)["train_rows"] == 10
    with pytest.raises(ValueError, match="--eval-rows 10 leaves nothing"):
        look(tiny.sums(10), eval_rows=10)


@pytest.mark.parametrize(("documents", "key"), [(1, "content"), (30, "document"), (2, "content")])
def test_nothing_straddles_the_split_in_any_order(documents, key):
    generator, index = np.random.default_rng(0), np.zeros(120, ROW)
    index["content"] = generator.integers(60 if key == "content" else 2**60, size=120)
    index["document"] = np.arange(120) % documents
    held, scored = hold_out(index, 8)
    assert len(scored) == 8 and held[scored].all() and not held.all()
    assert not set(index[key][held]) & set(index[key][~held])
    order = generator.permutation(120)
    assert (hold_out(index[order], 8)[0] == held[order]).all()


def test_of_two_long_documents_only_the_scored_rows_are_held_out(llama, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(" ".join(f"{name}{n}" for n in range(900)))
    found = preview(llama, tmp_path, max_length=16)
    assert found["rows"] > 400 and found["train_rows"] + found["eval_rows"] == found["rows"]
    assert found["eval_rows"] == default_count(found["rows"])


def test_the_answers_to_one_prompt_fall_on_one_side(look, caplog):
    rows = [{"prompt": f"Q{n // 3}", "system": n, "completion": n} for n in range(60)]
    assert look(rows, eval_rows=4)["train_rows"] == 54
    assert "too few different prompts" not in caplog.text
    assert look([row | {"prompt": "Q"} for row in rows], eval_rows=4)["train_rows"] == 56
    assert "too few different prompts" in caplog.text


def test_the_same_rows_in_two_files_are_trained_once(llama, tmp_path, caplog):
    tiny.write_rows(tmp_path / "data.jsonl", tiny.sums(9) + tiny.sums(1))
    (tmp_path / "data.json").write_text(json.dumps(tiny.sums(9) + tiny.sums(1), indent=2))
    tiny.write_rows(tmp_path / "a-sample.jsonl", tiny.sums(2))
    assert preview(llama, tmp_path)["rows"] == 10
    assert "a-sample.jsonl" in caplog.text and "data.jsonl: other files" in caplog.text


@pytest.mark.parametrize(
    ("row", "shown"),
    [
        ({"question": "Q", "context": ["C", "D"], "answer": "A"}, "user\nQ\n\nC\n\nD<|im_end|>"),
        ({"prompt": json.dumps([USER]), "completion": "A"}, json.dumps([USER])),
        ({"messages": [USER, ANSWER | {"weight": 0, "content": "B"}, USER, ANSWER]}, "B<"),
        *(
            ({"messages": [USER, ANSWER | {"content": "B"} | flag, USER, ANSWER]}, "B<")
            for flag in ({"loss": False}, {"training": "false"}, {"masked": True})
        ),
        *(
            ({"messages": [USER, ANSWER | masked]}, "assistant\nBA<")
            for masked in (
                {"content": [{"text": "B", "weight": 0}, {"text": "A"}]},
                {"content": [{"text": "B"}, {"text": "A", "train": True}], "train": False},
                {"content": "BA", "train_detail": [{"begin_offset": 1, "end_offset": 1}]},
            )
        ),
    ],
)
def test_what_is_shown_but_not_trained(look, row, shown):
    (example,) = look([row])["examples"]
    assert shown in example["text"] and example["trained"] == ["A<|im_end|>"]


def test_text_with_its_markup_written_out_has_it_once(look, llama):
    plain, ended, chat = look([{"text": text} for text in ("A", "A<|endoftext|>", TEXT)])[
        "examples"
    ]
    assert plain == ended and chat["text"] == TEXT.rstrip()
    assert look([{"text": TEXT}])["tokens"] == len(tiny.tokenizer()(TEXT.rstrip()).input_ids)


def test_a_document_starts_with_all_that_the_tokenizer_puts_first():
    words = tiny.tokenizer(None, special=(*tiny.SPECIAL, "<doc>"))
    prefix = [(token, words.convert_tokens_to_ids(token)) for token in ("<s>", "<doc>")]
    words.backend_tokenizer.post_processor = TemplateProcessing("<s> <doc> $A", None, prefix)
    mask = Masker(words)
    for row in mask.encoder.text("It is 1234567", 6):
        assert (~row[:2]).tolist() == [number for _, number in prefix] and (row[2:] >= 0).all()
    assert mask([USER, ANSWER]) == ["A<|endoftext|>"] and mask.text.startswith("<s><doc>### User")


def test_the_default_share_held_out():
    assert [default_count(n) for n in (1, 5, 100, 1000, 10**6)] == [0, 2, 4, 20, 256]


def test_memory_does_not_grow_with_the_text(llama, tmp_path):
    def peak(rows):
        path = tiny.write_rows(tmp_path / "a.jsonl", [{"text": f"{i} " * 600} for i in range(rows)])
        tracemalloc.start()
        preview(llama, path)
        try:
            return tracemalloc.get_traced_memory()[1], path.stat().st_size
        finally:
            tracemalloc.stop()

    peak(10)
    (small, _), (large, size) = peak(40), peak(240)
    assert large - small < size / 2
