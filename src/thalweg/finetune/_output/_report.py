"""The HTML report of a finished run."""

from pathlib import Path
from typing import Any

from thalweg._report import (
    Bars,
    Block,
    Card,
    Facts,
    Lines,
    Notes,
    Paragraph,
    Section,
    Series,
    Table,
    write_page,
)
from thalweg.finetune._data._mixing import describe_source
from thalweg.finetune._output._record import describe_accuracy, describe_safe_answers
from thalweg.finetune._train._verdict import describe_forgetting, verdict
from thalweg.preference.internal import describe_counts

_MOST_POINTS = 400
_SHOWN = ["model", "data", "optimizer", "lr", "batch_size", "seesaw", "plan", "max_length"]
_SHOWN += ["dtype", "device", "memory", "seed"]
_NOTABLE_BOOST = 1.05
_ESTIMATED = (
    "It was estimated from the size of the weights and the length of the run. Trial runs are left "
    "out for preference pairs, and where the run is too short to justify their cost."
)


def write_report(
    path: Path, record: dict[str, Any], metrics: list[dict[str, Any]], quoted: list[Path]
) -> None:
    """Write the outcome, the curves, the memory, and answers to rows of the ``quoted`` files."""
    settings, (lead, tone) = record["settings"], verdict(record)
    opening: list[Block] = [
        _facts(record),
        *([Notes(record["notices"])] if record["notices"] else []),
    ]
    if accuracy := describe_accuracy(record):
        text = f"The winner gained on the loser in {accuracy}."
        if losses := describe_safe_answers(record):
            text += f" The safe answers that won have a loss per token of {losses}."
        opening.insert(1, Paragraph(text))
    sections = [Section("", opening), Section("Training", _curves(record, metrics))]
    sections.append(Section("The learning rate", _learning_rate(record)))
    sections.append(Section("Memory", [_memory(record)]))
    if record["samples"]:
        names = {"prompt": "Prompt", "before": "Before", "after": "After", "wanted": "In the data"}
        cards = [Card([(names[key], case[key]) for key in names]) for case in record["samples"]]
        sections.append(Section("Held-out prompts, and the start of each answer", list(cards)))
    if record["chat"]:
        sections.append(
            Section("Everyday chat prompts, and the start of each answer", _chat(record))
        )
    data = record["data"]
    rows = [(name.replace("_", " "), str(settings[name])) for name in _SHOWN if settings[name]]
    rows.append(("rows", f"{data['train_rows']:,} {data['format']}, {data['eval_rows']} held out"))
    held = f"{record['weight_dtype']} weights, {record['product_dtype']} matmuls"
    rows += [("source", describe_source(source)) for source in data.get("sources", [])]
    rows.append(("strategy", record["strategy"]))
    checkpointing = f"gradient checkpointing on up to {record['recomputed_layers']} layers"
    rows.append(("placement", f"{held}, {checkpointing}"))
    if "pairs" in data:
        rows += [(name, f"{settings[name]:g}") for name in ("beta", "margin")]
        rows.append(("pairs", describe_counts(data["pairs"])))
    sections.append(Section("Settings", [Table(rows)]))
    title = f"Fine-tuning {Path(settings['model']).name}"
    write_page(path, title, lead, sections, tone=tone, no_wider_than=quoted)


def _change(record: dict[str, Any], name: str) -> str:
    values = (record[f"{name}_before"], record[f"{name}_after"])
    return " → ".join("none" if value is None else f"{value:.3f}" for value in values)


def _facts(record: dict[str, Any]) -> Facts:
    peak, weights = record["peak_memory_bytes"] / 2**20, record["weight_bytes"] / 2**20
    return Facts(
        [
            ("Held-out loss", _change(record, "eval_loss"), f"{record['data']['eval_rows']} rows"),
            ("General text", _change(record, "general_loss"), describe_forgetting(record)),
            ("Peak memory", f"{peak:,.0f} MiB", f"the weights are {weights:,.0f} MiB"),
            (
                "Speed",
                f"{record['tokens_per_second']:,.0f} tokens/s",
                f"{record['steps']:,} steps, {record['seconds']:,.0f} s in all",
            ),
        ]
    )


def _curves(record: dict[str, Any], metrics: list[dict[str, Any]]) -> list[Block]:
    def series(label: str, name: str, points: int, style: str) -> Series:
        known = [(line["step"], line[name]) for line in metrics if line.get(name) is not None]
        return Series.averaged(label, known, points, style)

    loss = [series("training", "loss", _MOST_POINTS, "faint" if len(metrics) >= 40 else "line")]
    if len(metrics) >= 40:
        loss.append(series("training, smoothed", "loss", min(40, len(metrics) // 10), "line"))
    if scored := [line for line in record["validations"] if line["eval_loss"] is not None]:
        steps, losses = ([line[key] for line in scored] for key in ("step", "eval_loss"))
        loss.append(
            Series("validation", steps, losses, "joined" if len(scored) > 2 else "scatter", 1)
        )
    planned = record["settings"]["seesaw"] or record["settings"]["plan"]
    others = {"Learning rate": "lr"} | ({"Batch size": "batch_size"} if planned else {})
    courses = [Lines(t, "step", [series(t, n, _MOST_POINTS, "line")]) for t, n in others.items()]
    return [Lines("Loss", "step", loss), *courses]


def _learning_rate(record: dict[str, Any]) -> list[Block]:
    search, rate, boost = record["lr_search"], record["settings"]["lr"], record["lr_boost"]
    raised = (
        f" The early steps kept pointing the same way, so it was raised to {rate * boost:.2g}."
        if boost > _NOTABLE_BOOST
        else ""
    )
    if search is None:
        given = record["identity"]["lr"] is not None
        how = "It was given with --lr." if given else _ESTIMATED
        return [Paragraph(f"The peak was set to {rate:g}. {how}{raised}")]
    tried = sorted((t["lr"], t["loss"]) for t in search["trials"] if t["loss"] is not None)
    text = (
        f"{len(search['trials'])} trial runs of {search['steps']:,} steps each began from the "
        f"source weights. Their loss was lowest near {search['best']:g}, and since a longer run "
        f"needs a lower learning rate, its peak was set to {rate:g}.{raised}"
    )
    curve = Series("trials", [lr for lr, _ in tried], [loss for _, loss in tried], "joined")
    return [Paragraph(text), Lines("Loss after a trial run", "learning rate", [curve], log_x=True)]


def _chat(record: dict[str, Any]) -> list[Block]:
    chat, names = record["chat"], ("prompt", "before", "after")
    text = (
        f"The answers share {chat['similarity']:.0%} of their words with the source model's, and "
        f"{chat['changed']} of {len(chat['answers'])} changed outright. The same answers would "
        f"share 100%, and the source's answers to different prompts share {chat['unrelated']:.0%}."
    )
    cards = (Card([(name.capitalize(), case[name]) for name in names]) for case in chat["answers"])
    return [Paragraph(text), *cards]


def _memory(record: dict[str, Any]) -> Bars:
    on_cpu = record["settings"]["device"] == "cpu"
    peak = "peak of the process,\nwith Python and torch" if on_cpu else "peak on the device"
    sizes = [("weights", record["weight_bytes"]), (peak, record["peak_memory_bytes"])]
    return Bars("Memory in MiB", [(label, size / 2**20) for label, size in sizes])
