"""``thalweg evaluate``: any model on any data that a run reads."""
