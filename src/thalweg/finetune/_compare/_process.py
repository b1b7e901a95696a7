"""Run one job in a subprocess, so that its peak memory and any crash are isolated.

The job goes in as a line of JSON, and progress and the result come back the same way. This is not
``multiprocessing``, which would import the caller's script a second time.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil

from thalweg import errors
from thalweg.finetune._train._signals import Interrupted

_STOPS = (signal.SIGINT, signal.SIGTERM)
_SIGKILL, _WATCH_SECONDS = 9, 0.5


def run_in_subprocess(job: dict[str, Any], on_progress: Callable[[float], None]) -> dict[str, Any]:
    """Run :func:`thalweg.finetune._compare._trial.work` in a subprocess, and return its result."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    message: dict[str, Any] = {}
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=environment,
            bufsize=0,
        ) as child,
    ):
        try:
            with contextlib.suppress(BrokenPipeError):
                child.stdin.write(json.dumps(job).encode() + b"\n")  # type: ignore[union-attr]
            for line in child.stdout or ():
                if "done" in (message := json.loads(line)):
                    on_progress(message["done"])
            code = child.wait()
        finally:
            child.kill()
        log.seek(0)
        last_words = log.read().decode(errors="replace").strip().rpartition("\n")[2]
    if "result" in message:
        return message["result"]
    if "error" in message:
        raise getattr(errors, message["kind"])(message["error"])
    # A run that was told to stop has not failed, and must not be journalled as if it had.
    if stop := message.get("signal", -code if -code in _STOPS else None):
        raise Interrupted("Stopped. The same command resumes after the last finished run.", stop)
    if code == -_SIGKILL:
        raise errors.TrainingError("Its process was killed, most likely for lack of memory.")
    raise errors.TrainingError(f"Its process ended with code {code}: {last_words}")


def _exit_with_parent(pid: int) -> None:
    """End this process once the parent is gone."""
    # Not by waiting for standard input to close: on Windows, a thread that is blocked on it keeps
    # NumPy from loading.
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_WATCH_SECONDS)
    os._exit(1)


def _serve() -> None:
    # Whatever a library prints must not get among the messages.
    channel = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    job = json.loads(sys.stdin.buffer.readline())
    threading.Thread(target=_exit_with_parent, args=[int(sys.argv[1])], daemon=True).start()
    from thalweg.finetune._compare._trial import work

    def send(**message: Any) -> None:
        print(json.dumps(message), file=channel, flush=True)

    try:
        send(result=work(job, lambda done: send(done=done)))
    except Interrupted as stop:
        send(signal=stop.signal)
    except errors.ThalwegError as error:
        send(error=str(error), kind=type(error).__name__)
    # A clean shutdown of the interpreter would add a second to every run.
    os._exit(0)


if __name__ == "__main__":
    _serve()
