"""``thalweg evaluate``: score any model on any data that ``finetune`` reads."""
