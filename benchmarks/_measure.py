"""What the benchmarks share: running the command, timing, and saving the results."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

from figures import ratio, spread, table  # noqa: F401 (the scripts take them from here)
from figures._saved import RESULTS

from thalweg.verify._machine import hardware, versions

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIB = 2**20
Rows = list[dict[str, Any]]


def data_file(name: str) -> Path:
    """Return a file of the real data sets."""
    path = Path(os.environ.get("THALWEG_DATA", "")) / name
    if not path.exists():
        sys.exit(f"Set THALWEG_DATA to a folder that holds {name}.")
    return path


def run_python(*arguments: object) -> tuple[str, float, int]:
    """Return a new process's output, seconds and peak resident bytes.

    A child starts with its parent's peak, so the caller must not have imported torch.
    """
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        started = time.perf_counter()
        child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=out, stderr=err)
        _, child.returncode, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - started
        out.seek(0)
        err.seek(0)
        if child.returncode:
            sys.exit(err.read())
        return out.read(), seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def run_finetune(*arguments: object, processes: int = 1) -> dict[str, Any]:
    """Run the command into a scratch folder; return its JSON, with the process's own figures."""
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
    with tempfile.TemporaryDirectory() as out:
        command = ["-m", "thalweg", "finetune", *arguments, "--out", out, "--json"]
        text, seconds, peak = run_python(*launcher * (processes > 1), *command)
    return json.loads(text) | {"wall_seconds": seconds, "resident_bytes": peak}


def in_turn(
    jobs: dict[Any, Callable[[], object]],
    repeats: int,
    *,
    warm_up: bool = True,
    results: dict[Any, Any] | None = None,
) -> dict[Any, list[float]]:
    """Return each job's seconds in every turn. They take turns at going first.

    ``warm_up`` adds a first turn that does not count. ``results`` gets what each job last returned.
    """
    seconds: dict[Any, list[float]] = {name: [] for name in jobs}
    for turn in range(repeats + warm_up):
        for name in list(jobs)[:: (-1) ** turn]:
            started = time.perf_counter()
            result = jobs[name]()
            seconds[name].append(time.perf_counter() - started)
            if results is not None:
                results[name] = result
            del result  # or the next job would pay for freeing it
    return {name: taken[warm_up:] for name, taken in seconds.items()}


def bracket(loss_at: Callable[[float], float], first: float) -> dict[float, float]:
    """Halve or double a learning rate until the best lies between two worse ones."""
    losses: dict[float, float] = {}
    lr: float | None = first
    while lr is not None:
        losses[lr] = loss_at(lr)
        print(f"lr {lr:g}: {losses[lr]:.4f}", flush=True)
        best = min(losses, key=losses.__getitem__)
        lr = next((other for other in (best / 2, best * 2) if other not in losses), None)
    return dict(sorted(losses.items()))


def scaled(values: list[float], factor: float) -> list[float]:
    """Return repeats in another unit."""
    return [factor * value for value in values]


def traced_peak(job: Callable[[], object]) -> int:
    """Return the peak of Python's and NumPy's allocations; torch's own come on top."""
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def write(name: str, contents: dict[str, Any]) -> None:
    """Write ``results/NAME.json``, to seven digits and with each list of numbers on one line."""
    rounded = json.loads(json.dumps(contents), parse_float=lambda text: float(f"{float(text):.7g}"))
    text = json.dumps(rounded, indent=1, ensure_ascii=False)
    text = re.sub(r'\[\n[^"{}]*\]', lambda found: "".join(found[0].split()), text)
    path = RESULTS / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text + "\n", encoding="utf-8")


def save(name: str, results: dict[str, Any], packages: tuple[str, ...] = ()) -> None:
    """Write the results with the hardware and the versions that they were measured on."""
    write(name, {"hardware": hardware(), "versions": versions(*packages)} | results)


def print_table(rows: Rows) -> None:
    """Print rows as a Markdown table."""
    print(table(rows), flush=True)


def run_parts(
    name: str, parts: dict[str, Callable[[], Rows]], packages: tuple[str, ...] = ()
) -> None:
    """Run the parts named on the command line, or all, and save each to ``results/NAME/PART.json``.

    A part returns its ``rows``: a cell is text, a number, or a list of one number a repeat. Parts
    run in the order given here, so one may rely on those before it.
    """
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"No part is named {unknown.pop()}. The parts are {', '.join(parts)}.")
    for part in (part for part in parts if part in (sys.argv[1:] or parts)):
        rows = parts[part]()
        save(f"{name}/{part}", {"rows": rows}, packages)
        print(f"\n{part}\n")
        print_table(rows)
