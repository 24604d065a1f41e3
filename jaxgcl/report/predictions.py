"""What a report says about a predictor."""

from typing import Any

import numpy as np
import pandas as pd

from jaxgcl.evaluate.metrics import CrossValidationResult, compute_ranking_metrics
from jaxgcl.report.scores import MEASURES, NAMES
from jaxgcl.report.sections import Section
lazy from jaxgcl.tasks.prediction.predictor import Predictor
lazy from jaxgcl.tasks.prediction.targets import Target
lazy from jaxgcl.tasks.prediction.temporal import TREES, TemporalPredictor

_MOST_ROWS, _MOST_CONFUSED = 40, 12
_EVIDENCE = {
    "embedding, curved": "embedding",
    "features": "own columns",
    "features, curved": "own columns",
    "two hops": "neighbours' columns",
    "both": "own and neighbours' columns",
    "trees": "trees on columns, neighbours and degrees",
}


def quality(estimate: CrossValidationResult, target: Target) -> Section:
    """Set the delivered predictor's scores beside simpler models', and say whether it leads."""
    first, (rival, low, high) = next(iter(estimate.scores)), estimate.lead

    def cell(measure: str, x: float) -> str:
        return f"{x:.3g}" if measure == "mae" else f"{x:z.1f}"

    own = [
        f"{cell(m, x)} ({' to '.join(cell(m, end) for end in estimate.intervals[m])})"
        for m, x in estimate.scores.items()
    ]
    rows = [
        [NAMES[name], *map(cell, row, row.values(), strict=True)]
        for name, row in estimate.others.items()
    ]
    measure, score = MEASURES[first], estimate.scores[first]
    outcome = "are better than" if low > 0 else "are worse than" if high < 0 else "are level with"
    text = (
        f"The predictions {outcome} the best linear baseline: {measure} is {score:z.1f}, against "
        f"{estimate.others[rival][first]:z.1f}."
    )
    if estimate.gain:
        name, low, high = estimate.gain
        subject = "Training" if name == "untrained predictor" else "Using the embeddings"
        outcome = "helped" if low > 0 else "did harm" if high < 0 else "made no clear difference"
        other_score = estimate.others[name][first]
        text += f" {subject} {outcome}: without it, this predictor has {other_score:z.1f}."
    text += (
        f" Scores are in percent, over {len(estimate.truth):,} labels, with 95% intervals. The "
        f"split was {estimate.split}."
    )
    if estimate.rare is not None:
        count = np.sum(estimate.truth == estimate.rare)
        text += (
            f" The ranking scores are for {str(target.names[estimate.rare])!r}, and the top is "
            f"its {count:,} places."
        )
    text += " The label has a long tail, so its logarithm is scored." * target.logarithm
    if estimate.scores[first] >= 99:
        text += " A score this high can mean that a column is known only once the answer is."
    headings = ["", *(MEASURES[measure] for measure in estimate.scores)]
    return Section(
        "How good the predictions are", text, headings, [["Delivered", *own], *rows], summary=True
    )


