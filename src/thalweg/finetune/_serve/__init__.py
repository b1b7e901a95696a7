"""Using a trained model: chat in the terminal, and export for a server."""
