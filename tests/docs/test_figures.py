"""The manual's figures are those of the saved results."""

from benchmarks.figures import ratio, table
from benchmarks.figures._pages import filled
from tests.docs.pages import each_page


@each_page(lambda text: "[[[cog" in text)
def test_a_pages_figures_are_current(page):
    assert page.read_text(encoding="utf-8") == filled(page), "Run `make figures`."


@each_page(lambda text: "## Use it when" in text)
def test_a_methods_page_is_short_and_has_one_result(page):
    text = page.read_text(encoding="utf-8")
    assert len(text.split()) < 900
    assert text.count("[[[cog") == 1


def test_a_table_shows_repeats_as_median_and_range_and_keeps_text_in_its_cell():
    rows = [{"a": "x|y", "b": [3.0, 1.0, 1.5]}, {"a": 2e-7, "c": 12000}]
    assert table(rows).splitlines()[2:] == [
        r"| x\|y | 1.50 (1.00 to 3.00) |  |",
        "| 2.00e-7 |  | 12,000 |",
    ]


def test_a_ratio_pairs_the_turns():
    assert ratio([2, 20, 3], [1, 10, 9]) == 2
