import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from thalweg._io import Source, _json, _text, in_pieces, read_records, spelling

ROWS = [
    {"prompt": "Café, “très” bon; 1,5 €?", "completion": 'He said "no"\ntwice'},
    {"prompt": "007", "completion": "None"},
    {"prompt": "NA", "completion": " 1e5"},
]
TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r"), min_size=1)
SAVINGS = {
    "utf-8": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
    "empty rows": lambda text: f"\n{text}\n \n".encode(),
    "gz": lambda text: gzip.compress(text.encode(), mtime=0),
    "xz": lambda text: lzma.compress(text.encode("utf-16")),
    "zst": lambda text: pyarrow.compress(text.encode(), "zstd", asbytes=True),
    "bz2": lambda text: bz2.compress(text.encode()),
}


def as_table(rows, separator=",", **options):
    writer = csv.writer(file := io.StringIO(), delimiter=separator, lineterminator="\n", **options)
    writer.writerows([list(rows[0]), *(row.values() for row in rows)])
    return file.getvalue()


FORMS = {
    "lines.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS),
    "array.jsonl": json.dumps(ROWS, ensure_ascii=False, indent=1),
    "comments.json": "```json\n// a title\n# more\n" + json.dumps(ROWS) + "\n```\n",
    "pretty.json": "\n".join(json.dumps(row, ensure_ascii=False, indent=1) for row in ROWS),
    "comma.csv": as_table(ROWS),
    "semicolon.csv": "sep=;\n" + as_table(ROWS, ";"),
    "space.csv": as_table(ROWS, " "),
    "title.csv": "My prompt and completion data,\n# a comment\n,\n" + as_table(ROWS) + ",\n",
    "header.tsv": as_table(ROWS, "\t").replace("prompt\tcompletion", " Prompt\tCOMPLETION \t"),
}


def read(path, content=None, wanted=("prompt", "completion"), **options):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_records(Source(path, **options), lambda names: set(wanted) <= set(names)))


def fields(*arguments, **options):
    return [record.fields for record in read(*arguments, **options)]


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", FORMS)
def test_every_way_of_saving_gives_the_same_rows(tmp_path, name, saving):
    assert fields(tmp_path / name, SAVINGS[saving](FORMS[name])) == ROWS


@given(
    pairs=st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=6),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_table_comes_back(tmp_path, pairs, separator, quoting):
    rows = [{"prompt": a, "completion": b + "."} for a, b in pairs]
    assert fields(tmp_path / "t.csv", as_table(rows, separator, quoting=quoting)) == rows


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@given(values=st.lists(JSON, max_size=4), block=st.integers(1, 40), array=st.booleans())
def test_any_json_comes_back_wherever_the_blocks_end(tmp_path, monkeypatch, values, block, array):
    monkeypatch.setattr(_text, "_BLOCK", block)
    rows = [{"a": value} for value in values]
    text = json.dumps(rows, indent=1) if array else "\n".join(map(json.dumps, rows))
    records = read(tmp_path / "r.json", text)
    assert [record.fields for record in records] == rows
    assert array or [record.line for record in records] == list(range(1, len(rows) + 1))


