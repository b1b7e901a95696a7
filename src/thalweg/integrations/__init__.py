"""Adapters for training frameworks. Each has its own package, which is imported by name."""

__all__: list[str] = []
