"""Fit a scaling law to three short runs of noisy SGD, and let it plan one four times as long."""

import numpy as np

from thalweg.batching import Curve, Plan, ScalingLaw, growing_batch, late_switch

SPECTRUM = np.arange(1.0, 101) ** -2
TRUTH = np.arange(1.0, 101) ** 0.2


def train(plan: Plan, repeats: int = 16) -> Curve:
    """Run SGD on a regression, and return its excess loss at each step, as a mean of repeats."""
    generator = np.random.default_rng(0)
    errors, losses = np.tile(-TRUTH, (repeats, 1)), []
    for size in plan.batch_sizes:
        inputs = generator.standard_normal((repeats, size, len(TRUTH))) * np.sqrt(SPECTRUM)
        residuals = inputs @ errors[..., None] + 3 * generator.standard_normal((repeats, size, 1))
        errors -= 0.2 * (inputs * residuals).mean(axis=1)
        losses.append((errors**2 @ SPECTRUM).mean() / 2)
    return Curve(range(1, len(plan) + 1), losses, plan)


pilots = [train(Plan(sizes)) for sizes in ([4] * 800, [32] * 100, [4] * 400 + [32] * 50)]
law = ScalingLaw.fit(pilots)
plan = late_switch(law, total_samples=12_800, batch_sizes=[4, 32])
print(f"stages {plan.stages}, predicted {law.predict(plan):.3f}")
small, large, planned = (train(p).losses[-1] for p in (Plan([4] * 3200), Plan([32] * 400), plan))
print(f"best constant batch, and the plan: loss {min(small, large):.3f} -> {planned:.3f}")
ramp = growing_batch(law, total_samples=12_800, min_batch_size=4, max_batch_size=32)
print(f"a batch that grows through {len(ramp.stages)} sizes ends at {train(ramp).losses[-1]:.3f}")
