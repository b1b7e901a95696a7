"""Find each handwritten digit's true look-alike, from photographs with much sensor noise."""

import numpy as np
from scipy import ndimage
from sklearn.datasets import load_digits
from sklearn.metrics import pairwise_distances_argmin

from thalweg.neighbors import DenoisedNeighbors

digits, rng = load_digits(), np.random.default_rng(0)
clean = ndimage.zoom(digits.images / 16, (1, 3.5, 3.5), order=1).reshape(-1, 28 * 28)
clean = rng.permutation(clean)
noisy = clean + rng.normal(0, 0.2, clean.shape)
stored, queries = noisy[:1300], noisy[1300:]

index = DenoisedNeighbors(1).fit(stored)
print(f"rank {index.rank_}, noise {index.noise_:.2f}, {index.diagnose(queries)}")

truth = pairwise_distances_argmin(clean[1300:], clean[:1300])
raw = pairwise_distances_argmin(queries, stored)
denoised = index.kneighbors(queries, return_distance=False)[:, 0]
print(f"first answer, raw to denoised: error {np.mean(raw != truth):.2f} -> ", end="")
print(f"{np.mean(denoised != truth):.2f}")
