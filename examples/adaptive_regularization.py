"""Tell which module a line of Python's library is from. Without decay, rare words are memorised."""

import importlib
import inspect
import re

import torch
import torch.nn.functional as F
from torch import nn

from thalweg.optim import AdamAR

MODULES = ("argparse", "difflib", "inspect", "logging", "pydoc", "statistics", "tarfile", "zipfile")
EPOCHS, STEPS, BATCH, WORDS = 14, 40, 128, 6
numbers, lines, labels = {"": 0}, [], []
for label, name in enumerate(MODULES):
    source = inspect.getsource(importlib.import_module(name))
    for line in dict.fromkeys(source.splitlines()):
        if len(words := re.findall(r"\w+", line)) > 2:
            padded = (words + [""] * WORDS)[:WORDS]
            lines.append([numbers.setdefault(word, len(numbers)) for word in padded])
            labels.append(label)
torch.manual_seed(0)
order, train = torch.randperm(len(lines)), STEPS * BATCH
ids, targets = torch.tensor(lines)[order], torch.tensor(labels)[order]

last = []
for alpha in (0.0, 25 / STEPS**2):
    table = nn.Embedding(len(numbers), 8, sparse=True)
    nn.init.zeros_(table.weight)
    top = nn.Sequential(nn.Flatten(), nn.Linear(8 * WORDS, 32), nn.ReLU(), nn.Linear(32, 8))
    model = nn.Sequential(table, top)
    groups = [{"params": table.parameters()}, {"params": top.parameters(), "alpha": 0.0}]
    optimizer = AdamAR(groups, lr=1e-2, alpha=alpha).attach(model)
    losses = []
    for _ in range(EPOCHS):
        for rows in torch.randperm(train).split(BATCH):
            optimizer.zero_grad()
            F.cross_entropy(model(ids[rows]), targets[rows]).backward()
            optimizer.step()
        with torch.no_grad():
            losses.append(f"{F.cross_entropy(model(ids[train:]), targets[train:]):.3f}")
    print(f"alpha {alpha:.3f}, validation loss by epoch: {', '.join(losses)}")
    last.append(losses[-1])
print(f"With the decay, after {EPOCHS} epochs: loss {last[0]} -> {last[1]}")
