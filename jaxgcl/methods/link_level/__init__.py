"""The methods whose inner product scores a pair of nodes."""
