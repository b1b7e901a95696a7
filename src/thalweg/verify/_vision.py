"""The last blocks of a pretrained vision transformer, fine-tuned on a few small images."""

import copy
import gzip
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from thalweg.lowrank import instant
from thalweg.verify._paper import NotTestedError, find_data

MODEL = "facebook/dinov2-small"
BATCH, CALIBRATION = 16, 3
_PIXELS, _HEAD_RATE = 98, 5e-3
_FASHION = ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz")
_DEBIAN = Path("/usr/share/datasets/fashion-mnist")


def load_backbone() -> Any:
    """Return the pretrained model."""
    from transformers import AutoModel

    try:
        return AutoModel.from_pretrained(MODEL, dtype=torch.float32)
    except OSError as error:
        cause = f"{MODEL} could not be loaded. Run once with access to the model hub."
        raise NotTestedError(cause) from error


def load_images(count: int) -> tuple[Tensor, Tensor, str]:
    """Return grey images from 0 to 1, their labels, and the name of their source."""
    paths = [find_data(f"fashion-mnist/{name}") or _DEBIAN / name for name in _FASHION]
    if all(path.is_file() for path in paths):
        pixels, labels = (np.frombuffer(gzip.decompress(p.read_bytes()), np.uint8) for p in paths)
        images, labels, name = (
            pixels[16:].reshape(-1, 28, 28)[:count] / 255,
            labels[8:],
            "Fashion-MNIST",
        )
    else:
        from sklearn.datasets import load_digits

        digits = load_digits()
        images, labels, name = digits.images / 16, digits.target, "scikit-learn's digits"
    return torch.tensor(images[:count]).float(), torch.tensor(labels[:count]).long(), name


def as_input(images: Tensor, pixels: int) -> Tensor:
    """Return grey images in the model's colours and scale."""
    large = nn.functional.interpolate(images[:, None], pixels, mode="bilinear")
    return ((large - 0.45) / 0.225).repeat(1, 3, 1, 1)


class Tail:
    """The features of the frozen blocks, cached, and the blocks that are trained on them."""

    def __init__(self, backbone: Any, frozen: int, trained: int, sizes: tuple[int, int]) -> None:
        images, self._labels, self.name = load_images(sum(sizes))
        blocks = list(backbone.encoder.layer)
        stem = nn.Sequential(backbone.embeddings, *blocks[:frozen]).eval()
        self._blocks, self._train = nn.Sequential(*blocks[frozen : frozen + trained]), sizes[0]
        with torch.no_grad():
            self._features = torch.cat([stem(as_input(part, _PIXELS)) for part in images.split(64)])

    @torch.random.fork_rng(devices=[])
    def run(
        self, lr: float, steps: int, seed: int, options: dict[str, Any] | None
    ) -> dict[str, Any]:
        """Return a run's scores. ``options`` are INSTANT's, and ``lr=0`` trains only the head."""
        torch.default_generator.manual_seed(seed)
        blocks, width = copy.deepcopy(self._blocks).requires_grad_(lr > 0), self._features.shape[2]
        head: Any = nn.Sequential(nn.BatchNorm1d(width), nn.Linear(width, 10))
        # The early features vary so little that, after a short run, what remains of an initial
        # running variance of 1 would swamp theirs, and flatten the test logits.
        head[0].running_var.zero_()
        model, found = nn.ModuleList([blocks, head]).train(), dict[str, Any]()

        def logits(rows: Tensor) -> Tensor:
            return head(blocks(self._features[rows]).mean(1))

        def loss(rows: Tensor) -> Tensor:
            return nn.functional.cross_entropy(logits(rows), self._labels[rows])

        groups: Any = [{"params": blocks.parameters(), "lr": lr}, {"params": head.parameters()}]
        optimizer, warm = torch.optim.AdamW(groups, _HEAD_RATE, fused=True), max(1, steps // 10)
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / warm, (steps - step) / (steps - warm))
        )
        handle = (
            None if options is None else instant(model, calibration_steps=CALIBRATION, **options)
        )
        order = torch.cat(
            [torch.randperm(self._train) for _ in range(1 + steps * BATCH // self._train)]
        )
        backward, began = [], time.perf_counter()
        for rows in order.split(BATCH)[:steps]:
            value, started = loss(rows), time.perf_counter()
            value.backward()
            backward.append(time.perf_counter() - started)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        found["train_seconds"] = time.perf_counter() - began
        found["backward_seconds"] = statistics.median(backward[CALIBRATION:])
        if handle is not None:
            audit = handle.audit(lambda: loss(order[:BATCH]))
            found |= {"exact_bytes": audit.exact_bytes, "compressed_bytes": audit.compressed_bytes}
            found["cosine"] = statistics.median(audit.cosines.values())
        model.eval()
        with torch.no_grad():
            rows = torch.arange(self._train, len(self._labels))
            scores, labels = (
                torch.cat([logits(part) for part in rows.split(64)]),
                self._labels[rows],
            )
        found["loss"] = float(nn.functional.cross_entropy(scores, labels))
        return found | {"accuracy": 100 * float((scores.argmax(1) == labels).double().mean())}
