"""Show a run's progress: a bar on a terminal, and a periodic line in a log."""

import contextlib
import datetime
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from thalweg.cli._terminal import ERR

_LOG_SECONDS = 30.0
_WINDOW = 20


@contextlib.contextmanager
def progress_display(
    describe: Callable[[deque[dict[str, Any]]], str],
) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yield a callback for each step. ``describe`` turns the latest steps into the bar's text."""
    recent: deque[dict[str, Any]] = deque(maxlen=_WINDOW)
    columns = (BarColumn(None), TaskProgressColumn(), TextColumn("{task.description}"))
    bar = Progress(*columns, console=ERR, auto_refresh=False, redirect_stdout=False)
    task, shown = bar.add_task("", total=1.0), -_LOG_SECONDS

    def show(step: dict[str, Any]) -> None:
        nonlocal shown
        recent.append(step)
        wait = 0.1 if ERR.is_terminal else _LOG_SECONDS
        if step["done"] < 1 and time.monotonic() - shown < wait:
            return
        shown = time.monotonic()
        if not ERR.is_terminal:
            ERR.print(f"{step['done']:4.0%}  {describe(recent)}")
            return
        bar.start()
        bar.update(task, completed=step["done"], description=describe(recent), refresh=True)
        if step["done"] >= 1:
            bar.stop()

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()


def describe_training(recent: deque[dict[str, Any]]) -> str:
    """Return the step, the loss, the throughput, the peak memory and the time left."""
    first, last = recent[0], recent[-1]
    losses = [step["loss"] for step in recent if step["loss"] is not None]
    seconds = sum(step["seconds"] for step in recent)
    parts = [
        f"step {last['step']}",
        f"smoothed loss {sum(losses) / len(losses):.3f}" if losses else "loss not finite",
        f"{sum(step['tokens'] for step in recent) / max(seconds, 1e-9):,.0f} tokens/s",
        f"{last['peak_memory_bytes'] / 2**20:,.0f} MiB",
    ]
    if (gained := last["done"] - first["done"]) > 0:
        left = (1 - last["done"]) * (seconds - first["seconds"]) / gained
        parts.append(f"{datetime.timedelta(seconds=round(left))} left")
    return "  ".join(parts)
