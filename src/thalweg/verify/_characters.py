"""A small character-level language model, trained for one epoch under a plan."""

import time
from collections.abc import Mapping, Sequence
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from thalweg._io import Source
from thalweg._report import Block, Paragraph, Series
from thalweg.batching import Plan, PlanSampler
from thalweg.compare import Arm, compare
from thalweg.compare.internal import View
from thalweg.verify._paper import NotTestedError, find_data

_CONTEXT, _EMBEDDING, _HIDDEN = 8, 12, 96
_HELD_OUT, _STRETCH, _CURVE_POINTS = 16384, 512, 40


class Characters:
    """Windows of a text: those to train on, and two held-out sets."""

    def __init__(self) -> None:
        if path := find_data("tinyshakespeare/input.txt.gz"):
            text, self.name = "".join(Source(path).blocks()), "Tiny Shakespeare"
        else:
            text, self.name = "\n".join(dict.fromkeys(topics.values())), "Python's documentation"
        alphabet, codes = np.unique(np.frombuffer(text.encode(), np.uint8), return_inverse=True)
        self._letters = len(alphabet)
        windows = torch.from_numpy(codes).unfold(0, _CONTEXT + 1, 1)
        # Stretches from all over the text are held out, so that they are like the rest.
        turns = torch.arange(len(windows)) // _STRETCH % (len(windows) // _HELD_OUT)
        self._train, self._validation = windows[turns > 1], windows[turns == 0]
        self._test = windows[turns == 1]

    def train(self, plan: Plan, lr: float, seed: int) -> dict[str, Any]:
        """Return the held-out losses, the steps and the seconds of one run of Adam."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            model = nn.Sequential(
                nn.Embedding(self._letters, _EMBEDDING),
                nn.Flatten(),
                nn.Linear(_CONTEXT * _EMBEDDING, _HIDDEN),
                nn.ReLU(),
                nn.Linear(_HIDDEN, self._letters),
            )

        def loss_of(windows: Tensor) -> Tensor:
            return nn.functional.cross_entropy(model(windows[:, :-1]), windows[:, -1])

        optimizer = torch.optim.Adam(model.parameters(), lr, betas=(0.9, 0.95), fused=True)
        scheduler, losses, started = plan.lr_scheduler(optimizer), [], time.perf_counter()
        for rows in PlanSampler(plan, len(self._train), seed=seed, world_size=1):
            (loss := loss_of(self._train[torch.from_numpy(np.array(rows))])).backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        seconds = time.perf_counter() - started
        done = 100 * np.cumsum(plan.batch_sizes) / plan.total_samples
        curve = Series.averaged("", list(zip(done, losses, strict=True)), _CURVE_POINTS)
        with torch.no_grad():
            scores = {"validation": loss_of(self._validation), "test": loss_of(self._test)}
        found = {name: score.item() for name, score in scores.items()}
        late = [(x, y) for x, y in zip(curve.x, curve.y, strict=True) if x > 15]
        return found | {"steps": len(plan), "train_seconds": seconds, "curve": late}

    def race(
        self, plans: Mapping[str, Plan], rates: Sequence[float], seeds: int
    ) -> tuple[dict[str, Any], list[Block]]:
        """Compare plans with the first at their best learning rates; return the arms and blocks."""

        def arm(plan: Plan) -> Arm:
            return Arm(lambda tuned, seed: self.train(plan, tuned["lr"], seed), {"lr": list(rates)})

        arms = {name: arm(plan) for name, plan in plans.items()}
        options: dict[str, Any] = {"direction": "min", "trials": len(rates), "seeds": seeds}
        result = compare(arms, baseline=next(iter(plans)), **options)
        if failed := [one for one in result.values() if one.verdict == "failed"]:
            raise NotTestedError(f"A run failed: {failed[0].failures[0].error}")
        extra = {
            "steps": lambda one: f"{one.means['steps']:,.0f}",
            "seconds a run": lambda one: f"{one.means['train_seconds']:.2f}",
        }
        curve = ("Training loss", "% of the data")
        view = View(result, arm="plan", score="held-out loss", extra=extra, curve=curve)
        blocks = [view.table(), Paragraph(view.method()), *view.notes(), *view.plots()]
        return result.to_dict()["arms"], [*blocks, *view.tuning()]
