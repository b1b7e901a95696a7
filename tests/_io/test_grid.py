"""Tables of numbers: reading them as people save them, and writing them back."""

import contextlib
import csv
import gzip
import io
import lzma

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from thalweg._io import Source, _grid
from thalweg._io._grid import read_grid
from thalweg._io._layout import Reading
from thalweg._io._splice import splice
from thalweg.errors import InputError

# Each § is a gap, which is left empty unless the form spells it otherwise.
PLAIN = "id,city,a,b\n007,Zürich,1.5,§\nNA,Oslo,§,-20\n1e5,Rome,3.25,4e1\n"
VALUES = [[1.5, np.nan], [np.nan, -20], [3.25, 40]]
FORMS = {
    "plain": (PLAIN, ""),
    "NA": (PLAIN, "NA"),
    "null": (PLAIN, "null"),
    "CRLF": (PLAIN.replace("\n", "\r\n"), ""),
    "CR": (PLAIN.replace("\n", "\r"), ""),
    "no last line end": (PLAIN.rstrip(), ""),
    "empty rows": (PLAIN.replace("\n", "\n\n") + ",,,\n", ""),
    "title": ('Survey 2024, "first" round\n\n' + PLAIN, ""),
    "padded title": ("Survey,,,\n,,,\n" + PLAIN, ""),
    "comments": ("# of 3 May, 12:00\n" + PLAIN + "# end, 1\nSource: us\n", ""),
    "repeated header": (PLAIN.replace("1e5", "id,city,a,b\n1e5"), ""),
    "totals": (PLAIN + "Total,,4.75,20\n", ""),
    "header's case": (PLAIN.replace("id,city,a", " ID ,City, A"), ""),
    "tabs": (PLAIN.replace(",", "\t"), ""),
    "tabs with a lone quote": (PLAIN.replace(",", "\t").replace("Oslo", '"Oslo'), ""),
    "bars": (PLAIN.replace(",", "|"), ""),
    "spaces": (PLAIN.replace(",", "   "), "NaN"),
    "a space after each comma": (PLAIN.replace(",", ", "), "NA"),
    "trailing separators": (PLAIN.replace("\n", ",\n"), ""),
    "decimal commas": (PLAIN.replace(",", ";").replace(".", ","), ""),
    "decimal commas between spaces": (PLAIN.replace(",", " ").replace(".", ","), "NA"),
    "awkward text": (PLAIN.replace("Oslo", '"Oslo, ""N""\r\n1, 2"'), ""),
}
ENCODINGS = ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]


def read(tmp_path, content, notices=None, **options):
    (path := tmp_path / "in.csv").write_bytes(
        content if type(content) is bytes else content.encode()
    )
    source = Source(path, None, ([] if notices is None else notices).append)
    return source, read_grid(source, Reading(**options))


def filled(source, grid, out, cell="9"):
    gaps = np.isnan(grid.values)
    edits = [
        (line, {grid.places[at]: cell for at in np.flatnonzero(row)})
        for line, row in zip(grid.lines.tolist(), gaps, strict=True)
        if row.any()
    ]
    splice(source, grid.form, edits, out)
    return out.read_bytes()


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_numbers_and_comes_back_but_for_its_gaps(tmp_path, name):
    text, gap = FORMS[name]
    source, grid = read(tmp_path, text.replace("§", gap), id_column="Id")
    np.testing.assert_equal(grid.values, VALUES)
    assert grid.labels == ["007", "NA", "1e5"] and [one.lower() for one in grid.text] == ["city"]
    assert grid.decimal == ("," if "decimal" in name else ".")
    assert filled(source, grid, tmp_path / "out").decode() == text.replace("§", "9")
    # With no name to go by, the header is found by its words.
    unnamed = read(tmp_path, text.replace("§", gap).replace("007", "x").replace("1e5", "y"))[1]
    np.testing.assert_equal(unnamed.values, VALUES)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_the_encoding_and_its_mark_are_kept(tmp_path, encoding):
    text = "§,2,Zürich\n3,§,Oslo\n5,6,Rome\n"
    source, grid = read(tmp_path, text.replace("§", "").encode(encoding))
    assert filled(source, grid, tmp_path / "out") == text.replace("§", "9").encode(encoding)


def test_the_name_of_the_copy_decides_its_compression(tmp_path):
    source, grid = read(tmp_path, gzip.compress(b"1,\n3,4\n"))
    assert filled(source, grid, tmp_path / "out.csv") == b"1,9\n3,4\n"
    assert gzip.decompress(filled(source, grid, tmp_path / "out.csv.gz")) == b"1,9\n3,4\n"
    filled(source, grid, tmp_path / "out.csv.zst")
    assert (tmp_path / "out.csv.zst").read_bytes().startswith(b"\x28\xb5\x2f\xfd")
    assert list(Source(tmp_path / "out.csv.zst").lines()) == ["1,9\n", "3,4\n"]
    assert lzma.decompress(filled(source, grid, tmp_path / "out.csv.xz")) == b"1,9\n3,4\n"


