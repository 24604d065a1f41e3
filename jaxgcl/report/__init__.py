"""Plots, and the report."""

lazy from jaxgcl.report.page import html
lazy from jaxgcl.report.plots import embedding_map, loss_curve, score_bars
lazy from jaxgcl.report.scores import ScoreTable, score_rows, verdict
lazy from jaxgcl.report.sections import Section

__all__ = [
    "ScoreTable",
    "Section",
    "embedding_map",
    "html",
    "loss_curve",
    "score_bars",
    "score_rows",
    "verdict",
]
