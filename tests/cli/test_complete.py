import json

import numpy as np
import pytest
from typer.testing import CliRunner

from thalweg.cli._app import app

RNG = np.random.default_rng(0)
UNITS = np.geomspace(1e-6, 1e6, 12)
TRUTH = (RNG.normal(size=(80, 2)) @ RNG.normal(size=(2, 12)) + 5) * UNITS
GAPS = RNG.random(TRUTH.shape) < 0.15


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def thalweg(*arguments):
    return CliRunner().invoke(app, ["complete", *arguments])


def test_a_table_comes_back_in_its_dialect_with_only_its_gaps_changed(tmp_path):
    cells = np.where(GAPS, "", np.char.replace(np.char.mod("%.6E", TRUTH), ".", ","))
    lines = ["Größen", ";".join(["id", "[b]note", *"abcdefghijkl"])]
    lines += [
        ";".join([f"{at}e5", ["=A1", "", "NA"][at % 3], *row]) for at, row in enumerate(cells)
    ]
    (tmp_path / "in.csv").write_bytes("\r\n".join(lines).encode("cp1252"))
    done = thalweg("in.csv", "out.csv", "--id-column", "id")
    written = (tmp_path / "out.csv").read_bytes().decode("cp1252").split("\r\n")
    before, after = (np.array([line.split(";") for line in one[2:]]) for one in (lines, written))
    assert written[:2] == lines[:2] and (after[:, :2] == before[:, :2]).all()
    assert (after[:, 2:][~GAPS] == cells[~GAPS]).all() and "." not in "".join(written)
    values = np.char.replace(after[:, 2:], ",", ".").astype(float)
    assert np.abs((values - TRUTH) / UNITS).max() < 0.05
    assert f"{GAPS.sum()} gaps filled" in done.stdout and "for column means" in done.stdout
    assert "Text   [b]note" in done.stdout and "100%" in done.stderr


@pytest.mark.parametrize("gap", ["", "NA"])
def test_categories_are_used_and_filled(tmp_path, gap):
    kinds = np.array(["ant", "bee, wild", "NA" if gap == "" else "cow"])[np.arange(90) % 3]
    sizes = np.arange(90) % 3 * 100 + RNG.normal(size=90)
    rows = [[f"n{at}", f'"{kinds[at]}"', f"{sizes[at]:.1f}", "ab"[at % 2]] for at in range(90)]
    rows[1][1] = rows[5][2] = rows[7][0] = rows[8][3] = gap
    lines = ["name,kind,size,note", *map(",".join, rows)]
    (tmp_path / "in.csv").write_text("\n".join(lines))
    done = thalweg("in.csv", "out.csv", "--text-column", "note")
    written = (tmp_path / "out.csv").read_text().split("\n")
    assert [at for at, line in enumerate(lines) if line != written[at]] == [2, 6]
    assert '"bee, wild"' in written[2]
    assert float(written[6].split(",")[2]) == pytest.approx(200, abs=5)
    assert "1 of categories" in done.stdout and " 0% wrong" in done.stdout
    assert ("pass --missing NA" in done.stderr) == (gap == "")


def test_a_npy_keeps_its_type_and_its_empty_and_constant_columns():
    X = np.where(GAPS, np.nan, TRUTH).astype("f4")
    X[:, 3], X[:, 4] = np.nan, X[:, 4] * 0 + np.float32(0.1)
    np.save("in.npy", X)
    done = thalweg("in.npy", "out.npy", "--json")
    filled, result, seen = np.load("out.npy"), json.loads(done.stdout), ~np.isnan(X)
    assert filled.dtype == "f4" and (filled[seen] == X[seen]).all()
    assert np.isnan(filled[:, 3]).all() and "left empty" in done.stderr
    assert (filled[:, 4] == np.float32(0.1)).all()
    assert np.abs((filled - TRUTH) / UNITS)[:, 5:].max() < 0.1
    assert result["filled"] == np.delete(GAPS, 3, 1).sum() and 50 < result["held_out"] < 85
    assert result["error"] < 0.1 and result["mean_error"] == pytest.approx(1, abs=0.25)
    last = result["columns"][-1]
    assert last["name"] == "11" and 0.1 < last["mean_error"] / TRUTH[:, -1].std() < 3


def test_the_held_out_error_is_not_fooled_by_noise():
    np.save("in.npy", np.random.default_rng(1).normal(size=(100, 10)))
    result = json.loads(thalweg("in.npy", "out.npy", "--json").stdout)
    assert result["filled"] == 0 and 0.97 < result["error"] / result["mean_error"] < 1.1
    assert (np.load("out.npy") == np.load("in.npy")).all()


def test_too_few_cells_to_hold_any_out(tmp_path):
    (tmp_path / "in.csv").write_text("a,b\n0.1,?\n?,2\n")
    done = thalweg("in.csv", "out.csv", "--missing", "?")
    assert (tmp_path / "out.csv").read_text() == "a,b\n0.1,2\n0.1,2\n"
    assert "not measured" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in.csv in.csv --force", "is also an input"),
        ("in.csv out.npy", "must not end in .npy"),
        ("inf.npy out.csv", "must end in .npy"),
        ("inf.npy out.npy", "row 0, column 1 (from 0) is infinite"),
        ("nan.npy out.npy", "has no numbers"),
        ("in.csv out.csv", "in.csv, line 3: 'x' in column 'b'"),
        ("in.csv out.csv --depth 1", "depth must be"),
        ("in.csv no/out.csv", "not a folder"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(tmp_path, arguments, message):
    (tmp_path / "in.csv").write_text("a,b\n1,2\n3,x\n5,\n7,8\n")
    np.save("inf.npy", [[1, np.inf]])
    np.save("nan.npy", [[np.nan]])
    done = thalweg(*arguments.split())
    assert done.exit_code == 2 and message in done.stderr, done.output
    assert len(list(tmp_path.iterdir())) == 3
