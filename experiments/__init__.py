"""The papers' studies, and this library's own, run through the public API."""
