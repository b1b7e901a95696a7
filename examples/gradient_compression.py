"""Train a network with Adam under DDP, and send one bit for each entry of the gradient.

Run it alone, or as: torchrun --standalone --nproc-per-node=2 examples/gradient_compression.py
"""

import os

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy

from thalweg.distributed import GradientCompression

STEPS = 200
if "RANK" in os.environ:
    dist.init_process_group("gloo")
else:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
torch.manual_seed(dist.get_rank())

pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
pixels = (pixels - pixels.mean(0)).float() / 16
network = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
model = nn.parallel.DistributedDataParallel(network)
compression = GradientCompression(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

before = cross_entropy(network(pixels[1500:]), labels[1500:]).item()
for _ in range(STEPS):
    rows = torch.randint(1500, (32,))
    optimizer.zero_grad()
    cross_entropy(model(pixels[rows]), labels[rows]).backward()
    optimizer.step()

if dist.get_rank() == 0:
    after = cross_entropy(network(pixels[1500:]), labels[1500:]).item()
    dense = STEPS * sum(p.nbytes for p in model.parameters())
    print(f"held-out loss {before:.2f} -> {after:.2f}")
    print(f"sent {compression.bytes_sent:,} bytes, where whole gradients have {dense:,}")
dist.destroy_process_group()
