"""Running a function, a finetune or other tests on an emulated device, "emu".

    record = emulated.call(finetune, model, rows, out=out, max_steps=2)

The call runs in a process of its own, in which emu is torch's accelerator and ``tiny.DEVICE``.
There, ``tests.emulated.device`` counts launches, waits and memory. None of it measures a GPU.
"""

import functools
import hashlib
import importlib.util
import os
import pickle
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from tests import processes

HAS_TRITON = importlib.util.find_spec("triton") is not None


@functools.cache
def _guard():
    """Build guard.cpp, once for each version of torch."""
    source, root = Path(__file__).with_name("guard.cpp"), Path(torch.__file__).parent
    digest = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    library = processes.ROOT / ".pytest_cache" / f"guard-{digest}.so"
    if not library.exists():
        if not shutil.which("c++"):
            pytest.skip("the emulated device needs a C++ compiler")
        library.parent.mkdir(exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib"]
        subprocess.run(["c++", source, *flags, "-lc10", "-o", draft], check=True)
        draft.replace(library)
    return library


def call(function, /, *arguments, apple=False, kernels=False, ranks=1, **options):
    """Return the result of a module's function, with its tensors on the CPU, or raise its error.

    ``apple`` adds the limits of MPS. ``kernels`` makes emu take CUDA's fast paths, with Triton's
    interpreter. With several ``ranks`` the default group is gloo's, and the first one's result
    comes back.
    """
    with tempfile.TemporaryDirectory() as folder:
        job, outcome = Path(folder, "job"), Path(folder, "outcome")
        job.write_bytes(pickle.dumps((function, arguments, options)))
        flags = ["--apple"] * apple + ["--kernels"] * kernels
        with pytest.MonkeyPatch.context() as patch:
            # Triton reads this when it is imported, which the server of the forks has done.
            patch.setenv("TRITON_INTERPRET", "1")
            # Triton may lie outside of the environment.
            paths = (processes.ENVIRONMENT["PYTHONPATH"], os.environ.get("PYTHONPATH"))
            patch.setitem(processes.ENVIRONMENT, "PYTHONPATH", os.pathsep.join(filter(None, paths)))
            start = {"ranks": ranks, "cold": kernels and HAS_TRITON}
            done = processes.succeed("-m", __name__, _guard(), job, outcome, *flags, **start)
        print(done.stdout, done.stderr)
        result, error = pickle.loads(outcome.read_bytes())
    if error is not None:
        raise error
    return result


def run_tests(*arguments, **device):
    """Run pytest with these arguments on the device, and fail if it fails."""
    __tracebackhide__ = True
    common = ["-q", "--tb=short", "-p", "no:cacheprovider", "-p", "no:xdist"]
    assert call(pytest.main, [*common, *arguments], **device) == pytest.ExitCode.OK
