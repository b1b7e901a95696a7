"""The scoreboard in docs/verify.md."""

from collections import Counter

from . import block, paper, table
from ._claims import saved_run

# What each paper's verdicts come to, by its name in `thalweg verify`.
METHODS = {
    "absignsgd": "It needs less memory and less time a step. Faster learning is not shown.",
    "seesaw": "It reaches the same loss in fewer steps, but so did a larger constant batch.",
    "late-switch": "It holds for exact SGD. In a network, a late switch did not beat an early one.",
    "safedpo": "The model becomes safe, but hardly safer than by filtering the pairs.",
    "instant": "It is accurate in the last blocks. The savings are not shown for a whole model.",
    "align-sam": "Its lead over tuned SAM is marginal, and early stopping beat both.",
    "adaptive-regularization": (
        "These counts are for synthetic ratings. On MovieLens it prevents the loss of accuracy "
        "after the first epoch, and gains nothing within one epoch."
    ),
    "harmonic": "Its updates do not conflict. Tuned weights, or ConFIG in float64, do as well.",
    "reshuffle-romberg": "The linear bias cancels, but two chains do not reach the cubic order.",
    "wild-diffusion": "The model copies less, as it does with plain noise. Samples are no better.",
    "econtrol": "The gain comes from dual averaging, and classic error feedback does as well.",
    "fedexprox": "It needs far fewer rounds than FedProx. Tuned server momentum beats its default.",
    "equivariant": "Small networks behave as the theorems say.",
    "neural-collapse": "The collapse appears, but only in part at the usual weight decay.",
    "implicit-bias": "Adam and Signum reach the predicted classifiers on small data sets.",
    "sparsify": "It is faster than a tuned merge-and-reduce tree, and no more accurate.",
    "neighbors": "It matches PCA at its best rank, without the tuning.",
    "completion": "Depth 3 recovers a low rank where depth 2 does not.",
    "mles": "Only the baseline was tested. The paper's search needs a strong multimodal model.",
}
VERDICTS = {"holds": "held", "not shown": "not shown", "not tested": "not tested"}


def scoreboard() -> str:
    """Each paper's verdicts and time in a default run."""
    rows = [
        {"Paper": f"[`{name}`](measurements.md#{name})"}
        | {title: _counts(name)[verdict] or None for verdict, title in VERDICTS.items()}
        | {"seconds": round(paper(name)["seconds"]), "In short": summary}
        for name, summary in METHODS.items()
    ]
    first = saved_run(next(iter(METHODS)))
    first.command = "thalweg verify"
    minutes = sum(paper(name)["seconds"] for name in METHODS) / 60
    total = f"All the checks together take {minutes:.0f} minutes."
    return block(first.caption(total, "torch", "transformers"), table(rows))


def _counts(name: str) -> Counter[str]:
    return Counter(claim["verdict"] for claim in paper(name)["claims"])
