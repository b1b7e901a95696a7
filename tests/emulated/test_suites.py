"""The main job and the contract suites on the emulated device."""

import functools
import os
import signal
import unittest.mock

import pytest
import torch

from tests import emulated, tiny
from tests.emulated import device
from tests.finetune.test_preference import PAIRS
from thalweg.finetune import finetune
from thalweg.finetune._config import OPTIMIZERS
from thalweg.finetune._planner import _placement
from thalweg.finetune._train import _evaluation, _rate_boost
from thalweg.optim import AdamAR
from thalweg.probes import CollapseProbe

# make test takes the stricter device and a part of the contracts; make test-device takes all.
ALL = bool(os.environ.get("THALWEG_TEST_ALL"))
DEVICES = {"like MPS": True} | ({"like CUDA": False} if ALL else {})
each_device = pytest.mark.parametrize("apple", DEVICES.values(), ids=DEVICES)
QUICK = {"max_steps": 3, "samples": 0, "eval_rows": 2, "batch_size": 4, "lr": 1e-3}


def main_job(folder):
    for kind in ("Lines", "Bars", "Intervals"):
        unittest.mock.patch(f"thalweg._report.{kind}.image", lambda plot: "").start()
    # Scoring all of the general text would take most of the time.
    general = _evaluation.general_rows
    _evaluation.general_rows = lambda info: [general(info)[0][:16]]
    rows = tiny.write_rows(folder / "rows.jsonl", tiny.sums(20))
    pairs = tiny.write_rows(folder / "pairs.jsonl", PAIRS)
    models = {
        t: tiny.save(folder / t, dtype=t, layers=1) for t in ("float32", "bfloat16", "float16")
    }

    def run(name, dtype, data, **options):
        record = finetune(models[dtype], data, out=folder / name, **QUICK | options)
        assert not record["skipped_steps"], name
        return record

    cases = [(name, "float32", rows, {"optimizer": name}) for name in OPTIMIZERS]
    for name, dtype, data, options in [*cases, ("pairs", "float32", pairs, {})]:
        record = run(name, dtype, data, **options)
        wanted = run(f"{name} on cpu", dtype, data, **options, device="cpu")
        assert record["settings"]["device"] == "emu:0"
        gain = wanted["eval_loss_before"] - wanted["eval_loss_after"]
        assert abs(record["eval_loss_after"] - wanted["eval_loss_after"]) < 0.05 * abs(gain), name
    half = run("half", "float16", rows)
    assert half["eval_loss_after"] < half["eval_loss_before"]

    def stop(step):
        if step["step"] == 2:
            signal.raise_signal(signal.SIGINT)

    # The emulated device does not say how much memory it has.
    long = functools.partial(run, dtype="bfloat16", data=rows, memory="4GB")
    assert not long("short")["residuals"]
    _placement._LONG_RUN = 3
    with pytest.raises(KeyboardInterrupt):
        long("resumed", on_step=stop)
    resumed = long("resumed")
    assert resumed["resumed_from"] == 2 and resumed["residuals"]
    _rate_boost._LEAST_STEPS = 7
    assert long("boosted", lr=None, max_steps=7)["lr_boost"] > 1
    waits = []
    with device.watch() as seen:
        long("unbroken", on_step=lambda _: waits.append(seen.waits.copy()))
    assert not tiny.moved(*(tiny.saved_weights(folder / n) for n in ("resumed", "unbroken")))
    return waits[1] - waits[0]


@each_device
def test_the_main_job_trains_as_on_a_cpu_and_resumes_exactly(tmp_path, apple):
    waits = emulated.call(main_job, tmp_path, apple=apple)
    assert waits.total() == 1, waits


def probe_and_table(place):
    generator = torch.Generator().manual_seed(0)
    features, labels = torch.randn(60, 4, generator=generator), torch.arange(60)[:, None] % 3
    probe = CollapseProbe([3])
    probe.update((features + labels).to(place), labels.to(place))
    table = torch.nn.Embedding.from_pretrained(features, freeze=False).to(place)
    optimizer = AdamAR(table.parameters(), lr=0.1, alpha=0.25).attach(table)
    for row in (0, 1, 0):
        optimizer.zero_grad()
        table(torch.tensor([row], device=place)).sum().backward()
        optimizer.step()
    return probe.compute()["task0/nc1"], table.state_dict()["weight"]


def test_the_probe_and_the_table_need_no_float64():
    nc1, weights = emulated.call(probe_and_table, "emu", apple=True)
    wanted = probe_and_table("cpu")
    assert nc1 == pytest.approx(wanted[0], rel=1e-4)
    torch.testing.assert_close(weights, wanted[1])


@each_device
def test_the_contracts(apple):
    # The first of the types is float64, and the third bfloat16.
    chosen = ["not processes", *["not dtype0 and not accumulated"] * apple]
    chosen += [] if ALL else ["(save_load and dtype2 or frozen or spacing or seed_decides_an)"]
    files = (f"tests/contracts/test_{name}.py" for name in ("optimizers", "distributed"))
    emulated.run_tests(*files, "-k", " and ".join(chosen), apple=apple)
