"""Memory-efficient forward and backward passes for Hugging Face causal language models.

The loss never materialises the full logits, and the layers use gradient checkpointing. On a CPU,
bf16 and fp16 weights are upcast to float32 for computation, one matrix at a time.
"""

from thalweg.lm._loss import causal_lm_logps, causal_lm_loss
from thalweg.lm._probe_batching import Batching, batching_of
from thalweg.lm._products import float32_compute

__all__ = ["Batching", "batching_of", "causal_lm_logps", "causal_lm_loss", "float32_compute"]
