"""An evaluation from start to finish: each model in turn, and then their paired difference."""

import contextlib
import dataclasses
import gc
import json
import math
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from thalweg._io import check_target, compressed_write
from thalweg.errors import InputError
from thalweg.finetune._build import build_strategy, load_placed, resolve
from thalweg.finetune._config import DEFAULT_OPTIMIZER, FinetuneConfig
from thalweg.finetune._data._inputs import Inputs
from thalweg.finetune._data._prepare import Prepared, prepare, sides
from thalweg.finetune._data._store import Rows
from thalweg.finetune._evaluate._answers import Answering
from thalweg.finetune._model._load import ModelInfo, choose_device, inspect_model, keep_4bit
from thalweg.finetune._notices import LOG, Notices
from thalweg.finetune._planner._hardware import Hardware
from thalweg.finetune._planner._placement import Placement
from thalweg.finetune._strategies._base import Strategy
from thalweg.finetune._strategies._distributed import DistContext, world_size
from thalweg.finetune._train._trainer import Callback
from thalweg.finetune._train._verdict import paired_interval

_ROWS_AT_ONCE = 64
Progress = Callable[[str, float], None]


@dataclass
class _Scores:
    """One model's results, with an entry for each row or pair.

    Attributes:
        places: Each row's file and line.
        keys: What identifies a row under any tokenizer.
        trained: A hash of each row's trained tokens.
        losses: The loss summed over those tokens; for a pair, over the preferred answer's.
        hits: How many of those tokens were the model's top prediction.
        margins: For pairs, the preferred answer's log-probability minus the rejected one's.
        answers: The generated answers, by row index.
    """

    summary: dict[str, Any]
    places: list[tuple[str, int]]
    keys: list[Any]
    trained: list[int]
    counts: np.ndarray
    losses: np.ndarray
    hits: np.ndarray
    margins: np.ndarray | None = None
    answers: dict[int, dict[str, Any]] = field(default_factory=dict)

    def figures(self) -> dict[str, Any]:
        """Return the summary of all rows."""
        tokens, answers = int(self.counts.sum()), list(self.answers.values())
        loss = float(self.losses.sum()) / tokens
        return self.summary | {
            "rows": len(self.counts),
            "tokens": tokens,
            "loss": loss,
            "perplexity": math.exp(min(loss, 700)),
            "token_accuracy": float(self.hits.sum()) / tokens,
            "exact_match": float(np.mean([a["correct"] for a in answers])) if answers else None,
            "answered": len(answers),
            "unfinished": sum(not answer["finished"] for answer in answers),
            "pair_accuracy": None if self.margins is None else float((self.margins > 0).mean()),
        }

    def row(self, number: int) -> dict[str, Any]:
        """Return what is saved of one row."""
        count = int(self.counts[number])
        found = {"tokens": count, "loss": float(self.losses[number]) / count}
        if self.margins is not None:
            margin = float(self.margins[number])
            found |= {"margin": margin, "correct": margin > 0}
        return found | self.answers.get(number, {})


def run_evaluation(
    configs: list[FinetuneConfig],
    answering: Answering | None,
    limit: int | None,
    out: Path | None,
    on_step: Callback | None,
) -> dict[str, Any]:
    """Score the model of the first configuration, and that of any second as its baseline."""
    if world_size() > 1:
        raise InputError("An evaluation takes one process. Start it without torchrun.")
    notify, force, scores = Notices(), configs[0].force, list[_Scores]()
    with tempfile.TemporaryDirectory(prefix="thalweg-") as scratch:
        inputs = Inputs.find(configs[0], Path(scratch), notify, to_score=True)
        if out is not None:
            check_target(out, force=force, inputs=inputs.data)
        # Both models are inspected first, so that a wrong baseline name fails before any scoring.
        infos = [inspect_model(config) for config in configs]
        for number, (config, info) in enumerate(zip(configs, infos, strict=True)):

            def show(stage: str, done: float, number: int = number) -> None:
                if on_step is not None:
                    whose = f"{('model', 'baseline')[number]}: {stage}"
                    on_step({"stage": whose, "done": (number + done) / len(configs)})

            (folder := Path(scratch, str(number))).mkdir()
            data = prepare(config, info, inputs, folder, notify)
            scores.append(_score(config, info, data, answering, limit, notify, show))
            gc.collect()
        found = scores[0].figures()
        if len(scores) > 1:
            found |= {"baseline": scores[1].figures()} | _compare(scores[0], scores[1], notify)
        if out is not None:
            _save(out, scores, inputs.data, force=force)
    return found | {"notices": notify.said}


