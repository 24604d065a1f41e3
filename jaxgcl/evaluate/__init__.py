"""What labels say about embeddings. Nothing here takes part in fitting."""

from jaxgcl.evaluate.clustering import clustering_scores, most_similar, svm_accuracy
from jaxgcl.evaluate.fine_tuning import FineTuned
from jaxgcl.evaluate.graph_classification import (
    Folds,
    graph_baselines,
    svm_probe,
    weisfeiler_lehman,
)
from jaxgcl.evaluate.link_metrics import (
    EdgeSplit,
    hold_out_edges,
    link_baselines,
    link_prediction,
    link_scores,
)
from jaxgcl.evaluate.logistic_probe import (
    Predictions,
    Scores,
    compute_probe_accuracy,
    default_splits,
    linear_probe,
    predict,
)
from jaxgcl.evaluate.splits import Split, encode_labels, random_splits, splits_from_masks
from jaxgcl.evaluate.untrained_baselines import baselines
from jaxgcl.tasks.clustering import cluster

__all__ = [
    "EdgeSplit",
    "FineTuned",
    "Folds",
    "Predictions",
    "Scores",
    "Split",
    "baselines",
    "cluster",
    "clustering_scores",
    "compute_probe_accuracy",
    "default_splits",
    "encode_labels",
    "graph_baselines",
    "hold_out_edges",
    "linear_probe",
    "link_baselines",
    "link_prediction",
    "link_scores",
    "most_similar",
    "predict",
    "random_splits",
    "splits_from_masks",
    "svm_accuracy",
    "svm_probe",
    "weisfeiler_lehman",
]
