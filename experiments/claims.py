"""The papers' headline figures and claims, as cells of the studies."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.stats

from experiments.budgets import CITATIONS, GCA_GRAPHS
from experiments.studies import ASP_ABLATED, PROTOCOL_GRAPHS, WEBKB

Cell = tuple[str, str]
_GCA = "GCA, degree"
# Each is a study, a row and its columns.
HEADLINES = [
    ("gca-centrality", _GCA, GCA_GRAPHS),
    ("asp-distance", "ASP, jaccard", (*CITATIONS, "actor")),
    (
        "asp-protocol",
        "ASP, 60/20/20",
        [g for g in PROTOCOL_GRAPHS if g not in ("wisconsin", "actor")],
    ),
]


class Claim(NamedTuple):
    """In each named comparison, the paper says that the first cell scores above the second."""

    words: str
    study: str
    comparisons: dict[str, tuple[Cell, Cell]]
    by: float = 0  # The least difference that the words mean.


def difference(high: Sequence[float], low: Sequence[float]) -> tuple[float, float]:
    """Return the mean difference between runs of equal seeds, and half of its 95% interval."""
    gaps = np.array([a - b for a, b in zip(high, low, strict=False)])
    if len(gaps) < 2:
        return float(gaps[0]) if len(gaps) else np.nan, np.inf
    return gaps.mean(), scipy.stats.t.ppf(0.975, len(gaps) - 1) * scipy.stats.sem(gaps)


def verdict(differences: Sequence[tuple[float, float]], by: float = 0) -> str:
    """Confirm a claim if every interval lies above `by`, and contradict it if any lies below."""
    if any(gap + reach < by for gap, reach in differences):
        return "contradicted"
    return "confirmed" if all(gap - reach > by for gap, reach in differences) else "undecided"


def _rows(words: str, study: str, high: str, low: str, graphs: tuple[str, ...]) -> Claim:
    return Claim(words, study, {graph: ((high, graph), (low, graph)) for graph in graphs})


def _corner(words: str, edges: float, columns: float, by: float = 0) -> Claim:
    cells = ("edges 0.1", "columns 0.1"), (f"edges {edges}", f"columns {columns}")
    return Claim(words, "gca-rates", {GCA_GRAPHS[0]: cells}, by)


_COMPUTERS = GCA_GRAPHS[1:2]
CLAIMS = [
    *(
        _rows(f"GCA beats {words}", "gca-centrality", _GCA, row, GCA_GRAPHS)
        for words, row in (
            ("raw features", "raw features"),
            ("DGI", "DGI"),
            ("MVGRL", "MVGRL"),
            ("a supervised GCN", "supervised GCN"),
            ("its own step 0 (our question)", "GCA, step 0"),
            ("two hops without training (our question)", "two hops"),
        )
    ),
    _rows("Adaptive edges help GCA", "gca-ablation", _GCA, "uniform edges", _COMPUTERS),
    _rows("Adaptive columns help GCA", "gca-ablation", _GCA, "uniform columns", _COMPUTERS),
    _rows("GCA beats GRACE", "gca-ablation", _GCA, "both uniform", _COMPUTERS),
    _corner("Both rates at 0.9 cost GCA over 5 points (the paper has about 12)", 0.9, 0.9, by=5),
    _corner("The edges' rate alone at 0.9 costs GCA accuracy (our question)", 0.9, 0.1),
    _corner("The columns' rate alone at 0.9 costs GCA accuracy (our question)", 0.1, 0.9),
    _rows(
        "The cap helps GCA at 0.9 (our question)", "gca-cap", "cap 0.7", "no cap", GCA_GRAPHS[:1]
    ),
    *(
        _rows(f"ASP beats {row}", "asp-distance", "ASP, jaccard", row, (*CITATIONS, *WEBKB))
        for row in ("DGI", "MVGRL")
    ),
    _rows(
        "Jaccard suits ASP", "asp-distance", "ASP, jaccard", "ASP, cosine", (*CITATIONS, "actor")
    ),
    _rows("Cosine suits ASP", "asp-distance", "ASP, cosine", "ASP, jaccard", WEBKB),
    *(
        _rows(f"ASP needs its {n} loss", "asp-ablation", "ASP", f"no {n} loss", ASP_ABLATED)
        for n in ("attribute", "structure", "cross")
    ),
    Claim(
        "A large k and l suit ASP",
        "asp-texas-grid",
        {"texas": (("k = 70", "l = 30"), ("k = 20", "l = 10"))},
    ),
]
