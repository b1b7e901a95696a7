"""The figures of ``thalweg finetune``, in docs/benchmarks.md."""

from statistics import mean, median
from typing import Any

from . import block, load, ratio, table

WEIGHTS = 134_515_008
DATA = {"prose": "Spanish prose", "gsm8k": "GSM8K"}
ARMS = {
    "spectral": "`spectral`, the default",
    "layerwise": "`layerwise`",
    "adamw": "`adamw`",
    "lora64": "LoRA, rank 64",
    "lora8": "LoRA, rank 8",
    "trl64": "LoRA in TRL, rank 64",
    "trl8": "LoRA in TRL, rank 8",
}
_PAIRS = {
    "maths": "SmolLM2-135M, GSM8K (calibration)",
    "prose-135m": "SmolLM2-135M, prose (calibration)",
    "prose": "distilgpt2, prose (calibration)",
    "small-maths": "the small model, GSM8K (calibration)",
    "extraction": "SmolLM2-135M, 60 rows of extraction",
    "chats": "SmolLM2-360M, chats",
    "small-prose-short": "the small model, prose",
    "small-prose": "the small model, prose",
}
_WEIGHTS = {"float32": "float32", "bfloat16": "bf16", "residuals": "bf16 with 8-bit residuals"}
_TUNED = ("spectral", "layerwise", "adamw", "lora64", "lora8")


def speed() -> str:
    """Tokens a second beside TRL, and the share of the machine's matmul rate."""
    saved = load("finetune_peer", "speed")
    rows = [
        {"data": DATA[row[""]], "thalweg, tokens/s": row["thalweg"], "TRL, tokens/s": row["TRL"]}
        | {"thalweg ÷ TRL": f"{ratio(row['thalweg'], row['TRL']):.2f}"}
        | {"share of the matmul rate": f"{_share_of_matmul(row):.0%}"}
        for row in saved["rows"]
    ]
    first = saved["rows"][0]
    batch, rate = first["TRL's batch"], max(max(row["GFLOP/s"]) for row in saved["rows"])
    setting = (
        f"This processor has {'' if first['bf16'] else 'no '}bf16 products, and multiplies large "
        f"matrices at up to {rate:.0f} GFLOP/s. TRL was fastest at a batch of {batch}."
    )
    return block(saved.caption(setting, "trl", "peft"), table(rows))


def equal_time() -> str:
    """Each arm's test loss after five minutes."""
    arms = ("prose-trl", "prose-spectral", "gsm8k-trl", "gsm8k-spectral")
    rows, before = [], _untrained()
    for arm in arms:
        data, (row,) = arm.partition("-")[0], (saved := load("finetune_peer", arm))["rows"]
        rows.append(
            {"data": f"{DATA[data]}, from {before[data]:.3f}", "": ARMS[row[""]]}
            | {"minutes": f"{row['seconds'] / 60:.1f}", "tokens": row["tokens"]}
            | {"learning rate": f"{row['lr']:.2g}", "test loss": f"{row['loss']:.3f}"}
        )
    saved.command = "python benchmarks/finetune_peer.py"
    return block(saved.caption("", "trl"), table(rows))


def headline() -> str:
    """The README's table against TRL."""
    paces, rows = load("finetune_peer", "speed").named(), []
    for data, title in DATA.items():
        peer, ours = (load("finetune_peer", f"{data}-{a}")["rows"][0] for a in ("trl", "spectral"))
        pace = paces[data]
        rows.append(
            {"": title, "tokens a second ÷ TRL's": f"{ratio(pace['thalweg'], pace['TRL']):.2f}"}
            | {"held-out loss: thalweg": _after(ours), "tuned LoRA in TRL": _after(peer)}
        )
    wide, narrow = map(memory_over_forward, ("float32", "bfloat16"))
    lean = (
        f"Under `--memory lean` the whole command peaks at {wide:.2f} times the memory of a "
        f"forward pass, and at {narrow:.2f} times with bf16 weights."
    )
    return block(table(rows), lean)


