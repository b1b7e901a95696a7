"""The training loop, its objectives, evaluation and callbacks."""
