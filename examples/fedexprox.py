"""Fit a kernel model to digits that ten clients hold, each with its own label, over a slow link."""

import torch
from sklearn.datasets import load_digits

from thalweg.distributed import FedExProx, LeastSquaresClient, plan_gamma

images, labels = (torch.tensor(part[600:750]).double() for part in load_digits(return_X_y=True))
# A kernel has a weight for each image, so one point fits every client: the method's own case.
kernel, is_even = torch.exp(-torch.cdist(images, images).square() / 1000), 1 - 2 * (labels % 2)
clients = [LeastSquaresClient(kernel[labels == own], is_even[labels == own]) for own in range(10)]

plan = plan_gamma(clients, comm_time=0.05, step_time=0.0005)
print(f"gamma {plan.gamma:.3g} should be {plan.speedup:.1f} times as fast as gradient descent")


def loss_after(rounds: int, alpha: float | str, momentum: bool = False) -> float:
    """Return the clients' mean loss at the end of a run."""
    start = torch.zeros_like(is_even)
    solver = FedExProx(clients, start, gamma=plan.gamma, alpha=alpha, momentum=momentum)
    solver.run(rounds)
    return sum(client.value(solver.x) for client in clients) / len(clients)


fedprox = loss_after(30, 1.0)
for rule in ("grads", "stops"):
    print(f"after 30 rounds, FedProx to {rule!r}: loss {fedprox:.1e} -> {loss_after(30, rule):.1e}")
print(f"and with momentum: loss {fedprox:.1e} -> {loss_after(30, 'grads', momentum=True):.1e}")
