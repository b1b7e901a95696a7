"""The limits on a policy, and the command that starts one under them."""

import inspect
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from thalweg._checks import check_choice, check_integer, check_number
from thalweg.errors import InputError
from thalweg.policy import _child

_SYSTEM = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")
_ONE_THREAD = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The resource limits and isolation of a policy's process.

    Attributes:
        seconds: The policy's own time in one evaluation, over all seeds. The environments' time
            and the start of the process are not counted.
        memory_mb: The address space of its process, of which Python and numpy take about 100.
        isolation: ``"sandbox"`` runs it inside bubblewrap, with no network and none of your files.
            ``"process"`` guards against accidents only: the policy can read your files, key files
            too, write to them, and use the network. Neither caps the number of processes for root.

    Raises:
        ValueError: If one of them is out of range.
    """

    seconds: float = 30.0
    memory_mb: int = 1024
    isolation: str = "sandbox"

    def __post_init__(self) -> None:
        check_number("seconds", self.seconds, positive=True)
        check_integer("memory_mb", self.memory_mb, least=200)
        check_choice("isolation", self.isolation, ("sandbox", "process"))


def check_limits(limits: Limits | None) -> Limits:
    """Return the limits, or the default ones for None."""
    if limits is not None and not isinstance(limits, Limits):
        raise InputError(f"limits must be a Limits object, got {limits!r}.")
    return limits or Limits()


def cannot_start(limits: Limits, cause: str) -> InputError:
    """Return the error for a process that did not come up, with the user's choices."""
    if limits.isolation == "process":
        return InputError(f"The policy's process cannot start: {cause}.")
    return InputError(
        f"The sandbox cannot start: {cause}. It needs Linux, bubblewrap (apt install bubblewrap) "
        "and user namespaces, which Ubuntu 24.04 grants only to programs with an AppArmor profile, "
        "and most containers refuse. Either provide those, or pass --isolation process "
        '(Limits(isolation="process")), which guards against accidents only: the program can then '
        "read your files and keys, and use the network."
    )


def environment() -> dict[str, str]:
    """Return the child's variables. Of the caller's, only the search path for libraries is kept."""
    kept = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
    return kept | dict.fromkeys(_ONE_THREAD, "1") | {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1"}


def command(limits: Limits, null: int) -> list[str]:
    """Return the command line of a child that sends its prints to the descriptor ``null``."""
    if os.name != "posix":
        raise InputError("Running a policy needs Linux or macOS. On Windows, use WSL.")
    # The interpreter itself and not a virtual environment's, which may lie in a project's folder.
    python = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
    numpy = Path(np.__file__).resolve().parent
    child = [python, "-S", "-P", "-B", "-c", inspect.getsource(_child)]
    child += [str(null), str(limits.memory_mb), numpy.parent]
    if limits.isolation == "process":
        return list(map(str, child))
    if sys.platform != "linux" or (bwrap := shutil.which("bwrap")) is None:
        raise cannot_start(limits, "bwrap is not on the PATH")
    prefixes = {Path(prefix).resolve() for prefix in (sys.base_prefix, sys.base_exec_prefix)}
    libraries = sorted({prefix / name for prefix in prefixes for name in ("lib", sys.platlibdir)})
    words = [bwrap, "--unshare-all", "--cap-drop", "ALL", "--new-session", "--die-with-parent"]
    for path in (*_SYSTEM, *libraries, python, numpy, numpy.with_name("numpy.libs")):
        words += ["--ro-bind-try", str(path), str(path)]
    # The root lies in memory, so files written there would get round the limit on memory.
    return [*words, "--remount-ro", "/", "--chdir", "/", *map(str, child)]
