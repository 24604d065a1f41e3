"""Detecting a run whose embeddings have collapsed to a single direction."""

import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from jaxgcl.graph.host_graph import HostGraph
from jaxgcl.training.model import Model, embed_inputs, reset_model

# Healthy runs pass through nearly parallel embeddings in their first steps, while the loss falls.
_MIN_STEP_COUNT = 20
_MAX_LOSS_CHANGE = 1e-3  # The median of the last steps, relative to the largest loss.
_MAX_DISPERSION, _MAX_DISPERSION_RATIO = 0.05, 0.1  # The ratio is to the untrained model's.
_MAX_ROW_COUNT = 4096


def check_collapse(model: Model, key: PRNGKeyArray, graph: HostGraph, data: PyTree) -> None:
    """Raise `FloatingPointError` if the loss has stalled and the embeddings have become parallel.

    Only a run whose loss has stalled is embedded. Embeddings that are parallel without training
    reflect the graph, and pass.
    """
    losses = model.losses
    if len(losses) < _MIN_STEP_COUNT or not model.method.can_collapse:
        return
    if np.median(np.abs(np.diff(losses[-10:]))) > _MAX_LOSS_CHANGE * np.abs(losses).max():
        return
    try:
        dispersion = _compute_dispersion(embed_inputs(model, graph, data))
    except MemoryError:  # A model that was trained over a mesh can exceed one device.
        return
    if dispersion > _MAX_DISPERSION:
        return
    untrained = _compute_dispersion(embed_inputs(reset_model(model, key, data), graph, data))
    if dispersion < _MAX_DISPERSION_RATIO * untrained:
        raise FloatingPointError(
            f"The embeddings collapsed within {len(losses)} steps: the loss stalled at "
            f"{losses[-1]:.4g}, and their directions differ by {dispersion:.2g}, against "
            f"{untrained:.2g} untrained. Lower the learning rate, or use another seed."
        )


def _compute_dispersion(rows: np.ndarray) -> float:
    """Return the mean distance of the normalized embeddings from their median, on a sample."""
    rows = rows[:: -(-len(rows) // _MAX_ROW_COUNT)].astype(float)
    rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)
    return float(np.linalg.norm(rows - np.median(rows, 0), axis=1).mean())
