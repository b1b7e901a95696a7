"""A UNet trained on a few Fashion-MNIST images until it copies them, with and without twins."""

import sys
from pathlib import Path

import torch
from _measure import Rows
from _unet import Training
from diffusers import DDPMScheduler
from matplotlib.figure import Figure
from torch import Tensor

from thalweg.diffusion import WildDataset, copy_rate, denoising_loss, frechet_distance
from thalweg.verify._denoiser import train_features
from thalweg.verify._vision import load_images

IMAGES, PIXELS, WIDTHS, STRETCH = 200, 16, (16, 32, 64), 100
EPOCHS, WARMUP, RADIUS, HELD_OUT, SAMPLES, SHOWN = 1500, 300, 0.2, 5000, 500, 16
ROOT = Path(__file__).parents[1]
CHECKPOINTS, PICTURE = ROOT / "build/wild_diffusion", ROOT / "docs/methods/wild-diffusion.png"


def fashion(count: int) -> tuple[Tensor, Tensor]:
    """Return the first images, scaled down and from -1 to 1, and their labels."""
    images, labels, name = load_images(count)
    if name != "Fashion-MNIST":
        sys.exit("Install Debian's dataset-fashion-mnist, or put it under THALWEG_DATA.")
    small = torch.nn.functional.interpolate(
        images[:, None], PIXELS, mode="bilinear", antialias=True
    )
    return (2 * small - 1).clamp(-1, 1), labels


def untrained() -> Training:
    """Return the start of every run."""
    scheduler = DDPMScheduler(beta_schedule="squaredcos_cap_v2", prediction_type="v_prediction")
    return Training(PIXELS, WIDTHS, scheduler)


def advance(run: Training, data: Tensor | WildDataset, arm: str, until: int) -> None:
    """Train up to an epoch, or load what an interrupted run has saved of that."""
    CHECKPOINTS.mkdir(parents=True, exist_ok=True)
    parts = [run, data] if isinstance(data, WildDataset) else [run]
    for epoch in range(run.epoch + STRETCH, until + 1, STRETCH):
        if (path := CHECKPOINTS / f"{arm}-{epoch}.pt").exists():
            for part, state in zip(parts, torch.load(path, weights_only=True), strict=True):
                part.load_state_dict(state)
        else:
            run.run(data, epoch)
            torch.save([part.state_dict() for part in parts], path.with_suffix(".part"))
            path.with_suffix(".part").replace(path)


def copies() -> Rows:
    """Train each arm from one warm-up, score it, and draw the picture."""
    images, labels = fashion(sum(sizes := [IMAGES, HELD_OUT, SAMPLES]))
    train, held, others = images.split(sizes)
    features = train_features(held, labels.split(sizes)[1], 1000)
    target, rows, drawn = features(held), [], {}

    def judged(samples: Tensor) -> dict[str, float]:
        distance = frechet_distance(features(samples), target)
        return {"copy rate": copy_rate(samples, train), "Frechet distance": distance}

    def score(arm: str, run: Training, shift: float | None = None) -> None:
        drawn[arm] = samples = run.sample(SAMPLES)
        nearest = torch.cdist(samples.flatten(1), train.flatten(1)).amin(1).median() / PIXELS
        torch.manual_seed(0)
        loss = denoising_loss(run.average, run.scheduler)(held[:2000]).mean() / PIXELS**2
        row = {"training": arm, "epochs": run.epoch} | judged(samples)
        rows.append(row | {"nearest": float(nearest), "loss": float(loss), "shift": shift})

    plain = untrained()
    for epoch in range(WARMUP, EPOCHS + 1, WARMUP):
        advance(plain, train, "plain", epoch)
        score("plain", plain)
    advance(run := untrained(), train, "plain", WARMUP)
    data = WildDataset(
        train, run.loss_fn, model=run.unet, epochs=EPOCHS, radius=RADIUS, clamp=(-1, 1)
    )
    advance(run, data, "WILD", EPOCHS)
    score("WILD", run, data.shift)
    draw(drawn, train)
    real = {"the training images": train, "other real images": others}
    rows += [{"training": name} | judged(samples) for name, samples in real.items()]
    return rows


def draw(arms: dict[str, Tensor], train: Tensor) -> None:
    """Draw each arm's first samples over their nearest training images, and mark the copies."""
    figure = Figure(figsize=(10, 1.65 * len(arms) + 0.3), layout="constrained")
    for axes, (arm, samples) in zip(figure.subplots(len(arms)), arms.items(), strict=True):
        shown, side = samples[:SHOWN], PIXELS + 2
        nearest = train[torch.cdist(shown.flatten(1), train.flatten(1)).argmin(1)]
        tiles = torch.nn.functional.pad(torch.stack([shown, nearest]), [1] * 4, value=torch.nan)
        sheet = tiles[:, :, 0].permute(0, 2, 1, 3).reshape(2 * side, -1)
        axes.imshow(sheet, cmap="gray", vmin=-1, vmax=1, interpolation="nearest")
        marks = ["copy" if copy_rate(one[None], train) else "" for one in shown]
        axes.set_xticks([side * (place + 0.5) - 0.5 for place in range(SHOWN)], marks)
        axes.set_yticks([side / 2, 1.5 * side], ["sample", "nearest\ntraining\nimage"])
        axes.set_title(f"{arm}: {copy_rate(samples, train):.0%} copies", loc="left")
        axes.tick_params(length=0, pad=1, labelsize=9)
        axes.spines[:].set_visible(False)
    credit = (
        "Training images: Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research; MIT licence)"
    )
    figure.supxlabel(f"{credit}, scaled to {PIXELS}x{PIXELS}.", fontsize=8)
    figure.savefig(PICTURE, dpi=100)