def _score(
    config: FinetuneConfig,
    info: ModelInfo,
    data: Prepared,
    answering: Answering | None,
    limit: int | None,
    notify: Notices,
    show: Progress,
) -> _Scores:
    keys, chosen = _keys(data), np.arange(len(data.train))
    if limit is not None:
        chosen = np.sort(np.random.RandomState(0).permutation(len(chosen))[:limit])
    data = dataclasses.replace(data, train=data.train.take(chosen))
    rows, *losers = sides(data.train)
    if data.summary["format"] in ("text", "preference"):
        if answering is not None and (answering.pattern or answering.max_new_tokens):
            raise InputError(f"{config.data}: is {data.summary['format']} data, with no answers.")
        answering = None
    share = 1.0 if answering is None else 0.2
    with contextlib.ExitStack() as held:
        strategy = _load(config, info, data, notify, held)
        logps, hits, *lost = _in_chunks(
            [(strategy.score, rows), (strategy.predict, rows)]
            + [(strategy.score, side) for side in losers],
            lambda done: show("scoring", share * done),
        )
        if not np.isfinite([logps, *lost]).all():
            raise InputError(f"{config.model}: its loss is not finite. Try --dtype float32.")
        scores = _Scores(
            {"model": config.model} | {k: data.summary[k] for k in ("format", "skipped", "cut")},
            [(data.files[entry["file"]], int(entry["line"])) for entry in rows.index],
            [keys[number] for number in chosen],
            [hash((row := rows[n])[row >= 0].tobytes()) for n in range(len(rows))],
            rows.index["trained"].astype(float),
            -logps,
            hits,
            logps - lost[0] if lost else None,
        )
        if answering is not None:
            room, stops = _tokens_at_once(info, strategy.placement), data.summary["stop_ids"]
            scores.answers = answering.answer(
                strategy, info, rows, stops, room, lambda d: show("answering", 1 - (1 - d) * 0.8)
            )
            _remark_on_answers(scores, notify)
    return scores


def _keys(data: Prepared) -> list[tuple[int, ...]]:
    """Return each row's file and line, its place among that line's rows, and their number."""
    places = data.train.index[["file", "line"]].tolist()
    sizes, seen, keys = Counter(places), Counter[Any](), []
    for place in places:
        keys.append((*place, seen[place], sizes[place]))
        seen[place] += 1
    return keys


def _load(
    config: FinetuneConfig,
    info: ModelInfo,
    data: Prepared,
    notify: Notices,
    held: contextlib.ExitStack,
) -> Strategy:
    """Load the model, sized for one step on its longest row with almost no optimizer state."""
    device, config = choose_device(config.device, 0), keep_4bit(config, info.config)
    longest = data.train.take(np.argsort(data.train.index["end"])[-1:])
    sized = dataclasses.replace(config, optimizer=DEFAULT_OPTIMIZER, embeddings=False)
    # A CPU scores in float32. It generates in float32 too, so that rounding cannot make an answer
    # depend on its batch.
    hardware = dataclasses.replace(Hardware.detect(device, config), bf16_products=False)
    _, placement = resolve(sized, info, dataclasses.replace(data, train=longest), hardware)
    placement.check_fits()
    LOG.info("Loading %s", config.model)
    model = load_placed(placement, info, device, notify, held)
    return build_strategy(model, device, placement, DistContext(), notify, held)


def _in_chunks(
    jobs: list[tuple[Callable[[list[np.ndarray]], np.ndarray], Rows]],
    on_progress: Callable[[float], None],
) -> list[np.ndarray]:
    """Apply each function to its rows, with few of them in memory at once."""
    total = len(jobs[0][1])
    found = [np.zeros(total) for _ in jobs]
    for start in range(0, total, _ROWS_AT_ONCE):
        end = min(total, start + _ROWS_AT_ONCE)
        for values, (function, rows) in zip(found, jobs, strict=True):
            values[start:end] = function([rows[number] for number in range(start, end)])
        on_progress(end / total)
    return found


