"""Predict where Adam ends at one sample a step, and check that against a run."""

import torch
from sklearn.datasets import load_iris

from thalweg.optim import Signum
from thalweg.probes import adam_fixed_point, implicit_bias, max_margin, separable_data

flowers, species = load_iris(return_X_y=True)
svm = max_margin(flowers, species == 0, fit_intercept=True)
print(f"Setosa lies {2 * svm.margin:.2f} cm from the other irises; intercept {svm.intercept:.2f}.")

rows = separable_data("gaussian")
for norm in ("l2", "linf"):
    best = max_margin(rows, norm=norm)
    print(f"The best {norm} margin is {best.margin:.3f}, with a duality gap of {best.gap:.0e}.")
print(f"Adam's fixed point takes {adam_fixed_point(rows).n_iter} rounds, and no training.")

runs = {
    "Signum": (lambda params: Signum(params, 0.03, momentum=0.99), 10_000),
    "Adam": (lambda params: torch.optim.Adam(params, 0.1, betas=(0.9, 0.99)), 3000),
}
for name, (optimizer, steps) in runs.items():
    report = implicit_bias(rows, optimizer=optimizer, batch_size=1, steps=steps, order="cyclic")
    ratios = {norm: round(ratio, 2) for norm, ratio in report.margin_ratio.items()}
    print(f"{name} tends to {report.geometry}: {ratios}")
errors = [1 - report.cosine[norm] for norm in ("linf", "adam")]
print(f"Adam as l-infinity, then as the fixed point: error {errors[0]:.4f} -> {errors[1]:.4f}")