def test_a_new_cell_is_quoted_where_the_old_was_or_it_must_be(tmp_path):
    source, grid = read(tmp_path, 'a,b,c\n"1,5","",2\n,4,"0,5"\n5,6\n')
    expected = b'a,b,c\n"1,5","9,5",2\n"9,5",4,"0,5"\n5,6,"9,5"\n'
    assert filled(source, grid, tmp_path / "out", "9,5") == expected


BODY = "0.5,0.1,0.7,0.2\n0.9,0.3,0.4,0.1\n0.3,0.8,0.2,0.6\n"


@pytest.mark.parametrize(
    ("text", "options", "names", "rows", "notice"),
    [
        (BODY, {}, "1234", 3, "found no header"),
        ("# x y\nMy data\n" + BODY, {}, "1234", 3, "above line 3 for a title"),
        ("#N/A,1,5,2\n" + BODY, {}, "1234", 4, "line 1 is data"),
        ("NA,NA,NA,NA\n" + BODY, {}, "1234", 4, "line 1 is data"),
        ("0.1,0.2,0.5,0.6\n" + BODY, {}, "1234", 4, "line 1 is data"),
        (BODY.replace("\n", ",\n"), {}, "1234", 3, ""),
        ("  1.0  2.0\n 13.0  4.0\n", {}, "12", 2, ""),
        ("1,,2\n3,,1\n", {}, "123", 2, ""),
        ("#1,0,0\n#2,0,0\n", {}, "23", 2, ""),
        ("0,1,2,3\n" + BODY, {}, "0123", 3, "for the header"),
        (",0,1\n0,5,2\n1,3,4\n", {}, "01", 2, ""),
        (",a,b\n0,5,2\n1,3,4\n", {}, "ab", 2, ""),
        ('"a" "b"\n"1" 5 2\n"2" 3 4\n', {}, "ab", 2, ""),
        ("5,6,7,8\n" + BODY, {"header": True}, "5678", 3, ""),
        ("5,6,7,8\n" + BODY, {"header": False}, "1234", 4, ""),
        ("k,6,7,8\n" + BODY, {"id_column": "k"}, "678", 3, ""),
        (BODY, {"id_column": "1", "text_columns": ("3",)}, "24", 3, ""),
        ("z,a\n01234,1\n90210,2\n", {}, "a", 2, ""),
        ("t,a\n2024-01-02 10:00,1\n2024-01-03 11:00,2\n", {}, "a", 2, ""),
        ("t,a\nRoom 12345 A,1\nRoom 12346 B,2\n", {}, "a", 2, ""),
        ("a\n1.5\n2.5\n", {}, "a", 2, ""),
        ("a\n1,5\n2,5\n", {"decimal": ","}, "a", 2, ""),
        ("a;b\n1,234;2\n5,678;3\n", {"decimal": ",", "separator": ";"}, "ab", 2, ""),
        ("a,b\n?,2\n3,-999\n1,1\n", {"missing": ("?", "-999")}, "ab", 3, ""),
        ("a,b,c\n1,2,3\n4,5\n6,7,1\n", {}, "abc", 3, "line 3: ends early"),
        (BODY + "1,1,1,1\n2.7,2.2,2.3,1.9\n", {}, "1234", 5, ""),
        ("id,a\n4,1\n9,2\n", {}, "a", 2, ""),
        ("OrderID,lipid,a\n4.0,1,2\n9.0,2,1\n", {}, ["lipid", "a"], 2, ""),
        ("# a,b\n1,2\n3,1\n", {}, "ab", 2, ""),
        ("# a b\n1 2\n3 1\n", {"header": True}, "ab", 2, ""),
        ("# a,b\n1,2\n3,1\n", {"id_column": "1"}, "2", 2, ""),
        ("y,a\n2001,1\n2002,4\nTotal,5\n", {}, "ya", 2, "line 4: sums up"),
        ("n,a\nx,1\ny,2\nz,2\nSum,5\nMean:,1.67\nMax,2\n", {}, "a", 3, "line 5 (and 2 more)"),
        ("n,a\nx,1\ny,2\nA total,3\nz,4\nw,4\nB total,8\nTotal,11\n", {}, "a", 4, "2 more"),
        ("n,a\nTotal,3\nx,1\ny,2\n", {}, "a", 2, "line 2: sums up"),
        ("n,a\nAnn,1\nBob,5\nMax,5\n", {}, "a", 3, ""),
        ("n,a\nx,1\ny,2\nNew York,\n* estimated,\n", {}, "a", 3, "line 5: is taken for a note"),
        ("a,b\n1,2\n3,1\n", {"missing": ("-99",)}, "ab", 2, "matches --missing '-99'"),
    ],
)
def test_headers_and_columns_are_found(tmp_path, text, options, names, rows, notice):
    grid = read(tmp_path, text, notices := [], **options)[1]
    assert grid.names == list(names) and grid.values.shape == (rows, len(names))
    assert notice in " ".join(notices) and np.nanmin(grid.values) >= 0


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "is empty"),
        ("a,b\n", {}, "has no numbers"),
        ("400,410,420,430\n" + BODY, {}, "line 1: may be a header .* --no-header"),
        ("land,2019,2020\nx,1.5,0.5\ny,2.5,0.1\n", {}, "line 1: may be a header"),
        ("#DIV/0!,1,5,2\n" + BODY, {}, "line 1: has both numbers and text"),
        ("a,b\n1,5,2,5\n3,5,4,5\n", {}, "line 1: has 2 cells, and the rows below it 4"),
        (BODY + "1,2,3,4,5\n", {}, "line 4: has 5 cells, but the table has 4"),
        ("1 2 3\n4 5\n6 7 1\n", {}, "line 2: has 2 cells, not 3"),
        ("a,b\n1,2\n3,12 kg\n4,5\n", {}, "line 3: '12 kg' in column 'b' .* --text-column"),
        ("a,b\n1,?\n3,?\n4,5\n", {}, r"line 2: '\?' in column 'b' .* --missing"),
        ("a,b\n1,2\n3,1_0\n", {}, "line 3: '1_0'"),
        ("a,b\n1,5%\n2,0.07\n", {}, "line 3: column 'b' has both '5%' and '0.07'"),
        ("a,b\n1,$5\n2,€7\n", {}, "line 3: column 'b' has both"),
        ("a;b\n1;1,5\n2;2,5\n", {"decimal": "."}, "line 2: '1,5' in column 'b'"),
        (b"PK\x03\x04\x14\x00\xff", {}, r"is a spreadsheet \(.xlsx"),
        ("a;b\n1,234;2\n5,678;3\n", {}, "--decimal"),
        ("a;b\n1,5;2.5\n", {}, "with a point .* and with a comma"),
        ("a,b\n1,2\n3,1e999\n", {}, "line 3: column 'b' is infinite"),
        ("a,A\n1,2\n", {}, "two columns are named 'a'"),
        ("a,b\n1,2\n", {"id_column": "c"}, "no column 'c'. Its columns are 'a', 'b'"),
        ("a,b\nx,2\n", {"id_column": "b"}, "no column of numbers"),
    ],
)
def test_what_is_wrong_or_in_doubt_is_refused_with_its_line(tmp_path, text, options, message):
    with pytest.raises(InputError, match=rf"in\.csv.*{message}"):
        read(tmp_path, text, **options)


