"""The readers and the writers, through the function and through the command."""

import gzip
import json
import lzma
import math
import re
from decimal import Context, Decimal

import networkx as nx
import numpy as np
import pytest
import scipy.io
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from typer.testing import CliRunner

from tests.sparsify import reference
from thalweg._io import Source
from thalweg.cli._app import app
from thalweg.sparsify import sparsify, spectral_error
from thalweg.sparsify._files import _rows

WANTED = {("007", "7"): 1.5, ("7", "NA"): 2.25, ("007", "Zoë"): 3.0, ("1e5", "NA"): 0.5}
CSV = "source,target,weight\n007,7,1.5\n7,NA,2.25\nZoë,007,3\n1e5,NA,0.5\n"
BARE = CSV.partition("\n")[2]
MTX = "%%MatrixMarket matrix coordinate real symmetric\n"
FORMS = {
    "clean": CSV,
    "no header": BARE,
    "snap": "# a comment\n% another, with; marks\n" + BARE.replace(",", "\t"),
    "mixed blanks": "  007 7\t1.5\n7   NA\t2.25 # note\nZoë 007\t3 \n1e5 NA\t.5\n",
    "decimal commas": CSV.replace(",", ";").replace(".", ","),
    "blanks and decimal commas": BARE.replace(",", " ").replace(".", ","),
    "padded": CSV.replace(",", " , ").replace("source", "SOURCE"),
    "padded without header": BARE.replace(",", ", "),
    "quoted": '"' + CSV.replace(",", '","').replace("\n", '"\n"')[:-1],
    "title": "Who knows whom, 2026\n,,\n" + CSV,
    "other names": CSV.replace("source,target,weight", "person,friend,calls"),
    "empty rows": CSV.replace("\n", ",,\n\n,,\n"),
    "pandas index": "," + CSV.replace("\n", "\n0,")[:-2],
    "reordered": 'Weight,note,To,From\n1.5,,007,7\n2.25,"a\nb",7,NA\n3,,Zoë,007\n5e-1,,1e5,NA\n',
    "joined": CSV.replace("Zoë", "\ufeffsource,target,weight\nZoë"),
    "quoted as R does": re.sub(r"(?m)^(.*),(.*),", r'"\1","\2",', CSV),
    "pasted": f"```csv\n{CSV}```\n",
    "cr": CSV.replace("\n", "\r").rstrip(),
    "crlf with a mark": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": CSV.encode("utf-16"),
    "windows-1252": CSV.encode("cp1252"),
    "gzip": gzip.compress(CSV.encode()),
    "xz": lzma.compress(CSV.encode()),
}


@pytest.fixture
def file(tmp_path):
    def write(content, name="in.txt"):
        (path := tmp_path / name).write_bytes(
            content if type(content) is bytes else content.encode()
        )
        return path

    return write


def by_label(done):
    found = reference.as_dict(done.result).items()
    return {tuple(sorted(done.labels[node] for node in nodes)): weight for nodes, weight in found}


def read(path, **options):
    return by_label(sparsify(path, budget=10**7, **options))


def run(*arguments):
    return CliRunner().invoke(app, ["sparsify", *map(str, arguments)])


@pytest.mark.parametrize("block", [7, 2**20])
@pytest.mark.parametrize("form", FORMS)
def test_an_edge_list_reads_alike_however_it_was_saved(form, block, file, monkeypatch, tmp_path):
    monkeypatch.setattr(_rows, "_BLOCK", block)
    done = sparsify(file(FORMS[form]), budget=99)
    done.save(tmp_path / "out.txt")
    assert by_label(done) == WANTED == read(tmp_path / "out.txt")


