"""Missing links: holding out edges, and how well scores find them again."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike
lazy from sklearn import metrics
lazy from sklearn.preprocessing import normalize

from jaxgcl.evaluate.ranking import PairScorer
from jaxgcl.graph.edges import Edges
from jaxgcl.graph.host_graph import GraphLike, to_host_graph
from jaxgcl.preprocess.interaction_graph import get_source_target_masks
from jaxgcl.preprocess.pairs import (
    PairTable,
    RatingScale,
    decode_pairs,
    encode_pairs,
    to_symmetric_matrix,
)

NodeMasks = tuple[np.ndarray, np.ndarray]  # Masks of the sources and of the targets.


class EdgeSplit(NamedTuple):
    """A graph to fit on, the edges held out of it, and as many pairs that were never edges."""

    graph: Any
    positive: np.ndarray
    negative: np.ndarray


def hold_out_edges(
    graph: GraphLike,
    share: float = 0.1,
    *,
    seed: int = 0,
    source: str | None = None,
    target: str | None = None,
) -> EdgeSplit:
    """Remove a fraction of the linked pairs, in both directions and all relations, before fitting.

    If edges have times, the pairs that were first linked last are taken, and else random ones.
    Pairs with a weight of 0 or a low rating stay in the graph.

    Args:
        graph: A `Graph`, or `Tables`. The split holds the same kind, with its ids and types.
        share: Of the pairs that link a source to a target.
        seed: Of the random choices.
        source: The type of the pairs' first nodes. By default, that of the first edge.
        target: The type of their second nodes.
    """
    host = to_host_graph(graph)
    masks = get_source_target_masks(host, source, target)
    scale, rng = RatingScale.fit(host.edges.ratings), np.random.default_rng(seed)
    table = PairTable.from_graph(host, scale)
    pairs, is_link = table.orient(*masks)
    liked = np.flatnonzero(is_link & table.find_likes(scale))
    total, unlinked_count = len(liked), _count_pairs(masks) - int(is_link.sum())
    count = round(share * total)
    if not 0 < count < total or unlinked_count < count:
        raise ValueError(
            f"`share` is {share}, which holds out {count} of {total} linked pairs. That must "
            f"be some but not all, and no more than the {unlinked_count} unlinked pairs."
        )
    if table.times is None:
        positive = pairs[rng.choice(liked, count, replace=False)]
    else:
        positive = pairs[liked[np.lexsort((rng.random(total), table.times[liked, 0]))[-count:]]]
    is_held_out = np.isin(encode_pairs(*host.edges[:2]), encode_pairs(*positive.T))
    negative = sample_unlinked_pairs(pairs[is_link], masks, count, rng)
    split = EdgeSplit(host.with_edges(host.edges.take(~is_held_out)), positive, negative)
    if graph is host:
        return split
    return split._replace(
        graph=graph.with_adjacency(split.graph.adjacency(), directed=host.directed)
    )


def sample_unlinked_pairs(
    linked: np.ndarray, masks: NodeMasks, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw `count` distinct pairs of a source and a target, or all that `linked` leaves.

    `linked` lists pairs of a source and a target, each once.
    """
    sources, targets = map(np.flatnonzero, masks)
    linked_keys, keys = encode_pairs(*linked.T), np.zeros(0, np.int64)
    sample_size = min(count, _count_pairs(masks) - len(linked))
    while len(keys) < sample_size:
        i, j = (rows[rng.integers(len(rows), size=2 * count + 1000)] for rows in (sources, targets))
        keys = np.union1d(keys, np.setdiff1d(encode_pairs(i, j)[i != j], linked_keys))
    pairs = decode_pairs(rng.choice(keys, sample_size, replace=False))
    return np.where(masks[0][pairs[:, :1]], pairs, pairs[:, ::-1])


def to_pair_matrix(pairs: np.ndarray, masks: NodeMasks) -> sp.csr_array:
    """Mark pairs in a matrix `[source, target]`; both ways, if the sides are the same nodes."""
    matrix = sp.csr_array((np.ones(len(pairs), bool), tuple(pairs.T)), (len(masks[0]),) * 2)
    return matrix + matrix.T if _is_unipartite(masks) else matrix


def link_prediction(embeddings: ArrayLike, split: EdgeSplit) -> dict[str, float]:
    """Rank the held-out pairs by cosine: ROC-AUC and average precision, in percent."""
    scorer = PairScorer.from_embeddings(normalize(np.asarray(embeddings)))
    truth, scores = _score_labeled_pairs(scorer, split.positive, split.negative)
    return {
        "roc_auc": 100 * metrics.roc_auc_score(truth, scores),
        "average_precision": 100 * metrics.average_precision_score(truth, scores),
    }


