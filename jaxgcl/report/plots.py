"""Plots, as Matplotlib figures. They touch no global state of pyplot."""

from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxgcl import evaluate
from jaxgcl.report import maps
from jaxgcl.report.scores import NAMES, ScoreTable
from jaxgcl.report.sections import printable
from jaxgcl.tasks.clustering import cluster

_MAP_NODES = 1200
_COLOURS = matplotlib.colormaps["tab20"](np.r_[0:14:2, 16:20:2, 1:14:2])  # Without its greys.


def loss_curve(losses: Any) -> Figure:
    """Plot the loss at each step."""
    figure, axes = _figure(3)
    axes.plot(np.arange(1, len(losses) + 1), losses, linewidth=1)
    axes.set(xlabel="Step", ylabel="Loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def score_bars(scores: ScoreTable) -> Figure:
    """Plot each embedding's test accuracy, from a map of names to `Scores.summary()`."""
    figure, axes = _figure(0.8 + 0.35 * len(scores))
    bars = axes.barh(
        [NAMES.get(name, name) for name in scores],
        [row["accuracy"] for row in scores.values()],
        color=["C0" if name == "trained" else "0.7" for name in scores],
    )
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.set(xlabel="Test accuracy (%)", xlim=(0, 100))
    axes.invert_yaxis()
    return figure


def embedding_map(embeddings: Any, labels: Any = None) -> Figure:
    """Plot a t-SNE map of at most 1,200 nodes, coloured by label or else by cluster."""
    if labels is None:
        codes = cluster(embeddings)
        names = [f"Cluster {i + 1}" for i in range(codes.max() + 1)]
    else:
        codes, classes = evaluate.encode_labels(labels)
        names = list(map(printable, classes))
    shown, points = maps.layout(embeddings, codes, _MAP_NODES)
    codes = codes[shown]
    figure, axes = _figure(5)
    largest = np.argsort(-np.bincount(codes[codes >= 0]), kind="stable")[: len(_COLOURS)]
    groups = [(names[c], codes == c, _COLOURS[i]) for i, c in enumerate(np.sort(largest))]
    groups.append(("Other or unlabelled", ~np.isin(codes, largest), "0.75"))
    drawn = {
        axes.scatter(*points[members].T, s=12, color=colour, linewidths=0): name[:40]
        for name, members, colour in groups
        if members.any()
    }
    legend = figure.legend(drawn, drawn.values(), loc="outside right upper", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # A label with two dollar signs is not a formula.
    axes.set_axis_off()
    return figure


def _figure(height: float) -> tuple[Figure, Any]:
    figure = Figure(figsize=(8, height), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes
