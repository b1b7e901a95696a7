"""``thalweg plan``."""

from typing import Annotated, Any

import typer
from typer import Argument

from thalweg._plaintext import columns
from thalweg.cli import _options as shared
from thalweg.cli._help import Command
from thalweg.cli._options import Replace, option
from thalweg.cli._tables import Decimal
from thalweg.cli._terminal import OUT, print_fields, print_json, running, safe
from thalweg.errors import InputError

_MOST_STAGES = 9

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None)

Total = Annotated[
    int, option("The number of samples (not tokens) to train on, over all epochs.", "D")
]
Out = Annotated[str | None, option("Write the plan, as CSV.", "FILE")]
Plot = Annotated[str | None, option("Draw the plan, as .png, .svg or .pdf.", "FILE")]
Schedule = Annotated[
    str, option("The learning rate schedule: constant, cosine, linear or wsd.", "NAME")
]
Warmup = Annotated[float, option("The fraction of the run that is learning rate warm-up.", "SHARE")]
Decay = Annotated[
    float, option("For wsd: the fraction of the run in which the learning rate decays.", "SHARE")
]
Final = Annotated[float, option("The final learning rate, as a fraction of the peak.", "FACTOR")]


@app.callback()
def _plan() -> None:
    """Plan how the batch grows over a run.

    Example: thalweg plan seesaw --schedule cosine --batch-size 256 --total-samples 1000000
    """


@app.command("seesaw", cls=Command, no_args_is_help=True)
def _seesaw(
    *,
    batch_size: Annotated[int, option("The global batch size that you train with now.", "B")],
    total_samples: Total,
    schedule: Schedule = "cosine",
    warmup: Warmup = 0.1,
    decay: Decay = 0.2,
    final_factor: Final = 0.0,
    max_batch_size: Annotated[
        int | None, option("The largest batch size. [default: 4 times --batch-size]", "N")
    ] = None,
    multiple_of: Annotated[
        int, option("Keep batch sizes a multiple of this: micro-batch size times devices.", "N")
    ] = 1,
    rule: Annotated[
        str, option("The learning rate scaling rule: sqrt for Adam, linear for plain SGD.", "NAME")
    ] = "sqrt",
    out: Out = None,
    plot: Plot = None,
    force: Replace = False,
    as_json: shared.AsJson = False,
) -> None:
    """Replace learning rate decay with batch size growth, for the same loss in fewer steps.

    \b
    Example:
      thalweg plan seesaw --schedule cosine --batch-size 256 --total-samples 1000000 \\
          --multiple-of 32 --out plan.csv --plot plan.png
    """  # noqa: D301 (click keeps the lines after a backspace character as they are)
    from thalweg.batching.internal import Shape, Targets, advise_seesaw

    with running(resumes=False):
        found = advise_seesaw(
            Shape(schedule, warmup, decay, final_factor),
            Targets(out, plot, force=force),
            batch_size=batch_size,
            total_samples=total_samples,
            max_batch_size=max_batch_size,
            multiple_of=multiple_of,
            rule=rule,
        )
    if as_json:
        print_json(found)
        return
    saved = 1 - found["steps"] / found["base_steps"]
    steps = f"{found['steps']:,} in place of {found['base_steps']:,}: {saved:.1%} fewer"
    time = "falls only if a larger batch runs in parallel, or a step has a fixed cost"
    _print_plan(found, {"Steps": steps, "Time": time})


@app.command("switch", cls=Command, no_args_is_help=True)
def _switch(
    curves: Annotated[
        list[str], Argument(help="The loss logs of the pilot runs.", metavar="CURVE...")
    ],
    *,
    total_samples: Total,
    batch_sizes: Annotated[
        str | None,
        option(
            "The batch sizes to choose from. [default: the pilots' smallest and largest]", "B,B"
        ),
    ] = None,
    max_steps: Annotated[
        int | None, option("The most optimizer steps that the plan may take.", "N")
    ] = None,
    pilot_batch: Annotated[
        list[str] | None,
        option(
            "Each pilot's batch size: 256, 256,2048@STEP, a plan file, or auto to read it from "
            "the log.",
            "SIZES",
        ),
    ] = None,
    column: Annotated[
        list[str] | None,
        option("For each pilot: the name of its loss column, or of its run.", "NAME"),
    ] = None,
    step_column: Annotated[str | None, option("The column of optimizer steps.", "NAME")] = None,
    skip: Annotated[
        float, option("The fraction at the start of each pilot to leave out of the fit.", "SHARE")
    ] = 0.05,
    schedule: Schedule = "constant",
    warmup: Warmup = 0.0,
    decay: Decay = 0.2,
    final_factor: Final = 0.0,
    encoding: shared.Encoding = None,
    decimal: Decimal = None,
    out: Out = None,
    plot: Plot = None,
    force: Replace = False,
    as_json: shared.AsJson = False,
) -> None:
    """Fit a scaling law to a few short pilot runs, and find when to raise the batch size.

    Give it one pilot run with a small batch size, one with a large one, and one that switches. Each
    is an export of W&B or TensorBoard, a trainer_state.json, or an output folder of thalweg
    finetune.

    \b
    Example:
      thalweg plan switch small.csv large.csv both.csv --total-samples 4000000 \\
          --pilot-batch 256 --pilot-batch 2048 --pilot-batch 256,2048@512 --out plan.csv
    """  # noqa: D301 (click keeps the lines after a backspace character as they are)
    from thalweg.batching.internal import NEAR, Shape, Targets, advise_switch, read_pilots

    with running(resumes=False):
        shape, sizes = Shape(schedule, warmup, decay, final_factor), _parse_sizes(batch_sizes)
        reading = {"step_column": step_column, "encoding": encoding, "decimal": decimal}
        pilots = read_pilots(curves, pilot_batch or [], column or [], **reading)
        found = advise_switch(
            pilots,
            shape,
            Targets(out, plot, force=force, inputs=pilots.files),
            total_samples=total_samples,
            batch_sizes=sizes,
            max_steps=max_steps,
            skip=skip,
        )
    if as_json:
        print_json(found)
    else:
        _print_switch(found, NEAR)


def _parse_sizes(text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(size) for size in text.split(",")]
    except ValueError:
        raise InputError(f"--batch-sizes must be like 256,2048, got {text!r}.") from None


def _print_plan(found: dict[str, Any], fields: dict[str, str]) -> None:
    files = {"Plan": found["out"] or "not written; --out FILE writes it", "Picture": found["plot"]}
    print_fields({"Schedule": found["schedule"]} | fields | files)
    stages, total = found["stages"], found["total_samples"]
    remarks = []
    # A single short step at either end exists only to make the total number of samples exact.
    if len(stages) > 1 and sum(stages[-1]) == total:
        *stages, (_, size) = stages
        remarks.append(f"the last step takes {size:,}")
    if len(stages) > 1 and stages[1][0] == stages[0][1] < stages[1][1]:
        (_, size), *stages = stages
        remarks.append(f"the first step takes {size:,}")
    places = {round(i * (len(stages) - 1) / (_MOST_STAGES - 1)) for i in range(_MOST_STAGES)}
    rows = [
        (f"{stages[at][0]:,}", f"{stages[at][0] / total:.1%}", f"{stages[at][1]:,}")
        for at in sorted(places)
    ]
    remarks += [f"{len(rows)} of {len(stages):,} stages"] if len(rows) < len(stages) else []
    some = f"\n({'; '.join(remarks[::-1])})" if remarks else ""
    OUT.print(safe(f"\n{columns([('after samples', 'of the data', 'batch'), *rows])}{some}"))


def _print_switch(found: dict[str, Any], near: float) -> None:
    fields = {"Steps": f"{found['steps']:,}"}
    if found["peak_lr"] is not None:
        fields["Learning rate"] = f"{found['peak_lr']:g}, the pilots' highest; use it as the peak"
    if (switch := found["switch"]) is not None:
        low, high = switch["span"]
        at = f"at {switch['share']:.1%} of the data"
        when = {0: "from the start", 1: "never"}.get(round(switch["share"], 9), at)
        fields["Switch"] = (
            f"to {switch['to']:,} {when}; "
            f"from {low:.1%} to {high:.1%} the loss is within {near} of the best"
        )
    _print_plan(found, fields)
    rows = [("batch", "steps", "predicted loss", "")]
    rows.append(("this plan", f"{found['steps']:,}", f"{found['loss']:.4f}", ""))
    for one in found["constant"]:
        over = "" if one["within_max_steps"] else "over --max-steps"
        rows.append(
            (f"always {one['batch_size']:,}", f"{one['steps']:,}", f"{one['loss']:.4f}", over)
        )
    errors = [("pilot", "mean error", "when left out of the fit")]
    for one in found["pilots"]:
        alone = (
            "too few others" if one["left_out_error"] is None else f"{one['left_out_error']:.4f}"
        )
        errors.append((one["name"], f"{one['error']:.4f}", alone))
    advice = "Trust a predicted gain only as far as it exceeds the errors when left out."
    OUT.print(safe(f"\n{columns(rows)}\n\n{columns(errors)}\n{advice}"))
