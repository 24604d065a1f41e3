"""The predictor: base models on each group of features, stacked by out-of-fold predictions."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxgcl.evaluate.metrics import CrossValidationResult
from jaxgcl.graph.host_graph import GraphLike, HostGraph, to_host_graph
from jaxgcl.ops import threads
from jaxgcl.ops.chunking import map_row_chunks
from jaxgcl.preprocess.scaling import subsample_rows
from jaxgcl.serialization.records import Record
from jaxgcl.tasks.prediction import folds as splitting
from jaxgcl.tasks.prediction.features import (
    BASELINES,
    LABELLED,
    TREES,
    WITHOUT_EMBEDDING,
    FeatureExtractor,
    PredictorFeatures,
)
from jaxgcl.tasks.prediction.forest import Forest
from jaxgcl.tasks.prediction.ridge import Ridge
from jaxgcl.tasks.prediction.stacking import StackingEnsemble, summarize_validation
from jaxgcl.tasks.prediction.targets import MAX_TREE_CLASSES, Target, Task

_MAX_LABELS, _MAX_ENTRIES = 200_000, 40_000_000  # Rows, and rows times classes, that are fitted.
_BLOCK_ROWS = 2**16


class TrainingLabels(Record):
    """The labelled nodes, whose labels say something about their neighbours in later graphs too.

    Attributes:
        ids: Their ids, as text.
        types: Their node types.
        labels: Their labels, in the form that `Target.fit` gives.
        reference_components: The leading components of their embeddings, which show whether a later
            graph's nodes of these ids are the same nodes.
    """

    ids: np.ndarray
    types: np.ndarray
    labels: np.ndarray
    reference_components: np.ndarray

    def find_rows(self, graph: HostGraph, features: PredictorFeatures) -> np.ndarray | None:
        """Return each one's row or -1, or None if the graph does not hold most of them."""
        rows = np.full(len(self.ids), -1)
        for node_type, span in graph.rows.items():
            indices = np.flatnonzero(self.types == node_type)
            index = pd.Index(self.ids[indices], object)
            for start in range(span.start, span.stop if indices.size else 0, _BLOCK_ROWS):
                block = np.arange(start, min(start + _BLOCK_ROWS, span.stop))
                positions = index.get_indexer(pd.Index(_get_id_strings(graph, block), object))
                rows[indices[positions[positions >= 0]]] = block[positions >= 0]
        if (matched := np.flatnonzero(rows >= 0)).size < len(rows) / 2:
            return None
        old = self.reference_components[matched[:2000]]
        new = _compute_reference_components(features, rows[matched[:2000]])
        return rows if np.sum((old - new) ** 2) <= np.sum((old - old.mean(0)) ** 2) else None