@pytest.mark.parametrize(
    ("cells", "values", "spelled"),
    [
        ("1.050|950|2,5", [1050, 950, 2.5], "-7"),
        ("1,050|1,234.5|1,23,456", [1050, 1234.5, 123456], "-7"),
        ("10 %|-2,5 %|0", [10, -2.5, 0], "-7 %"),
        ("$1,200.50|($3)|-$4|5", [1200.5, -3, -4, 5], "($7)"),
        ("1.050,00 €|1 200,50 €", [1050, 1200.5], "-7 €"),
    ],
)
def test_numbers_as_a_spreadsheet_shows_them(tmp_path, cells, values, spelled):
    grid = read(tmp_path, "n;a\n" + "".join(f"x;{cell}\n" for cell in cells.split("|")))[1]
    assert grid.values[:, 0].tolist() == values and grid.styles[0].spell("-7") == spelled


NUMBERS = st.floats(allow_nan=False, allow_infinity=False)
LABELS = st.text(st.sampled_from('ab0 ,;\t"\n=é'), max_size=6)


@given(
    st.lists(st.tuples(LABELS, NUMBERS, st.none() | NUMBERS), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_table_comes_back(tmp_path, monkeypatch, rows, separator, quoting):
    monkeypatch.setattr(_grid, "_CHUNK_CELLS", 1)
    monkeypatch.setattr(_grid, "_CHUNK_ROWS", 3)

    def saved(gap):
        writer = csv.writer(text := io.StringIO(), delimiter=separator, quoting=quoting)
        writer.writerows([("id", "a", "b"), *((x, a, gap if b is None else b) for x, a, b in rows)])
        return text.getvalue()

    source, grid = read(tmp_path, saved(""), id_column="id")
    np.testing.assert_equal(grid.values, np.array([row[1:] for row in rows], float))
    assert grid.labels == [row[0] for row in rows]
    assert filled(source, grid, tmp_path / "out").decode() == saved(9)


@given(
    st.lists(st.sampled_from([*'12.,,;\t "#a\n\n\r', "NA", "1,2\n"]), max_size=25), st.booleans()
)
def test_any_text_is_read_or_refused_by_name(tmp_path, pieces, header):
    with contextlib.suppress(InputError):
        source, grid = read(tmp_path, "".join(pieces), header=header or None)
        assert filled(source, grid, tmp_path / "out") and grid.values.size
