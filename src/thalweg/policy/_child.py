"""The program that runs policies. It is started as text, and imports nothing of thalweg.

Each message is four bytes of length and a body. The parent sends pickles of (new programs or None,
slots, observations), and gets JSON of [actions, faults], since it cannot trust this process.
"""

import errno
import gc
import json
import os
import pickle
import sys
import types
from typing import Any

OUT_OF_MEMORY = 112
_FILE = "policy.py"
_SET_PARENT_DEATH_SIGNAL, _KILL = 1, 9


def _confine(megabytes: int) -> list[str]:
    """Set the limits, and return the names of those that this system refuses."""
    import resource

    refused = []
    limits = {"AS": megabytes << 20, "NPROC": 0, "FSIZE": 1 << 20, "NOFILE": 64, "CORE": 0}
    for name, wanted in limits.items():
        kind = getattr(resource, f"RLIMIT_{name}")
        hard = resource.getrlimit(kind)[1]
        value = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        try:
            resource.setrlimit(kind, (value, value))
        except (OSError, ValueError, OverflowError):
            refused.append(name)
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, _KILL)
    return refused


def _explain(error: BaseException) -> str:
    line, trace = "", error.__traceback__
    while trace is not None:
        if trace.tb_frame.f_code.co_filename == _FILE:
            line = f" (line {trace.tb_lineno})"
        trace = trace.tb_next
    return f"{type(error).__name__}: {str(error)[:400]}{line}"


class _Episodes:
    """The programs' namespaces and memories, one of each for an episode."""

    def __init__(self, sources: list[str]) -> None:
        self.sources = sources
        self.compiled: dict[str, types.CodeType] = {}
        self.started: dict[int, tuple[Any, dict[Any, Any]]] = {}
        if any("random" in source for source in sources):
            import random

            import numpy as np

            random.seed(0)
            np.random.seed(0)

    def start(self, slot: int) -> tuple[Any, dict[Any, Any]]:
        source = self.sources[slot]
        if source not in self.compiled:
            self.compiled[source] = compile(source, _FILE, "exec", dont_inherit=True)
        # A real module, because dataclasses and enums look theirs up.
        module = sys.modules["policy"] = types.ModuleType("policy")
        exec(self.compiled[source], vars(module))
        if not callable(act := getattr(module, "act", None)):
            raise NameError("the program defines no function act(obs, memory)")
        self.started[slot] = act, {}
        return self.started[slot]

    def answer(self, slots: list[int], observations: Any) -> list[Any]:
        actions, faults, started = [], [], self.started
        for slot, observation in zip(slots, observations, strict=True):
            try:
                act, memory = started.get(slot) or self.start(slot)
                actions.append(act(observation, memory))
            except BaseException as error:
                if isinstance(error, MemoryError) or getattr(error, "errno", 0) == errno.ENOMEM:
                    os._exit(OUT_OF_MEMORY)
                faults.append([len(actions), _explain(error)])
                actions.append(None)
        return [actions, faults]


_encode = json.JSONEncoder(default=lambda value: value.tolist(), separators=(",", ":")).encode


def _encodable(action: Any) -> Any:
    try:
        _encode(action)
    except Exception:
        # No space has a member of this form, so the parent refuses it.
        return {"type": type(action).__name__}
    return action


def _serve(null: int, megabytes: int, packages: str) -> None:
    sys.path.append(packages)
    # Imports take most of a child's time, and leave nothing for the garbage collector.
    gc.disable()
    import numpy  # noqa: F401

    gc.freeze()
    gc.enable()
    # So that a program which works here needs no other package elsewhere.
    sys.path.remove(packages)
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    reply: list[Any] = _confine(megabytes)
    for stream in range(3):
        os.dup2(null, stream)
    episodes = _Episodes([])
    while True:
        try:
            body = _encode(reply).encode()
        except Exception:
            body = _encode([list(map(_encodable, reply[0])), reply[1]]).encode()
        replies.write(len(body).to_bytes(4, "little") + body)
        replies.flush()
        if not (head := requests.read(4)):
            return
        sources, slots, observations = pickle.loads(requests.read(int.from_bytes(head, "little")))
        if sources is not None:
            episodes = _Episodes(sources)
        reply = episodes.answer(slots, observations)


if __name__ == "__main__":
    try:
        _serve(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
    except MemoryError:
        os._exit(OUT_OF_MEMORY)
    # Without waiting for threads that a policy started.
    os._exit(0)
