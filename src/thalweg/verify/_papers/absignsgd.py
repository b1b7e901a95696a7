"""Arbitrary-Order Block SignSGD for Memory-Efficient LLM Fine-Tuning.

distilgpt2, cut to the tokens in use, trains for equal time under ABSignSGD and its peers. All use
the tiled loss without recomputation, and a rate that falls in a line to zero. BAdam and LoRA are
plain versions of our own, so that the check needs no other package.
"""

import copy
import functools
import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel
from transformers.pytorch_utils import Conv1D

from thalweg._io import Source, read_records
from thalweg._report import Bars, Block, Paragraph
from thalweg.compare import Arm, Comparison, compare
from thalweg.compare.internal import View, paired_interval
from thalweg.lm import causal_lm_loss
from thalweg.optim import ABSignSGD, LayerwiseSignSGD
from thalweg.verify._allocations import peak_bytes
from thalweg.verify._paper import Claim, Evidence, NotTestedError, Paper, find_data

MODEL = "distilbert/distilgpt2"
OURS, PEERS, CONTROL = "ABSignSGD", ("BAdam", "LoRA", "AdamW"), "LayerwiseSignSGD"
RATES = {OURS: 1.5e-3, "BAdam": 1.5e-3, "LoRA": 4e-3, "AdamW": 1.2e-4, CONTROL: 3e-4}
MARGIN = 0.02
_ROW, _TOKENS, _BADAM_STEPS, _RANK = 128, 2**14, 4, 8

Step = Callable[[Tensor, float], float]


@dataclass(frozen=True)
class _Scale:
    seconds: float
    rows: int
    held_out_rows: int
    seeds: int
    factors: tuple[float, ...]


# The short runs halve the batch, so that they still take about as many steps as the long ones.
QUICK, FULL = _Scale(2.0, 1, 4, 3, ()), _Scale(9.0, 2, 8, 5, (0.4, 1.0, 2.5))


def _add_lora(model: Any) -> list[nn.Parameter]:
    """Freeze the model, and add ``2 * x A B`` to each of its layers' products."""

    def adapt(down: Tensor, up: Tensor, _: nn.Module, inputs: tuple[Tensor], out: Tensor) -> Tensor:
        return out + (2 * (inputs[0] @ down)) @ up

    model.requires_grad_(False)
    adapters = []
    for module in (module for module in model.modules() if isinstance(module, Conv1D)):
        inputs, outputs = module.weight.shape
        down = nn.Parameter(torch.empty(inputs, _RANK).uniform_(-1, 1) / math.sqrt(inputs))
        up = nn.Parameter(torch.zeros(_RANK, outputs))
        module.register_forward_hook(functools.partial(adapt, down, up))
        adapters += [down, up]
    return adapters


def _optimizers(name: str, model: Any, *, worst: bool) -> Callable[[int], torch.optim.Optimizer]:
    """Return the optimizer for each step. ``worst`` starts a block method at the lowest layer."""
    layers = model.transformer.h

    @functools.lru_cache(maxsize=1)
    def block_adam(turn: int) -> torch.optim.Optimizer:
        layer = layers[0 if worst else -1 - turn % len(layers)]
        model.requires_grad_(False)
        return torch.optim.Adam(layer.requires_grad_(True).parameters(), fused=True)

    if name == "BAdam":
        return lambda step: block_adam(step // _BADAM_STEPS)
    optimizer: torch.optim.Optimizer
    if name == OURS:
        model.requires_grad_(False)
        (layers[0] if worst else layers).requires_grad_(True)
        optimizer = ABSignSGD(model, embeddings=False)
    elif name == CONTROL:
        model.requires_grad_(False)
        layers.requires_grad_(True)
        optimizer = LayerwiseSignSGD(model, embeddings=False)
    else:
        trained = _add_lora(model) if name == "LoRA" else model.parameters()
        optimizer = torch.optim.AdamW(trained, weight_decay=0.0, fused=True)
    return lambda step: optimizer


def _stepper(name: str, model: Any, *, worst: bool = False) -> Step:
    """Return a function that takes one step on a batch at a rate, and returns the loss."""
    optimizer_at, steps = _optimizers(name, model, worst=worst), itertools.count()
    # The loss checks a model at first use, which must not count as training time.
    with torch.no_grad():
        causal_lm_loss(model, *torch.zeros(2, 1, 2, dtype=torch.long))

    def step(batch: Tensor, lr: float) -> float:
        optimizer = optimizer_at(next(steps))
        optimizer.param_groups[0]["lr"] = lr
        loss = causal_lm_loss(model, batch, batch, keep_layers=len(model.transformer.h))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.detach())

    return step