@pytest.mark.parametrize(
    ("text", "options", "wanted", "notice"),
    [
        ("a b\nb a\nc c\n", {}, {("a", "b"): 2}, ""),
        ("u v\nv w\n", {}, {("u", "v"): 1, ("v", "w"): 1}, ""),
        ("from to\n0 1\n", {}, {("0", "1"): 1}, ""),
        ("left right\n0 1\n1 0\n", {}, {("0", "1"): 2}, "line 1 for a header"),
        ("Some edges\nof ours\n0 1 1\n1 0 1\n1 0 1\n", {}, {("0", "1"): 3}, "title"),
        ("me you\n" + "a b\n" * 9, {}, {("me", "you"): 1, ("a", "b"): 9}, "Pass --header"),
        ("me you\na b\n", {"header": True}, {("a", "b"): 1}, ""),
        ("from to\na b\n", {"header": False}, {("from", "to"): 1, ("a", "b"): 1}, ""),
        ("a b 2\nb c\n", {}, {("a", "b"): 2, ("b", "c"): 1}, "line 2: has no weight"),
        ("a b\n#c d\n", {}, {("a", "b"): 1}, "left out line 2"),
        (
            "New York,Los Angeles\nRio,New York\n",
            {},
            {("Los Angeles", "New York"): 1, ("New York", "Rio"): 1},
            "",
        ),
        ("a b 9 2\n", {"columns": "1,2,4"}, {("a", "b"): 2}, ""),
        ("src,dst,time\na,b,9\n", {"columns": ["SRC", "dst"]}, {("a", "b"): 1}, ""),
        ("a;b;1,234\n", {"decimal": ","}, {("a", "b"): 1.234}, ""),
        ("from,to,note\na,b,checked\n", {}, {("a", "b"): 1}, "left out 'note'"),
        ("1 2\n1.0 2\n", {}, {("1", "2"): 1, ("1.0", "2"): 1}, "'1' and '1.0' differ"),
        ("from,to,timestamp\na,b,17\n", {}, {("a", "b"): 1}, "left out 'timestamp'"),
        ("# src dst time\n1\t2\t17\n", {}, {("1", "2"): 1}, "left out 'time'"),
        ("1 2 1082040961\n", {}, {("1", "2"): 1}, "Unix times"),
        ("1 2 1082040961\n", {"columns": "1,2,3"}, {("1", "2"): 1082040961}, ""),
        ("1 2 1000000000\n", {}, {("1", "2"): 1e9}, ""),
        ("a;b;1.050\nb;a;2,5\n", {}, {("a", "b"): 1052.5}, "between thousands"),
        ("#source,target\na,b\n", {}, {("a", "b"): 1}, ""),
        ("from,to\n#a,b\n# c,d\n", {}, {("#a", "b"): 1}, "left out line 3"),
        ("a:b\n", {"separator": ":"}, {("a", "b"): 1}, ""),
    ],
)
def test_guesses_are_told_and_options_settle_them(text, options, wanted, notice, file, caplog):
    assert read(file(text), **options) == wanted
    assert notice in caplog.text if notice else not caplog.text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "# c\n1 2 1\n\n2 3 heavy\n", "line 4: the weight 'heavy' is not a number"),
        ("a.txt", "1 2 x\n2 3 1\n", "line 1: the weight 'x'"),
        ("a.txt", "1 2 1\n2 3 1.5e\n", "line 2: the weight '1.5e'"),
        ("a.txt", "1 2 1\n2 3 -1\n", "line 2: the weight '-1' is negative"),
        ("a.txt", "1 2 1\n2 3 1e999\n", "line 2: the weight '1e999' is infinite"),
        ("a.txt", "1 2 1\n2 3 NA\n", "line 2: the weight 'NA' is missing"),
        ("a.txt", "1 2\n3\n", "line 2: '3' is not an edge"),
        ("a.txt", "1 2\n1 2\n3 4 5 6\n", "line 3: '3 4 5 6' has more than 3 cells"),
        ("a.txt", "1 2 3 4\n", "--columns"),
        ("a.txt", "1 2 {}\n", "write_weighted_edgelist"),
        ("a.txt", "a #b\n#b c\n", "line 2: may be a comment or an edge"),
        ("a.txt", "# nothing\n", "has no edges"),
        ("a.txt", "", "has no edges"),
        ("a.csv", "a,b,1\nb,c,\n", "line 2: the weight is missing"),
        ("a.csv", "a,b,1\n,c,1\n", "line 2: ' c 1' has an empty label"),
        ("a.csv", 'a,b\n"c,d\ne,f\n', "line 2: a quoted cell"),
        ("a.csv", "source,weight\na,1.5\nb,2\n", "line 1: it is not clear which columns"),
        ("a.csv", "a;b;1,234\n", "--decimal"),
        ("a.csv", "a;b;1.5\nb;c;2,5\n", "line 2: has numbers with a point"),
        ("a.csv", "from,to,count,score\na,b,1,2\n", "which column holds the weights"),
        ("a.csv", "id,person,friend\n0,5,6\n1,6,7\n", "which columns hold the edges"),
        ("a.csv", "from,to,amount\na,b,$5\n", "line 2: the weight '$5' is not a number"),
        ("a.csv", "a;b;950\nb;c;1.050\n", "line 2: the '.' in 1.050"),
        ("a.csv", "#ai,anna,5\nanna,bob,1\n", "line 1: may be a comment or an edge"),
        ("a.csv", 'from,to,w\n"a\nb",c,1\n"c","d",x\n', "line 4: the weight 'x'"),
        ("a.csv", '"a","b",1\n"c"d,"e",1\n', "line 2: a quoted cell"),
        ("a.txt", "% c\n4 2\n2 4\n1\n\n1\n", "is a METIS graph"),
        ("a.mtx", MTX + "3 3 2\n2 1 1\n", "line 2: promises 2 entries"),
        ("a.mtx", MTX + "3 3 1\n2 1 1\n3 1 1\n", "line 4: '3 1 1' is beyond"),
        ("a.mtx", MTX + "3 3 1\n0 1 1\n", "line 3: the node '0'"),
        ("a.mtx", MTX + "3 3 2\n2 1 1\n\n3 1 -1\n", "line 5: the weight '-1'"),
        ("a.csv", '"a","b",1\n\n"b","c",-1\n', "line 3: the weight '-1'"),
        ("a.mtx", MTX + "3 4 0\n", "square"),
        ("a.mtx", MTX + f"{10**15} {10**15} 0\n", "memory"),
        ("a.mtx", MTX.replace("real", "complex"), "line 1"),
        ("a.hgr", "2 3\n1 2\n1 4\n", "line 3: the node '4'"),
        ("a.hgr", "2 3\n1 2\n", "cut short"),
        ("a.hgr", "1 3\n1 2\n2 3\n", "line 3: '2 3' is beyond"),
        ("a.hgr", "1 3 7\n1 2\n", "the code"),
        ("a.json", '\n{"incidences":\n[}', "line 3: malformed JSON"),
        ("a.json", '{"network-type": "directed", "incidences": []}', "undirected"),
        ("a.json", '{"incidences": [{"edge": 1}]}', 'incidences[0] needs "node"'),
        (
            "a.json",
            '{"edges": [{"edge": 1, "weight": -1}], "nodes": [{"node": 1}], "incidences": []}',
            "weight -1",
        ),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_file_is_named_and_leaves_nothing(name, text, message, file, tmp_path):
    answer = run(file(text, name), tmp_path / "out", "--epsilon", 0.5)
    assert answer.exit_code == 2 and message in answer.stderr and name in answer.stderr
    assert [path.name for path in tmp_path.iterdir()] == [name] and not answer.stdout


