"""Faster kernels for a layer's small operations. The model's own code is their reference."""