def _text() -> tuple[str, str]:
    """Return some text, and its name."""
    if (path := find_data("gsm8k/train.jsonl.xz")) is None:
        return "\n\n".join(sorted(set(topics.values())))[: 8 * _TOKENS], "Python's documentation"
    records = itertools.islice(read_records(Source(path), bool), _TOKENS // 64)
    return "\n\n".join("{question}\n{answer}".format(**row.fields) for row in records), "GSM8K"


def _load(text: str) -> tuple[Any, Tensor]:
    """Return the model, cut to the tokens of the text, and the text in rows."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL, model_max_length=len(text))
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    used, ids = torch.tensor(tokenizer(text)["input_ids"][:_TOKENS]).unique(return_inverse=True)
    table = model.get_input_embeddings().weight.detach()[used]
    model.resize_token_embeddings(len(used)).weight.detach().copy_(table)
    return model, ids[: len(ids) // _ROW * _ROW].view(-1, _ROW)


def _untrained() -> tuple[Any, Tensor]:
    """Return a model of the same shape, which takes the same memory and time."""
    config = GPT2Config(n_layer=6, vocab_size=2048, bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(config).eval(), torch.randint(config.vocab_size, (2, _ROW))


def _peak(name: str, source: Any, batch: Tensor) -> int:
    """Return the tensor bytes of the worst step, weights and state included."""
    model = copy.deepcopy(source)

    def work() -> None:
        step = _stepper(name, model, worst=True)
        # Adam's state exists only from the second step on.
        for _ in range(2 if name in PEERS else 1):
            step(batch, RATES[name])

    return sum(parameter.nbytes for parameter in model.parameters()) + peak_bytes(work)


def _step_times(source: Any, batch: Tensor) -> dict[str, list[float]]:
    """Time ABSignSGD and LoRA in turn, over the ten steps in which every block comes up."""
    steps = {name: _stepper(name, copy.deepcopy(source)) for name in (OURS, "LoRA")}
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _, name in itertools.product(range(10), steps):
        started = time.perf_counter()
        steps[name](batch, 1e-6)
        seconds[name].append(time.perf_counter() - started)
    return seconds


def _race(source: Any, rows: Tensor, scale: _Scale) -> tuple[Comparison, float]:
    """Return the held-out losses at equal time, and the loss before."""
    count = scale.held_out_rows
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    test, validation, pool = rows[:count], rows[count : 2 * count], rows[2 * count :]

    @torch.no_grad()
    def score(model: Any, held_out: Tensor) -> float:
        return float(causal_lm_loss(model, held_out, held_out))

    def train(name: str, settings: dict[str, Any], seed: int) -> dict[str, Any]:
        torch.default_generator.manual_seed(seed)
        batches = itertools.cycle(pool[torch.randperm(len(pool))].split(scale.rows))
        step, curve = _stepper(name, model := copy.deepcopy(source)), []
        started = time.perf_counter()
        while (spent := time.perf_counter() - started) < scale.seconds:
            lr = settings.get("lr", RATES[name]) * (1 - spent / scale.seconds)
            curve.append((spent, step(next(batches), lr)))
        # With no rate to choose, scoring the validation rows would only take time.
        chosen_by = score(model, validation) if scale.factors else curve[-1][1]
        scores = {"validation": chosen_by, "test": score(model, test)}
        return scores | {"steps": len(curve), "curve": curve}

    arms = {}
    for name, lr in RATES.items():
        space = {"lr": [float(f"{lr * f:.3g}") for f in scale.factors]} if scale.factors else None
        arms[name] = Arm(functools.partial(train, name), space)
    return compare(arms, baseline=OURS, direction="min", seeds=scale.seeds), score(source, test)


@torch.random.fork_rng(devices=[])
def _experiment(full: bool) -> Evidence:
    torch.default_generator.manual_seed(0)
    (text, data), scale, figures = _text(), FULL if full else QUICK, dict[str, Any]()
    try:
        model, rows = _load(text)
    except OSError:
        model, rows = _untrained()
        figures["missing"] = f"{MODEL} could not be loaded. Run once with access to the model hub."
    figures["peak_bytes"] = {name: _peak(name, model, rows[:2]) for name in RATES}
    figures["step_seconds"] = _step_times(model, rows[: scale.rows])
    sizes = [(name, size / 2**20) for name, size in figures["peak_bytes"].items()]
    blocks: list[Block] = [Bars(f"Peak tensor memory in MiB, at {2 * _ROW} tokens", sizes)]
    if "missing" in figures:
        return Evidence("An untrained model of distilgpt2's shape, on a CPU.", figures, blocks)
    race, figures["loss_before"] = _race(model, rows, scale)
    figures["race"] = race.to_dict()
    steps = {"steps": lambda arm: f"{arm.means['steps']:.0f}"}
    view = View(
        race,
        arm="optimizer",
        score="held-out loss",
        extra=steps,
        curve=("Training loss", "seconds"),
    )
    given = ", ".join(f"{name} {lr:g}" for name, lr in RATES.items())
    reading = Paragraph(
        f"{view.method()} The untrained model has {figures['loss_before']:.4g}. The rates "
        f"{'surround' if scale.factors else 'are'}: {given}."
    )
    rates = "each with its rate tuned" if scale.factors else "at fixed rates"
    described = (
        f"distilgpt2 on {data}, on a CPU: {scale.seeds} runs of {scale.seconds:g} s for each "
        f"optimizer, {rates}, with {scale.rows * _ROW} tokens a step. BAdam and LoRA are our own "
        "plain versions. The paper trains an 8B model for hours, which this cannot refute."
    )
    if not full:
        described += " Runs this short can only show a large gap in loss; --full has longer ones."
    blocks = [view.table(), reading, *view.notes(), *view.plots(), *blocks, *view.tuning()]
    return Evidence(described, figures, blocks)


def _least_memory(figures: dict[str, Any]) -> tuple[bool, str]:
    peaks = figures["peak_bytes"]
    listed = ", ".join(f"{name} {peaks[name] / 2**20:.0f}" for name in PEERS)
    holds = all(peaks[OURS] < peaks[name] for name in PEERS)
    return holds, f"{peaks[OURS] / 2**20:.0f} MiB of tensors, against {listed} (exact counts)."


def _faster_step(figures: dict[str, Any]) -> tuple[bool, str]:
    ours, lora = (figures["step_seconds"][name] for name in (OURS, "LoRA"))
    saved, (low, high) = paired_interval(lora, ours, 0.95)
    whole = sum(lora) / len(lora)
    return low > 0, (
        f"{saved / whole:.0%} less time a step (95% interval {low / whole:.0%} to "
        f"{high / whole:.0%}, over {len(ours)} steps)."
    )


def _as_low_a_loss(figures: dict[str, Any]) -> tuple[bool, str]:
    if "missing" in figures:
        raise NotTestedError(figures["missing"])
    arms = figures["race"]["arms"]
    if failed := [name for name in PEERS if arms[name]["verdict"] == "failed"]:
        raise NotTestedError(f"{failed[0]} failed: {arms[failed[0]]['failures'][0]['error']}")
    best = min(PEERS, key=lambda name: arms[name]["difference"])
    # The comparison gives each peer minus ABSignSGD.
    holds = all(arms[name]["interval"][0] > -MARGIN for name in PEERS)
    ours, theirs = (arms[name]["means"]["test"] for name in (OURS, best))
    low, high = arms[best]["interval"]
    return holds, (
        f"Held-out loss {ours:.3f}, against {theirs:.3f} for the best peer, {best} (95% interval "
        f"of the gap {-high:+.3f} to {-low:+.3f})."
    )


PAPER = Paper(
    authors="Yijie Zhou and Shi Pu, ICLR 2026",
    link="https://openreview.net/forum?id=NQsdnYkCar",
    experiment=_experiment,
    claims=[
        Claim(
            "It needs less memory than its peers.",
            "20.29 GB on Qwen3-8B, against 22.54 for LoRA and 23.19 for BAdam.",
            "The peak of its worst step is below that of BAdam, LoRA and AdamW.",
            _least_memory,
        ),
        Claim(
            "A step is faster than LoRA's.",
            "2.66 hours for three epochs, against 5.51.",
            "The 95% interval of the time saved, over steps taken in turn, lies above 0.",
            _faster_step,
        ),
        Claim(
            "At equal time, it learns at least as much as its peers.",
            "Faster convergence, and an accuracy of 76 against 70 for the best peer.",
            f"Its held-out loss is at most {MARGIN} above each peer's, by the whole 95% interval.",
            _as_low_a_loss,
        ),
    ],
)
