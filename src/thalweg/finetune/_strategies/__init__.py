"""Where the weights are, and how processes work together. A strategy owns the whole step."""
