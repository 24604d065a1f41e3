"""Your own Optax loop, from the bare functions."""

import jax
import optax

import jaxgcl as gcl

graph = gcl.datasets.planted(300).graph
encoder, optimizer = gcl.nn.GCN((64, 32)), optax.adam(1e-2)


def loss(params, key, graph):
    views = (gcl.augment.drop_edges(k, graph, 0.3) for k in jax.random.split(key))
    u, v = (encoder.apply(params, view) for view in views)
    return gcl.losses.info_nce(u, v, temperature=0.5, mask=graph.node_mask)


@jax.jit
def step(params, state, key, graph):
    value, grads = jax.value_and_grad(loss)(params, key, graph)
    updates, state = optimizer.update(grads, state)
    return optax.apply_updates(params, updates), state, value


params = jax.jit(encoder.init)(jax.random.key(0), graph)
state, losses = optimizer.init(params), []
for key in jax.random.split(jax.random.key(1), 30):
    params, state, value = step(params, state, key, graph)
    losses.append(float(value))
print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}.")
