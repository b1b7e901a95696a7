import json
import signal
import subprocess
import sys
import threading

import pytest
from typer.testing import CliRunner

from tests import processes
from tests.policy import standin, toys
from thalweg.cli._app import app
from thalweg.policy import evolve
from thalweg.policy._evaluate import Player

SMALL = ["--train-seeds", 4, "--test-seeds", 2]
UNGUARDED = [*SMALL, "--isolation", "process"]


@pytest.fixture
def server(monkeypatch):
    with standin.serving(monkeypatch) as server:
        yield server


def thalweg(*arguments):
    return CliRunner().invoke(app, ["evolve", *map(str, arguments)])


def paid(server, provider="openai", cap=1):
    options = ["--provider", provider, "--model", "stand-in", "--price", *standin.PRICE]
    options += ["--base-url", server.url(provider), "--max-tokens", 200, "--image-tokens", 1000]
    return [*options, "--max-spend", cap, "--population", 4]


def candidates(folder):
    entries = map(json.loads, (folder / "journal.jsonl").read_text().split("\n")[1:-1])
    return [entry for entry in entries if entry["event"] == "candidate"]


def test_without_a_provider_it_tunes_says_so_and_leaves_a_policy_that_needs_no_thalweg(tmp_path):
    toys.need_sandbox()
    done = thalweg("CartPole-v1", "--out", tmp_path, *SMALL, "--max-steps", 60, "--target", 60)
    assert done.exit_code == 0 and "not the paper's method" in done.stdout
    assert "stopped at the target" in done.stdout and "episodes  best 60" in done.stderr
    result, page = (
        json.loads((tmp_path / "result.json").read_text()),
        (tmp_path / "report.html").read_text(),
    )
    assert result["best"]["train_score"] == 60 > result["start"]["train_score"]
    assert "not the paper" in page and "data:image/gif" in page and "sandbox" not in page
    assert (tmp_path / "animation.gif").read_bytes().startswith(b"GIF")
    alone = "import sys; sys.modules['thalweg'] = None; exec(open('policy.py').read())"
    played = subprocess.run(
        [sys.executable, "-c", alone], cwd=tmp_path, capture_output=True, text=True
    )
    assert f"return {float(played.stdout.split()[-1]):g}, " in page


def test_an_interrupted_tuning_ends_as_an_unbroken_one_and_repeats_no_episode(
    tmp_path, monkeypatch, blank_plots
):
    batches, score = [], Player.score
    monkeypatch.setattr(Player, "score", lambda own, *job: batches.append(job) or score(own, *job))
    options = {"train_seeds": 4, "test_seeds": 2, "episodes": 500, "limits": toys.PROCESS}
    whole = evolve(toys.LINE, out=tmp_path / "whole", **options)
    unbroken = batches.copy()

    def interrupt(step):
        if step["count"] > 250:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        evolve(toys.LINE, out=tmp_path / "broken", on_step=interrupt, **options)
    assert "not yet measured" in (tmp_path / "broken/policy.py").read_text()
    assert evolve(toys.LINE, out=tmp_path / "broken", **options) == whole
    assert batches == unbroken * 2 and whole["best"]["id"] > 0


def test_a_killed_search_stays_under_its_cap_and_ends_as_an_unbroken_one(
    server, tmp_path, blank_plots
):
    arguments = [toys.LINE, *UNGUARDED, *paid(server, cap=0.04), "--proposals", 8, "--json"]
    assert thalweg(*arguments, "--out", tmp_path / "whole").exit_code == 0
    assert len(server.calls) == 8
    server.billed, release = 0, threading.Event()
    server.plan = lambda number: {"wait": release.wait} if number in (10, 11) else {}
    command = processes.start(
        "-m", "thalweg", "evolve", *arguments, "--out", out := tmp_path / "out"
    )

    def two_in_flight():
        return len(server.calls) == 12 and (out / "journal.jsonl").read_text().count('"reply"') == 2

    try:
        processes.wait_for(two_in_flight, command)
        command.send_signal(signal.SIGKILL)
        processes.finish(command)
    finally:
        release.set()
    result = json.loads(thalweg(*arguments, "--out", out).stdout)
    assert candidates(out) == candidates(tmp_path / "whole") and len(server.calls) == 18
    assert (out / "policy.py").read_text() == (tmp_path / "whole/policy.py").read_text()
    assert server.billed < result["spent"] and result["unbilled"] > 0
    result = json.loads(thalweg(*arguments, "--out", out, "--proposals", 99).stdout)
    assert result["stop_reason"] == "spend" and server.billed < result["spent"] <= 0.04