def link_scores(
    embeddings: ArrayLike | PairScorer,
    split: EdgeSplit,
    k: int = 20,
    *,
    between: NodeMasks | None = None,
    most_sources: int | None = 10_000,
) -> dict[str, float]:
    """Score inner products on held-out edges, in percent.

    Recall and NDCG rank all targets that a source has no edge to in `split.graph`, and are
    averaged over the sources that have a held-out edge. ROC-AUC compares the
    held-out pairs with the unlinked ones. Hits is their fraction above the 100th best of those.
    Those two are left out if no pair is unlinked, and Hits if 100 or fewer are. Ties in a ranking
    are broken at random.

    Args:
        embeddings: A row for each node, or one of `link_baselines`.
        split: From `hold_out_edges`.
        k: The length of the rankings.
        between: Masks of the sources and the targets. By default, the types of the held-out pairs.
        most_sources: Rank for a sample of this size, which gives a mean within about 0.2 points.
    """
    scorer = (
        embeddings if isinstance(embeddings, PairScorer) else PairScorer.from_embeddings(embeddings)
    )
    host, between = to_host_graph(split.graph), between or _infer_masks(split)
    if scorer.right.shape[0] != host.num_nodes or k < 1:
        raise ValueError(
            f"There are {scorer.right.shape[0]} embeddings for {host.num_nodes} nodes, and `k` is "
            f"{k}. Each node needs one, and `k` must be positive."
        )
    truth = to_pair_matrix(split.positive, between)
    known = to_symmetric_matrix(np.stack(host.edges[:2], 1), host.num_nodes)
    sources, targets = sample_sources(truth, most_sources), np.flatnonzero(between[1])
    rankings = score_rankings(scorer, truth, sources, targets, known, k)
    return rankings | score_classification(scorer, split.positive, split.negative)


def score_rankings(
    scorer: PairScorer,
    truth: sp.csr_array,
    sources: np.ndarray,
    targets: np.ndarray,
    excluded: sp.csr_array,
    k: int = 20,
) -> dict[str, float]:
    """Return Recall@k and NDCG@k in percent, over `sources`, which have entries in `truth`."""
    top = scorer.rank_targets(sources, targets, excluded, k).targets
    return score_top_targets(top, truth[sources], k)


def score_top_targets(top: np.ndarray, truth: sp.csr_array, k: int) -> dict[str, float]:
    """Score a ranking, padded with -1, for each row of `truth`."""
    hits = truth[np.arange(len(top))[:, None], np.maximum(top, 0)].toarray() & (top >= 0)
    counts = truth.sum(1)
    discounts = 1 / np.log2(2 + np.arange(top.shape[1]))
    ideal = discounts.cumsum()[np.minimum(counts, len(discounts)) - 1]
    results = {f"recall@{k}": hits.sum(1) / counts, f"ndcg@{k}": hits @ discounts / ideal}
    return {name: 100 * float(np.mean(values)) for name, values in results.items()}


def score_classification(
    scorer: PairScorer, positive: np.ndarray, negative: np.ndarray
) -> dict[str, float]:
    """Return ROC-AUC and Hits@100 in percent, as far as there are enough `negative` pairs."""
    is_linked, scores = _score_labeled_pairs(scorer, positive, negative)
    results = {}
    if len(negative):
        results["roc_auc"] = metrics.roc_auc_score(is_linked, scores)
    if len(negative) > 100:
        results["hits@100"] = np.mean(scores[is_linked] > np.sort(scores[~is_linked])[-100])
    return {name: 100 * float(value) for name, value in results.items()}


def link_baselines(split: EdgeSplit, *, between: NodeMasks | None = None) -> dict[str, PairScorer]:
    """Return what scores pairs without training, from `split.graph`, for `link_scores`.

    - Popularity is the product of the two degrees, each plus 1.
    - Item to item sums, over the source's neighbours, their similarity to the target: `A S²`,
      where `S = D^-1/2 A D^-1/2`.
    - Adamic-Adar sums `1 / log(degree)` over common neighbours. Two types have none, so there the
      sum is over paths of three edges, with that weight for both inner nodes.

    Pairs with a weight of 0 or a low rating count as no edges.
    """
    host = to_host_graph(split.graph)
    table = PairTable.from_graph(host, RatingScale.fit(host.edges.ratings))
    adjacency = to_symmetric_matrix(table.pairs, host.num_nodes, table.weights)
    return build_baselines(adjacency, _is_unipartite(between or _infer_masks(split)))


def build_baselines(adjacency: sp.csr_array, is_unipartite: bool) -> dict[str, PairScorer]:
    """Return the scorers of `link_baselines` for the entries of a symmetric matrix."""
    a = sp.csr_array(adjacency > 0, dtype=np.float32)
    degrees = a.sum(1)
    scale = np.maximum(degrees, 1) ** -0.5
    s = sp.csr_array(a * scale * scale[:, None])
    weighted = sp.csr_array(a / np.log(degrees.clip(2)))
    return {
        "popularity": PairScorer.from_embeddings(1 + degrees[:, None]),
        "item to item": PairScorer(lambda rows: a[rows] @ s, s),
        "Adamic-Adar": PairScorer(
            lambda rows: weighted[rows] if is_unipartite else weighted[rows] @ weighted, a
        ),
    }


def sample_sources(truth: sp.csr_array, max_count: int | None) -> np.ndarray:
    """Return a fixed sample of the rows that have an entry, or all of them if they are few."""
    rows = np.flatnonzero(np.diff(truth.indptr))
    return np.sort(np.random.default_rng(0).permutation(rows)[:max_count])


def _score_labeled_pairs(
    scorer: PairScorer, positive: np.ndarray, negative: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    pairs = np.concatenate([positive, negative])
    return np.arange(len(pairs)) < len(positive), scorer.score_pairs(*pairs.T)


def _infer_masks(split: EdgeSplit) -> NodeMasks:
    host = to_host_graph(split.graph)
    endpoints = (
        np.r_[held_out, remaining]
        for held_out, remaining in zip(split.positive.T, host.edges, strict=False)
    )
    return get_source_target_masks(host.with_edges(Edges(*endpoints)))


def _is_unipartite(masks: NodeMasks) -> bool:
    return bool((masks[0] & masks[1]).any())


def _count_pairs(masks: NodeMasks) -> int:
    sources, targets = (int(side.sum()) for side in masks)
    return sources * (sources - 1) // 2 if _is_unipartite(masks) else sources * targets
