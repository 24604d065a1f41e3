"""Dense statements of the mathematics, in float64, which the fast code is tested against."""

import numpy as np
from scipy.special import logsumexp


def incoming(graph):
    """A[receiver, sender] among real nodes."""
    a = np.zeros((len(graph.node_mask),) * 2)
    np.add.at(a, (np.asarray(graph.receivers), np.asarray(graph.senders)), graph.weights)
    return a[: graph.num_nodes, : graph.num_nodes]


def normalised(a):
    loops = a + np.eye(len(a))
    scale = loops.sum(1) ** -0.5
    return scale[:, None] * loops * scale


def operator(graph):
    return normalised(incoming(graph))


def unit(x):
    x = np.asarray(x, float)
    return x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-300)


def _cosines(u, v, temperature, itself=True):
    s = unit(u) @ unit(v).T / temperature
    return s if itself else np.where(np.eye(len(s)), -np.inf, s)


def _nce(cross, *others):
    return np.mean(logsumexp(np.hstack([cross, *others]), 1) - np.diag(cross))


def gca_loss(u, v, t):
    return sum(_nce(_cosines(a, b, t), _cosines(a, a, t, False)) for a, b in ((u, v), (v, u))) / 2


def asp_loss(u, v, t):
    return _nce(_cosines(u, v, t), _cosines(u, u, t, False), _cosines(v, v, t, False))


def decoupled_loss(u, v, t):
    return np.mean(logsumexp(_cosines(u, v, t, False), 1) - np.diag(_cosines(u, v, t)))


def assert_gradient(function, x, gradient, rtol=2e-3):
    """Compare a gradient with central differences of a float64 function, in three directions."""
    x = np.asarray(x, float)
    for direction in np.random.default_rng(99).normal(size=(3, *x.shape)):
        slope = (function(x + 1e-6 * direction) - function(x - 1e-6 * direction)) / 2e-6
        np.testing.assert_allclose(np.sum(gradient * direction), slope, rtol=rtol, atol=1e-5)


def log_partition(u, v, t, weights, skip_own=False, hardness=0):
    s = unit(u) @ unit(v).T / t
    w = np.where(skip_own * np.eye(*s.shape), 0, weights)
    hard = logsumexp((1 + hardness) * s, 1, w) - logsumexp(hardness * s, 1, w)
    return hard + np.log(w.sum(1))


def compute_relative_error(actual, expected):
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    return np.nan_to_num(np.linalg.norm(actual - expected) / np.linalg.norm(expected), nan=np.inf)
