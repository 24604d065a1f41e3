"""Atomic writes, and the format of model files and checkpoints."""
