"""The parent's side of a policy's process: exchanging messages under a deadline, and killing it."""

import contextlib
import json
import os
import pickle
import select
import signal
import subprocess
import time
import warnings
from typing import IO, Any, cast

import psutil

from thalweg.policy._child import OUT_OF_MEMORY
from thalweg.policy._sandbox import Limits, cannot_start, command, environment

_START_SECONDS, _END_SECONDS = 120.0, 10.0
_SLICE = 0.5
_LONGEST_REPLY = 64 << 20
_GARBLED = "the program wrote into the pipe that carries its actions"


class LostError(Exception):
    """The policy's process is unusable. ``status`` is "timeout", "memory" or "error"."""

    def __init__(self, status: str, message: str) -> None:
        super().__init__(message)
        self.status = status


class Worker:
    """Starts a child process without waiting. The child dies with this thread, so close it here.

    Attributes:
        left: The seconds of the time limit that remain.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits, self.left = limits, limits.seconds
        self._ready = False
        self._descendants: list[psutil.Process] = []
        with open(os.devnull, "r+b") as null:  # noqa: PTH123
            pipe = subprocess.PIPE
            try:
                self._process = subprocess.Popen(
                    command(limits, null.fileno()), bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe,
                    cwd="/", env=environment(), pass_fds=[null.fileno()], start_new_session=True,
                )  # fmt: skip
            except OSError as error:
                raise cannot_start(limits, str(error)) from error
        process = self._process
        self._pipes = cast(list[IO[bytes]], [process.stdin, process.stdout, process.stderr])
        self._to, self._from, self._stderr = (pipe.fileno() for pipe in self._pipes)
        for descriptor in (self._to, self._stderr):
            os.set_blocking(descriptor, False)
        self._writable, self._readable = select.poll(), select.poll()
        self._writable.register(self._to, select.POLLOUT)
        self._readable.register(self._from, select.POLLIN)

    def await_start(self) -> None:
        """Return once the child is confined and listening.

        Raises:
            ValueError: If it cannot start.
        """
        if self._ready:
            return
        left, self.left = self.left, _START_SECONDS
        try:
            refused = self._receive()
        except LostError as lost:
            said = b""
            with contextlib.suppress(OSError):
                said = os.read(self._stderr, 1 << 16)
            last = said.decode(errors="replace").strip().rpartition("\n")[2]
            raise cannot_start(self.limits, (last or str(lost)).rstrip(".")) from None
        if refused:
            names = ", ".join(f"RLIMIT_{name}" for name in refused)
            message = f"This system refuses {names}, so policies run without those limits."
            warnings.warn(message, stacklevel=1)
        self.left, self._ready = left, True
        self._find_descendants()

    def exchange(
        self, sources: list[str] | None, slots: list[int], observations: Any
    ) -> tuple[list[Any], dict[int, str]]:
        """Return an action for each slot, and the errors by position in ``slots``.

        Raises:
            LostError: If the child runs out of time or memory, dies, or sends a malformed reply.
        """
        self.await_start()
        body = pickle.dumps((sources, slots, observations), pickle.HIGHEST_PROTOCOL)
        self._send(len(body).to_bytes(4, "little") + body)
        match self._receive():
            case [list(actions), list(faults)] if len(actions) == len(slots):
                with contextlib.suppress(TypeError, ValueError, IndexError):
                    return actions, {range(len(slots))[at]: str(text)[:500] for at, text in faults}
        raise LostError("error", _GARBLED)

    def close(self) -> None:
        """Kill the child and all that it started, and return once they are gone."""
        process = self._process
        try:
            self._find_descendants()
            for member in self._descendants:
                with contextlib.suppress(psutil.Error):
                    member.kill()
            if self._descendants and self.limits.isolation == "sandbox":
                # If bwrap were killed before it collects its child, that would stay a zombie.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_END_SECONDS)
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            for pipe in self._pipes:
                pipe.close()
        deadline = time.monotonic() + _END_SECONDS
        while any(map(_alive, self._descendants)) and time.monotonic() < deadline:
            time.sleep(0.001)

    def _find_descendants(self) -> None:
        # The sandbox has a session of its own, which a signal to our group does not reach.
        if self._process.returncode is None:
            with contextlib.suppress(psutil.Error):
                self._descendants += psutil.Process(self._process.pid).children(recursive=True)

    def _wait(self, poller: "select.poll") -> None:
        while self.left > 0:
            started = time.monotonic()
            ready = poller.poll(1000 * min(self.left, _SLICE))
            # A longer gap means that we were suspended, which is not the policy's doing.
            self.left -= min(time.monotonic() - started, 2 * _SLICE)
            if ready:
                return
        raise LostError("timeout", f"the program used up its {self.limits.seconds:g} seconds")

    def _send(self, message: bytes) -> None:
        rest = memoryview(message)
        while rest:
            try:
                rest = rest[os.write(self._to, rest) :]
            except BlockingIOError:
                self._wait(self._writable)
            except BrokenPipeError:
                raise self._died() from None

    def _receive(self) -> Any:
        data, size = bytearray(), 0
        while len(data) < 4 + size:
            self._wait(self._readable)
            if not (part := os.read(self._from, 1 << 16)):
                raise self._died()
            data += part
            if (size := int.from_bytes(data[:4], "little")) > _LONGEST_REPLY:
                raise LostError("error", f"{_GARBLED}, or its actions take over 64 MiB")
        try:
            return json.loads(data[4:].decode())
        except (ValueError, RecursionError):
            raise LostError("error", _GARBLED) from None

    def _died(self) -> LostError:
        if self.limits.isolation == "process":
            # Until the dead leader is reaped, its process id still names its process group.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_END_SECONDS)
        if (code := self._process.returncode) == OUT_OF_MEMORY:
            return LostError("memory", f"the program needs over {self.limits.memory_mb} MB")
        return LostError("error", f"the process ended with exit code {code}")


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
