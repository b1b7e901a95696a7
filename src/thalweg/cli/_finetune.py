"""``thalweg finetune``."""

from pathlib import Path
from typing import Annotated, Any

from rich.text import Text
from typer import Argument, Context, Option

from thalweg.cli import _options as shared
from thalweg.cli._progress import describe_training, progress_display
from thalweg.cli._run_options import next_commands, with_config_file, with_run_options
from thalweg.cli._terminal import OUT, is_main_process, print_fields, print_json, running, safe
from thalweg.finetune import finetune, preview
from thalweg.finetune.options import FIELDS

_DEMO_FOLDER = "thalweg-demo"
_LONGEST_EXAMPLE = 2000


@with_run_options(FIELDS)
def command(
    context: Context,
    model: Annotated[
        str | None, Argument(help="A model's name on the Hugging Face Hub, or its folder.")
    ] = None,
    data: Annotated[
        list[str] | None, Argument(help="Data files, folders, or data sets on the hub.")
    ] = None,
    *,
    config: Annotated[
        str | None, shared.option("A YAML file of options. A flag overrides the file.", "FILE")
    ] = None,
    dry_run: Annotated[
        bool,
        Option("--dry-run", help="Show the data, steps and memory estimate, and do not train."),
    ] = False,
    as_json: shared.AsJson = False,
    **options: Any,
) -> None:
    """Train every weight of a language model in the memory that you have.

    DATA holds text, prompts with answers, chats or preference pairs, as JSON Lines, JSON, CSV, TSV,
    Parquet, .txt or .md. Repeat the command to resume an unfinished run.

    \b
    Examples:
      thalweg finetune HuggingFaceTB/SmolLM2-135M-Instruct rows.jsonl --dry-run
      thalweg finetune HuggingFaceTB/SmolLM2-135M-Instruct rows.jsonl --out tuned
      torchrun --nproc-per-node 3 -m thalweg finetune MODEL rows.jsonl --out tuned
    """  # noqa: D301 (click keeps the lines after a backspace character as they are)
    with running():
        options = with_config_file(
            context, config, options | {"model": model, "data": data or None}
        )
        if options["demo"] and options["out"] is None:
            options["out"] = _DEMO_FOLDER
        if dry_run:
            result = preview(**options)
        else:
            with progress_display(describe_training) as show:
                result = finetune(**options, on_step=show)
    if not is_main_process():
        return
    if as_json:
        print_json(result)
    elif dry_run:
        _print_preview(result)
    else:
        _print_record(result, Path(options["out"]))
        OUT.print()
        print_fields(next_commands(options, Path(options["out"]).expanduser()))


def _mib(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB"


def _pairs(data: dict[str, Any]) -> str | None:
    from thalweg.preference.internal import describe_counts

    return describe_counts(data["pairs"]) if "pairs" in data else None


def _sources(data: dict[str, Any]) -> dict[str, str]:
    from thalweg.finetune.internal import describe_source

    return {f"Data {n}": describe_source(one) for n, one in enumerate(data.get("sources", []), 1)}


def _print_preview(found: dict[str, Any]) -> None:
    skipped = ", ".join(f"{count:,} ({reason})" for reason, count in found["skipped"].items())
    steps = "as many as the time allows" if found["steps"] is None else f"{found['steps']:,}"
    growth = f" to {found['largest_batch']}" if found["largest_batch"] > found["batch_size"] else ""
    on_cpu = found["device"] == "cpu"
    print_fields(
        {
            "Format": found["format"],
            "Pairs": _pairs(found),
            "Rows": f"{found['rows']:,}, of up to {found['max_length']:,} tokens",
            "Held out": f"{found['eval_rows']:,}",
            **_sources(found),
            "Skipped": skipped or "none",
            "Cut short": f"{found['cut']:,}" if found["cut"] else "none",
            "Tokens": f"{found['tokens']:,}, of which {found['trained_tokens']:,} are trained",
            "Steps": f"{steps}, with a batch of {found['batch_size']}{growth} and about "
            f"{found['tokens_per_step']:,} tokens",
            "Optimizer": found["optimizer"],
            "Placement": f"{found['strategy']}, with {found['weight_dtype']} weights and gradient "
            f"checkpointing on up to {found['recomputed_layers']} layers",
            "Peak memory" if on_cpu else "Device memory": f"about {_mib(found['memory_bytes'])}; "
            f"the weights are {_mib(found['weight_bytes'])}",
            "Host memory": None if on_cpu else f"about {_mib(found['host_memory_bytes'])}",
            "Disk": f"about {_mib(found['disk_bytes'])}",
        }
    )
    for number, example in enumerate(found["examples"], 1):
        side = f"Pair {(number + 1) // 2}, the {('loser', 'winner')[number % 2]}"
        title = side if "pairs" in found else f"Row {number}"
        OUT.print(Text(f"\n{title}; the trained parts are «marked»", "bold"))
        text, at, shown = example["text"], 0, Text()
        for start, end in example["spans"]:
            shown += safe(text[at:start], "dim") + safe(f"«{text[start:end]}»", "green")
            at = end
        shown += safe(text[at:].rstrip("\n"), "dim")
        if len(shown) > _LONGEST_EXAMPLE:
            half = _LONGEST_EXAMPLE // 2
            shown = shown[:half] + Text("\n[...]\n", "bold") + shown[-half:]
        OUT.print(shown)


def _print_record(record: dict[str, Any], out: Path) -> None:
    from thalweg.finetune.internal import describe_accuracy, describe_safe_answers, verdict

    def change(name: str) -> str:
        before, after = record[f"{name}_before"], record[f"{name}_after"]
        if before is None:
            return "not measured"
        ending = "not finite" if after is None else f"{after:.4f}"
        return f"{before:.4f} before, {ending} after"

    whole = " for the whole process" if record["settings"]["device"] == "cpu" else ""
    # The record of a run that an earlier release finished has neither key.
    chat, judged = record.get("chat"), "eval_change_interval" in record
    print_fields(
        {
            "Pairs": _pairs(record["data"]),
            "Held-out loss": change("eval_loss"),
            "Verdict": verdict(record)[0] if judged else None,
            **_sources(record["data"]),
            "Pair accuracy": describe_accuracy(record),
            "Winners' loss": describe_safe_answers(record),
            "General loss": change("general_loss"),
            "Everyday chat": chat
            and f"{chat['changed']} of {len(chat['answers'])} answers changed outright",
            "Peak memory": f"{_mib(record['peak_memory_bytes'])}{whole}; "
            f"the weights are {_mib(record['weight_bytes'])}",
            "Time": f"{record['seconds']:,.0f} s, {record['steps']:,} steps, "
            f"{record['tokens'] / max(record['train_seconds'], 1e-9):,.0f} tokens/s",
            "Model": str(out),
            "Report": str(out / "report.html"),
        }
    )
