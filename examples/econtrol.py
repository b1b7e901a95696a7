"""Train a sparse classifier on unlike shards, with 2% of the entries in each message.

Run it alone, or as: torchrun --standalone --nproc-per-node=2 examples/econtrol.py
"""

import os

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy

from thalweg.distributed import L1, EControl, TopK

STEPS, PENALTY = 300, 2e-3
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if ranks > 1:
    dist.init_process_group("gloo")
torch.manual_seed(rank)

pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
pixels = (pixels - pixels.mean(0)).float() / 16
shard = labels.argsort().tensor_split(ranks)[rank]  # each rank sees only some of the digits

model = torch.nn.Linear(64, 10)  # bare: DistributedDataParallel would send whole gradients
groups = [{"params": [model.weight], "prox": L1(PENALTY)}, {"params": [model.bias]}]
optimizer = EControl(groups, lr=0.5, compressor=TopK(0.02))
before = cross_entropy(model(pixels), labels).item()
for _ in range(STEPS):
    rows = shard[torch.randint(len(shard), (64,))]
    optimizer.zero_grad()
    cross_entropy(model(pixels[rows]), labels[rows]).backward()
    optimizer.step()

if rank == 0:
    after, zeros = cross_entropy(model(pixels), labels).item(), (model.weight == 0).float().mean()
    dense = STEPS * sum(p.nbytes for p in model.parameters())
    print(f"{ranks} rank(s): loss {before:.2f} -> {after:.2f} with {zeros:.0%} of the weights 0")
    print(f"sent {optimizer.bytes_sent:,} bytes, where whole gradients have {dense:,}")
if ranks > 1:
    dist.destroy_process_group()
