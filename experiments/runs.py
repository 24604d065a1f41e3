"""The data sets of the studies, and the two protocols that the library does not have."""

import functools
import os
import subprocess
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxgcl as gcl
from experiments import authors_probes, supervised
from jaxgcl.runs.trials import seed_splits, usual_scores


@functools.lru_cache(1)
def load(name: str) -> gcl.datasets.Dataset:
    """Load a named data set, the tables of Facebook pages, or a toy graph or collection."""
    if name == "toy":
        return gcl.datasets.planted(100, classes=2, columns=16, noise=1, density=0.5)
    if name == "toys":
        sizes = range(10, 40)
        graphs = (gcl.datasets.planted(n, classes=2, columns=4, degree=2 + n % 2) for n in sizes)
        return gcl.datasets.Dataset(gcl.union(d.graph for d in graphs), np.array(sizes) % 2, [])
    if name == "cornell-before-2022":  # Until July of that year, its nodes' file was Texas's.
        texas, edges = gcl.datasets.load("texas"), gcl.datasets.load("cornell").graph
        return texas._replace(graph=edges.with_features(texas.graph.host_features()))
    if name != "facebook":
        return gcl.datasets.load(name)
    files = ("facebook_edges.csv", "facebook_target.csv", "facebook.json")
    paths = (Path(os.environ.get("JAXGCL_DATA", ""), "tables", name, f) for f in files)
    tables = gcl.tables.read(*paths, label="page_type")
    labels = np.asarray(tables.labels)
    return gcl.datasets.Dataset(tables.graph, labels, gcl.evaluate.random_splits(labels))


def perform(trial: gcl.Trial, checkpoints: Path) -> dict[str, Any]:
    """Train and score. The protocol "60/20/20" draws ten such splits of each class."""
    data = load(trial.dataset)
    if trial.protocol == "60/20/20":
        splits = gcl.evaluate.random_splits(data.labels, 10, 0.6, 0.2, per_class=True)
        data = data._replace(splits=splits)
    if trial.recipe == "supervised GCN":
        record = trial._replace(recipe="raw features").perform(data, _supervised)
        record |= {"key": trial.key, "recipe": trial.recipe}
    else:
        recipe = trial.recipe
        method = None if isinstance(recipe, str) or not recipe.steps else recipe.method
        record = trial.perform(data, functools.partial(_scores, method), checkpoints)
    git = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    commit = subprocess.run(git, cwd=Path(__file__).parent, capture_output=True, text=True)
    return record | {"commit": commit.stdout.strip()}


def _scores(method: Any, z: Any, data: gcl.datasets.Dataset, seed: int) -> dict[str, float]:
    scores = dict(usual_scores(z, data, seed))
    for (kind, name), probe in authors_probes.PROBES.items():
        if isinstance(method, kind):
            splits = seed_splits(data, seed)
            scores[name] = authors_probes.accuracy(probe, z, data.labels, splits)
    return scores


def _supervised(_: Any, data: gcl.datasets.Dataset, seed: int) -> dict[str, float]:
    splits = seed_splits(data, seed)
    return supervised.scores(jax.random.key(seed), *data[:2], splits[seed % len(splits)])
