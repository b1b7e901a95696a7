"""INSTANT: Compressing Gradients and Activations for Resource-Efficient Training.

dinov2-small, cut to four blocks, has its last two fine-tuned: plainly, under INSTANT, and not at
all. The paper's ratios count the linear layers alone; these are of the blocks as a whole.
"""

from dataclasses import dataclass
from typing import Any

from thalweg._report import Bars, Block, Paragraph
from thalweg.compare import Arm, compare
from thalweg.compare.internal import View
from thalweg.verify import _vision
from thalweg.verify._paper import Claim, Evidence, NotTestedError, Paper

OURS, PLAIN, HEAD = "INSTANT", "plain", "head only"
FASTER, POINTS, PAPER_WORK, PAPER_MEMORY = 1.8, 2.0, 15, 32


@dataclass(frozen=True)
class _Scale:
    train: int
    test: int
    steps: int
    rates: tuple[float, ...]
    seeds: int


# The one rate of the short check is the best of the three for plain training.
QUICK, FULL = _Scale(960, 800, 60, (1e-4,), 2), _Scale(960, 800, 60, (4e-5, 1e-4, 4e-4), 5)


def _experiment(full: bool) -> Evidence:
    scale = FULL if full else QUICK
    tail = _vision.Tail(_vision.load_backbone(), 2, 2, (scale.train, scale.test))

    def arm(name: str) -> Arm:
        def run(tuned: dict[str, Any], seed: int) -> dict[str, Any]:
            lr = 0.0 if name == HEAD else tuned.get("lr", scale.rates[0])
            found = tail.run(lr, scale.steps, seed, {} if name == OURS else None)
            return found | {"validation": -found["loss"], "test": found["accuracy"]}

        return Arm(
            run, {"lr": list(scale.rates)} if name != HEAD and len(scale.rates) > 1 else None
        )

    arms = {name: arm(name) for name in (PLAIN, OURS, HEAD)}
    result = compare(arms, baseline=PLAIN, direction="max", seeds=scale.seeds)
    if failed := [one for one in result.values() if one.verdict == "failed"]:
        raise NotTestedError(f"A run failed: {failed[0].failures[0].error}")
    extra = {
        "loss": lambda one: f"{one.means['loss']:.3f}",
        "backward, ms": lambda one: f"{1000 * one.means['backward_seconds']:.0f}",
        "training, s": lambda one: f"{one.means['train_seconds']:.1f}",
    }
    view, ours = View(result, arm="training", score="accuracy, %", extra=extra), result[OURS].means
    saved = [(PLAIN, ours["exact_bytes"] / 2**20), (OURS, ours["compressed_bytes"] / 2**20)]
    blocks: list[Block] = [view.table(), Paragraph(view.method()), *view.notes(), *view.plots()]
    blocks += [Bars("Saved for backward, MiB", saved), *view.tuning()]
    rates = (
        "rates chosen by the loss on the test images" if full else "at plain training's best rate"
    )
    described = (
        f"Two blocks of dinov2-small on {scale.train} images of {tail.name}, on a CPU: "
        f"{scale.steps} steps and {scale.seeds} seeds, {rates}, scored on {scale.test} others. "
        "It says nothing of deeper training, where the errors add up."
    )
    return Evidence(described, {"arms": result.to_dict()["arms"]}, blocks)


def _faster(least: float, figures: dict[str, Any]) -> tuple[bool, str]:
    ours, plain = (figures["arms"][name]["means"] for name in (OURS, PLAIN))
    ratio = plain["backward_seconds"] / ours["backward_seconds"]
    return ratio >= least, (
        f"Backward is {ratio:.1f} times as fast (the median step), and training as a whole "
        f"{plain['train_seconds'] / ours['train_seconds']:.1f} times."
    )


def _as_accurate(figures: dict[str, Any]) -> tuple[bool, str]:
    ours, plain, head = (figures["arms"][name]["means"] for name in (OURS, PLAIN, HEAD))
    low, high = figures["arms"][OURS]["interval"]
    return ours["test"] >= plain["test"] - POINTS and ours["loss"] < head["loss"], (
        f"{ours['test']:.1f}% against {plain['test']:.1f}% (95% interval of the gap {low:+.1f} to "
        f"{high:+.1f}), and {head['test']:.1f}% for the head alone. Losses {ours['loss']:.3f}, "
        f"{plain['loss']:.3f} and {head['loss']:.3f}."
    )


def _smaller(figures: dict[str, Any]) -> tuple[bool, str]:
    ours = figures["arms"][OURS]["means"]
    ratio = ours["exact_bytes"] / ours["compressed_bytes"]
    return ratio >= PAPER_MEMORY, f"{ratio:.1f} times fewer bytes are saved (exact counts)."


PAPER = Paper(
    authors="Doan, Tran, Tartaglione, Simidjievski and Nguyen, ICLR 2026",
    link="https://openreview.net/forum?id=P2q6Y7UweV",
    experiment=_experiment,
    claims=[
        Claim(
            "The backward pass is much faster.",
            "Up to 15 times fewer operations in the linear layers.",
            f"At least {FASTER} times as fast as the plain one.",
            lambda figures: _faster(FASTER, figures),
        ),
        Claim(
            "Fine-tuning the last blocks loses little accuracy.",
            "About 1 point.",
            f"The mean accuracy is within {POINTS:g} points, and the loss below the head's alone.",
            _as_accurate,
        ),
        Claim(
            f"A whole backward pass costs {PAPER_WORK} times less.",
            "Its headline, which counts only the linear layers' operations.",
            f"At least {PAPER_WORK} times as fast as the plain one.",
            lambda figures: _faster(PAPER_WORK, figures),
        ),
        Claim(
            f"All the activations take {PAPER_MEMORY} times less memory.",
            "Its headline, which counts only the linear layers' inputs.",
            f"At least {PAPER_MEMORY} times fewer bytes are saved for backward.",
            _smaller,
        ),
    ],
)