def same_rows() -> str:
    """Each arm's loss after the same rows, on three seeds; and the rates that were tried."""
    rows = []
    for arm in _TUNED:
        tests = _test_losses(arm)
        row = {"": ARMS[arm], "prose: test loss": f"{mean(tests):.3f}"}
        row["by seed"] = ", ".join(f"{loss:.3f}" for loss in tests)
        for data in DATA if arm != "layerwise" else ["prose"]:
            runs = load("finetune_rates", f"{data}-{arm}")["rows"]
            row[f"{data}: validation loss (rate)"] = _tried(
                [r for r in runs if r["rows"] != "test"]
            )
        rows.append(row)
    saved = load("finetune_rates", "prose-spectral")
    saved.command = "python benchmarks/finetune_rates.py"
    setting = f"The test loss on prose starts at {_untrained()['prose']:.3f}."
    return block(saved.caption(setting), table(rows))


def spectral_result() -> str:
    """The result on the optimizer's own page."""
    losses = {arm: mean(_test_losses(arm)) for arm in _TUNED}
    lora = min(losses["lora8"], losses["lora64"])
    return block(
        f"After the same 48 rows of Spanish prose, SmolLM2-135M-Instruct has a test loss of "
        f"{losses['spectral']:.3f} under this optimizer, {losses['layerwise']:.3f} under the sign "
        f"step, {losses['adamw']:.3f} under AdamW and {lora:.3f} under LoRA. Each is the mean of "
        "three seeds at a tuned learning rate."
    )


def long_run() -> str:
    """The small model's held-out loss after 900 steps."""
    parts = {name: load("finetune_long", name) for name in ("spectral", "adamw")}
    rows = [{"": ARMS[n], "held-out loss (rate)": _tried(p["rows"])} for n, p in parts.items()]
    return block(parts["spectral"].caption(beside=[parts["adamw"]]), table(rows))


def bf16() -> str:
    """A long run's held-out loss, by how its weights are held."""
    parts = {title: load("finetune_bf16", name) for name, title in _WEIGHTS.items()}
    first, *others = parts.values()
    (exact,) = first["rows"]
    rows = [
        {"weights": title, "held-out loss": f"{row['after']:.4f}"}
        | {"above float32": f"{row['after'] - exact['after']:.4f}"}
        for title, saved in parts.items()
        for row in saved["rows"]
    ]
    setting = f"The held-out loss starts at {exact['before']:.4f}."
    return block(first.caption(setting, beside=others), table(rows))


def automatic_rate() -> str:
    """The loss under ``--lr auto``, beside that of the best learning rate tried."""
    rows = []
    for pair, title in _PAIRS.items():
        (auto,) = (saved := load("finetune_auto", pair))["rows"]
        best = min(load("finetune_auto", f"{pair}-tuned")["rows"], key=lambda run: run["loss"])
        trials = f"{auto['trials']} × {auto['trial steps']} steps" if auto["trials"] else "none"
        added = auto["trial seconds"] / (auto["seconds"] - auto["trial seconds"])
        rows.append(
            {"model and data": title, "steps": auto["steps"], "trials": trials}
            | {"their added time": f"{added:.0%}", "raised by": f"{auto['boost']:.2f}"}
            | {"automatic: loss (rate)": f"{auto['loss']:.4f} ({auto['lr'] * auto['boost']:.2g})"}
            | {"tuned: loss (rate)": f"{best['loss']:.4f} ({best['lr']:.2g})"}
            | {"gap": f"{auto['loss'] - best['loss']:.4f}"}
        )
    saved.command = "python benchmarks/finetune_auto.py"
    return block(saved.caption(), table(rows))


def replay() -> str:
    """What ``--replay`` keeps of the everyday answers."""
    saved = load("finetune_replay", "extraction")
    rows = [
        {"`--replay`": f"{row['replay']:g}"}
        | {"held-out loss": f"{row['before']:.3f} to {row['after']:.4f}"}
        | {"answers changed outright": row["changed"], "words shared": f"{row['similarity']:.0%}"}
        for row in saved["rows"]
    ]
    return block(saved.caption(), table(rows))


