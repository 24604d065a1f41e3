"""Scoring embeddings without labels, on edges that training did not see."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.sparse as sp

from jaxgcl import evaluate
from jaxgcl.graph.host_graph import HostGraph
from jaxgcl.methods import Hop
from jaxgcl.report.scores import NAMES
from jaxgcl.report.sections import Section
from jaxgcl.training import fitting
from jaxgcl.training.model import Model

_MAX_NODES, _MAX_STEPS, _MIN_EDGES = 10_000, 200, 100
_TITLE = "How good the embeddings are"


def validate_links(
    graph: HostGraph, model: Model, seed: int, options: Mapping[str, Any]
) -> tuple[dict[str, Any], Section]:
    """Fit the method again without a tenth of the edges, and rank those among unlinked pairs.

    A large graph is replaced by a subgraph, and a long recipe by its first steps.
    """
    subgraph = (
        graph
        if graph.num_nodes <= _MAX_NODES
        else _sample_subgraph(graph, np.random.default_rng(seed))
    )
    pair_count, split = subgraph.num_nodes * (subgraph.num_nodes - 1) / 2, None
    if _MIN_EDGES <= subgraph.num_edges <= pair_count / 2:
        with contextlib.suppress(ValueError):  # Between two types, nearly all pairs may be linked.
            split = evaluate.hold_out_edges(subgraph, 0.1, seed=seed)
    if split is None:
        text = (
            "Without labels, they are judged by held-out edges. This graph has too few edges, or "
            "too few unlinked pairs, for that."
        )
        return {}, Section(_TITLE, text, summary=True)
    method = model.method
    if isinstance(method, Hop):  # The subgraph might decide otherwise.
        method = method.replace(positions="position" in method.blocks(model.statistics))
    steps = min(method.steps if options["steps"] is None else options["steps"], _MAX_STEPS)
    refitted = fitting.fit(seed, split.graph, method, **{**options, "steps": steps}, progress=False)
    embeddings = {"trained": refitted.embed(split.graph)} | dict(
        evaluate.baselines(split.graph, "robust")
    )
    scores = {
        name: evaluate.link_prediction(z - z.mean(0), split) for name, z in embeddings.items()
    }
    trained_auc, *baseline_aucs = (row["roc_auc"] for row in scores.values())
    noise = 100 / len(split.positive) ** 0.5  # About two standard errors of a ROC-AUC near chance.
    if trained_auc < 50 + noise:
        verdict = "do not tell linked nodes from others, so edges may say little here"
    else:
        margin = trained_auc - max(baseline_aucs)
        comparison = (
            "about as well as"
            if abs(margin) < noise / 3
            else "better than"
            if margin > 0
            else "worse than"
        )
        verdict = f"find missing edges {comparison} embeddings without training"
    text = (
        f"The embeddings {verdict}: ROC-AUC is {trained_auc:.1f}, against {max(baseline_aucs):.1f} "
        f"at best without training and 50 by chance. For this, the method took {steps} steps on "
        f"{subgraph.num_nodes:,} nodes, without {len(split.positive):,} of their edges."
    )
    rows = [
        [NAMES[name], f"{x['roc_auc']:.1f}", f"{x['average_precision']:.1f}"]
        for name, x in scores.items()
    ]
    return scores, Section(_TITLE, text, ["", "ROC-AUC", "Average precision"], rows, summary=True)


def _sample_subgraph(graph: HostGraph, rng: np.random.Generator) -> HostGraph:
    """Return the nodes that many short random walks reach first, with the edges among them."""
    a = graph.cleaned.adjacency
    a = sp.csr_array(a + a.T) if graph.directed else a
    linked, visits = np.flatnonzero(np.diff(a.indptr)), []
    current = rng.choice(linked, 50) if len(linked) else linked
    for _ in range(_MAX_NODES // 10):
        visits.append(current)
        current = a.indices[rng.integers(a.indptr[current], a.indptr[current + 1])]
    nodes, first = np.unique(np.concatenate(visits), return_index=True)
    type_starts = [rows.start for rows in graph.rows.values()]  # No type is left without a node.
    return graph.take(np.union1d(nodes[np.argsort(first)[:_MAX_NODES]], type_starts))
