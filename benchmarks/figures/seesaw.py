"""The figures of Seesaw."""

from . import block, load, paper, relabel, table

JOBS = {
    "epoch, s": "An epoch of indices, s",
    "resume, s": "The first batch after resuming at 90%, s",
    "resume, MiB": "Memory up to that batch, MiB",
    "Trainer, s": "10 steps in `Trainer`, s",
    "Lightning, s": "10 steps in Lightning, s",
    "plan, s": "A plan from a million base steps, s",
}


def speed() -> str:
    """The sampler and the adapters beside their baselines."""
    rows = (saved := load("seesaw", "speed")).named()
    setting = (
        "Medians and ranges, on one thread. The sampler is rank 0 of 8 over 8M samples, beside "
        "`DistributedSampler` with accelerate's skipping. The trainers take the same batches "
        "either way, on a model of 0.15M weights."
    )
    shown = table(relabel(rows[name] | {"": label} for name, label in JOBS.items()))
    return block(saved.caption(setting, "transformers", "lightning"), shown)


def result() -> str:
    """The one result on the method's page."""
    arms = paper("seesaw")["figures"]["arms"]
    ours, cosine, constant = (
        arms[name]["means"] for name in ("Seesaw", "cosine", "larger constant batch")
    )
    return block(
        f"On a character model under Adam, Seesaw takes {1 - ours['steps'] / cosine['steps']:.0%} "
        f"fewer steps than cosine decay, and ends at a test loss of {ours['test']:.3f} against "
        f"{cosine['test']:.3f}. A larger constant batch with as few steps ends at "
        f"{constant['test']:.3f}."
    )
