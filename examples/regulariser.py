"""InfoNCE as a regulariser in a supervised model."""

import jax
import optax

import jaxgcl as gcl

graph, labels, splits = gcl.datasets.planted(300, noise=3)
train, _, test = splits[0]
encoder, classifier, optimizer = gcl.nn.GCN((64,)), gcl.nn.Linear(6), optax.adam(1e-2)


def loss(params, key, graph):
    h = encoder.apply(params[0], graph)
    other = encoder.apply(params[0], gcl.augment.mask_columns(key, graph, 0.3))
    logits = classifier.apply(params[1], h)[train]
    supervised = optax.softmax_cross_entropy_with_integer_labels(logits, labels[train]).mean()
    return supervised + 0.5 * gcl.losses.info_nce(h, other, mask=graph.node_mask)


@jax.jit
def fit(key, graph):
    def step(carry, key):
        params, state = carry
        value, grads = jax.value_and_grad(loss)(params, key, graph)
        updates, state = optimizer.update(grads, state)
        return (optax.apply_updates(params, updates), state), value

    keys = jax.random.split(key, 52)
    h, first = encoder.init_with_output(keys[0], graph)
    params = first, classifier.init(keys[1], h)
    (params, _), losses = jax.lax.scan(step, (params, optimizer.init(params)), keys[2:])
    return classifier.apply(params[1], encoder.apply(params[0], graph)).argmax(1), losses


predicted, losses = fit(jax.random.key(0), graph)
print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}.")
print(f"Test accuracy on synthetic data: {(predicted[test] == labels[test]).mean():.0%}")
