"""`python -m benchmarks.recommend`: the quality of recommendations against the time to get them."""

import json
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import scipy.sparse as sp
import typer
from matplotlib.figure import Figure

import jaxgcl as gcl
from jaxgcl.evaluate import link_metrics

Row = dict[str, Any]  # A `name`, any `setting`, the `seconds` and the scores.
_K = 20


def main(
    data: Annotated[
        str,
        typer.Argument(
            help="A public graph's name, or a directory with train.txt, test.txt and any "
            "valid.txt, in which a line is a user and then its items."
        ),
    ],
    joined: Annotated[bool, typer.Option(help="Fit on valid.txt too.")] = False,
    steps: Annotated[
        list[int] | None, typer.Option(help="Also fit for so many steps, with nothing held out.")
    ] = None,
    warm: Annotated[bool, typer.Option(help="Time a second fit, which compiles nothing.")] = False,
    peer: Annotated[Path | None, typer.Option(help="A Python that has implicit.")] = None,
    iterations: Annotated[
        list[int] | None, typer.Option(help="Of implicit's tuned ALS. By default 2, 5 and 15.")
    ] = None,
    baselines: Annotated[bool, typer.Option(help="Score what needs no training.")] = True,
    plot: Annotated[Path | None, typer.Option(help="A file for NDCG against time.")] = None,
    seed: int = 0,
) -> None:
    """Print a line of JSON for each recommender, timed from arrays to every source's top 20."""
    if Path(data).is_dir():
        split = read_split(Path(data), joined)
    else:
        split = gcl.evaluate.hold_out_edges(gcl.datasets.load(data).graph, 0.15, seed=seed)

    def run_all() -> Iterator[Row]:
        for step_count in (None, *(steps or [])):
            jax.clear_caches()
            yield [run_jaxgcl(split, seed, step_count) for _ in range(1 + warm)][-1]
        for count in iterations or (2, 5, 15) if peer else ():
            yield run_implicit(split, peer, count)
        for name, scorer in gcl.evaluate.link_baselines(split).items() if baselines else ():
            yield {"name": name} | gcl.evaluate.link_scores(scorer, split, most_sources=None)

    rows = []
    for row in run_all():
        rows.append({key: round(x, 2) if isinstance(x, float) else x for key, x in row.items()})
        print(json.dumps(rows[-1]), flush=True)
    if plot:
        draw_plot([row for row in rows if "seconds" in row], Path(data).name).savefig(plot)


def read_split(directory: Path, joined: bool) -> gcl.evaluate.EdgeSplit:
    """Read a split in the format of LightGCN's authors."""
    parts = {}
    for path in directory.glob("*.txt"):
        lines = [line.split() for line in path.read_text().splitlines()]
        parts[path.stem] = np.array([(line[0], item) for line in lines for item in line[1:]], int)
    user_count, item_count = np.concatenate(list(parts.values())).max(0) + 1
    train = np.concatenate([parts[name] for name in ("train", "valid")[: 1 + joined]])
    train, test = (x + np.array([0, user_count]) for x in (train, parts["test"]))
    graph = gcl.HostGraph.of(gcl.Edges(*train.T), {"user": user_count, "item": item_count})
    return gcl.evaluate.EdgeSplit(graph, test, test[:0])


def run_jaxgcl(split: gcl.evaluate.EdgeSplit, seed: int, steps: int | None) -> Row:
    """Fit as `jaxgcl recommend` does or, with `steps`, with nothing held out."""
    started = time.perf_counter()
    recommender = gcl.Recommender.fit(seed, split.graph, steps=steps, holdout=steps is None)
    table, catalog = recommender.top(k=_K), recommender.catalog
    setting = "default" if steps is None else f"{steps} steps"
    row = {"name": "jaxgcl", "setting": setting, "seconds": time.perf_counter() - started}
    top = np.full((len(catalog.ids), _K), -1)
    sources, targets = (catalog.get_role_rows(table[role], role) for role in ("source", "target"))
    top[sources, table["rank"] - 1] = targets
    row |= score_top(top, split, (catalog.sources, catalog.targets))
    if len(split.negative):
        row |= link_metrics.score_classification(recommender.scorer, *split[1:])
        row["embedding_roc_auc"] = gcl.evaluate.link_scores(recommender.embeddings, split)[
            "roc_auc"
        ]
    return row


def run_implicit(split: gcl.evaluate.EdgeSplit, python: Path | None, iterations: int) -> Row:
    """Run the rival in a process of its own, on a graph of users and items."""
    graph, script = split.graph, Path(__file__).with_name("recommend_peer.py")
    if "user" not in getattr(graph, "nodes", ()):
        raise typer.BadParameter("--peer needs a directory of users and items.")
    users, items = graph.rows["user"], graph.rows["item"]
    with tempfile.TemporaryDirectory() as directory:
        sp.save_npz(Path(directory, "train"), graph.adjacency()[users, items])
        command = [python, "-W", "ignore", script, directory, iterations]
        seconds = json.loads(subprocess.check_output(list(map(str, command))).splitlines()[-1])
        top = np.load(Path(directory, "top.npy")) + items.start
    row = {"name": "implicit ALS, tuned", "setting": f"{iterations} iterations"} | seconds
    return row | score_top(top, split, (graph.types == "user", graph.types == "item"))


def score_top(top: np.ndarray, split: gcl.evaluate.EdgeSplit, masks: link_metrics.NodeMasks) -> Row:
    """Score each source's best targets, given as a row of `top`."""
    truth = link_metrics.to_pair_matrix(split.positive, masks)
    sources = link_metrics.sample_sources(truth, None)
    return link_metrics.score_top_targets(top[sources], truth[sources], _K)


def draw_plot(rows: list[Row], title: str) -> Figure:
    """Draw a line for each recommender, through its settings."""
    figure = Figure((6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for name in dict.fromkeys(row["name"] for row in rows):
        points = sorted(
            (x["seconds"], x["ndcg@20"], x["setting"]) for x in rows if x["name"] == name
        )
        axes.plot(*list(zip(*points, strict=True))[:2], "o-", label=name)
        for seconds, ndcg, setting in points:
            axes.annotate(setting, (seconds, ndcg), (4, -11), textcoords="offset points", size=8)
    axes.set(title=title, xlabel="Seconds from arrays to every user's top 20", ylabel="NDCG@20")
    axes.margins(0.15)
    axes.set_xlim(left=0)
    axes.legend(loc="lower right")
    return figure


if __name__ == "__main__":
    typer.run(main)
