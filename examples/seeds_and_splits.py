"""Train 20 seeds of GCA and probe 20 splits in one compiled program, then export a model."""

import dataclasses

import jax
import numpy as np

import jaxgcl as gcl

graph, labels, _ = gcl.datasets.planted(120, classes=3, noise=2)
splits = gcl.evaluate.random_splits(labels, 20)
masks = np.array([[np.isin(np.arange(120), nodes) for nodes in split] for split in splits])
model = gcl.fit(0, graph, gcl.gca(width=16, hidden=(), head_width=16), steps=0)
method, optimizer = model.method, gcl.Adam(learning_rate=0.01)


def train_and_probe(key, data, graph, masks):
    progress = gcl.training.init(method, optimizer, key, data)
    progress, losses = gcl.training.run(method, optimizer, progress, key, data, 30)
    trained = dataclasses.replace(model, params=progress.params, losses=losses[:30])
    z = trained.apply(graph)
    probe = jax.vmap(lambda m: gcl.evaluate.compute_probe_accuracy(z, labels, *m, class_count=3))
    return trained, probe(masks)


keys, data = jax.random.split(jax.random.key(0), 20), method.prepare(model.statistics, graph)
run_study = jax.jit(jax.vmap(train_and_probe, (0, None, None, None)))
models, accuracies = run_study(keys, data, graph, masks)
print(f"The loss went from {models.losses[:, 0].mean():.2f} to {models.losses[:, -1].mean():.2f}.")
print(
    f"Test accuracy on synthetic data, seeds × splits {accuracies.shape}: {accuracies.mean():.1f}%"
)

first = jax.tree.map(lambda x: x[0], models)
content = jax.export.export(jax.jit(first.apply))(graph).serialize()  # Needs `jaxgcl[export]`.
print("Exported embeddings:", jax.export.deserialize(content).call(graph).shape)
