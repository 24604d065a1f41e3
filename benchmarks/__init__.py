"""Timings of every part of the library, through the public API."""
