"""A sweep over temperatures, in one compiled call, judged on validation nodes."""

import jax

import jaxgcl as gcl

graph, labels, splits = gcl.datasets.planted(300, noise=4)
methods = [gcl.hop(width=64, temperature=t) for t in (0.1, 0.4, 1.6)]
models = gcl.fit_many([jax.random.key(0)] * len(methods), graph, methods, steps=50)
for model in models:
    score = gcl.evaluate.linear_probe(model.embed(graph), labels, splits[0]).validation.mean()
    losses, temperature = model.losses, model.method.temperature
    print(f"At {temperature}, the loss went from {losses[0]:.2f} to {losses[-1]:.2f}: {score:.1f}%")