def streamed() -> str:
    """The 1.7B model, streamed and resident."""
    saved = load("finetune_streamed", "large")
    resident = saved.named()["auto"]
    rows = [
        {"`--memory`": row[""], "strategy": row["strategy"], "peak MiB": row["peak MiB"]}
        | {"layers recomputed": row["recomputed_layers"]}
        | {"tokens/s ÷ resident": f"{row['tokens_per_second'] / resident['tokens_per_second']:.2f}"}
        | {"held-out loss": f"{row['eval_loss_before']:.3f} to {row['eval_loss_after']:.3f}"}
        for row in saved["rows"]
    ]
    setting = (
        f"The weights are {resident['weights MiB']:,} MiB, and {resident['differing weights']:,} "
        "of them differ between the two results. The learning rate is 3.3e-4, which is too high."
    )
    (auto,) = load("finetune_streamed", "learns")["rows"]
    learns = (
        "At the automatic learning rate, which is 0.375 of that, the streamed run's held-out loss "
        f"goes from {auto['eval_loss_before']:.3f} to {auto['eval_loss_after']:.3f}, with a peak "
        f"of {auto['peak MiB']:,} MiB."
    )
    return block(saved.caption(setting), table(rows), learns)


def streamed_depth() -> str:
    """The peak of a streamed run, as the model grows."""
    saved = load("finetune_streamed", "depth")
    rows = [
        {"layers": r[""]} | {k: r[k] for k in ("weights MiB", "peak MiB")} for r in saved["rows"]
    ]
    return block(saved.caption(), table(rows))


def memory_over_forward(weights: str) -> float:
    """The whole command's peak under ``--memory lean``, over that of a forward pass."""
    row = load("finetune_memory", "lean").named()[weights]
    return row["peak MiB"] / row["forward MiB"]


def budgets() -> str:
    """The whole process's peak under each budget."""
    saved = load("finetune_memory", "budgets")
    return block(saved.caption(), table({"`--memory`": row.pop("")} | row for row in saved["rows"]))


def lean() -> str:
    """The whole process's peak under ``--memory lean``."""
    saved = load("finetune_memory", "lean")
    rows = [
        {"weights": row[""], "forward only, MiB": row["forward MiB"]}
        | {"the command, MiB": row["peak MiB"], "ratio": f"{memory_over_forward(row['']):.2f}"}
        for row in saved["rows"]
    ]
    return block(saved.caption(), table(rows))


def voting() -> str:
    """What is lost by voting."""
    rows = (saved := load("finetune_voting", "voting"))["rows"]
    shares = [row | {"its fall ÷ one process's": _fall(row) / _fall(rows[0])} for row in rows]
    return block(saved.caption(), table(shares))


def _share_of_matmul(row: dict[str, Any]) -> float:
    return 6 * WEIGHTS * median(row["thalweg"]) / (1e9 * max(row["GFLOP/s"]))


def _after(row: dict[str, Any]) -> str:
    return f"{row['loss']:.3f} in {row['seconds'] / 60:.1f} minutes"


def _untrained() -> dict[str, float]:
    return {name: row["loss"] for name, row in load("finetune_rates", "untrained").named().items()}


def _test_losses(arm: str) -> list[float]:
    runs = load("finetune_rates", f"prose-{arm}")["rows"]
    return [run["loss"] for run in runs if run["rows"] == "test"]


def _tried(runs: list[dict[str, Any]]) -> str:
    best = min(run["loss"] for run in runs)
    cells = ((f"{run['loss']:.3f} ({run['lr']:g})", run["loss"] == best) for run in runs)
    return ", ".join(f"**{cell}**" if bold else cell for cell, bold in cells)


def _fall(row: dict[str, str]) -> float:
    before, after = map(float, row["held-out loss"].split(" to "))
    return before - after


def fit() -> str:
    """The planner's table, in docs/fit.md."""
    rows: dict[str, dict[str, str]] = {}
    for plan in load("finetune_fit", "cards")["rows"]:
        row = rows.setdefault(plan["model"], {"model": plan["model"], "weights": "", "disk": ""})
        cards = f"{plan['processes']} × " if plan["processes"] > 1 else ""
        cell = "does not fit"
        if plan["strategy"]:
            recomputed = ", checkpointing" if plan["recomputed_layers"] else ""
            cell = f"{plan['strategy']}{recomputed}: {plan['memory_bytes'] / 2**30:.0f} GiB"
            row["weights"] = f"{plan['weight_bytes'] / 2**30:.0f} GiB"
            row["disk"] = f"{plan['disk_bytes'] / 2**30:.0f} GiB"
        row[f"{cards}{plan['GiB']} GiB"] = cell
    return block(table(rows.values()))
