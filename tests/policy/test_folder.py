"""A run deletes, replaces and sends only the files that it wrote."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest

from tests.policy import toys
from thalweg.errors import InputError
from thalweg.policy import Search, evolve

V1 = Path(__file__).parents[1] / "formats/v1/policy"
LIST = ".thalweg-files.jsonl"


def proposer(request):
    return toys.fenced(toys.walker(request.seed % 7 / 5, request.seed % 11 / 9))


def search(folder, ask=proposer, **options):
    options |= {"initial": [toys.walker(0.2, 0.2)], "population": 2, "operators": ["m1_m"]}
    task = toys.line_task(evidence=lambda env, episode: b"\x89PNG\r\n\x1a\n")
    return Search(task, ask, run_dir=folder, **options)


def tuning(out, **options):
    sizes = {"train_seeds": 2, "test_seeds": 1, "episodes": 40}
    return evolve(toys.LINE, out=out, limits=toys.PROCESS, **sizes, **options)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


@pytest.mark.parametrize(
    "journal", [b"", b"Dear diary\n", b'{"mood": 1}\n', b'{"version": 1, "kind": "compare"}\n']
)
def test_a_foreign_journal_makes_nothing_ours(tmp_path, scored, journal):
    mine = {"journal.jsonl": journal, "programs/0001.py": b"mine", "pictures/2024.png": b"mine"}
    put(tmp_path, mine)
    for force in (False, True):
        with pytest.raises(InputError, match="not a journal of thalweg evolve"):
            search(tmp_path, force=force).run(1)
    assert contents(tmp_path) == mine


@pytest.mark.parametrize("saved", [None, "search", "tune"])
def test_force_deletes_the_whole_run_and_nothing_else(tmp_path, scored, blank_plots, saved):
    if saved:
        shutil.copytree(V1 / saved, tmp_path, dirs_exist_ok=True)
    else:
        search(tmp_path).run(4)
        assert {"report.html", "pictures/0000.png"} & set(contents(tmp_path))
    with (tmp_path / "journal.jsonl").open("a") as journal:
        journal.write("{damaged\n")
    mine = dict.fromkeys(("notes.txt", "programs/.env", "programs/7.py", "pictures/a"), b"mine")
    put(tmp_path, mine)
    for name in ("programs/0000.py", "pictures/2024.png", "policy.py", "report.html"):
        before = contents(tmp_path)
        put(tmp_path, {name: b"edited = 1\n"})
        with pytest.raises(InputError, match=f"{name}: was not written by this run"):
            search(tmp_path, force=True)
        assert contents(tmp_path) == before | {name: b"edited = 1\n"}
        (tmp_path / name).unlink()
        put(tmp_path, before)
    search(tmp_path, force=True)
    assert contents(tmp_path) == mine


def test_without_a_list_a_program_whose_line_was_lost_is_known_by_its_reply(tmp_path, scored):
    (whole := search(tmp_path)).run(1, report=False)
    (tmp_path / LIST).unlink()
    lines = (journal := tmp_path / "journal.jsonl").read_text().splitlines(keepends=True)
    journal.write_text("".join(lines[:-1]))
    (resumed := search(tmp_path)).run(1, report=False)
    assert resumed.candidates == whole.candidates


def test_resuming_keeps_an_edited_policy_with_or_without_the_list(tmp_path, blank_plots):
    first = tuning(tmp_path)
    written = (policy := tmp_path / "policy.py").read_text()
    policy.write_text(edited := written.replace("+ BIAS", "- BIAS"))
    for _ in range(2):
        with pytest.raises(InputError, match=r"policy\.py: was not written by this run"):
            tuning(tmp_path)
        (tmp_path / LIST).unlink(missing_ok=True)
    assert policy.read_text() == edited != written
    policy.write_text(written)
    assert tuning(tmp_path) == first


@pytest.mark.parametrize("name", ["journal.jsonl", LIST, "report.html", "pictures/0000.png"])
def test_links_and_pipes_are_neither_followed_nor_replaced(tmp_path, scored, name):
    search(out := tmp_path / "out").run(1, report=False)
    (secret := tmp_path / "secret").write_text("mine")
    (path := out / name).parent.mkdir(exist_ok=True)
    for make in (lambda: path.symlink_to(secret), lambda: path.symlink_to(path), None):
        path.unlink(missing_ok=True)
        make() if make else os.mkfifo(path)
        before = path.lstat().st_mode
        for force in (False, True):
            with pytest.raises(InputError, match=name):
                search(out, lambda _: pytest.fail("bought"), force=force).run(4)
        assert path.lstat().st_mode == before and secret.read_text() == "mine"


def test_a_linked_subfolder_stays_linked_and_keeps_its_other_files(tmp_path, scored):
    put(tmp_path, {"elsewhere/mine.py": b"mine", "out/notes": b""})
    (link := tmp_path / "out/programs").symlink_to(tmp_path / "elsewhere")
    search(tmp_path / "out").run(1, report=False)
    assert len(contents(tmp_path / "elsewhere")) == 3
    search(tmp_path / "out", force=True)
    assert link.is_symlink() and contents(tmp_path / "elsewhere") == {"mine.py": b"mine"}


def test_paths_that_cannot_be_used_and_a_folder_in_use_are_refused(tmp_path, scored):
    (loop := tmp_path / "loop").symlink_to(loop)
    for path in (loop, tmp_path / ("long" * 99)):
        with pytest.raises(InputError, match="cannot be a run folder"):
            search(path)
    with pytest.raises(InputError, match="loop"):
        tuning(tmp_path / "out", start=loop)
    for force in (False, True):
        with pytest.raises(InputError, match="another run is using it"):
            search(tmp_path / "a", lambda _, force=force: search(tmp_path / "a", force=force)).run(
                1
            )
        assert len(search(tmp_path / "a").candidates) == 1


def test_a_private_start_stays_private_and_force_keeps_a_files_mode(tmp_path, blank_plots):
    (start := tmp_path / "start.py").write_text(toys.walker(0.5, 0.5))
    start.chmod(0o600)
    tuning(out := tmp_path / "out", start=start)
    assert {(out / name).stat().st_mode & 0o777 for name in contents(out) if name != LIST} == {
        0o600
    }
    for name in ("journal.jsonl", "result.json"):
        (out / name).chmod(0o640)
    tuning(out, force=True)
    modes = [(out / name).stat().st_mode & 0o777 for name in ("policy.py", "result.json")]
    assert modes == [0o600, 0o640]


def test_any_damaged_value_in_the_journal_is_named_or_harmless(tmp_path, scored, blank_plots):
    search(tmp_path / "whole").run(3)
    text, draw, refused = (tmp_path / "whole/journal.jsonl").read_text(), random.Random(0), 0
    for trial in range(80):
        entries = list(map(json.loads, text.splitlines()))
        owner = draw.choice(entries)
        key = draw.choice(list(owner))
        while isinstance(owner[key], dict) and owner[key] and draw.random() < 0.8:
            owner, key = owner[key], draw.choice(list(owner[key]))
        owner[key] = draw.choice([None, -1, "x", ["x"], {}, float("nan"), [[]]])
        put(tmp_path, {f"{trial}/journal.jsonl": "\n".join(map(json.dumps, entries)).encode()})
        try:
            search(tmp_path / str(trial)).run(4, report=trial % 4 == 0)
        except InputError:
            refused += 1
    assert refused > 40
