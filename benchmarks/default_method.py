"""`python -m benchmarks.default_method`: the default method from arrays, cold and compiled."""

import json
import time

import jax
import numpy as np
import typer

import jaxgcl as gcl

_CLASS_COUNT, _COLUMN_COUNT, _EDGES_PER_NODE = 8, 128, 10


def main(nodes: int = 1_000_000, runs: int = 3) -> None:
    """Print the seconds of each stage, for a first run that compiles and for later ones."""
    rng, labels = np.random.default_rng(0), np.arange(nodes) % _CLASS_COUNT
    senders, offsets = rng.integers(nodes, size=(2, _EDGES_PER_NODE * nodes))
    offsets *= np.where(rng.random(len(offsets)) < 0.65, _CLASS_COUNT, 1)
    edges = gcl.Edges(senders, (senders + offsets) % nodes)
    x = 6 * rng.standard_normal((nodes, _COLUMN_COUNT), np.float32)
    x += rng.standard_normal((_CLASS_COUNT, _COLUMN_COUNT), np.float32)[labels]
    for _ in range(runs):
        times = [time.perf_counter()]
        graph = gcl.HostGraph.of(edges, x)
        edge_count = graph.num_edges
        times.append(time.perf_counter())
        model = gcl.fit(0, graph, progress=False)
        times.append(time.perf_counter())
        z = model.embed(graph)
        times.append(time.perf_counter())
        seconds = np.round([*np.diff(times), times[-1] - times[0]], 2).tolist()
        print(json.dumps(dict(zip(("graph", "fit", "embed", "total"), seconds, strict=True))))
    labels = labels[:20_000]
    scores = gcl.evaluate.linear_probe(z[:20_000], labels, gcl.evaluate.random_splits(labels, 1))
    print(
        f"{jax.devices()[0].device_kind}, {edge_count:,} edges: {scores.accuracy[0]:.1f}% accuracy"
    )


if __name__ == "__main__":
    typer.run(main)