def errors(estimate: CrossValidationResult, target: Target) -> list[Section]:
    """Count each class, and show what it is mistaken for; or for a number, plot the residuals."""
    truth, outputs = estimate.truth, estimate.outputs
    if target.task == "number":
        low, middle, high = np.quantile(outputs - truth, [0.05, 0.5, 0.95])
        text = (
            f"The median error is {middle:.3g}, and 90% of errors lie from {low:.3g} to {high:.3g}"
        )
        text += ", in the logarithm." if target.logarithm else "."
        return [Section("Residuals", text, points=np.c_[truth, outputs][:1500].tolist())]
    by_tag, predicted = target.task == "tags", outputs.argmax(1)
    counts = truth.sum(0) if by_tag else np.bincount(truth, minlength=len(target.names))
    order, rows = np.argsort(-counts, stable=True), []
    for k in order[:_MOST_ROWS]:
        real, chosen = (
            (truth[:, k], outputs[:, k] > 0.5) if by_tag else (truth == k, predicted == k)
        )
        with np.errstate(invalid="ignore"):
            area = compute_ranking_metrics(real, outputs[:, k], np.ones((1, len(real))))["pr_auc"][
                0
            ]
        rates = (100 * np.sum(real & chosen) / max(x.sum(), 1) for x in (chosen, real))
        rows.append([target.names[k], f"{counts[k]:,}", *(f"{x:.1f}" for x in (*rates, area))])
    text = f"The {_MOST_ROWS} largest of {len(order):,}." * (len(order) > _MOST_ROWS)
    shades = [[0, counts[k] / counts.max()] for k in order[:_MOST_ROWS]]
    headings = "", "Labelled nodes", "Precision", "Recall", "PR-AUC"
    sections = [Section("Tags" if by_tag else "Classes", text, headings, rows, shades)]
    if by_tag:
        return sections
    names = [*target.names[order[:_MOST_CONFUSED]], *["(others)"] * (len(order) > _MOST_CONFUSED)]
    place, confusion = (
        np.minimum(np.argsort(order), _MOST_CONFUSED),
        np.zeros((len(names),) * 2, int),
    )
    np.add.at(confusion, (place[truth], place[predicted]), 1)
    rows = [[name, *row] for name, row in zip(names, confusion.tolist(), strict=True)]
    shades = [[0, *(row / max(row.sum(), 1))] for row in confusion]
    text = "Each row is a true class, and each column what was predicted without the node's label."
    return [*sections, Section("Confusion matrix", text, ["", *names], rows, shades)]


def grounds(
    estimate: CrossValidationResult,
    predictor: Predictor | TemporalPredictor,
    columns: np.ndarray | None,
) -> Section:
    """Show which evidence moves the predictions. `columns` names each feature's column."""
    shares = pd.Series(estimate.shares, dtype=float).rename(_EVIDENCE).groupby(level=0).sum()
    shares = shares[shares >= 0.5].sort_values(ascending=False)
    text = (
        "Each kind of evidence's share in what moves the predictions. Kinds overlap, and one can "
        "stand in for another."
    )
    if isinstance(predictor, TemporalPredictor):
        if forest := predictor.members.get(TREES):
            text += _describe_importances("The", forest.importances, predictor.history.names)  # type: ignore[union-attr]
    elif columns is not None and estimate.shares.get("trees", 0) >= 5:
        seen = predictor.views.columns
        importances = predictor.members["trees"].importances[: len(seen)]  # type: ignore[union-attr]
        text += _describe_importances("Of the node's own columns, the", importances, columns[seen])
    rows = [[name.capitalize(), f"{share:.0f}%"] for name, share in shares.items()]
    shades = [[0, share / 100] for share in shares]
    return Section("What the prediction rests on", text, ["Evidence", "Share"], rows, shades)


def _describe_importances(subject: str, importances: np.ndarray, names: Any) -> str:
    largest = pd.Series(importances, list(names)).groupby(level=0).sum().nlargest(5)
    named = [f"{name!r} ({x:.0%})" for name, x in largest[largest >= 0.02].items()]
    return f" {subject} trees rely most on {', '.join(named)}." * bool(named)


def leaders(
    nodes: pd.DataFrame, target: Target, rare: int | None, file: str = "nodes.csv"
) -> list[Section]:
    """List the unlabelled nodes that rank highest: for the rare class, each class, or a number."""
    free = nodes[nodes["predicted"].notna() & (nodes["label"].isna() if "label" in nodes else True)]
    if free.empty:
        return []
    rows: list[list[Any]] = []
    if target.task == "number":
        headings = ["Node", "Predicted"]
        rows = [
            [i, f"{x:.6g}"]
            for i, x in free.nlargest(20, "predicted")[["id", "predicted"]].itertuples(False)
        ]
    else:
        headings = ["Node", "Class" if target.task == "classes" else "Tag", "Probability"]
        names = target.names[:_MOST_ROWS] if rare is None else target.names[[rare]]
        for name in names:
            best = free[["id", f"p_{name}"]].nlargest(max(20 // len(names), 1), f"p_{name}")
            rows += [[i, name, f"{p:.1%}"] for i, p in best.itertuples(False)]
    text = f"Of {len(free):,} rows without a label. {file} has them all."
    return [Section("Top-ranked unlabelled nodes", text, headings, rows)]
