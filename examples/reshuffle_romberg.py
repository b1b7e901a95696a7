"""Maximise a linear score's AUC on real data, as a min-max problem, with error bars."""

import torch
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from torch import Tensor

from thalweg.minmax import ReshuffleRomberg

parts = train_test_split(*load_breast_cancer(return_X_y=True), random_state=0)
X, X_test, y, y_test = (torch.tensor(part, dtype=torch.float64) for part in parts)
X, X_test = ((rows - X.mean(0)) / X.std(0) / 30**0.5 for rows in (X, X_test))
share = y.mean()


def loss(p: dict[str, Tensor], idx: Tensor) -> Tensor:
    """The saddle form of the squared AUC loss (Ying, Wen and Lyu, 2016), with a ridge."""
    score, label = X[idx] @ p["w"], y[idx]
    spread = (score - label * p["a"] - (1 - label) * p["b"]) ** 2
    each = (share + label * (1 - 2 * share)) * (spread + 2 * (1 + p["q"]) * (1 - 2 * label) * score)
    return each.mean() - share * (1 - share) * p["q"] ** 2 + 0.05 * p["w"] @ p["w"]


params = {"w": X.new_zeros(30)} | {name: X.new_zeros(()) for name in "abq"}
solver = ReshuffleRomberg.from_loss(
    loss, params, len(X), maximize=["q"], lr=0.08, batch_size=32, trace=True
)
before = 1 - roc_auc_score(y_test, X_test @ solver.estimate()["w"])
w = solver.run(280).estimate()["w"]
low, high = solver.interval()
print(f"held-out ranking error {before:.3f} -> {1 - roc_auc_score(y_test, X_test @ w):.3f}")
print(f"the first weight lies between {low['w'][0]:.5f} and {high['w'][0]:.5f}")
