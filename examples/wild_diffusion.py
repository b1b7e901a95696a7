"""Train a small denoiser on eight digits, plainly and with worst-case twins, and count copies."""

import torch
from diffusers import DDIMScheduler
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader

from thalweg.diffusion import WildDataset, copy_rate, denoising_loss

EPOCHS = 1000
train = torch.tensor(load_digits().data[:8] / 8 - 1).float()
scheduler = DDIMScheduler(beta_schedule="squaredcos_cap_v2", prediction_type="sample")


class Denoiser(nn.Sequential):
    """Stands in for a UNet, which is called in the same way."""

    def forward(self, x: torch.Tensor, t: torch.Tensor) -> torch.Tensor:
        """Return an estimate of the clean images."""
        return super().forward(torch.cat([x, t.expand(len(x))[:, None] / 250 - 2], dim=1))


def run(twins: bool) -> float:
    """Return the share of samples that are copies."""
    torch.manual_seed(0)
    model = Denoiser(nn.Linear(65, 96), nn.SiLU(), nn.Linear(96, 96), nn.SiLU(), nn.Linear(96, 64))
    loss_fn, optimizer = (
        denoising_loss(model, scheduler),
        torch.optim.Adam(model.parameters(), 3e-3),
    )
    data = WildDataset(train, loss_fn, model=model, epochs=EPOCHS) if twins else train
    loader = DataLoader(data, batch_size=8, shuffle=True)
    for epoch in range(EPOCHS):
        if isinstance(data, WildDataset):
            data.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            loss_fn(batch).mean().backward()
            optimizer.step()
    model.requires_grad_(False)
    samples = torch.randn(500, 64)
    scheduler.set_timesteps(20)
    for t in scheduler.timesteps:
        samples = scheduler.step(model(samples, t), t, samples).prev_sample
    return copy_rate(samples, train)


print(f"From plain to WILD: copies {run(False):.2f} -> {run(True):.2f}")
