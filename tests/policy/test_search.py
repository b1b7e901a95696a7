import functools
import json
import math
import random
import threading

import pytest
from gymnasium import spaces

from tests.policy import toys
from thalweg.policy import Reply, Search, Task, evaluate
from thalweg.policy._pictures import picture

START, PNG = toys.walker(0.2, 0.2), b"\x89PNG\r\n\x1a\n"


def proposer(request):
    """Mostly new programs; now and then none, or a parent with a comment."""
    draw = random.Random(request.seed)
    if (kind := draw.random()) < 0.1:
        return Reply("No idea.", cost=0.25)
    code = toys.walker(*(draw.randrange(7) / 5 + draw.random() / 1000 for _ in range(2)))
    if kind < 0.25 and request.parents:
        code = f"# Again.\n{request.parents[0].code}"
    return Reply(toys.fenced(code, f"Idea {request.seed}."), cost=0.25)


def search(folder, ask=proposer, task=None, **options):
    options = {"initial": [START], "population": 4, "limits": toys.PROCESS} | options
    return Search(task or toys.line_task(), ask, run_dir=folder, **options)


def recording(requests):
    return lambda request: requests.append(request) or proposer(request)


def entries(folder):
    return [json.loads(line) for line in (folder / "journal.jsonl").read_text().splitlines()]


