"""WildDataset beside the plain loop of diffusers: the time of a run, and what a UNet copies.

The part ``copies`` takes 40 minutes on one core. It goes on from its checkpoints in
build/wild_diffusion, so delete those to measure afresh. It needs Fashion-MNIST, and also draws
docs/methods/wild-diffusion.png.
"""

import functools

import torch
from _conditional import conditional
from _copying import copies
from _measure import Rows, in_turn, run_parts
from _unet import Training
from diffusers import DDPMScheduler
from sklearn.datasets import load_digits

from thalweg.diffusion import WildDataset

# The shortest run in which the default warm-up and interval have their lasting proportions.
EPOCHS, IMAGES, REPEATS = 25, 100, 11


def time() -> Rows:
    """Time whole runs of a two-level UNet, with making the data set and its refresh."""
    images = torch.tensor(load_digits().images[:IMAGES, None] / 8 - 1).float()

    def train(*, twins: bool) -> None:
        run = Training(8, (16, 32), DDPMScheduler())
        options = {"model": run.unet, "epochs": EPOCHS, "radius": 0.2}
        run.run(WildDataset(images, run.loss_fn, **options) if twins else images, EPOCHS)

    jobs = {name: functools.partial(train, twins=name == "WILD") for name in ("plain", "WILD")}
    sizes = {"images": IMAGES, "epochs": EPOCHS}
    return [{"training": name, "seconds": s} | sizes for name, s in in_turn(jobs, REPEATS).items()]


if __name__ == "__main__":
    torch.set_num_threads(1)
    run_parts(
        "wild_diffusion",
        {"time": time, "conditional": conditional, "copies": copies},
        ("diffusers",),
    )
