"""A forest of scikit-learn's regression trees, kept as plain arrays."""

import numpy as np
from sklearn.tree import ExtraTreeRegressor

from jaxgcl.ops import threads
from jaxgcl.serialization.records import Record
from jaxgcl.tasks.prediction.targets import Target

_TREE_COUNT, _MAX_ROWS, _MAX_LEAVES = 64, 10_000, 512
_BOOSTING_STEPS, _LEARNING_RATE, _LEAF_PENALTY = 200, 0.05, 5


class Forest(Record):
    """Trees with their nodes in one list. A leaf is its own child.

    Attributes:
        roots: Each tree's first node.
        columns: The column that each node looks at.
        thresholds: Rows above it go to the second child.
        children: Each node's two children.
        values: Each node's mean target.
        importances: Each column's share of what the trees explain.
    """

    roots: np.ndarray
    columns: np.ndarray
    thresholds: np.ndarray
    children: np.ndarray
    values: np.ndarray
    importances: np.ndarray

    @classmethod
    def fit(
        cls,
        x: np.ndarray,
        y: np.ndarray,
        rng: np.random.Generator,
        groups: np.ndarray | None = None,
        min_leaf_size: int = 2,
    ) -> tuple[Forest, np.ndarray]:
        """Return the forest, and each row's prediction by the trees that did not see its group."""
        groups = np.arange(len(x)) if groups is None else groups

        def fit_tree(rng: np.random.Generator) -> tuple[ExtraTreeRegressor, np.ndarray]:
            ranks = rng.permutation(groups.max() + 1)[groups]
            in_bag = np.argsort(ranks, stable=True)
            in_bag = in_bag[: min(np.sum(ranks < max(int(0.6 * (groups.max() + 1)), 1)), _MAX_ROWS)]
            tree = _create_tree(x.shape[1], min_leaf_size, _MAX_LEAVES, rng)
            return tree.fit(x[in_bag], y[in_bag]), np.flatnonzero(ranks > ranks[in_bag[-1]])

        results = threads.map_in_threads(fit_tree, rng.spawn(_TREE_COUNT))
        totals = np.tile(y.mean(0), (len(y), 1)) * 1e-3
        counts = np.full((len(y), 1), 1e-3)
        for tree, out_of_bag in results:
            totals[out_of_bag] += tree.tree_.value[
                tree.apply(x[out_of_bag], check_input=False), :, 0
            ]
            counts[out_of_bag] += 1
        trees = [tree for tree, _ in results]
        return cls._from_trees(trees, [t.tree_.value[:, :, 0] for t in trees]), (
            totals / counts
        ).astype(np.float32)

    @classmethod
    def fit_boosted(
        cls, x: np.ndarray, y: np.ndarray, rng: np.random.Generator, target: Target
    ) -> Forest:
        """Return trees whose mean is the input of `target.link`, by boosting with Newton steps."""
        base = target.compute_base_logits((y.sum(0) + 0.5) / (len(y) + 1))
        logits, trees, values = np.tile(base, (len(y), 1)), [], []
        size = min(len(x) // 2 + 1, _MAX_ROWS // 2)
        leaf_count = int(np.clip(len(x) / 1000, 8, 48))
        for _ in range(_BOOSTING_STEPS):
            rows = np.sort(rng.choice(len(x), size, replace=False))
            p = target.link(logits[rows])
            tree = _create_tree(x.shape[1], min(10, size // 8 + 1), leaf_count, rng).fit(
                x[rows], y[rows] - p
            )
            leaves = tree.apply(x, check_input=False)
            gradients, curvatures = np.zeros((2, tree.tree_.node_count, y.shape[1]))
            np.add.at(gradients, leaves[rows], y[rows] - p)
            np.add.at(curvatures, leaves[rows], 1 if target.task == "number" else p * (1 - p))
            steps = _LEARNING_RATE * gradients / (curvatures + _LEAF_PENALTY)
            logits += steps[leaves]
            trees.append(tree)
            values.append(base + _BOOSTING_STEPS * steps)
        return cls._from_trees(trees, values)

    @classmethod
    def _from_trees(cls, models: list[ExtraTreeRegressor], values: list[np.ndarray]) -> Forest:
        trees = [model.tree_ for model in models]
        sizes = [tree.node_count for tree in trees]
        roots = np.cumsum([0, *sizes[:-1]])
        children = np.concatenate([np.c_[t.children_left, t.children_right] for t in trees])
        indices = np.arange(len(children))[:, None]
        return cls(
            roots,
            np.concatenate([t.feature for t in trees]).clip(0).astype(np.int32),
            np.concatenate([t.threshold for t in trees]),
            np.where(children < 0, indices, children + roots.repeat(sizes)[:, None]).astype(
                np.int32
            ),
            np.concatenate(values, dtype=np.float32),
            np.mean([model.feature_importances_ for model in models], 0),
        )

    def apply(self, x: np.ndarray) -> np.ndarray:
        """Predict the targets of some rows."""
        total, values, children = 0.0, x.ravel(), self.children.ravel()
        for root in self.roots:
            nodes, rows = np.full(len(x), root), np.arange(len(x))
            while len(rows):
                current = nodes[rows]
                above = values[rows * x.shape[1] + self.columns[current]] > self.thresholds[current]
                nodes[rows] = following = children[2 * current + above]
                rows = rows[following != current]
            total += self.values[nodes]
        return np.asarray(total / len(self.roots))


def _create_tree(
    width: int, min_leaf_size: int, leaf_count: int, rng: np.random.Generator
) -> ExtraTreeRegressor:
    return ExtraTreeRegressor(
        max_features=min(width, max(width // 3, 8), 48),
        min_samples_leaf=min_leaf_size,
        max_leaf_nodes=leaf_count,
        random_state=rng.integers(2**31),
    )
