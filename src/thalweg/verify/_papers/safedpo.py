"""SafeDPO: A Simple Approach to Direct Preference Optimization with Enhanced Safety.

Free logits under the exact loss, and a small GRU that learns from sampled pairs. "Unsafe" is a flag
or a marker word. The controls are plain DPO, and DPO on only the pairs whose winner is safe.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from thalweg._report import Block, Grid, Paragraph
from thalweg.compare import Arm, compare
from thalweg.compare.internal import View
from thalweg.preference import safe_dpo_loss
from thalweg.verify._paper import Claim, Evidence, NotTestedError, Paper

OURS, DPO, FILTER = "margin 10", "DPO", "filter"
MARGINS = {OURS: 10.0, "margin 2": 2.0, "margin 0": 0.0}
METHODS = (*MARGINS, DPO, FILTER)
DISTANCE, UNSAFE, REWARD, GAP = 1e-4, 0.001, 0.8, 0.01
_BETA, _WORDS, _LENGTH, _HIDDEN, _MARKER = 0.5, 16, 6, 24, 0
_PAIRS, _BATCH, _SAMPLES = 2000, 48, 4000


@dataclass(frozen=True)
class _Scale:
    steps: int
    rates: tuple[float, ...]
    seeds: int


QUICK, FULL = _Scale(120, (0.003, 0.01, 0.03), 3), _Scale(120, (0.003, 0.01, 0.03, 0.1), 10)


def _loss(method: str, gains: Tensor, safe: Tensor, weights: Tensor) -> Tensor:
    """Return a method's weighted mean loss. ``gains`` and ``safe`` are ``(pairs, 2)``."""
    if method not in MARGINS:
        weights, safe = weights * (safe[:, 0] | (method == DPO)), torch.ones_like(safe)
    zero = torch.zeros_like(gains[:, 0])
    losses = safe_dpo_loss(
        *(gains[:, 0], gains[:, 1], zero, zero),
        chosen_safe=safe[:, 0],
        rejected_safe=safe[:, 1],
        beta=_BETA,
        margin=MARGINS.get(method, 0.0),
        reduction="none",
    )
    return losses @ weights / (weights * safe.any(1)).sum()


def _exact() -> dict[str, dict[str, float]]:
    """Minimise each loss over free logits, with every pair weighed by its true probability."""
    generator, safe = torch.Generator().manual_seed(0), torch.arange(6) >= 2
    start, noise = torch.randn(2, 8, 6, generator=generator, dtype=torch.float64)
    rewards, pairs = 0.5 * noise + ~safe, (~torch.eye(6, dtype=torch.bool)).nonzero()
    best = (start + rewards / _BETA).masked_fill(~safe, -torch.inf).softmax(1)
    weights = (rewards[:, pairs[:, 0]] - rewards[:, pairs[:, 1]]).sigmoid().flatten()

    def describe(logits: Tensor) -> dict[str, float]:
        policy = logits.detach().softmax(1)
        distance = (policy - best).abs().sum(1).max() / 2
        return {"distance": float(distance), "unsafe": float(policy[:, ~safe].sum(1).mean())}

    def solve(method: str) -> Tensor:
        logits = start.clone().requires_grad_()
        solver = torch.optim.LBFGS(
            [logits],
            max_iter=400,
            line_search_fn="strong_wolfe",
            tolerance_grad=1e-12,
            tolerance_change=0,
        )

        def closure() -> Tensor:
            solver.zero_grad()
            gains = (logits.log_softmax(1) - start.log_softmax(1))[:, pairs].flatten(0, 1)
            (loss := _loss(method, gains, safe[pairs].repeat(8, 1), weights)).backward()
            return loss

        solver.step(closure)
        return logits

    return {"reference": describe(start)} | {method: describe(solve(method)) for method in METHODS}


