"""Strategies, which decide where the weights are kept and run each training step."""
