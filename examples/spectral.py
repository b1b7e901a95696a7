"""SpectralAdafactor in a plain loop with micro-batches, and in ``transformers.Trainer``."""

import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from thalweg.integrations.transformers import LeanLossMixin
from thalweg.lm import causal_lm_loss
from thalweg.optim import SpectralAdafactor

STEPS = 20
config = LlamaConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
)
ids = torch.tensor([list(f"{n:03} is {('even', 'odd.')[n % 2]}".encode()) for n in range(160)])

torch.manual_seed(0)
model = LlamaForCausalLM(config)
optimizer = SpectralAdafactor(model, lr=1e-2)
# A step has a fixed size, so the learning rate must fall to zero.
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, STEPS)
losses = []
for batch in ids.chunk(STEPS):
    loss = causal_lm_loss(model, batch, labels=batch, micro_batch_size=4)
    loss.backward()
    optimizer.step()
    schedule.step()
    losses.append(loss.item())
print(f"A plain loop: loss {losses[0]:.2f} -> {losses[-1]:.2f}")


class LeanTrainer(LeanLossMixin, Trainer):
    """A Trainer whose loss goes through ``thalweg.lm``."""


model = LlamaForCausalLM(config)
rows = [{"input_ids": row, "labels": row} for row in ids.tolist()]
with tempfile.TemporaryDirectory() as folder:
    trainer = LeanTrainer(
        model=model,
        args=TrainingArguments(folder, max_steps=STEPS, report_to=[]),
        train_dataset=rows[16:],
        eval_dataset=rows[:16],
        optimizers=(SpectralAdafactor(model, lr=1e-2), None),
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    print(f"Trainer: loss {before:.2f} -> {trainer.evaluate()['eval_loss']:.2f}")