class Predictor(Record):
    """Predicts a class, a number or tags for each node, from embeddings, features and known labels.

    Attributes:
        target: What is predicted.
        views: What its inputs need.
        members: A base model for each group of features.
        stack: Weights them.
        stranger: Weights those that need no known labels, for a graph that has none of them.
        known: The labels that it learned from.
    """

    target: Target
    views: FeatureExtractor
    members: dict[str, Ridge | Forest]
    stack: StackingEnsemble
    stranger: StackingEnsemble
    known: TrainingLabels

    @classmethod
    def fit(
        cls,
        graph: GraphLike,
        embeddings: ArrayLike,
        labels: Sequence[object] | np.ndarray | None = None,
        *,
        task: Task | None = None,
        blocks: Mapping[str, slice] | None = None,
        beside: Mapping[str, Any] | None = None,
        seed: int = 0,
    ) -> tuple[Predictor, CrossValidationResult | None]:
        """Learn from the labelled nodes, and estimate how well that will do on others.

        Args:
            graph: `Tables`, or any graph.
            embeddings: A row for each of its nodes.
            labels: A label for each node, by default those of `Tables`. None and NaN mean none, as
                does a negative class in an array of numbers.
            task: By default, fractions are a `"number"`, tuples `"tags"`, and the rest `"classes"`.
            blocks: Ranges of the embedding's columns to weigh apart, from `Method.blocks`.
            beside: More embeddings, by name, to score but not to use. With "untrained", the whole
                predictor is scored too.
            seed: Fixes the folds and the trees.

        Returns:
            The predictor, and the estimate, which needs 20 labels.
        """
        host = to_host_graph(graph)
        z = np.asarray(embeddings)
        rng = np.random.default_rng(seed)
        if labels is None and getattr(host, "labels", None) is not None:
            labels, task = host.labels, task or host.schema.task
        if labels is None or not len(labels) == len(z) == host.num_nodes:
            raise ValueError(
                f"Give a label and an embedding for each of the {host.num_nodes} nodes."
            )
        check_no_times(host)
        target, rows, truth = Target.fit(labels, task)
        types = np.full(host.num_nodes, "", object) if host.types is None else host.types
        labelled_types = sorted(set(types[rows]))
        is_unlabelled = pd.Series(types).isin(labelled_types).to_numpy(copy=True)
        is_unlabelled[rows] = False
        order = rng.permutation(len(rows))[: min(_MAX_LABELS, _MAX_ENTRIES // target.width)]
        rows, truth = rows[order], truth[order]
        y, views = target.matrix(truth), FeatureExtractor.fit(host, z, blocks or {}, rows)
        features = PredictorFeatures(views, host, z)
        groups, split = _group_rows(
            host, features, rows, subsample_rows(np.flatnonzero(is_unlabelled))
        )
        fold_indices = splitting.assign_folds(groups, y.argmax(1) if target.width > 1 else y[:, 0])
        folds = splitting.list_folds(fold_indices)
        # A fold's labels are hidden from its own inputs, or a model could read them back.
        label_features = np.zeros((len(y), 2 * target.width), np.float32)
        for is_training, hidden in folds:
            propagated = features.propagate_labels(rows[is_training], y[is_training])
            label_features[hidden] = features.compute_label_features(
                rows[hidden], propagated, y.mean(0)
            )

        def fit_base_models(inputs: Iterable[Any]) -> list[dict[str, Any]]:
            fit = functools.partial(_fit_base_model, y, folds, groups, seed)
            results = threads.map_in_threads(fit, inputs, len(y) * (1 + target.width // 64))
            return [{x[0]: x[i] for x in results if x} for i in (1, 2, 3)]

        members, outputs, fold_outputs = fit_base_models(
            features.iterate_inputs(rows, label_features)
        )
        stack = StackingEnsemble.fit(target, outputs, y)
        stranger = StackingEnsemble.fit(
            target, {k: x for k, x in outputs.items() if k not in LABELLED}, y
        )
        known = TrainingLabels(
            _get_id_strings(host, rows),
            types[rows],
            truth,
            _compute_reference_components(features, rows),
        )
        predictor = cls(target, views, members, stack, stranger, known)
        if len(y) < splitting.MIN_LABELS_TO_SCORE:
            return predictor, None
        references = {"trained": {"embedding": fold_outputs["embedding"]}}
        for name, other in (beside or {}).items():
            inputs = features.with_embeddings(np.asarray(other)).iterate_inputs(
                rows, label_features
            )
            selected = (x for x in inputs if x[0] not in WITHOUT_EMBEDDING)
            _, changed, changed_folds = fit_base_models(
                selected if name == "untrained" else [next(selected)]
            )
            references[name] = {"embedding": changed_folds["embedding"]}
            if name == "untrained":  # Training is credited only against the same predictor.
                references = {"untrained predictor": outputs | changed} | references
        references |= {name: {name: fold_outputs[name]} for name in BASELINES}
        return predictor, summarize_validation(
            target, stack, outputs, references, truth, fold_indices % 5, split, groups
        )

    @property
    def rare(self) -> int | None:
        """The class by which nodes are ranked, if one stands out as rare."""
        return self.target.find_rare_class(self.known.labels)

    def predict_nodes(
        self, graph: HostGraph, embed: Callable[[HostGraph], np.ndarray]
    ) -> pd.DataFrame:
        """Call `predict` with the embeddings that `embed` gives."""
        return self.predict(graph, embed(graph))

    def predict(self, graph: GraphLike, embeddings: ArrayLike) -> pd.DataFrame:
        """Return a row for each node, with the columns `predicted` and, but for a number, `p_NAME`.

        Rows of the node types that had no labels are empty. A labelled node's own row is no test.
        """
        host = to_host_graph(graph)
        features = PredictorFeatures(self.views, host, np.asarray(embeddings))
        y = self.target.matrix(self.known.labels)
        positions = self.known.find_rows(host, features)
        stack, positions = (
            (self.stranger, np.full(len(y), -1)) if positions is None else (self.stack, positions)
        )
        propagated = features.propagate_labels(positions[positions >= 0], y[positions >= 0])
        prior = y.mean(0)
        target_rows = np.concatenate(
            [np.arange(host.num_nodes)[host.rows[t]] for t in host.rows if t in self.known.types]
        )

        def predict_chunk(rows: np.ndarray) -> np.ndarray:
            inputs = features.iterate_inputs(
                rows, features.compute_label_features(rows, propagated, prior)
            )
            outputs = {
                name: self.members[name].apply(x) for name, x, _ in inputs if stack.uses_model(name)
            }
            return stack.apply(self.target, outputs)

        frame = pd.DataFrame(
            self.target.columns(map_row_chunks(predict_chunk, target_rows)), target_rows
        )
        return self.target.expand_frame(frame, host.num_nodes)


def check_no_times(graph: HostGraph) -> None:
    """Refuse labels without times on edges that have them."""
    rows = getattr(graph, "label_rows", None)
    if rows is not None and rows.times is not None:
        raise ValueError("These labels have times. Use `gcl.runs.fit`, or `TemporalPredictor`.")
    if graph.edges.times is not None:
        raise ValueError(
            "The edges have times and the labels have none, so edges from after a label could give "
            "it away. Name the labels' time with --label-time (`label_time=COLUMN`), or add "
            "--time '' (`time=''`) if every edge was known before every label."
        )


def _fit_base_model(
    y: np.ndarray,
    folds: list[splitting.Fold],
    groups: np.ndarray,
    seed: int,
    item: tuple[str, np.ndarray, float],
) -> tuple[str, Ridge | Forest, np.ndarray, np.ndarray | None] | None:
    """Return a model's name, the model, its outputs for stacking, and those to score it alone.

    Leaving out single rows uses the most labels, but ranks similar rows against their own labels.
    """
    name, x, gamma = item
    if name == TREES:
        if y.shape[1] > MAX_TREE_CLASSES:
            return None
        return name, *Forest.fit(x, y, np.random.default_rng(seed), groups), None
    is_single = (np.bincount(groups) == 1)[groups, None]
    model, fold_models, leave_one_out = Ridge.fit(
        x, y, folds, gamma, is_dependent=is_single.mean() < 0.9
    )
    if is_single.all() and name not in ("embedding", *BASELINES):
        return name, model, leave_one_out, None
    outputs = np.empty_like(y)
    for fold_model, fold in zip(fold_models, folds, strict=True):
        outputs[fold.validation] = fold_model.apply(x[fold.validation])
    return name, model, np.where(is_single, leave_one_out, outputs), outputs


def _group_rows(
    graph: HostGraph, features: PredictorFeatures, rows: np.ndarray, unlabelled_rows: np.ndarray
) -> tuple[np.ndarray, str]:
    """Return a code that the `rows` of one fold share, and a description of the split."""
    stated = None if (groups := getattr(graph, "groups", None)) is None else groups[rows]
    duplicates = splitting.find_duplicates(features.raw, rows, unlabelled_rows)
    units = [
        name
        for name, x in (("each group", stated), ("duplicate rows", duplicates))
        if x is not None
    ]
    suffix = f", with {' and '.join(units)} in one fold" * bool(units)
    return splitting.merge_groups(len(rows), stated, duplicates), f"random{suffix}"


def _get_id_strings(graph: HostGraph, rows: np.ndarray) -> np.ndarray:
    return np.array(list(map(str, rows if graph.ids is None else graph.ids[rows])), object)


def _compute_reference_components(features: PredictorFeatures, rows: np.ndarray) -> np.ndarray:
    return features.center_embeddings(rows) @ features.extractor.directions[:, :8]