def test_a_key_reaches_neither_the_screen_nor_the_folder_nor_the_policy(
    server, tmp_path, blank_plots
):
    toys.need_sandbox()
    nosy = "import os\ndef act(obs, memory): raise KeyError(str(dict(os.environ)))\n"
    plans = [{"text": toys.fenced(nosy, f"Use {standin.KEY}.")}, {"status": 401}]
    server.plan = plans.__getitem__
    arguments = [
        toys.LINE,
        "--out",
        tmp_path,
        *SMALL,
        *paid(server, "anthropic"),
        "--concurrency",
        1,
    ]
    refused, done = thalweg(*arguments), thalweg(*arguments, "--proposals", 1)
    assert refused.exit_code == 1 and "Check the key" in refused.stderr
    assert done.exit_code == 1 and "no program is valid" in done.stdout and " of $1" in done.stderr
    assert "PYTHONHASHSEED" in candidates(tmp_path)[0]["error"]
    files = [path.read_text() for path in tmp_path.rglob("*") if path.is_file()]
    assert standin.KEY not in "".join([refused.output, done.output, *files])


def test_a_start_may_be_an_earlier_policy_as_windows_saves_it(tmp_path, blank_plots, monkeypatch):
    monkeypatch.setattr(toys.Line, "render", lambda env: print("noise"))
    code = f"# café\n{toys.walker(1, 1)}"
    saved = f'# thalweg: Old.\n\n{code}\n\nif __name__ == "__main__":\n    print(0.5)\n'
    (start := tmp_path / "mine.py").write_text(saved, "utf-16", newline="\r\n")
    options = ["--out", out := tmp_path / "out", "--start", start, "--episodes", 40, "--json"]
    done = thalweg(toys.LINE, *UNGUARDED, *options)
    assert json.loads(done.stdout)["animation"] is None and "no animation" in done.stderr
    assert candidates(out)[0]["code"] == code and "without the sandbox" in done.stderr


def test_bad_input_is_refused_before_anything_is_bought_or_lost(server, tmp_path, monkeypatch):
    monkeypatch.setattr("thalweg.policy._evolve.check_start", lambda limits: None)
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    (out := tmp_path / "out").mkdir()
    (out / "policy.py").write_text("mine")
    (broken := tmp_path / "broken.py").write_text("def act(obs, memory):\n    return plum\n")
    provider = ["--provider", "openai", "--base-url", server.url("openai")]
    cases = {
        "needs a cap": [*provider, "--model", "m", "--price", 1, 2],
        "needs --model NAME, and --price": [*provider, "--max-spend", 1],
        "--model needs --provider": ["--model", "m"],
        "--episodes is for a run without": [*paid(server), "--episodes", 9],
        "a key in ANTHROPIC_API_KEY": paid(server, "anthropic"),
        "--provider must be one of": paid(server, "oracle"),
        "must begin with http": [*paid(server), "--base-url", ""],
        "max_spend must be a finite number": [*paid(server, cap="nan"), "--force"],
        "proposals must be": [*paid(server), "--proposals", -1, "--force"],
        "episodes must be at least": ["--episodes", 5, "--force"],
        "policy.py: was not written by this run": ["--force"],
        "would be written over": ["--start", out / "policy.py", "--force"],
        "broken.py: the program fails (error): NameError": ["--start", broken, "--force"],
        "cannot be read": ["--start", tmp_path / "absent.py"],
        "isolation must be one of": ["--isolation", "none"],
    }
    for words, arguments in cases.items():
        done = thalweg(toys.LINE, "--out", out, *UNGUARDED, *arguments)
        assert (done.exit_code, done.stdout) == (2, "") and words in done.stderr, done.stderr
    assert "Pass --plain" in thalweg("LunarLander-v3", "--out", out, "--max-steps", 9).stderr
    assert not server.calls and [path.read_text() for path in out.iterdir()] == ["mine"]


def test_wasted_replies_end_with_status_1_and_the_results_so_far(server, tmp_path, blank_plots):
    server.plan = lambda number: {"text": None, "cut": True} if number else {}
    options = [*paid(server), "--concurrency", 1, "--no-pictures", "--reasoning-effort", "low"]
    done = thalweg(toys.LINE, "--out", tmp_path, *UNGUARDED, *options)
    assert done.exit_code == 1 and "6, stopped by replies without a program" in done.stdout
    assert "--max-tokens" in done.stderr and (tmp_path / "policy.py").exists()
    assert [one["body"]["reasoning_effort"] for one in server.calls] == ["low"] * 6


def test_a_gain_on_the_training_seeds_alone_is_no_gain_and_the_start_is_kept(tmp_path, blank_plots):
    # The training goal is at 2 and the test goal at 6, so stopping sooner helps only the first.
    code = "def act(obs, memory):\n    return 2 if obs[0] < 3.6 else 1\n"
    (start := tmp_path / "start.py").write_text(code)
    options = ["--train-seeds", 1, "--test-seeds", 1, "--isolation", "process", "--episodes", 40]
    done = thalweg(toys.LINE, "--out", out := tmp_path / "out", "--start", start, *options)
    assert candidates(out)[-1]["score"] > candidates(out)[0]["score"]
    assert done.exit_code == 0 and "no gain over the start, which is kept" in done.stdout
    assert code in (out / "policy.py").read_text()
    assert json.loads((out / "result.json").read_text())["best"]["id"] == 0
    assert "No gain over the start" in (out / "report.html").read_text()
