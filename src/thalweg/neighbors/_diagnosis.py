"""The estimate of recall: how often an answer is the nearest neighbour in the clean data."""

from dataclasses import dataclass

import numpy as np

from thalweg.neighbors._search import nearest
from thalweg.neighbors._spectrum import Spikes

_DRAWS, _BLOCK = 4, 2**22


@dataclass(frozen=True)
class Diagnosis:
    """An estimate of how reliable the returned neighbours are.

    Attributes:
        expected_recall: The chance that the first answer is the clean nearest neighbour.
        noise_ratio: ``noise * rank**(1/4)`` over the median distance to that neighbour. The paper's
            recovery ends where this nears 1.
        regime: ``"recoverable"`` from a recall of 0.8, ``"partial"`` from 0.2, and else
            ``"unrecoverable"``; or ``"no_noise_floor"``, with both figures NaN.
    """

    expected_recall: float
    noise_ratio: float
    regime: str

    @classmethod
    def of(cls, recall: float, noise_ratio: float) -> "Diagnosis":
        """Return the figures with their regime."""
        regime = "recoverable" if recall >= 0.8 else "partial" if recall >= 0.2 else "unrecoverable"
        return cls(recall, noise_ratio, "no_noise_floor" if np.isnan(recall) else regime)


@dataclass(frozen=True)
class Posterior:
    """Samples plausible clean data from codes that were shrunk by ``gains``, in the codes' unit."""

    spikes: Spikes
    gains: np.ndarray
    noise: float
    generator: np.random.Generator

    def draw(self, codes: np.ndarray, *, stored: bool) -> np.ndarray:
        """Return one clean version of some stored rows, or of new ones."""
        factor, variance = self.spikes.stored_point() if stored else self.spikes.new_point()
        clean = self.generator.standard_normal(codes.shape, np.float32).astype(
            codes.dtype, copy=False
        )
        clean *= (self.noise * np.sqrt(variance)).astype(np.float32)
        clean += codes * (factor / self.gains).astype(np.float32)
        return clean

    def agreement(
        self, codes: np.ndarray, queries: np.ndarray, own: np.ndarray, answers: np.ndarray
    ) -> tuple[float, float]:
        """Return how often the answers are nearest in a draw, and the noise ratio.

        Args:
            codes: The stored rows.
            queries: The queries' codes.
            own: The stored row that each query is, or -1 for all if they are new.
            answers: The first answer to each query.
        """
        hits, lengths, step = [], [], max(1, _BLOCK // codes.shape[1])
        for _ in range(_DRAWS):
            clean = self.draw(queries, stored=bool(own[0] >= 0))
            best, truth = np.full(len(queries), np.inf), np.full(len(queries), -1)
            # A block at a time, so that no second copy of the codes is needed.
            for start in range(0, len(codes), step):
                block = self.draw(codes[start : start + step], stored=True)
                inside = (own >= start) & (own < start + len(block))
                block[own[inside] - start] = clean[inside]
                found, ids = nearest(block, clean, 1, np.where(inside, own - start, -1))
                truth = np.where(found[:, 0] < best, start + ids[:, 0], truth)
                best = np.minimum(best, found[:, 0])
            hits.append(truth == answers)
            lengths.append(np.sqrt(best))
        with np.errstate(divide="ignore"):
            ratio = self.noise * codes.shape[1] ** 0.25 / np.median(lengths)
        return float(np.mean(hits)), float(ratio)
