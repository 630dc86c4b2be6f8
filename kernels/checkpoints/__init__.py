"""Checkpoint formats, read from safetensors headers alone. These modules need only the standard library."""
