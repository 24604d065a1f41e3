"""Whole jobs as single calls, with their model files and folders."""

lazy from .jobs import embed, fit
lazy from .recommending import Recommendations, recommend
lazy from .results import Run, load

__all__ = ["Recommendations", "Run", "embed", "fit", "load", "recommend"]
