"""Inspecting and loading a model, and what wraps its layers: LoRA and INSTANT."""