LABELS = st.text("ab07 \t\n\"'#%|,;\\é\u00a0\u2028😀", min_size=1, max_size=12)


@given(
    edges=st.lists(st.tuples(LABELS, LABELS, st.floats(1e-300, 1e300)), min_size=1, max_size=6),
    separator=st.sampled_from(" \t|"),
    form=st.sampled_from(["{!r}", "{:.3e}", "{:.20f}", "{:.14g}"]),
)
def test_any_label_and_weight_survives_reading_and_writing(edges, separator, form, tmp_path):
    rows, wanted = [("from", "to", "weight")], {}
    for u, v, weight in edges:
        rows.append((u, v, form.format(weight)))
        if u != v and float(rows[-1][2]):
            wanted[min(u, v), max(u, v)] = wanted.get((min(u, v), max(u, v)), 0) + float(
                rows[-1][2]
            )
    lines = (separator.join('"' + cell.replace('"', '""') + '"' for cell in row) for row in rows)
    (tmp_path / "in").write_bytes("\n".join(lines).encode())
    done = sparsify(tmp_path / "in", budget=99, separator=separator, header=True)
    done.save(tmp_path / "out", force=True)
    assert by_label(done) == wanted
    assert not wanted or read(tmp_path / "out", separator=separator, header=True) == wanted


def test_many_long_labels_and_a_hub_across_blocks(file, monkeypatch):
    monkeypatch.setattr(_rows, "_BLOCK", 4096)
    labels = [f"{number * 0x9E3779B97F4A7C15 % 2**64}" for number in range(1, 5000)]
    assert read(file("".join(f"0 {x}\n" for x in labels * 2))) == {("0", x): 2 for x in labels}


