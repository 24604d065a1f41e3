"""A gradient with respect to edge weights: which edges pull nodes away from their own features?"""

import jax
import numpy as np

import jaxgcl as gcl

graph, labels, _ = gcl.datasets.planted(300, noise=1)


def loss(weights):
    smoothed = gcl.propagate(graph.replace(weights=weights))
    return gcl.losses.info_nce(graph.features, smoothed, mask=graph.node_mask)


gradient = np.asarray(jax.grad(loss)(graph.weights))
worst = np.argsort(-gradient)[:100]
across = labels[graph.senders[worst]] != labels[graph.receivers[worst]]
print(f"Of the 100 most harmful edges, {across.sum()} join different classes.")
pruned = graph.weights.at[worst].set(0)
print(f"Without them, the loss went from {loss(graph.weights):.3f} to {loss(pruned):.3f}.")
