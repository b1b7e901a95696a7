"""The optimizers of ``finetune``, compared on one model and one file at equal time."""
