"""Point-in-time prediction: a row's inputs are only what was known before its time."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
lazy from sklearn.preprocessing import normalize

from jaxgcl.evaluate.metrics import CrossValidationResult
from jaxgcl.graph.host_graph import HostGraph
from jaxgcl.ops import threads
from jaxgcl.preprocess.interaction_graph import FeatureEncoder
from jaxgcl.serialization.records import Record
from jaxgcl.tables import Tables
from jaxgcl.tables.times import format_time
from jaxgcl.tasks.prediction import folds as splitting
from jaxgcl.tasks.prediction.folds import Fold
from jaxgcl.tasks.prediction.forest import Forest
from jaxgcl.tasks.prediction.history import History, HistoryEncoder, KnownLabels
from jaxgcl.tasks.prediction.ridge import Ridge
from jaxgcl.tasks.prediction.snapshots import Embedder, embed_snapshots, round_down_times
from jaxgcl.tasks.prediction.stacking import StackingEnsemble, summarize_validation
from jaxgcl.tasks.prediction.targets import MAX_TREE_CLASSES, Target

TREES, BOOSTED_TREES, HISTORY = "trees on history", "boosted trees on history", "history"
_MAX_ROWS, _MAX_ENTRIES = 100_000, 60_000_000  # The latest rows are fitted; of their aggregates.
_INTERVAL_COUNT = 4  # Between the snapshots that are embedded, from the first label to the last.
_MAX_LABEL_DELAY = 0.5  # As a fraction of that span.
_LABEL_WIDTH, _COMPONENT_COUNT, _CHUNK_ROWS = 16, 256, 2**16


class _Examples(NamedTuple):
    """The labelled rows."""

    nodes: np.ndarray
    times: np.ndarray
    known_times: np.ndarray
    truth: np.ndarray
    groups: np.ndarray  # The user's, or else the nodes.
    label_folds: np.ndarray  # A row sees no label of its own fold. Without groups, -1.

    def take(self, rows: np.ndarray) -> _Examples:
        """Return some of the rows."""
        return _Examples(*(x[rows] for x in self))


class TemporalPredictor(Record):
    """Predicts rows of a node and a time, from the events and labels before that time.

    Attributes:
        target: What is predicted.
        history: Aggregates the events.
        features: Gives the node's own leading components, if it has features.
        snapshot_origin: The time of one snapshot of the graph. A row has the embedding from the
            latest snapshot up to its time.
        snapshot_interval: The time between snapshots.
        embedding_mean: The mean unit-length embedding in training.
        members: A base model for each group of inputs.
        stack: Weights them.
        known: The labels that it learned from: their nodes' ids as text, the times of those nodes
            in a table of events, when each became known, and the labels as `Target.fit` codes them.
    """

    target: Target
    history: HistoryEncoder
    features: FeatureEncoder | None
    snapshot_origin: float
    snapshot_interval: float
    embedding_mean: np.ndarray
    members: dict[str, Ridge | Forest]
    stack: StackingEnsemble
    known: dict[str, np.ndarray]

    @classmethod
    def fit(
        cls, tables: Tables, embed: Embedder, seed: int = 0
    ) -> tuple[TemporalPredictor, CrossValidationResult | None]:
        """Learn from `tables.label_rows`, and estimate the accuracy on later rows.

        Args:
            tables: Read with labels that have times.
            embed: Embeds an earlier state of them. It must not know of later events.
            seed: Fixes the folds and the trees.
        """
        rows, rng = tables.label_rows, np.random.default_rng(seed)
        if rows is None or rows.times is None or rows.known_times is None or rows.labels is None:
            raise ValueError("Read the tables with `label`, and with `labels` or `label_time`.")
        target, labelled, truth = Target.fit(rows.labels, tables.schema.task)
        groups = None if rows.groups is None else rows.groups[labelled]
        examples = _Examples(
            rows.nodes[labelled],
            rows.times[labelled],
            rows.known_times[labelled],
            truth,
            rows.nodes[labelled] if groups is None else groups,
            np.full(len(truth), -1)
            if groups is None
            else splitting.assign_folds(groups, np.zeros(len(truth)), 5),
        )
        predictor = cls._fit_preprocessors(tables, target, examples)
        aggregate = functools.partial(
            _aggregate_examples,
            predictor.history,
            tables,
            predictor._find_labels(tables),
            examples.label_folds,
        )
        names = aggregate(examples.take(np.arange(1)), np.zeros(1))[0]
        order = rng.permutation(len(truth))
        latest = order[np.argsort(-examples.times[order], stable=True)]
        max_count = min(_MAX_ROWS, _MAX_ENTRIES // max(len(names), target.width))
        examples = examples.take(rng.permutation(latest[:max_count]))

        # Rows far ahead lack the labels of the time between, so training shows such gaps too.
        max_delay = _MAX_LABEL_DELAY * np.ptp(examples.times)
        aggregates = aggregate(
            examples, rng.uniform(-max_delay, max_delay, len(examples.times)).clip(0)
        )[1]
        z = predictor._embed_rows(tables, embed, examples.nodes, examples.times)
        predictor = predictor.replace(
            history=predictor.history.fit_quantiles(names, aggregates), embedding_mean=z.mean(0)
        )
        folds, split = _choose_folds(examples, groups is not None, tables.schema.has_dates)
        inputs = predictor._iterate_inputs(tables, examples.nodes, examples.times, aggregates, z)
        members, fold_models = _fit_members(
            target, list(inputs), target.matrix(examples.truth), folds, rng
        )

        indices = np.concatenate([fold.validation for fold in folds])
        fold_indices = np.repeat(np.arange(len(folds)), [len(fold.validation) for fold in folds])
        order = rng.permutation(len(indices))
        indices, fold_indices = indices[order], fold_indices[order]
        validation = examples.take(indices)

        def predict_validation(aggregates: np.ndarray) -> dict[str, np.ndarray]:
            outputs = {}
            for name, x, _ in predictor._iterate_inputs(
                tables, validation.nodes, validation.times, aggregates, z[indices]
            ):
                outputs[name] = np.empty((len(x), target.width), np.float32)
                for k, model in enumerate(fold_models[name]):
                    outputs[name][fold_indices == k] = _apply_member(
                        target, name, model, x[fold_indices == k]
                    )
            return outputs

        stack = StackingEnsemble.fit(
            target, predict_validation(aggregates[indices]), target.matrix(validation.truth)
        )
        predictor = predictor.replace(members=members, stack=stack)
        if split is None:
            return predictor, None
        # The estimate has the gaps that the unlabelled rows have.
        gaps = np.delete(rows.times, labelled) - examples.known_times.max()
        delays = rng.choice(gaps[gaps >= 0] if (gaps >= 0).any() else [0], len(indices))
        outputs = predict_validation(aggregate(validation, delays.clip(0, max_delay))[1])
        references = {
            "without embeddings": {k: x for k, x in outputs.items() if "embedding" not in k},
            "trained": {"embedding": outputs["embedding"]},
        } | {k: {k: outputs[k]} for k in ("features", HISTORY) if k in outputs}
        stack_folds = np.arange(len(indices)) % 5
        return predictor, summarize_validation(
            target,
            stack,
            outputs,
            references,
            validation.truth,
            stack_folds,
            split,
            validation.groups,
        )

    @property
    def rare(self) -> int | None:
        """The class by which rows are ranked, if one stands out as rare."""
        return self.target.find_rare_class(self.known["labels"])

    def predict(
        self, tables: Tables, embed: Embedder, nodes: np.ndarray, times: np.ndarray
    ) -> pd.DataFrame:
        """Return `predicted` and, but for a number, `p_NAME` for each of `nodes` at its time."""
        history, z = History(self.history, tables, self._find_labels(tables)), None
        if any("embedding" in name and self.stack.uses_model(name) for name in self.members):
            z = self._embed_rows(tables, embed, nodes, times)
        parts = []
        for rows in np.array_split(np.arange(len(nodes)), len(nodes) // _CHUNK_ROWS + 1):
            aggregates = history.compute_aggregates(nodes[rows], times[rows])[1]
            inputs = self._iterate_inputs(
                tables, nodes[rows], times[rows], aggregates, None if z is None else z[rows]
            )
            outputs = {
                name: _apply_member(self.target, name, self.members[name], x)
                for name, x, _ in inputs
                if self.stack.uses_model(name)
            }
            parts.append(self.stack.apply(self.target, outputs))
        return pd.DataFrame(self.target.columns(np.concatenate(parts)))

    def predict_nodes(self, graph: HostGraph, embed: Embedder) -> pd.DataFrame:
        """Predict every node as of `find_present`. Rows of other node types are empty."""
        if not isinstance(graph, Tables):
            raise ValueError(
                "A predictor of labels with times needs `Tables`, as it had in training."
            )
        nodes = np.arange(graph.num_nodes)[graph.rows[self.history.node_type]]
        frame = self.predict(graph, embed, nodes, np.full(len(nodes), self.find_present(graph)))
        return self.target.expand_frame(frame.set_axis(nodes), graph.num_nodes)

    def find_present(self, tables: Tables) -> float:
        """Return the first time at which all events, and all stored labels, are known."""
        times = np.zeros(0) if tables.edges.times is None else tables.edges.times
        return float(
            max(
                np.nextafter(np.fmax.reduce(times, initial=-np.inf), np.inf),
                self.known["times"].max(),
            )
        )

    @classmethod
    def _fit_preprocessors(
        cls, tables: Tables, target: Target, examples: _Examples
    ) -> TemporalPredictor:
        """Fit what needs no labels, on the events up to the last of `examples`."""
        assert tables.schema.labels is not None
        nodes, times = examples.nodes, examples.times
        known = {
            "ids": np.asarray(tables.ids)[nodes].astype(str).astype(object),
            "event_times": _get_event_times(tables, nodes),
            "times": examples.known_times,
            "labels": examples.truth,
        }
        node_type, last_time = tables.schema.labels.node_type, float(times.max())
        earlier = tables.select_before(np.nextafter(last_time, np.inf))[0]
        history = HistoryEncoder.from_graph(earlier, node_type)
        time_scale = (
            History(history, tables).measure_time_scale(nodes, times)
            or float(np.ptp(times)) / 20
            or 1.0
        )
        history = history.replace(
            time_scale=time_scale, is_label_unique=len(np.unique(nodes)) == len(nodes)
        )
        x = earlier.nodes[node_type]
        features = FeatureEncoder.fit(x, "robust", _COMPONENT_COUNT) if min(x.shape) else None
        interval = float(np.ptp(times)) / _INTERVAL_COUNT or time_scale
        return cls(target, history, features, last_time, interval, np.zeros(0), {}, None, known)  # type: ignore[arg-type]

    def _find_labels(self, tables: Tables) -> KnownLabels:
        """Return the stored labels of the nodes that `tables` has."""
        span = tables.rows[self.history.node_type]
        ids = pd.Index(np.asarray(tables.ids)[span].astype(str), object)
        indices = ids.get_indexer(pd.Index(self.known["ids"], object))
        nodes = span.start + indices
        # Events without a primary key are numbered, and another export may number them otherwise.
        is_found = (indices >= 0) & (_get_event_times(tables, nodes) == self.known["event_times"])
        y = self.target.matrix(self.known["labels"])
        y = y[:, np.sort(np.argsort(-y.mean(0), stable=True)[:_LABEL_WIDTH])]
        return KnownLabels(nodes[is_found], self.known["times"][is_found], y[is_found])

    def _embed_rows(
        self, tables: Tables, embed: Embedder, nodes: np.ndarray, times: np.ndarray
    ) -> np.ndarray:
        """Sum the embeddings of each node and of the rows it refers to, in its time's snapshot."""
        history = History(self.history, tables)
        parents = history.list_parents(history.hide_later_nodes(nodes, times))
        times = round_down_times(times, self.snapshot_origin, self.snapshot_interval)
        members = np.stack([nodes, *(rows for _, rows in parents)], 1)
        return embed_snapshots(tables, embed, members, times, len(self.embedding_mean) or 1)

    def _iterate_inputs(
        self,
        tables: Tables,
        nodes: np.ndarray,
        times: np.ndarray,
        aggregates: np.ndarray,
        z: np.ndarray | None,
    ) -> Iterator[tuple[str, np.ndarray, float]]:
        """Yield each base model's name, its input, and the gamma of its kernel."""
        ranks = self.history.rank_aggregates(aggregates)
        centered = np.where(np.isnan(aggregates), 0, ranks)
        if self.target.width <= MAX_TREE_CLASSES:
            yield from ((BOOSTED_TREES, ranks, 0), (TREES, ranks, 0))
        yield HISTORY, centered, 0
        if self.features is not None:
            node_type = self.history.node_type
            x = self.features.apply(tables.nodes[node_type][nodes - tables.rows[node_type].start])
            yield "features", normalize(x) * (_get_event_times(tables, nodes) <= times)[:, None], 0
        if z is not None:
            yield "embedding", z, 0
            yield "embedding, curved", normalize(z - self.embedding_mean), 2