def test_the_search_follows_its_definition(tmp_path, scored):
    requests, task = [], toys.line_task()
    best = (found := search(tmp_path, recording(requests), seed=5)).run(39, report=False)
    everyone, behaviours = found.candidates, set()
    assert [one.id for one in everyone] == list(range(40)) and everyone[0].operator == "initial"

    def leaders(below):
        valid = [one for one in everyone[:below] if one.status == "ok"]
        return sorted(valid, key=lambda one: (-one.score, one.id))[:4]

    for one, request in zip(everyone, [None, *requests], strict=True):
        if request is not None:
            elders, draw = leaders(4 * (one.id // 4)), random.Random(f"5 {one.id}")
            operator = ["e1", "e2", "m1_m", "m2_m"][one.id % 4] if elders else "init"
            assert request.seed == int(draw.random() * 2**31)
            chances, parents = {e: math.exp(-0.5 * rank) for rank, e in enumerate(elders)}, ()
            while chances and len(parents) < (2 if operator in ("e1", "e2") else 1):
                parents += (draw.choices(list(chances), list(chances.values()))[0],)
                del chances[parents[-1]]
            assert (one.operator, request.operator, request.parents) == (
                operator,
                operator,
                parents,
            )
            assert one.parents == tuple(parent.id for parent in parents)
            assert len(request.images) == operator.endswith("_m")
        if not one.code:
            assert (one.status, one.score) == ("no_code", None)
            continue
        result = toys.reference(one.code, task)
        actions = str([episode.actions for episode in result.episodes])
        wanted = ("duplicate", None) if actions in behaviours else ("ok", result.score)
        assert (one.status, one.score) == wanted
        assert (tmp_path / f"programs/{one.id:04}.py").read_text() == one.code
        behaviours.add(actions)
    assert found.population == leaders(40) and best == found.best == leaders(40)[0]
    assert best.score > everyone[0].score and (found.spent, found.stop_reason) == (
        9.75,
        "proposals",
    )
    assert not any(code.startswith("# Again.") for code in scored)
    kinds = {one.error.partition(" as ")[0] for one in everyone if one.status == "duplicate"}
    assert kinds == {"the same code", "the same actions"}
    family = {best.id}
    for one in reversed(everyone):
        family |= set(one.parents) if one.id in family else set()
    assert [one.id for one in found.lineage(best.id)] == sorted(family) and len(family) > 2


def test_equal_scores_are_no_duplicates_and_the_earlier_leads(tmp_path, scored):
    found = search(tmp_path, task=toys.line_task(score=lambda _: 500), operators=["m1", "m2"])
    assert found.run(8, report=False).id == 0 and len(found.population) == 4
    assert not (tmp_path / "pictures").exists()


def test_a_picture_is_of_the_worst_episode_and_is_drawn_once_when_first_needed(tmp_path, scored):
    drawn, requests, plain = [], [], toys.line_task()

    def evidence(env, episode):
        drawn.append(episode)
        return picture(plain, episode)

    task = toys.line_task(evidence=evidence)
    search(tmp_path, recording(requests), task).run(3, report=False)
    assert not drawn
    for total in (11, 23):
        search(tmp_path, recording(requests), task).run(total, report=False)
    shown = {one.parents[0]: one.images[0] for one in requests if one.images}
    assert len(drawn) == len(shown) < sum(bool(one.images) for one in requests)
    for parent, image in shown.items():
        worst = min(toys.reference(parent.code, plain).episodes, key=lambda one: one.total)
        assert image == picture(plain, worst)


def test_concurrency_changes_nothing(tmp_path, scored):
    # No reply comes before the whole generation is in flight, and then the order is anyone's.
    together = threading.Barrier(4, timeout=60)

    def crowded(request):
        together.wait()
        return proposer(request)

    one, many = (
        search(tmp_path / "1", initial=[]),
        search(tmp_path / "4", crowded, initial=[], concurrency=4),
    )
    assert one.run(20, report=False) == many.run(20, report=False)
    assert one.candidates == many.candidates


def test_from_a_journal_cut_anywhere_the_search_ends_as_an_unbroken_one(tmp_path, scored):
    (whole := search(tmp_path / "whole", operators=["e1", "m1"])).run(7, report=False)
    lines = (tmp_path / "whole/journal.jsonl").read_bytes().splitlines(keepends=True)
    for kept in range(1, len(lines)):
        (folder := tmp_path / str(kept)).mkdir()
        torn = lines[kept][: -9 if kept % 2 else 0]
        (folder / "journal.jsonl").write_bytes(b"".join(lines[:kept]) + torn)
        bought = sum(b'"event": "reply"' in line for line in lines[:kept])
        resumed = search(folder, recording(requests := []), operators=["e1", "m1"])
        resumed.run(7, report=False)
        assert resumed.candidates == whole.candidates and len(requests) == 7 - bought
        assert search(folder, operators=["e1", "m1"]).candidates == whole.candidates


def test_a_damaged_line_is_refused_by_number_and_deleting_it_buys_nothing_again(tmp_path, scored):
    (whole := search(tmp_path)).run(7, report=False)
    lines = (journal := tmp_path / "journal.jsonl").read_text().splitlines(keepends=True)
    for damage in (
        "{oops\n",
        '{"event": "reserve", "call": 0, "cost": -5}\n',
        '{"event": "test"}\n',
    ):
        journal.write_text("".join([*lines[:4], damage, *lines[5:]]))
        with pytest.raises(ValueError, match="line 5: is damaged"):
            search(tmp_path)
    journal.write_text("".join(lines[:4] + lines[5:]))
    (mended := search(tmp_path, lambda _: pytest.fail("bought twice"))).run(7, report=False)
    assert mended.candidates == whole.candidates


def test_a_folder_of_another_task_or_seed_is_refused(tmp_path, scored):
    def made(**options):
        return toys.line_task(
            functools.partial(toys.Line, **options), score=lambda some: some[0].total
        )

    search(tmp_path, task=made()).run(1, report=False)
    before = entries(tmp_path)
    others = {
        "seed 0, not 1": {"task": made(), "seed": 1},
        "population 4, not 5": {"task": made(), "population": 5},
        "other programs to start from": {"task": made(), "initial": []},
        "environment 'Line', not 'CartPole-v1'": {"task": Task("CartPole-v1")},
        "6 train_seeds, not 1": {"task": toys.line_task(toys.Line, train_seeds=[1])},
        "answers differently": {"task": made(scale=2.0)},
        "score answers": {"task": toys.line_task(toys.Line, score=lambda some: some[1].total)},
    }
    for words, options in others.items():
        with pytest.raises(ValueError, match=words):
            search(tmp_path, **options)
    assert entries(tmp_path) == before and len(search(tmp_path, task=made()).candidates) == 2
    assert search(tmp_path, seed=1, force=True).candidates == []
    (tmp_path / "journal.jsonl").write_text('{"version": 2, "kind": "policy"}\n')
    with pytest.raises(ValueError, match="format version 2"):
        search(tmp_path)


def test_bad_options_name_their_cause(tmp_path, scored):
    cases = {
        "max_cost": {"max_spend": 1},
        "not one string": {"initial": START},
        "Each of operators": {"operators": ["m3"]},
        "pressure": {"pressure": -1},
        "concurrency": {"concurrency": 0},
        "a function of a Request": {"ask": "gpt"},
        "text or a Reply, got NoneType": {"ask": lambda _: None},
    }
    for words, options in cases.items():
        with pytest.raises(ValueError, match=words):
            search(tmp_path, **options).run(1)


def test_the_report_has_the_lineage_and_the_test_score_and_text_stays_text(
    tmp_path, scored, blank_plots
):
    replies = iter([toys.fenced(toys.walker(1, 1) + "# </pre><b>\n", "<script>\ud800\x1b")])
    found = search(tmp_path, lambda _: next(replies), population=1, operators=["m2_m"])
    best = found.run(1)
    page, task = (tmp_path / "report.html").read_text(), toys.line_task()
    before, after = (
        toys.reference(c, task, seeds=task.test_seeds).score for c in (START, best.code)
    )
    assert f"scores {after:.4g} on the test seeds, up from {before:.4g}" in page
    assert page.count("data:image/png") == 2 and 'class="removed">-    gap' in page
    assert "&lt;script&gt;?\\x1b" in page and "<script" not in page and "<b>" not in page
    assert "without the sandbox" in page


def test_with_no_valid_program_there_is_no_best(tmp_path):
    texts = iter(["", Reply(toys.fenced(START), cut_off=True), toys.fenced("def act(a, b): 1/0\n")])
    found = search(tmp_path, lambda _: next(texts), initial=[], population=2)
    assert found.run(3) is None and found.population == []
    outcomes = [(one.operator, one.status) for one in found.candidates]
    assert outcomes == [("init", "no_code"), ("init", "no_code"), ("init", "error")]
    assert "None of the 3 programs is valid" in (tmp_path / "report.html").read_text()


def test_an_environment_that_never_repeats_itself_can_still_be_resumed(tmp_path, scored):
    task = toys.line_task(functools.partial(toys.Line, drifts=1e-9))
    search(tmp_path, task=task).run(1, report=False)
    assert (
        entries(tmp_path)[0]["probe"] is None and len(search(tmp_path, task=task).candidates) == 2
    )


def test_graphs_are_kept_and_replayed_and_foreign_objects_are_refused(tmp_path, monkeypatch):
    graph = spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(2))
    task, requests = (
        toys.echo_task(
            graph, graph, evidence=lambda env, one: PNG * env.action_space.contains(one.actions[0])
        ),
        [],
    )
    options = {"initial": ["def act(obs, memory): return obs"], "population": 1}
    search(
        tmp_path, lambda one: requests.append(one) or "", task, operators=["m1_m"], **options
    ).run(1, report=False)
    assert requests[0].images == (PNG,)
    monkeypatch.setattr(toys.Echo, "reset", lambda env, seed: (threading.Event(), {}))
    with pytest.raises(ValueError, match="Event, which a policy cannot import"):
        evaluate(START, task, limits=toys.PROCESS)
