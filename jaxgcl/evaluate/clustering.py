"""Other uses of embeddings: clusters, similar nodes and whole-graph classes."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn import metrics
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from jaxgcl.evaluate.splits import encode_labels
from jaxgcl.preprocess.knn_graph import Neighbours
from jaxgcl.tasks.clustering import cluster
from jaxgcl.tasks.similarity import find_nearest_rows, similar


def clustering_scores(
    embeddings: ArrayLike, labels: ArrayLike, *, seed: int = 0
) -> dict[str, float]:
    """Compare as many clusters as there are classes with the labels: NMI and ARI, in percent."""
    y, classes = encode_labels(labels)
    pair = y[y >= 0], cluster(embeddings, len(classes), seed=seed)[y >= 0]
    return {
        "nmi": 100 * metrics.normalized_mutual_info_score(*pair),
        "ari": 100 * metrics.adjusted_rand_score(*pair),
    }


def most_similar(embeddings: ArrayLike, node: int | str, k: int = 10) -> Any:
    """Return the k other nodes nearest to one by cosine, nearest first.

    An integer is a row, and gives `Neighbours`. Text is an id, and gives `tasks.similar`'s frame.
    """
    if isinstance(node, str):
        return similar(embeddings, node, k)
    rows, cosines = find_nearest_rows(np.asarray(embeddings), node, k)
    return Neighbours(rows, 1 - cosines)


def svm_accuracy(
    embeddings: ArrayLike, labels: ArrayLike, *, folds: int = 10, seed: int = 0
) -> np.ndarray:
    """Cross-validate an SVM, as is usual for whole graphs. Returns each fold's accuracy in percent.

    Its strength is chosen by a further cross-validation inside each training fold.
    """
    y, _ = encode_labels(labels)
    search = GridSearchCV(make_pipeline(StandardScaler(), SVC()), {"svc__C": np.logspace(-1, 3, 5)})
    outer = StratifiedKFold(folds, shuffle=True, random_state=seed)
    return 100 * cross_val_score(search, np.asarray(embeddings)[y >= 0], y[y >= 0], cv=outer)
