"""Small files that are easy to misread, each through its command."""

import csv
import json
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from thalweg.batching import Curve, Plan
from thalweg.cli._app import app

TABLES = Path(__file__).with_name("tables")


@pytest.fixture
def run(tmp_path):
    def command(name, file, *flags):
        out = tmp_path / "out"
        done = CliRunner().invoke(app, [name, str(TABLES / file), str(out), "--json", *flags])
        return done, out.read_text() if out.exists() else None

    return command


@pytest.mark.parametrize(
    ("file", "flags", "wanted"),
    [
        ("de_nb.csv", "--id-column name --decimal ,", "a b 100, b a 100, c a 945"),
        ("de_nb.csv", "--id-column name --decimal .", "a c 945, b c 3.95, c b 3.95"),
        ("times.csv", "--id-column id", "a b 1e+08, b c 1, c b 1, d e 1, e d 1"),
        ("dollars.csv", "--id-column name", "a c 10.7703, b d 6.40312, c a 10.7703, d b 6.40312"),
        ("ids.csv", "", ", ".join(f"{row} {row ^ 1} 0.141421" for row in range(8))),
    ],
)
def test_neighbors(run, file, flags, wanted):
    _, *rows = csv.reader(run("neighbors", file, "-k", "1", *flags.split())[1].splitlines())
    assert ", ".join(f"{query} {found} {distance}" for query, _, found, distance in rows) == wanted


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("neighbors de_nb.csv -k 1 --id-column name", "1.050 may be a decimal mark .* --decimal"),
        ("sparsify metis.graph --budget 99", "is a METIS graph"),
    ],
)
def test_refusals(run, command, words):
    done, written = run(*command.split())
    assert done.exit_code == 2 and re.search(words, done.stderr) and written is None


@pytest.mark.parametrize(
    ("file", "flags", "rows", "columns", "changed"),
    [
        ("sentinel.csv", ["--missing", "-999"], 6, 2, [r"[1-3]\.\d+,4.1", r"4.0,[5-8]\.\d+"]),
        ("total_note.csv", [], 5, 2, [r"b,2.5,[3-8]\.?\d*"]),
        ("not_a_total.csv", [], 5, 2, []),
        ("company_total.csv", [], 5, 2, [r"Total,2.3,[1-5]\.?\d*"]),
        ("percent.csv", [], 4, 2, [r"b,[12]\d\.?\d*%,2"]),
        ("brackets.csv", [], 12, 4, [r"Clara,7.55,[12]\d\.\d+,\(7.69\),.*", "Felix.*", "Hugo.*"]),
        ("savetxt.csv", ["--header"], 4, 2, [r"2.5,[3-7]\.?\d*"]),
        ("otu.tsv", ["--id-column", "#OTU ID"], 5, 2, [r"b\t2.5\t[3-8]\.?\d*"]),
    ],
)
def test_complete(run, file, flags, rows, columns, changed):
    done, written = run("complete", file, *flags)
    result = json.loads(done.stdout)
    assert (result["rows"], len(result["columns"])) == (rows, columns)
    pairs = zip((TABLES / file).read_text().splitlines(), written.splitlines(), strict=True)
    for pattern, line in zip(changed, [new for old, new in pairs if old != new], strict=True):
        assert re.fullmatch(pattern, line)


@pytest.mark.parametrize(
    ("file", "weights"),
    [
        ("hashtags.csv", [1, 1, 1, 2, 5]),
        ("two_w.csv", [0.25, 0.5]),
        ("idcol.csv", [1, 1, 1]),
        ("snap_named.txt", [1, 1, 1]),
    ],
)
def test_sparsify(run, file, weights):
    written = run("sparsify", file, "--budget", "99")[1]
    assert sorted(map(float, re.findall(r"(?m)[,\t]([\d.]+)$", written))) == weights


@pytest.mark.parametrize("file", ["log_de.csv", "trainer_state.json"])
def test_logs(file):
    curve = Curve.from_csv(TABLES / file, Plan([4] * 1000))
    assert curve.steps.tolist() == list(range(25, 1001, 25)) and curve.losses[-1] == 2.173
