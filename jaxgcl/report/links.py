"""The report's sections on recommendations and missing links."""

from collections.abc import Mapping, Sized

lazy import pandas as pd

from jaxgcl.report.sections import Section
lazy from jaxgcl.tasks.recommendation.estimation import LinkEvaluation

_MEASURES = {"recall@20": "Recall@20", "ndcg@20": "NDCG@20", "roc_auc": "ROC-AUC"}
_MEASURES |= {"hits@100": "Hits@100"}
_FEW_EDGES = 200  # With fewer held out, NDCG is uncertain by several points.
_SHOWN = 20
_HELD_OUT_EDGES = {
    "random": "random edges of {:,} sources",
    "newest": "of the newest edges, from {:,} sources with a history",
    "newest of each source": "edges, the newest of each of {:,} sources with a history",
}


def describe_estimate(estimate: LinkEvaluation | None) -> list[Section]:
    """Show the scores on held-out edges beside the baselines', and those of new sources apart."""
    title = "How well held-out edges are found"
    if estimate is None:
        return [Section(title, "There are too few edges to hold any out.", summary=True)]
    ndcg = {name: row["ndcg@20"] for name, row in estimate.scores.items()}
    model_ndcg, baseline = ndcg.pop("model"), max(ndcg, key=ndcg.__getitem__)
    outcome = "is ahead" if model_ndcg > ndcg[baseline] else "is behind"
    if abs(model_ndcg - ndcg[baseline]) <= 20 / estimate.held_out**0.5:  # About a standard error.
        outcome = "makes no clear difference"
    text = (
        f"The model {outcome}: NDCG@20 is {model_ndcg:.1f}, against {ndcg[baseline]:.1f} for "
        f"{baseline}. Scores are in percent, on {estimate.held_out:,} "
        f"{_HELD_OUT_EDGES[estimate.strategy].format(estimate.source_count)}"
        f"{', which are too few to be exact' * (estimate.held_out < _FEW_EDGES)}. "
    )
    if estimate.fallback:
        text += (
            f"The fitted score was behind {estimate.fallback} on these edges, so that baseline "
            "was mixed in until it was not. This makes the model's figures optimistic."
        )
    else:
        text += "Neither training nor the choice of settings had seen them."
    text += " The delivered model has learned them too."
    if estimate.share < 1:
        text += (
            f" Training and scoring saw only the best-linked {estimate.share:.0%} of "
            "the nodes. The others are embedded from their neighbours, and may score lower."
        )
    sections = [_tabulate_scores(title, text, estimate.scores)]
    if new := estimate.new_sources:
        text = (
            f"{new.source_count:,} sources had no edge before their {new.held_out:,} held-out "
            "ones. They count neither in the table above nor in the choice of settings."
        )
        sections.append(_tabulate_scores("New sources", text, new.scores))
    return sections


def describe_weights(weights: Mapping[str, float]) -> Section:
    """Show the terms of the score."""
    scale = weights.get("embeddings") or 1
    rows = [[name, f"{weight / scale:.3f}"] for name, weight in weights.items() if weight]
    text = "A score is the sum of these terms, each times its weight."
    return Section("What a score is made of", text, ["Term", "Weight"], rows)


def recommendations(links: pd.DataFrame, candidates: Sized | None) -> Section:
    """Show the first recommendations, and how many targets they spread over."""
    text = (
        f"{len(links):,} recommendations, for {links['source'].nunique():,} sources, name "
        f"{links['target'].nunique():,} different targets. Known edges are left out."
    )
    if candidates is not None:
        text += f" Only {len(candidates):,} targets were candidates, unlike in any estimate."
    return _first_rows("Recommendations", text, links)


def pairs(scored: pd.DataFrame) -> Section:
    """Show the first of the pairs that were asked about."""
    return _first_rows("The given pairs", "A higher score means a likelier link.", scored)


def _tabulate_scores(title: str, text: str, scores: Mapping[str, Mapping[str, float]]) -> Section:
    measures = [name for name in _MEASURES if name in scores["model"]]
    rows = [
        ["The model" if name == "model" else f"No training: {name}"]
        + [f"{row[measure]:.1f}" for measure in measures]
        for name, row in scores.items()
    ]
    return Section(
        title, text, ["Scored by", *map(_MEASURES.__getitem__, measures)], rows, summary=True
    )


def _first_rows(title: str, text: str, frame: pd.DataFrame) -> Section:
    rows = [[*row[:-1], f"{row[-1]:.4f}"] for row in frame[:_SHOWN].itertuples(index=False)]
    text += f" These are the first {_SHOWN}." * (len(frame) > _SHOWN)
    return Section(title, text, list(frame.columns), rows)
