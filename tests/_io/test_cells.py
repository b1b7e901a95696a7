import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from thalweg._io import any_number, decimal_mark, escape_formula, to_number, witnesses


@given(st.floats(allow_nan=False), st.sampled_from(".,"))
def test_a_number_is_read_back_under_either_mark(number, mark):
    assert to_number(f" {number!r} ".replace(".", mark), mark) == number


@pytest.mark.parametrize("cell", [None, "", " NA", "NaN", "null", "#N/A"])
def test_a_missing_number_is_nan(cell):
    assert math.isnan(to_number(cell))


@pytest.mark.parametrize(
    ("cell", "mark"), [("1_0", "."), ("1,5", "."), ("1.5", ","), ("1.23,5", ","), ("None", ".")]
)
def test_what_only_looks_like_a_number_is_refused(cell, mark):
    with pytest.raises(ValueError, match="not a number"):
        to_number(cell, mark)


@given(st.integers(-(10**12), 10**12), st.sampled_from([",.", ".,", "'.", "\u202f,", " ,"]))
def test_marks_between_thousands_are_read(cents, marks):
    cell = f"{cents / 100:,.2f}".translate(str.maketrans(",.", marks))
    assert to_number(cell, marks[1]) == any_number(cell) == cents / 100
    assert decimal_mark([witnesses([cell])], ";") == marks[1]


@pytest.mark.parametrize(
    ("cells", "separator", "wanted"),
    [
        ("1 2.5", ";", "."),
        ("1,234 0,123", ";", ","),
        ("1,234 2.5", ";", "."),
        ("1.050 1.234.567", ";", ","),
        ("1.050 2.125", "\t", "."),
        ("950 1.050", ",", "."),
        ("950 1.050", "\t", "--decimal"),
        ("1.050 2.125", ";", "--decimal"),
        ("1,234 12", ",", "--decimal"),
        ("1,5 2.5", ";", "one decimal mark"),
    ],
)
def test_the_decimal_mark_is_found_or_the_doubt_is_named(cells, separator, wanted):
    if len(wanted) == 1:
        assert decimal_mark([witnesses(cells.split())], separator) == wanted
    else:
        with pytest.raises(ValueError, match=wanted):
            decimal_mark([witnesses(cells.split())], separator)


def test_only_what_a_spreadsheet_would_run_is_escaped():
    assert all(
        escape_formula(label) == f"'{label}" for label in ("=1+1", " @x", "-a", "+1+1", "\t=1")
    )
    assert all(escape_formula(label) == label for label in ("007", "-1e5", "a=b", ""))


def test_a_long_run_of_digits_is_not_tried_in_every_split():
    with pytest.raises(ValueError, match="not a number"):
        to_number("1" * 10**6 + "x")