@pytest.mark.parametrize("separator", ",\t ")
def test_bare_labels_of_any_length_differ_by_any_one_byte(separator, file):
    labels = [f"{'x' * n}{odd}{'x' * m}" for n in range(18) for m in range(18) for odd in "-é\x01"]
    labels += ["x" * n for n in range(1, 36)]
    text = "".join(f"{x}{separator}hub\nhub{separator}{x}\n" for x in labels)
    found = read(file(text), separator=separator, header=False)
    assert found == {tuple(sorted(("hub", x))): 2 for x in labels}


def test_long_decimals_are_rounded_as_python_rounds_them(file):
    random = np.random.default_rng(0)
    values = (10 ** random.uniform(-8, 20, 20_000)).tolist()
    cells = [repr(x) for x in values] + [f"{x:.{i % 26}f}" for i, x in enumerate(values)]
    # Halfway between two floats, or as near to it as 17 to 19 digits come.
    for i, x in enumerate(values):
        tie = (Decimal(x) + Decimal(math.nextafter(x, math.inf))) / 2
        cells.append(f"{Context(prec=17 + i % 3).plus(tie):f}")
    cells += [str(base + i) for base in (2**53, 10**18, 2**63, 2**64) for i in range(-3, 4)]
    rows = _rows.split(Source(file("")), "\n".join([*cells, ""]), ",")[0]
    assert rows.weights(rows.first).tolist() == list(map(float, cells))


def test_a_decimal_comma_in_a_late_block_settles_the_early_weights(file, monkeypatch):
    monkeypatch.setattr(_rows, "_BLOCK", 16)
    assert read(file("a;b;1.000\n" * 9 + "a;b;0,5\n")) == {("a", "b"): 9000.5}


def test_an_endless_line_is_refused(file, monkeypatch):
    monkeypatch.setattr(_rows, "RECORD_LIMIT", 50)
    with pytest.raises(ValueError, match="line 2: the line is over the limit"):
        read(file('a b\n"c d\n' + "e f\n" * 20))


def test_a_formula_is_text_in_a_csv_only(file, tmp_path):
    for name, text, written in (
        ("a.csv", "=1+1,@b\n", "'=1+1,'@b,1\n"),
        ("a.txt", "=a @b\n", "=a @b 1\n"),
    ):
        sparsify(file(text, name), budget=9).save(tmp_path / "out", force=True)
        assert (tmp_path / "out").read_text() == written


def test_the_command_writes_what_networkx_reads_back(tmp_path):
    graph = nx.relabel_nodes(nx.barbell_graph(70, 0), "[n{}]".format)
    nx.write_edgelist(graph, source := tmp_path / "in.txt.gz", data=False)
    arguments = source, tmp_path / "out.txt.gz", "--epsilon", 0.5, "--min-cut"
    figures = json.loads(run(*arguments, "--json").stdout)
    back = nx.read_weighted_edgelist(tmp_path / "out.txt.gz")
    error = reference.error(*(nx.to_numpy_array(each, list(graph)) for each in (graph, back)))
    assert (figures["edges_in"], figures["edges_out"]) == (4831, len(back.edges)) == (4831, 2240)
    assert figures["error_estimate"] == pytest.approx(error, rel=0.01) and error < 0.5
    assert figures["min_cut"]["value"] == 1 == nx.cut_size(graph, figures["min_cut"]["side"])
    assert "exists" in run(*arguments).stderr
    shown = run(*arguments, "--force", "--window", 100).stdout
    assert "edges out          100" in shown and "[n" in shown


@pytest.mark.parametrize(
    ("name", "target", "flags", "message"),
    [
        ("a.txt", "a.txt", ["--force"], "also an input"),
        ("a.txt", "b.mtx", [], "named like mtx"),
        ("a.txt", "b.txt", ["--budget", 9], "exactly one"),
        ("a.txt", "b.txt", ["--format", "gml"], "format must be"),
        ("a.txt", "b.txt", ["--round-weights", 0.1], "round to 0"),
        ("a.hgr", "b.hgr", ["--min-cut"], "for graphs"),
    ],
)
def test_the_command_refuses_bad_options(name, target, flags, message, file, tmp_path):
    answer = run(file("1 2\n1 2\n", name), tmp_path / target, "--epsilon", 0.5, *flags)
    assert answer.exit_code == 2 and message in answer.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["1 2\n1 2\n"]


