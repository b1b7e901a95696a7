"""Faster forms of a layer's small operations. The model's own code stays as their reference."""