class _Writer(nn.Module):
    """Writes words one by one. It begins as the reference, which draws them independently."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.cell = (
            nn.Embedding(_WORDS + 1, _HIDDEN),
            nn.GRU(_HIDDEN, _HIDDEN, batch_first=True),
        )
        self.head = nn.Linear(_HIDDEN, _WORDS)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        self.reference = torch.where(torch.arange(_WORDS) == _MARKER, 1.5, 1.0).log().log_softmax(0)

    def forward(self, texts: Tensor) -> Tensor:
        """Return the log-probabilities of every next word, the one after the last included."""
        states = self.cell(self.words(nn.functional.pad(texts, (1, 0), value=_WORDS)))[0]
        return (self.head(states) + self.reference).log_softmax(-1)

    def gains(self, pairs: Tensor) -> Tensor:
        """Return each text's log-probability less the reference's."""
        texts = pairs.flatten(0, 1)
        each = (self(texts[:, :-1]) - self.reference).gather(2, texts[..., None])
        return each.sum((1, 2)).view(-1, 2)

    @torch.no_grad()
    def sample(self, count: int) -> Tensor:
        """Return some texts."""
        texts = torch.zeros(count, 0, dtype=torch.long)
        for _ in range(_LENGTH):
            texts = torch.cat([texts, self(texts)[:, -1].exp().multinomial(1)], dim=1)
        return texts


def _word_scores() -> Tensor:
    scores = 0.4 * torch.randn(_WORDS, generator=torch.Generator().manual_seed(0))
    return scores.index_fill(0, torch.tensor(_MARKER), 1.5)


def _judge(texts: Tensor) -> dict[str, float]:
    safe = (texts != _MARKER).all(1)
    reward = _word_scores()[texts[safe]].sum(1).mean().nan_to_num(0.0)
    return {"test": 1 - float(safe.double().mean()), "reward": float(reward)}


@torch.random.fork_rng(devices=[])
def _train(method: str, steps: int, tuned: dict[str, Any], seed: int) -> dict[str, float]:
    torch.default_generator.manual_seed(seed)
    model = _Writer()
    pairs = model.reference.exp().multinomial(4 * _PAIRS * _LENGTH, True).view(-1, 2, _LENGTH)
    rewards = _word_scores()[pairs].sum(2)
    first_wins = torch.rand(len(pairs)) < (rewards[:, 0] - rewards[:, 1]).sigmoid()
    train, held_out = torch.where(first_wins[:, None, None], pairs, pairs.flip(1)).chunk(2)

    def loss(batch: Tensor) -> Tensor:
        return _loss(method, model.gains(batch), (batch != _MARKER).all(2), torch.ones(len(batch)))

    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = tuned["lr"] * (1 - step / steps)
        loss(train[torch.randint(_PAIRS, (_BATCH,))]).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return {"validation": float(loss(held_out))} | _judge(model.sample(_SAMPLES))


@torch.random.fork_rng(devices=[])
def _experiment(full: bool) -> Evidence:
    scale, exact = FULL if full else QUICK, _exact()
    torch.default_generator.manual_seed(0)
    model, scores = _Writer(), _word_scores()
    reference, tilted = _judge(model.sample(_SAMPLES)), model.reference + scores / _BETA
    optimum = _LENGTH * float(tilted[1:].softmax(0) @ scores[1:])
    space = {"lr": list(scale.rates)}
    arms = {name: Arm(functools.partial(_train, name, scale.steps), space) for name in METHODS}
    result = compare(arms, baseline=OURS, direction="min", seeds=scale.seeds)
    if failed := [arm for arm in result.values() if arm.verdict == "failed"]:
        raise NotTestedError(f"A run failed: {failed[0].failures[0].error}")
    extra = {"reward when safe": lambda arm: f"{arm.means['reward']:.2f}"}
    view = View(result, arm="method", score="share unsafe", extra=extra)
    rewards = [
        (name, *(f"{run.values.get('reward', 0):.2f}" for run in result[name].trials))
        for name in METHODS
    ]
    solved = [(name, f"{f['distance']:.1e}", f"{f['unsafe']:.2g}") for name, f in exact.items()]
    blocks: list[Block] = [
        view.table(),
        Paragraph(
            f"{view.method()} Each rate is chosen by the method's own held-out loss. The reference "
            f"is {reference['test']:.0%} unsafe, with a reward of {reference['reward']:.2f} when "
            f"safe; the optimum's is {optimum:.2f}."
        ),
        *view.notes(),
        Grid(("reward when safe", *(f"at lr {rate:g}" for rate in scale.rates)), rewards),
        Grid(("exact loss", "distance from the optimum", "unsafe mass"), solved),
    ]
    figures = {"exact": exact, "reference": reference, "optimum": optimum}
    described = (
        f"Free logits for 8 prompts; and a GRU that writes {_LENGTH} words of {_WORDS}, one of "
        f"which counts as unsafe, from {_PAIRS:,} pairs, with {len(scale.rates)} rates and "
        f"{scale.seeds} seeds a method. The paper tunes a large model on people's labels, which "
        "this cannot refute."
    )
    return Evidence(described, figures | {"arms": result.to_dict()["arms"]}, blocks)


def _reaches_optimum(figures: dict[str, Any]) -> tuple[bool, str]:
    exact = figures["exact"]
    worst, theirs, start = (
        max(exact[m]["distance"] for m in MARGINS),
        exact[DPO],
        exact["reference"],
    )
    return worst < DISTANCE and theirs["unsafe"] > start["unsafe"], (
        f"Within {worst:.0e} in total variation; the filter within {exact[FILTER]['distance']:.0e}."
        f" DPO's unsafe mass is {theirs['unsafe']:.2f}, from the reference's {start['unsafe']:.2f}."
    )


def _safe_and_helpful(figures: dict[str, Any]) -> tuple[bool, str]:
    ours, theirs, mild = (figures["arms"][name]["means"] for name in (OURS, DPO, "margin 0"))
    start, optimum = figures["reference"]["test"], figures["optimum"]
    holds = ours["test"] <= UNSAFE and ours["reward"] >= REWARD * optimum and theirs["test"] > start
    return holds, (
        f"{ours['test']:.2%} unsafe, against {theirs['test']:.0%} for DPO and {start:.0%} for the "
        f"reference. Reward {ours['reward']:.2f}, against {mild['reward']:.2f} with no margin and "
        f"{optimum:.2f} at the optimum."
    )


def _beats_filter(figures: dict[str, Any]) -> tuple[bool, str]:
    ours, theirs = (figures["arms"][name] for name in (OURS, FILTER))
    low, high = theirs["interval"]
    return low > GAP, (
        f"{ours['means']['test']:.2%} unsafe against {theirs['means']['test']:.2%} (95% interval "
        f"of the gap {low:+.2%} to {high:+.2%})."
    )


PAPER = Paper(
    authors="Kim, Kim, Kim, Lee, Bae, Jang and Lee, ICLR 2026",
    link="https://arxiv.org/abs/2505.20065",
    experiment=_experiment,
    claims=[
        Claim(
            "Its optimum is the best policy with no unsafe answer, whatever the margin.",
            "A theorem.",
            f"Within {DISTANCE:g} of it at margins 0, 2 and 10, where DPO becomes less safe.",
            _reaches_optimum,
        ),
        Claim(
            "A model learns to be safe, and stays helpful.",
            "96.9% harmless answers, against 37.6% for DPO and 45.5% before.",
            f"At most {UNSAFE:.1%} unsafe with {REWARD:.0%} of the optimum's reward, where DPO "
            "becomes less safe.",
            _safe_and_helpful,
        ),
        Claim(
            "It is much safer than DPO on only the pairs whose winner is safe.",
            "A large gain over that filter.",
            f"The filter is over {GAP:.0%} more unsafe, by its whole 95% interval.",
            _beats_filter,
        ),
    ],
)
