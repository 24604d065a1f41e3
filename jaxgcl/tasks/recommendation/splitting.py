"""Holding out pairs twice: to choose settings, and then to score the result."""

from typing import Literal, NamedTuple

import numpy as np
import scipy.sparse as sp

from jaxgcl.evaluate.link_metrics import to_pair_matrix
from jaxgcl.preprocess.interaction_graph import InteractionGraph

type Strategy = Literal["random", "newest", "newest of each source"]

_FRACTION, _MAX_PAIRS = 0.1, 15_000  # Of each of the two held-out parts.
_MAX_SOURCES = 3000  # That lose pairs, where each source loses its own fraction.
_ENOUGH_SOURCES, _ENOUGH_SOURCE_FRACTION = 500, 0.25  # Either suffices for one cut in time.
_TRAINING, _TUNING, _TEST = range(3)


class Holdout(NamedTuple):
    """A graph, and the liked pairs that it lacks.

    Attributes:
        history: The graph.
        truth: Marks `[source, target]` for the sources that have an edge in `history`.
        new_truth: The same for the other sources. It is empty unless edges have times.
    """

    history: InteractionGraph
    truth: sp.csr_array
    new_truth: sp.csr_array


class PairSplit(NamedTuple):
    """The two holdouts. The history of `test` includes the pairs of `tuning`."""

    tuning: Holdout
    test: Holdout
    strategy: Strategy


def split_pairs(graph: InteractionGraph, rng: np.random.Generator) -> PairSplit:
    """Hold out about a tenth of the links for the test, and the tenth before that for tuning.

    With times, these are the newest links. If too few sources with a history have such links, as
    when each is active only briefly, each source's own newest links are taken.
    """
    pairs, is_link = graph.table.orient(graph.sources, graph.targets)
    links = np.flatnonzero(is_link)
    times = np.zeros(len(links)) if graph.times is None else graph.times[links, 0]
    parts = np.zeros(len(pairs), np.int8)
    has_times = bool(len(links)) and times.min() < times.max()
    if has_times or graph.is_unipartite:
        count = min(int(_FRACTION * len(links)), _MAX_PAIRS)
        newest_first = links[np.lexsort((rng.random(len(links)), -times))]
        parts[newest_first[: 2 * count]] = np.repeat([_TEST, _TUNING], count)
        split = _build_split(graph, pairs, is_link, parts, "newest" if has_times else "random")
        enough = min(_ENOUGH_SOURCES, _ENOUGH_SOURCE_FRACTION * len(np.unique(pairs[links, 0])))
        source_counts = (np.count_nonzero(np.diff(part.truth.indptr)) for part in split[:2])  # type: ignore[union-attr]
        if graph.is_unipartite or min(source_counts) >= enough:
            return split
    sources = pairs[links, 0]
    is_new = ~np.isin(sources, sources[parts[links] != _TEST])
    parts[links] = np.where(is_new, _TEST, _split_by_source(sources, times, rng))
    strategy: Strategy = "newest of each source" if has_times else "random"
    return _build_split(graph, pairs, is_link, parts, strategy)


def _split_by_source(
    sources: np.ndarray, times: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Assign the newest links of a sample of sources to the held-out parts, but never the first."""
    parts, counts = np.zeros(len(sources), np.int8), np.bincount(sources)
    eligible = rng.permutation(np.flatnonzero(counts > 1))[:_MAX_SOURCES]
    eligible = eligible[_FRACTION * (counts[eligible].cumsum() - counts[eligible]) < _MAX_PAIRS]
    rows = np.flatnonzero(np.isin(sources, eligible))
    rows = rows[np.lexsort((rng.random(len(rows)), -times[rows], sources[rows]))]
    owners = sources[rows]
    ages = np.arange(len(rows)) - np.searchsorted(owners, owners)
    # The random offset rounds a source's tenth up or down without bias.
    tenths = (ages + rng.random(len(counts))[owners]) // (_FRACTION * counts[owners])
    parts[rows] = (_TEST - tenths).clip(_TRAINING) * (ages < counts[owners] - 1)
    return parts


def _build_split(
    graph: InteractionGraph,
    pairs: np.ndarray,
    is_link: np.ndarray,
    parts: np.ndarray,
    strategy: Strategy,
) -> PairSplit:
    masks, is_liked = (graph.sources, graph.targets), graph.table.find_likes(graph.rating_scale)

    def build_holdout(part: int) -> Holdout:
        table, is_visible = graph.table, parts < part
        if strategy != "random" and table.times is not None:
            # The start of the held-out period, overall or for each source.
            groups = pairs[:, 0] * (strategy != "newest")
            cutoffs = np.full(len(graph.ids), np.inf)
            np.minimum.at(cutoffs, groups[~is_visible], table.times[~is_visible, 0])
            is_later = table.times > cutoffs[groups, None]
            is_visible &= is_link | ~is_later[:, 0]  # Other relations end there too.
            table = table._replace(times=np.where(is_later, table.times[:, :1], table.times))
        history = graph.with_pairs(table.take(is_visible))
        truth = to_pair_matrix(pairs[(parts == part) & is_liked], masks)
        degrees = np.bincount(history.pairs.ravel(), minlength=len(graph.ids))
        is_new = (degrees == 0)[:, None] & (strategy != "random")
        known_truth, new_truth = (sp.csr_array(truth * mask) > 0 for mask in (~is_new, is_new))
        return Holdout(history, known_truth, new_truth)

    return PairSplit(build_holdout(_TUNING), build_holdout(_TEST), strategy)