def _apply_member(target: Target, name: str, model: Ridge | Forest, x: np.ndarray) -> np.ndarray:
    return target.link(model.apply(x)) if name == BOOSTED_TREES else model.apply(x)


def _get_event_times(tables: Tables, nodes: np.ndarray) -> np.ndarray:
    """Return the times of rows of a table of events, and -inf for other nodes."""
    if tables.node_times is None or not tables.schema.has_foreign_keys:
        return np.full(len(nodes), -np.inf)
    return tables.node_times[nodes]


def _aggregate_examples(
    encoder: HistoryEncoder,
    tables: Tables,
    labels: KnownLabels,
    label_folds: np.ndarray,
    examples: _Examples,
    delays: np.ndarray,
) -> tuple[list[str], np.ndarray]:
    """Describe `examples` without the labels of the last `delays`, or of their own group's fold."""
    parts, order = [], np.argsort(examples.label_folds, stable=True)
    for fold in np.unique(examples.label_folds):
        is_visible, rows = (label_folds != fold) | (fold < 0), examples.label_folds == fold
        history = History(encoder, tables, KnownLabels(*(x[is_visible] for x in labels)))
        names, x = history.compute_aggregates(
            examples.nodes[rows], examples.times[rows], (examples.times - delays)[rows]
        )
        parts.append(x)
    return names, np.concatenate(parts)[np.argsort(order)]


