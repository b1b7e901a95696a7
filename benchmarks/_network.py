"""A small federated network for FedExProx's benchmark, in NumPy, which is quicker at this size."""

import functools
import random

import numpy as np
from sklearn.datasets import load_digits

Arrays = dict[str, np.ndarray]
LOSS = 0.1


class Network:
    """A network of 32 hidden units. Each of ten nodes has two of twenty shards by label.

    A node runs one epoch of SGD with the same proximal term, whichever strategy asks.
    """

    def __init__(self, lr: float, mu: float, seed: int, data: tuple | None = None) -> None:
        """Take the features and labels in ``data``, or else the digits."""
        pixels, labels = load_digits(return_X_y=True)
        self._pixels, labels = data or ((pixels - pixels.mean(0)) / 16, labels)
        width, classes = self._pixels.shape[1], labels.max() + 1
        self._targets = np.eye(classes)[labels]
        self._lr, self._mu, self._random = lr, mu, np.random.default_rng(seed)
        random.seed(seed)  # Flower samples the nodes with it
        shards = np.array_split(labels.argsort(kind="stable"), 20)
        pairs = self._random.permutation(20).reshape(10, 2)
        own = [np.concatenate([shards[a], shards[b]]) for a, b in pairs]
        self.nodes = [functools.partial(self._train, rows) for rows in own]
        # As torch starts a linear layer.
        shapes = {"w1": (width, (width, 32)), "b1": (width, 32)}
        shapes |= {"w2": (32, (32, classes)), "b2": (32, classes)}
        self.start = {
            key: self._random.uniform(-1, 1, shape) / inputs**0.5
            for key, (inputs, shape) in shapes.items()
        }

    def _forward(self, arrays: Arrays, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        hidden = np.maximum(pixels @ arrays["w1"] + arrays["b1"], 0)
        logits = hidden @ arrays["w2"] + arrays["b2"]
        logits -= logits.max(1, keepdims=True)
        return hidden, logits - np.log(np.exp(logits).sum(1, keepdims=True))

    def _train(self, rows: np.ndarray, sent: Arrays, _: float | None) -> tuple[Arrays, float]:
        arrays = {key: array.copy() for key, array in sent.items()}
        for batch in np.array_split(self._random.permutation(rows), 6):
            hidden, log_chances = self._forward(arrays, pixels := self._pixels[batch])
            top = (np.exp(log_chances) - self._targets[batch]) / len(batch)
            back = top @ arrays["w2"].T * (hidden > 0)
            slopes = {"w1": pixels.T @ back, "b1": back.sum(0)}
            slopes |= {"w2": hidden.T @ top, "b2": top.sum(0)}
            for key, array in arrays.items():
                array -= self._lr * (slopes[key] + self._mu * (array - sent[key]))
        return arrays, len(rows)

    def score(self, arrays: Arrays) -> float:
        """Return the loss on all rows, in units of the target."""
        log_chances = self._forward(arrays, self._pixels)[1]
        return -float((log_chances * self._targets).sum(1).mean()) / LOSS

    def accuracy(self, arrays: Arrays) -> float:
        """Return the share of all rows that are labelled rightly."""
        guesses = self._forward(arrays, self._pixels)[1].argmax(1)
        return float(np.mean(guesses == self._targets.argmax(1)))
