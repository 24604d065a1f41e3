"""Scores in words and in rows, the same in the terminal and on the page."""

from jaxgcl.report.sections import Section

ScoreTable = dict[str, dict[str, float]]
NAMES = {
    "untrained predictor": "The same predictor, untrained embeddings",
    "without embeddings": "The same predictor, no embeddings",
    "history": "No training: linear on history",
    "trained": "The embeddings alone",
    "untrained": "The embeddings at step 0",
    "features": "No training: features",
    "two hops": "No training: two hops",
    "both": "No training: both",
    "majority": "The same answer for all",
}
MEASURES = {"accuracy": "Accuracy", "macro_f1": "Macro-F1", "roc_auc": "ROC-AUC"}
MEASURES |= {"pr_auc": "PR-AUC", "precision_at_top": "Precision at the top", "micro_f1": "Micro-F1"}
MEASURES |= {"r2": "R²", "rank_correlation": "Rank correlation", "mae": "Mean error"}


def score_rows(scores: ScoreTable) -> tuple[list[str], list[list[str]]]:
    """Return the headings and the rows of a table of scores."""
    measures = [m for m in MEASURES if all(m in row for row in scores.values())]

    def cell(row: dict[str, float], measure: str) -> str:
        spread = row["accuracy_std"] if measure == "accuracy" else 0
        return f"{row[measure]:.1f}" + (f" ± {spread:.1f}" if spread else "")

    rows = [[NAMES.get(n, n), *(cell(row, m) for m in measures)] for n, row in scores.items()]
    return ["Embedding", *(MEASURES[m] for m in measures)], rows


def probe_section(scores: ScoreTable, where: str = "") -> Section:
    """Show a linear probe's scores."""
    varies = any(row.get("accuracy_std") for row in scores.values())
    legend = "; ± is the deviation over splits" if varies else ""
    text = f"{verdict(scores)} Test scores in percent{where}{legend}."
    return Section("The embeddings under a linear probe", text, *score_rows(scores), summary=True)


def verdict(scores: ScoreTable) -> str:
    """Say in one sentence whether training helped, against the best of the other rows."""
    if len(scores) < 2:
        return "There are no scores, so whether training helped was not measured."
    # With two classes, accuracy can hide everything behind the larger one.
    measure = "roc_auc" if all("roc_auc" in row for row in scores.values()) else "accuracy"
    rival = max((name for name in scores if name != "trained"), key=lambda n: scores[n][measure])
    ours, theirs = scores["trained"][measure], scores[rival][measure]
    noise = max(0.5, scores["trained"]["accuracy_std"])
    outcome = "helped" if ours > theirs else "did not help"
    outcome = "made no clear difference" if abs(ours - theirs) <= noise else outcome
    what = "ROC-AUC" if measure == "roc_auc" else measure
    return f"Training {outcome}: {what} is {ours:.1f}, against {theirs:.1f} at best without it."
