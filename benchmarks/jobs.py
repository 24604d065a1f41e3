"""The cases for users' jobs: reading tables, answering from embeddings, and whole commands."""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

import jaxgcl as gcl
from benchmarks.measure import Work


def read_edges(folder: Path, edges: int, ours: bool) -> Work:
    """An edge table with text ids becomes a graph, or Arrow only parses it and numbers the ids."""
    if not (path := folder / f"edges-{edges}.csv").exists():
        ends = np.random.default_rng(0).integers(edges // 10, size=(edges, 2))
        table = pd.DataFrame(ends, columns=["source", "target"]).astype("string[pyarrow]")
        ("user_" + table).to_csv(path, index=False)

    def by_arrow() -> Any:
        source, target = pyarrow.csv.read_csv(path).columns
        return pa.chunked_array([*source.chunks, *target.chunks]).dictionary_encode()

    return Work((lambda: gcl.tables.read(path).cleaned) if ours else by_arrow)


def read_nodes(folder: Path, rows: int, columns: int, ours: bool = True) -> Work:
    """A node table of numbers, with categories in every tenth column."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(rows, columns)).round(3)).add_prefix("x")
    table = table.assign(**{name: rng.choice(list("abcde"), rows) for name in table.columns[::10]})
    table.to_csv(folder / "nodes.csv", index_label="id")
    (folder / "edge.csv").write_text("source,target\n0,1\n")
    if not ours:
        return Work(lambda: pd.get_dummies(pd.read_csv(folder / "nodes.csv")).to_numpy(np.float32))
    return Work(partial(gcl.tables.read, folder / "edge.csv", folder / "nodes.csv"))


def predictor(on: str | int, classes: int = 0, ours: bool = True) -> Work:
    """The predictor, its estimate and its predictions, with half of the nodes labelled."""
    data = (
        gcl.datasets.load(on) if isinstance(on, str) else gcl.datasets.planted(on, classes=classes)
    )
    model = gcl.fit(0, data.graph, steps=0)
    z, blocks = model.embed(data.graph), model.method.blocks(model.statistics)
    labels = np.where(np.random.default_rng(0).permutation(len(z)) % 2, data.labels, -1)
    if not ours:
        return Work(partial(gcl.evaluate.predict, z, labels), repeats=0)
    fit = partial(gcl.tasks.Predictor.fit, data.graph, z, labels, blocks=blocks)
    return Work(lambda: fit()[0].predict(data.graph, z), repeats=0)


def link_baselines(on: str) -> Work:
    """Finding held-out edges without training."""
    split = gcl.evaluate.hold_out_edges(gcl.datasets.load(on).graph)
    rivals = partial(gcl.evaluate.link_baselines, split)
    return Work(lambda: [gcl.evaluate.link_scores(x, split) for x in rivals().values()], repeats=0)


def similar(folder: Path, nodes: int) -> Work:
    """`jaxgcl similar`, on a run's folder with embeddings of width 512."""
    (run := folder / f"similar-{nodes}").mkdir()
    z = np.lib.format.open_memmap(run / "embeddings.npy", "w+", np.float32, (nodes, 512))
    np.random.default_rng(0).random(dtype=np.float32, out=z)
    z.flush()
    pd.Series(range(nodes)).map("user_{}".format).to_json(run / "ids.json", orient="values")
    (run / "metrics.json").write_text("{}")
    return command("similar", run, "user_7", repeats=None)


def command(*words: Any, repeats: int | None = 0, cache: Path | None = None) -> Work:
    """The command line, in a process of its own. Its memory is not counted.

    It runs on the CPU, since this process holds any accelerator, and a TPU admits only one.
    """
    line = [sys.executable, "-m", "jaxgcl", *map(str, words)]
    env = os.environ | {"JAX_PLATFORMS": "cpu"} | ({"JAXGCL_CACHE": str(cache)} if cache else {})
    call = partial(subprocess.run, line, check=True, capture_output=True, env=env)
    return Work(call, repeats=repeats)


def everything(folder: Path, quick: bool) -> dict[str, Callable[[], Work]]:
    """List the cases by name. `folder` is for the files that they write."""
    cases: dict[str, Callable[[], Work]] = {}
    for edges in [1000] if quick else [10**6, 10**7]:
        cases[f"read edges: {edges:,}"] = partial(read_edges, folder, edges, True)
        cases[f"read edges by Arrow alone: {edges:,}"] = partial(read_edges, folder, edges, False)
    for rows, columns in [(50, 20)] if quick else [(2000, 300), (20_000, 300), (2000, 3000)]:
        cases[f"read nodes: {rows:,} × {columns:,}"] = partial(read_nodes, folder, rows, columns)
        name = f"read nodes by pandas alone: {rows:,} × {columns:,}"
        cases[name] = partial(read_nodes, folder, rows, columns, False)
    for labels, classes in [(100, 3)] if quick else [(100_000, 5), (10_000, 400)]:
        name = f"predictor: {labels:,} labels, {classes} classes"
        cases[name] = partial(predictor, 2 * labels, classes)
        cases[f"logistic {name}"] = partial(predictor, 2 * labels, classes, False)
    for nodes in [100] if quick else [10**6]:
        cases[f"command: similar among {nodes:,}"] = partial(similar, folder, nodes)
    cases["command: --help"] = partial(command, "--help", repeats=None)
    if not quick:
        cases["command: fit"] = partial(command, "fit", "--out", folder / "run")
    if os.environ.get("JAXGCL_DATA") and not quick:
        cases["predictor: cora"] = partial(predictor, "cora")
        cases["logistic predictor: cora"] = partial(predictor, "cora", ours=False)
        cases["recommend without training: cora"] = partial(link_baselines, "cora")
        run, again = folder / "cora", ("--out", folder / "again", "--overwrite")
        cases["command: fit cora, first"] = partial(
            command, "fit", "cora", "--out", run, cache=run.with_name("cache")
        )
        cases["command: fit cora"] = partial(command, "fit", "cora", *again, repeats=None)
        cases["command: embed cora"] = partial(
            command, "embed", run, "--dataset", "cora", *again, repeats=None
        )
        cases["command: recommend cora"] = partial(command, "recommend", "cora", *again)
    return cases
