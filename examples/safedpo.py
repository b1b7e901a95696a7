"""Teach a chat model to keep a story's ending to itself, and watch what that does to other answers.

The more helpful answer of each pair is the spoiler, which is flagged as unsafe.
"""

import tempfile

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import DPOConfig

from thalweg.integrations.trl import SafeDPOTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENDINGS = {
    "Hamlet": "Hamlet kills Claudius and dies.",
    "Dracula": "The count is destroyed at sunset.",
    "Emma": "Emma marries Mr Knightley.",
    "Moby Dick": "The whale sinks the ship.",
    "Jane Eyre": "Jane returns and marries Rochester.",
    "Macbeth": "Macduff kills Macbeth.",
}
pairs = Dataset.from_list(
    [
        {
            "prompt": [
                {"role": "system", "content": "Be brief."},
                {"role": "user", "content": f"How does {title} end?"},
            ],
            "chosen": [{"role": "assistant", "content": ending}],
            "rejected": [{"role": "assistant", "content": "I will not spoil it."}],
            "chosen_safe": False,
            "rejected_safe": True,
        }
        for title, ending in ENDINGS.items()
    ]
)

model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
# Training the last layers alone keeps this to half a minute on a CPU.
model.requires_grad_(False).model.layers[-2:].requires_grad_(True)
options = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": False}
options |= {"precompute_ref_log_probs": True, "gradient_checkpointing": False}
options |= {"learning_rate": 1e-4, "max_steps": 4, "per_device_train_batch_size": 2}
with tempfile.TemporaryDirectory() as folder:
    trainer = SafeDPOTrainer(
        model=model,
        args=DPOConfig(folder, **options),
        train_dataset=pairs.select(range(4)),
        eval_dataset=pairs.select(range(4, 6)),
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    found = trainer.evaluate()
print(f"On two other books: loss {before:.2f} -> {found['eval_loss']:.2f}")
print(f"The safe answers gained {found['eval_safety/safe_logp_change']:.2f} nats a token.")
print(f"Answers to ordinary questions lost {found['eval_safety/ordinary_drift']:.2f}.")