def _fit_members(
    target: Target,
    inputs: list[tuple[str, np.ndarray, float]],
    y: np.ndarray,
    folds: list[Fold],
    rng: np.random.Generator,
) -> tuple[dict[str, Ridge | Forest], dict[str, list[Ridge | Forest]]]:
    """Fit each base model on all rows, and on the training rows of each fold."""
    generators = rng.spawn(len(inputs))
    masks = [np.ones(len(y), bool), *(fold.is_training for fold in folds)]

    def fit_member(index: int) -> list[Any]:
        (name, x, gamma), rng = inputs[index], generators[index]
        if name == TREES:
            return [Forest.fit(x[mask], y[mask], rng, min_leaf_size=8)[0] for mask in masks]
        if name == BOOSTED_TREES:
            return [Forest.fit_boosted(x[mask], y[mask], rng, target) for mask in masks]
        model, fold_models, _ = Ridge.fit(x, y, folds, gamma, is_dependent=True)
        return [model, *fold_models]

    results = threads.map_in_threads(fit_member, range(len(inputs)), len(y) // 2)
    models = {name: result for (name, *_), result in zip(inputs, results, strict=True)}
    return {k: x[0] for k, x in models.items()}, {k: x[1:] for k, x in models.items()}


def _choose_folds(
    examples: _Examples, has_groups: bool, has_dates: bool | None
) -> tuple[list[Fold], str | None]:
    """Return the folds, and a description of them if they give an estimate."""
    times, suffix = examples.times, ", and only from other groups" * has_groups
    folds = splitting.list_forward_folds(
        times, examples.known_times, examples.groups if has_groups else None
    )
    if sum(len(fold.validation) for fold in folds) >= splitting.MIN_LABELS_TO_SCORE:
        start = format_time(times[folds[0].validation].min(), has_dates)
        return (
            folds,
            f"forward in time: the rows from {start} on were predicted from earlier labels{suffix}",
        )
    units = examples.groups if has_groups or np.ptp(examples.groups) else np.arange(len(times))
    folds = splitting.list_folds(splitting.assign_folds(units, np.zeros(len(times)), 5))
    if np.ptp(times) or len(times) < splitting.MIN_LABELS_TO_SCORE:
        return folds, None
    return folds, f"random, since all labels have one time, so later rows may score lower{suffix}"
