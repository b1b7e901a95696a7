"""Lean passes through a Hugging Face causal language model.

The loss never forms the logits, layers are recomputed instead of stored, and on a CPU 16-bit
weights are computed with in float32, one matrix at a time.
"""

from thalweg.lm._loss import causal_lm_logps, causal_lm_loss
from thalweg.lm._probe_batching import Batching, batching_of
from thalweg.lm._products import float32_compute

__all__ = ["Batching", "batching_of", "causal_lm_logps", "causal_lm_loss", "float32_compute"]
