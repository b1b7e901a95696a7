"""CollapseProbe beside a plain two-pass baseline of our own, and collapse on Fashion-MNIST.

The usual code for these measures is on no package index. The baseline does what such code does:
for each task, one pass for the class means and one for the covariance within classes, in float32.
It is given cached features, though in use its second pass would run the backbone again.
"""

import functools
import sys

import torch
from _measure import Rows, in_turn, run_parts, scaled
from torch import Tensor

from thalweg.probes import CollapseProbe
from thalweg.verify._overlaid import MEASURES, SETTINGS, Overlaid
from thalweg.verify._vision import load_images

SAMPLES, WIDTH, BATCH, REPEATS = 20_480, 512, 512, 7
TASKS = ([10, 10], [2] * 8, [100, 20, 5])
EPOCHS, PER_PAIR, SEEDS = 100, 30, 3


def two_passes(x: Tensor, y: Tensor, classes: list[int]) -> list[float]:
    """Return each task's nc1. The other measures would only add to the baseline's time."""
    found = []
    for labels, count in zip(y.T, classes, strict=True):
        batches = list(zip(x.split(BATCH), labels.split(BATCH), strict=True))
        sums, within = torch.zeros(count, WIDTH), torch.zeros(WIDTH, WIDTH)
        for rows, own in batches:
            sums.index_add_(0, own, rows)
        means = sums / labels.bincount()[:, None]
        for rows, own in batches:
            centred = rows - means[own]
            within.addmm_(centred.T, centred)
        means = means - means.mean(0)
        inverse = torch.linalg.pinv(means.T @ means / count, hermitian=True)
        found.append(float((within * inverse).sum()) / len(x) / count)
    return found


def one_pass(x: Tensor, y: Tensor, classes: list[int], heads: list[Tensor]) -> list[float]:
    """Return each task's nc1, after computing every measure."""
    probe = CollapseProbe(classes)
    for batch in zip(x.split(BATCH), y.split(BATCH), strict=True):
        probe.update(*batch)
    found = probe.compute(heads, chance=False)
    return [found[f"task{task}/nc1"] for task in range(len(classes))]


def speed() -> Rows:
    """Both on one thread, on features that are a noisy sum of rows of the heads."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rows = []
    for classes in TASKS:
        y = torch.stack([torch.randint(count, (SAMPLES,)) for count in classes], dim=1)
        heads = [torch.randn(count, WIDTH) for count in classes]
        x = torch.randn(SAMPLES, WIDTH) + sum(h[y[:, task]] for task, h in enumerate(heads))
        jobs = {"ours": functools.partial(one_pass, x, y, classes, heads)}
        jobs["two passes"] = functools.partial(two_passes, x, y, classes)
        gap = max(abs(a / b - 1) for a, b in zip(*(job() for job in jobs.values()), strict=True))
        taken = {k: scaled(v, 1000) for k, v in in_turn(jobs, REPEATS).items()}
        rows.append({"classes": str(classes), "gap": gap} | taken)
    return rows


def fashion() -> Rows:
    """Two garments on a 36 by 36 canvas, under each setting of ``thalweg verify``. Not timed."""
    images, labels, source = load_images(30_000)
    if source != "Fashion-MNIST":
        sys.exit("Install Debian's dataset-fashion-mnist, or put fashion-mnist/ in THALWEG_DATA.")
    task, rows = Overlaid(images, labels, offset=8, per_pair=PER_PAIR, hidden=128), []
    for seed in range(SEEDS):
        for name, setting in SETTINGS.items():
            run = task.run(setting, EPOCHS, seed)
            row = {"run": name, "seed": seed, "epochs": EPOCHS, "samples": 100 * PER_PAIR}
            stages = {"first": run["train"][0], "last": run["train"][-1], "test": run["test"]}
            for stage, found in stages.items():
                row[stage] = {
                    k: found[k] for k in (*MEASURES, "accuracy", "agreement") if k in found
                }
            rows.append(row | {key: run.get(key) for key in ("cosine", "expected")})
    return rows


if __name__ == "__main__":
    run_parts("neural_collapse", {"speed": speed, "fashion": fashion}, ())
