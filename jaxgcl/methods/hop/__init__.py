"""Hop, the default method."""
