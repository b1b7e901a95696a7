"""Output for all commands: stdout and stderr, escaped text, and exit codes."""

import contextlib
import errno
import json
import logging
import os
import signal
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import typer
from rich.console import Console
from rich.text import Text

from thalweg._plaintext import printable
from thalweg.errors import InputError, MissingExtraError, ThalwegError

OUT = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
ERR = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
_LEADER_GRACE = 5.0
_PATH_FAULTS = {
    getattr(errno, name)
    for name in ("EACCES", "EEXIST", "EISDIR", "ELOOP", "ENAMETOOLONG", "ENOENT", "ENOTDIR")
}


def safe(text: str, style: str = "") -> Text:
    """Return the text with control characters escaped, so that a terminal only displays it."""
    shown = printable(text).encode(OUT.encoding, "backslashreplace")
    return Text(shown.decode(OUT.encoding), style)


def print_fields(fields: Mapping[str, str | None]) -> None:
    """Print each name and its value on one line, and skip values of None."""
    for name, value in fields.items():
        if value is not None:
            OUT.print(Text.assemble((f"{name:<15}", "bold"), safe(value)))


def print_json(result: Mapping[str, Any]) -> None:
    """Print one object that any JSON parser reads: a number that is not finite becomes null."""
    strict = json.loads(json.dumps(result), parse_constant=lambda _: None)
    print(json.dumps(strict, indent=2))


def is_main_process() -> bool:
    """Return whether this is the only process, or rank 0 under ``torchrun``."""
    return os.environ.get("RANK", "0") == "0"


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warns = record.levelno >= logging.WARNING
        ERR.print(safe(record.getMessage(), "yellow" if warns else ""))


@contextlib.contextmanager
def running(*, resumes: bool = True) -> Iterator[None]:
    """Show our log on stderr, and turn our errors into one message and an exit code."""
    # thalweg logs the notices that matter, and draws the only progress bar.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if not ERR.is_terminal:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    log, handler = logging.getLogger("thalweg"), _Handler()
    log.setLevel(logging.INFO if is_main_process() else logging.ERROR)
    log.propagate = False
    log.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)
            yield
    except ThalwegError as error:
        _say(f"Error: {error}", "red")
        raise typer.Exit(2 if isinstance(error, InputError | MissingExtraError) else 1) from None
    except (OSError, RuntimeError) as error:
        if (fault := _path_fault(error)) is None:
            raise
        _say(f"Error: {fault[0]}", "red")
        raise typer.Exit(fault[1]) from None
    except KeyboardInterrupt as stop:
        hint = " The same command resumes from the last checkpoint." if resumes else ""
        _say(str(stop) or f"Interrupted.{hint}", "yellow")
        raise typer.Exit(128 + getattr(stop, "signal", signal.SIGINT)) from None
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)
        log.propagate = True


def _path_fault(error: BaseException) -> tuple[str, int] | None:
    """Return a message and an exit code for what the operating system refused."""
    # pathlib reports two faults of a path as a RuntimeError.
    if str(error).startswith("Could not determine home directory"):
        return "a path starts with ~ and names no user. Write it in full, or as ./~name.", 2
    if str(error).startswith("Symlink loop from"):
        return f"{error}. Fix the link, or give another path.", 2
    if not isinstance(error, OSError):
        return None
    if error.filename is None or error.errno not in _PATH_FAULTS:
        return str(error), 1
    return f"{error.filename}: cannot be used ({error.strerror}). Check the path.", 2


def _say(message: str, style: str) -> None:
    if not is_main_process():
        # Rank 0 usually has the same message, and torchrun ends this process when rank 0 exits.
        time.sleep(_LEADER_GRACE)
    ERR.print(safe(message, style))