def _tokens_at_once(info: ModelInfo, placement: Placement) -> int:
    """Return how many tokens of prompts and answers fit into what the weights leave free."""
    config, estimate = info.config.get_text_config(), placement.estimate
    heads = getattr(config, "num_attention_heads", None) or 1
    head = getattr(config, "head_dim", None) or estimate.shapes.width // heads
    keys = head * (getattr(config, "num_key_value_heads", None) or heads)
    # The cache is copied as it grows, and the prompts pass through one layer at a time.
    each = 3 * estimate.shapes.layers * keys * estimate.computed + estimate.layer_saved
    spare = max(0, (placement.budget or 0) - placement.memory_bytes)
    return int((placement.largest.bytes + 0.8 * spare) / each)


def _remark_on_answers(scores: _Scores, notify: Notices) -> None:
    found = scores.figures()
    if left := found["rows"] - found["answered"]:
        notify(f"{left:,} rows have no end to their answer, and do not count in the exact match.")
    if found["unfinished"]:
        notify(
            f"{found['model']}: {found['unfinished']:,} of {found['answered']:,} answers were cut "
            "at their limit. --max-new-tokens raises it."
        )


def _paired(model: _Scores, baseline: _Scores) -> tuple[list[int], list[int]]:
    """Return each model's indices of the rows that both models scored."""
    theirs = {key: number for number, key in enumerate(baseline.keys)}
    mine = [number for number, key in enumerate(model.keys) if key in theirs]
    return mine, [theirs[model.keys[number]] for number in mine]


def _compare(model: _Scores, baseline: _Scores, notify: Notices) -> dict[str, Any]:
    mine, theirs = _paired(model, baseline)
    if len(mine) < max(len(model.keys), len(baseline.keys)):
        notify(
            f"The two models got different rows; the difference is over the {len(mine):,} shared."
        )
    difference: dict[str, Any] = {}
    found: dict[str, Any] = {"difference": difference}
    if not mine:
        return found
    if [model.trained[n] for n in mine] == [baseline.trained[n] for n in theirs]:
        counts = model.counts[mine]
        difference["loss"] = _change(baseline.losses[theirs], model.losses[mine], counts)
        difference["token_accuracy"] = _change(baseline.hits[theirs], model.hits[mine], counts)
    else:
        notify("The two models tokenise the same text differently, so their losses do not compare.")
    both = zip(map(baseline.answers.get, theirs), map(model.answers.get, mine), strict=True)
    if right := [(old["correct"], new["correct"]) for old, new in both if old and new]:
        difference["exact_match"] = _change_of_share(*np.array(right).T)
    if model.margins is not None and baseline.margins is not None:
        old, new = baseline.margins[theirs], model.margins[mine]
        difference["pair_accuracy"] = _change_of_share(old > 0, new > 0)
        found["reward_accuracy"] = float((new > old).mean())
    return found


def _change(before: np.ndarray, after: np.ndarray, counts: np.ndarray) -> dict[str, float | None]:
    change = float((after.sum() - before.sum()) / counts.sum())
    _, low, high = paired_interval(before, after, counts) or (change, None, None)
    return {"change": change, "low": low, "high": high}


def _change_of_share(before: np.ndarray, after: np.ndarray) -> dict[str, float | None]:
    """Return the change in a proportion, with Bonett and Price's (2012) adjusted Wald interval.

    The plain interval has no width when all rows agree, however few they are.
    """
    size = len(before) + 2
    gained, lost = ((int(rows.sum()) + 1) / size for rows in (after & ~before, before & ~after))
    half = 1.96 * math.sqrt((gained + lost - (gained - lost) ** 2) / size)
    change = float(after.mean() - before.mean())
    low, high = max(-1.0, gained - lost - half), min(1.0, gained - lost + half)
    return {"change": change, "low": min(low, change), "high": max(high, change)}


def _save(out: Path, scores: list[_Scores], quoted: list[Path], *, force: bool) -> None:
    others = dict(zip(*_paired(*scores), strict=True)) if len(scores) > 1 else {}
    with compressed_write(out, no_wider_than=quoted, force=force) as file:
        for number, (name, line) in enumerate(scores[0].places):
            row = {"file": name, "line": line} | scores[0].row(number)
            if number in others:
                theirs = scores[1].row(others[number])
                row["baseline"] = {k: v for k, v in theirs.items() if k not in ("prompt", "wanted")}
            file.write(json.dumps(row, ensure_ascii=False).encode(errors="replace") + b"\n")
