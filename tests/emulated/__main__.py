"""The other side of ``emulated.call``."""

import ctypes
import os
import pickle
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from tests.emulated import device, kernels

guard, job, outcome, *flags = sys.argv[1:]
ctypes.CDLL(guard)
device.install(apple="--apple" in flags)
if "--kernels" in flags:
    kernels.install()
os.environ["THALWEG_TEST_DEVICE"] = "emu"
if several := "RANK" in os.environ:
    dist.init_process_group("gloo")
    # All ranks share the one device.
    os.environ["LOCAL_RANK"] = "0"

function, arguments, options = pickle.loads(Path(job).read_bytes())
result = error = None
try:
    result = tree_map_only(
        torch.Tensor, lambda t: t.detach().cpu(), function(*arguments, **options)
    )
except (Exception, KeyboardInterrupt) as raised:
    if several:
        raise
    error = raised
    error.add_note(traceback.format_exc())
if os.environ.get("RANK", "0") == "0":
    Path(outcome).write_bytes(pickle.dumps((result, error)))
if several:
    dist.barrier()
    dist.destroy_process_group()
