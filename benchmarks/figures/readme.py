"""The README's figures, and the scoreboard in docs/verify.md."""

import importlib
from collections import Counter

from . import at_most, block, paper, table, targets
from ._claims import saved_run

# By card: the user's problem, the name to import, and what the verdicts come to.
METHODS = {
    "absignsgd": (
        "Train all weights where only inference fits",
        "optim.ABSignSGD",
        "Leaner and faster a step; faster learning is not shown.",
    ),
    "seesaw": (
        "The same loss in fewer steps, in any trainer",
        "batching.seesaw",
        "Fewer steps hold. A larger constant batch did as well.",
    ),
    "late-switch": (
        "When to raise the batch, from a few short runs",
        "batching.late_switch",
        "True for exact SGD. In a network, late is not shown to beat early.",
    ),
    "safedpo": (
        "DPO that does not learn from unsafe winners",
        "integrations.trl.SafeDPOTrainer",
        "Safe, but no large gain over filtering the pairs.",
    ),
    "instant": (
        "A faster backward pass for the last few blocks",
        "lowrank.instant",
        "Accurate in shallow tuning. Its savings are not shown for a whole model.",
    ),
    "align-sam": (
        "SAM that keeps BatchNorm, mixed precision, DDP and resuming right",
        "optim.AlignSAM",
        "Its lead over tuned SAM is marginal, and early stopping beat both.",
    ),
    "adaptive-regularization": (
        "Several epochs on ID tables without collapse",
        "optim.AdamAR",
        "That is on made-up ratings. On MovieLens it stops the collapse, and ties a table reset.",
    ),
    "harmonic": (
        "Several losses, and no weights to tune",
        "multiloss.backward",
        "No conflict. Tuned weights, or ConFIG in float64, do as well.",
    ),
    "reshuffle-romberg": (
        "A min-max problem to many digits, with one constant step",
        "minmax.ReshuffleRomberg",
        "The linear bias cancels. The cubic order does not reproduce.",
    ),
    "wild-diffusion": (
        "A diffusion model that copies its few images",
        "diffusion.WildDataset",
        "It copies less, as plain noise does. Its samples are no better.",
    ),
    "econtrol": (
        "Sparse or constrained training over a slow link",
        "distributed.EControl",
        "The gain is dual averaging's: classic feedback does as well.",
    ),
    "fedexprox": (
        "Fewer federated rounds, with nothing to tune",
        "integrations.flower.FedExProxStrategy",
        "Tuned server momentum beats the default rule.",
    ),
    "equivariant": (
        "A symmetric network, and whether it can fit your data",
        "equivariant.EquivariantMLP",
        "",
    ),
    "neural-collapse": (
        "Whether tasks have collapsed, and heads share directions",
        "probes.CollapseProbe",
        "Only partly at the usual weight decay.",
    ),
    "implicit-bias": (
        "The exact max-margin classifier, and which one your optimizer picks",
        "probes.max_margin",
        "",
    ),
    "sparsify": (
        "A graph too large to hold",
        "sparsify",
        "Against a tuned tree it is faster, and no more accurate.",
    ),
    "neighbors": (
        "Nearest neighbours in noisy data",
        "neighbors.DenoisedNeighbors",
        "It ties tuned PCA, without the tuning.",
    ),
    "completion": ("Gaps in a matrix or a table", "completion.DeepMatrixImputer", ""),
    "mles": (
        "A controller that you can read",
        "policy",
        "Only the baseline was tested. The paper's search needs a strong multimodal model.",
    ),
}
VERDICTS = {"holds": "held", "not shown": "not shown", "not tested": "not tested"}


def methods() -> str:
    """The table of all methods."""
    return table(
        {
            "Your problem": problem,
            "Import from `thalweg`": f"[`{name}`](docs/methods/{card}.md)",
            "Gain over the peer": _gain(card),
            "The paper's claims": f"{_tally(card)}. {verdict}",
        }
        for card, (problem, name, verdict) in METHODS.items()
    )


def scoreboard() -> str:
    """Each paper's verdicts and time in a default run, and the target for all."""
    rows = [
        {"Paper": f"[`{card}`](methods/{card}.md#what-we-measured)"}
        | {title: _counts(card)[verdict] or None for verdict, title in VERDICTS.items()}
        | {"seconds": round(paper(card)["seconds"])}
        for card in METHODS
    ]
    first = saved_run(next(iter(METHODS)))
    first.command = "thalweg verify"
    minutes = sum(paper(card)["seconds"] for card in METHODS) / 60
    goal = at_most("All papers' checks added up, on two cores", minutes, 25, " minutes")
    return block(first.caption("", "torch", "transformers"), table(rows), targets(goal))


def _gain(card: str) -> str:
    return importlib.import_module(f".{card.replace('-', '_')}", __package__).gain()


def _counts(card: str) -> Counter[str]:
    return Counter(claim["verdict"] for claim in paper(card)["claims"])


def _tally(card: str) -> str:
    counts = _counts(card)
    return ", ".join(f"{counts[key]} {title}" for key, title in VERDICTS.items() if counts[key])