@pytest.mark.parametrize("field", ["real", "integer", "unsigned-integer", "pattern"])
@pytest.mark.parametrize("symmetry", ["general", "symmetric"])
def test_matrix_market_goes_to_and_from_scipy(field, symmetry, tmp_path):
    matrix = np.random.default_rng(0).integers(2 if field == "pattern" else 5, size=(9, 9))
    matrix = np.maximum(matrix, matrix.T) if symmetry == "symmetric" else matrix
    matrix[8] = matrix[:, 8] = 0
    matrix = matrix.astype("u8" if field.startswith("unsigned") else "i8")
    scipy.io.mmwrite(tmp_path / "a.mtx", sparse.coo_array(matrix), field=field, symmetry=symmetry)
    done = sparsify(tmp_path / "a.mtx", budget=99)
    done.save(tmp_path / "b.mtx.gz")
    wanted = (matrix + matrix.T) / 2 * (1 - np.eye(9))
    assert np.array_equal(scipy.io.mmread(tmp_path / "b.mtx.gz").toarray(), wanted)
    assert list(done.labels) == list(range(1, 10))


@pytest.mark.parametrize(
    ("text", "factor", "written"),
    [
        ("% c\n3 4\n1 2 3\n3 2 1 1\n4\n", None, "1 4 1\n2 1 2 3\n"),
        ("2 3 1\n0.25 1 2\n% c\n4 3 2\n", 100, "2 3 1\n25 1 2\n400 2 3\n"),
        ("1 2 10\n1 2 \n07\n0\n", None, "1 2 11\n1 1 2\n07\n0\n"),
        ("1 2 11\n2.5 1 2\n7\n8", None, "1 2 11\n2.5 1 2\n7\n8\n"),
    ],
)
def test_hmetis_keeps_weights_and_node_weights(text, factor, written, file, tmp_path):
    sparsify(file(text), budget=9, format="hmetis").save(tmp_path / "out", round_weights=factor)
    assert (tmp_path / "out").read_text() == written


def test_hif_keeps_ids_attributes_and_lonely_nodes(file, tmp_path):
    members = [("x", 1), ("y", "1"), ("x", "1"), ("y", 1), ("z", "alone")]
    incidences = [{"edge": edge, "node": node, "weight": 9} for edge, node in members]
    edges = [{"edge": "y", "weight": 2.5, "attrs": {"a": 1}}]
    content = {"metadata": {"name": "é"}, "edges": edges, "incidences": incidences}
    sparsify(file(json.dumps(content)), budget=9).save(tmp_path / "out")
    assert json.loads((tmp_path / "out").read_text()) == content | {
        "edges": [edges[0] | {"weight": 3.5}],
        "incidences": [incidences[1], incidences[3]],
        "nodes": [{"node": "alone"}],
    }


def test_matrices_and_networkx_graphs_need_no_file(caplog):
    graph = nx.MultiGraph([("a", "b", {"weight": 2}), ("b", "a"), ("c", "c")])
    assert read(graph) == {("a", "b"): 3} and not caplog.text
    assert read(nx.DiGraph([("a", "b")])) == {("a", "b"): 0.5} and "directed" in caplog.text
    assert read(sparse.csr_matrix([[0, 2], [1, 0]])) == {(0, 1): 1.5} and "symmetric" in caplog.text
    assert read((sparse.csr_array([[1, 1, 1]]), [4.0])) == {(0, 1, 2): 4}
    with pytest.raises(ValueError, match="source must be"):
        read(3)


def test_the_real_files(real_data, tmp_path):
    for name, count in (("ibm01.weight.hgr.gz", 14_111), ("lesmis.hif.json.gz", 402)):
        done = sparsify(real_data / "hypergraph-formats" / name, epsilon=0.5)
        done.save(tmp_path / name)
        assert done.sparsifier.n_seen == count and read(tmp_path / name) == by_label(done)
    done = sparsify(source := real_data / "tags-math/cotags.txt.gz", epsilon=0.5)
    truth = nx.to_scipy_sparse_array(nx.read_weighted_edgelist(source), done.labels)
    assert done.sparsifier.n_seen == 91_685 and spectral_error(truth, done.result) < 0.2
    done = sparsify(real_data / "tags-math/tags-math.hgr.gz", budget=10**6)
    assert (done.sparsifier.n_seen, done.result[1].sum(), len(done.result[1])) == (
        822_059,
        558_272,
        169_259,
    )
