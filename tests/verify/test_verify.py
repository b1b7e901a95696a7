import contextlib
import json
import random
import sys

import pytest
from typer.testing import CliRunner

from benchmarks import figures
from thalweg._report import Lines
from thalweg.cli._app import app
from thalweg.verify import _papers, list_papers, verify
from thalweg.verify._catalogue import load_paper
from thalweg.verify._paper import NotTestedError

PAPER = '''"""Coins <Fall> Heads."""

from thalweg._checks import import_extra
from thalweg.verify._paper import Claim, Evidence, NotTestedError, Paper


def experiment(full):
    {first}
    return Evidence("One coin.", {{"heads": 90 if full else 9}})


def no_edge(figures):
    raise NotTestedError("Needs a thick coin. Glue two together.")


def at_least(bound):
    return lambda figures: (figures["heads"] >= bound, f"{{figures['heads']}} [b]heads.")


claims = [Claim(f"Over {{n}}.", "99", f"{{n}} or more.", at_least(n)) for n in (5, 50)]
claims.append(Claim("Some stand.", "1", "Any.", no_edge))
PAPER = Paper("The coin authors", "https://example.org/coins", claims, experiment)
'''


@pytest.fixture
def add_paper(tmp_path, monkeypatch):
    """Returns a function that adds one file to the papers, and does nothing else."""
    (folder := tmp_path / "papers").mkdir()
    monkeypatch.setattr(_papers, "__path__", [str(folder)])
    yield lambda name, first="": (folder / f"{name}.py").write_text(PAPER.format(first=first))
    for path in folder.glob("*.py"):
        sys.modules.pop(f"{_papers.__name__}.{path.stem}", None)


def thalweg(*arguments):
    return CliRunner().invoke(app, ["verify", *map(str, arguments)])


def verdicts(paper):
    return [claim["verdict"] for claim in paper["claims"]]


@pytest.mark.parametrize("name", list_papers())
def test_each_paper_has_its_credit_and_its_claims(name):
    paper = load_paper(name)
    assert list_papers()[name] and paper.authors and paper.link.startswith("https://")
    assert paper.claims and all(c.sentence and c.paper and c.rule for c in paper.claims)


def scrambled(value, generator):
    if isinstance(value, dict):
        return {key: scrambled(item, generator) for key, item in value.items()}
    if isinstance(value, list):
        return [scrambled(item, generator) for item in value]
    if generator.random() < 0.8 or value is None:
        return value
    if isinstance(value, str):
        return value[::-1]
    if isinstance(value, bool):
        return not value
    return type(value)((value + generator.choice([1, 1, -1])) * 9 ** generator.gauss())


def is_refuted(claim, other):
    # A judge may find nothing to go by in such figures, which refutes nothing.
    with contextlib.suppress(
        NotTestedError, StopIteration, LookupError, ValueError, ArithmeticError
    ):
        return not claim.judge(other)[0]
    return False


@pytest.mark.parametrize("name", list_papers())
def test_every_claim_that_held_in_the_saved_run_fails_on_other_figures(name):
    saved, generator = figures.paper(name), random.Random(0)
    for claim, found in zip(load_paper(name).claims, saved["claims"], strict=True):
        if found["verdict"] == "holds":
            others = (scrambled(saved["figures"], generator) for _ in range(500))
            assert any(is_refuted(claim, other) for other in others), claim.sentence


def test_one_file_adds_a_paper_to_the_list_the_json_and_the_report(add_paper, tmp_path):
    add_paper("fair_coin")
    assert thalweg("--list").stdout == "fair-coin  Coins <Fall> Heads\n"
    done = thalweg("--json", "--report", page := tmp_path / "a.html")
    result = json.loads(done.stdout)
    (paper,) = result["papers"]
    assert done.exit_code == 0 and paper["name"] == "fair-coin" and paper["seconds"] >= 0
    assert verdicts(paper) == ["holds", "not shown", "not tested"]
    assert [(c["paper"], c["measured"]) for c in paper["claims"]][1:] == [
        ("99", "9 [b]heads."),
        ("1", "Needs a thick coin. Glue two together."),
    ]
    assert result["versions"]["torch"] and result["hardware"]["cores"] >= 1
    assert "1 held, 1 not shown, 1 not tested" in page.read_text()
    assert "Coins &lt;Fall&gt; Heads" in page.read_text()
    text = thalweg("fair-coin", "--full").stdout
    assert text.count("holds") == 2 and "90 [b]heads." in text and "One coin." in text


def test_a_missing_extra_is_not_tested_and_says_how_to_get_it(add_paper):
    add_paper("coin", 'import_extra("no_such_mint", extra="mint", purpose="This")')
    (paper,) = verify()["papers"]
    assert set(verdicts(paper)) == {"not tested"} and paper["error"] is None
    assert 'pip install "thalweg[mint]"' in paper["claims"][0]["measured"]


def test_a_broken_check_exits_1_and_costs_no_other_paper(add_paper):
    add_paper("bent", "1 / 0")
    add_paper("coin")
    done = thalweg("--json")
    bent, coin = json.loads(done.stdout)["papers"]
    assert done.exit_code == 1 and "ZeroDivisionError" in bent["error"]
    assert set(verdicts(bent)) == {"not tested"} and verdicts(coin)[0] == "holds"


def test_ctrl_c_keeps_the_report_so_far(add_paper, tmp_path):
    add_paper("coin")
    add_paper("slow", "raise KeyboardInterrupt")
    done = thalweg("--report", page := tmp_path / "a.html")
    assert done.exit_code == 130 and "holds" in done.stdout and "1 held" in page.read_text()


def test_a_plot_is_drawn_once_however_many_papers_follow(add_paper, tmp_path, monkeypatch):
    titles, draw = [], Lines.draw
    monkeypatch.setattr(Lines, "draw", lambda p, axes: (titles.append(p.title), draw(p, axes)))
    for name in "abc":
        plot = f"Lines({name!r}, 'toss', [Series('heads', [1, 2], [0, 1])])"
        imports = "from thalweg._report import Lines, Series"
        add_paper(name, f"{imports}; return Evidence('', dict(heads=9), [{plot}])")
    verify()
    assert titles == []
    verify(report=tmp_path / "a.html")
    assert titles == ["a", "b", "c"]
    page = (tmp_path / "a.html").read_text()
    assert all(f'alt="Plot: {name}" src="data:image/svg+xml' in page for name in "abc")


def test_an_empty_list_checks_no_paper():
    assert verify([])["papers"] == []


def test_bad_input_is_refused_before_anything_runs(add_paper, tmp_path):
    add_paper("coin")
    (page := tmp_path / "a.html").write_text("mine")
    cases = {"one of coin": ["coin", "dice"], "--force": ["--report", page]}
    cases |= {
        "is a folder": ["--report", tmp_path],
        "cannot be used": ["--report", page / "b.html"],
    }
    for words, arguments in cases.items():
        done = thalweg(*arguments)
        assert (done.exit_code, done.stdout) == (2, "") and words in done.stderr
    assert page.read_text() == "mine"
    assert thalweg("--report", page, "--force").exit_code == 0 and "1 held" in page.read_text()