@given(data=st.data(), name=st.sampled_from(list(FORMS)))
def test_a_damaged_file_is_read_or_refused_by_name(tmp_path, data, name):
    content = bytearray(FORMS[name].encode())
    at = data.draw(st.integers(0, len(content)))
    content[at : at + data.draw(st.integers(0, 99))] = data.draw(st.binary(max_size=4))
    try:
        assert all(record.line >= 1 for record in read(tmp_path / name, bytes(content)))
    except ValueError as error:
        assert name in str(error)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"a": 1}\n{"a": 2\n{"a": 3}\n', "line 2: malformed JSON"),
        ("a.jsonl", '{"a": 1}\n\n{"a": "cut', "line 3: malformed JSON: Unterminated"),
        ("a.jsonl", '{"a": 1}\n"text"\n', "line 2: expected a JSON object"),
        ("a.json", '[{"a": 1},\n{"a": 2}', "line 2: .*cut short"),
        ("a.jsonl", '{"a": 1, "a": 2}', "line 1: the key 'a' appears twice"),
        ("a.jsonl", '{"a": 1, "A": 2}', "line 1: two fields are named 'a'"),
        ("a.jsonl", '{"a":' + "[" * 100 + "]" * 100 + "}", "line 1: .*100 deep"),
        ("a.jsonl", '{"a":' + "[" * 10**5, "line 1: .*100 deep"),
        ("a.jsonl", b'{"a": "\xc3\xa9"}\n{"a": "\xe9"}\n', "line 2: mixes UTF-8"),
        ("a.jsonl", '{}\n{"a": "Привет, мир"}'.encode("cp1251"), "line 2: .*--encoding"),
        ("a.jsonl", '{"a": "Zażółć małą gęś była"}'.encode("cp1250"), "line 1: .*--encoding"),
        ("a.jsonl", b'{"a": "some words"}\n{"a": 1}\0', "line 2: holds a NUL"),
        ("a.jsonl.gz", gzip.compress(b'{"a": 1}\n' * 99, mtime=0)[:-12], "cut short"),
        ("a.jsonl.zst", SAVINGS["zst"]('{"a": 1}\n' * 99)[:-4], "cut short"),
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: has 3 cells"),
        ("a.csv", 'prompt,completion\na,b\n"c,d\ne,f\n', "line 3: a quoted cell is not closed"),
        ("a.csv", "prompt,completion,Prompt\na,b,c\n", "line 1: two columns"),
        ("a.csv", "a,b\nc,d\n", "no header"),
        ("a.parquet", "not parquet", "cannot be read as Parquet"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_input_names_the_file_the_line_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(tmp_path / name, content)


def test_the_size_limit_is_on_a_record_and_not_on_a_one_line_array(tmp_path, monkeypatch):
    for module in (_json, _text):
        monkeypatch.setattr(module, "RECORD_LIMIT", 1000)
    assert len(read(tmp_path / "a.json", json.dumps([{"a": "x" * 900}] * 200))) == 200
    with pytest.raises(ValueError, match=r"line 2: .*64 MiB"):
        read(tmp_path / "a.json", '{}\n{"a": "' + "x" * 200_000)
    with pytest.raises(ValueError, match=r"line 2: .*64 MiB"):
        read(tmp_path / "a.csv", "prompt,completion\na," + "x" * 2000)


@pytest.mark.parametrize("saving", ["zst", "utf-8"])
def test_the_content_tells_the_compression_and_the_name_the_kind(tmp_path, saving):
    assert fields(tmp_path / "a.CSV.zst", SAVINGS[saving](FORMS["comma.csv"])) == ROWS


def test_a_named_encoding_is_used(tmp_path):
    content = '{"a": "Привет"}'.encode("cp1251")
    assert fields(tmp_path / "a.json", content, encoding="cp1251") == [{"a": "Привет"}]


def test_numbers_keep_their_spelling(tmp_path):
    (row,) = fields(tmp_path / "a.json", '{"a": 1.50, "b": 1e5, "c": 42, "d": true, "e": NaN}')
    assert [spelling(row[key]) for key in "abcd"] == ["1.50", "1e5", "42", "true"]
    assert row["e"] is None


def test_tables_as_people_type_them(tmp_path):
    path, said = tmp_path / "a.csv", []
    assert fields(path, 'prompt, completion\na, "b, c"\nd\n') == [
        {"prompt": "a", "completion": "b, c"},
        {"prompt": "d", "completion": None},
    ]
    assert fields(path, 'text\na, b\n"c\nd"\n', ["text"]) == [{"text": "a, b"}, {"text": "c\nd"}]
    assert fields(path, 'prompt\tcompletion\n"Hi" she said\t5" wide\n', notify=said.append) == [
        {"prompt": '"Hi" she said', "completion": '5" wide'}
    ]
    assert len(read(path, "prompt,completion\na,b\n" * 2, notify=said.append)) == 2
    assert ["quotation" in said[0], "line 3: repeats the header" in said[1]] == [True, True]


@pytest.mark.parametrize(
    "content",
    [
        "kind,body\ntext,Hello\nimage,a.png\ntext,Bye\n",
        "kind,body\nimage,a.png\ntext,Hello there my good friend\n",
        "id,body\n1,this text is short\n2,that one is too\n",
    ],
)
def test_a_row_of_data_is_not_taken_for_the_header(tmp_path, content):
    with pytest.raises(ValueError, match="no header"):
        read(tmp_path / "a.csv", content, ["text"])


def test_parquet_gives_back_objects_without_its_filler_nulls(tmp_path):
    rows = [{"m": [{"role": "a"}, {"role": "b", "args": {"x": 1}}]}, {"m": None}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert fields(tmp_path / "a.parquet") == rows


@pytest.mark.parametrize("unit", ["Two words.\n", "字\n", "x"])
def test_a_large_text_comes_in_small_pieces_that_add_up(tmp_path, unit):
    (path := tmp_path / "a.txt").write_text(text := unit * 200_000, encoding="utf-8")
    pieces = list(in_pieces(Source(path)))
    assert "".join(pieces) == text
    assert list(in_pieces(text)) == pieces
    assert max(map(len, pieces)) <= 2**17
