"""Labels without times: the estimate is neither inflated by copies nor biased by its folds."""

import numpy as np
import pandas as pd
import pytest

import jaxgcl as gcl

NODE_COUNT = 300


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def fit_predictor(rng, nodes, edges=None, **arguments):
    edges = (
        pd.DataFrame(rng.integers(NODE_COUNT, size=(900, 2)), columns=["source", "target"])
        if edges is None
        else edges
    )
    tables = gcl.tables.read(edges, nodes.assign(id=range(NODE_COUNT)), label="label", **arguments)
    z = tables.host_features()
    return gcl.tasks.Predictor.fit(tables, z if isinstance(z, np.ndarray) else z.toarray())


@pytest.mark.parametrize("noise", [0, 0.01])
def test_copies_of_a_row_stay_in_one_fold(rng, noise):
    """Exact copies are found, and near ones are named by `group`."""
    x = np.tile(rng.normal(size=(100, 8)), (3, 1)) + noise * rng.normal(size=(NODE_COUNT, 8))
    nodes = pd.DataFrame(x).add_prefix("x").assign(label=np.tile(rng.choice(["a", "b"], 100), 3))
    nodes["household"] = np.tile([f"h{i}" for i in range(100)], 3)
    arguments = {"group": "household"} if noise else {"ignore": "household"}
    estimate = fit_predictor(rng, nodes, **arguments)[1]
    assert estimate.scores["accuracy"] < 65 and "in one fold" in estimate.split


def test_features_without_signal_score_at_chance(rng):
    """Leaving out single rows would rank each row against its own label, for a score near 35."""
    x = np.eye(3)[rng.integers(3, size=6000)]
    graph = gcl.Graph.from_edges(*rng.integers(6000, size=(2, 6000)), x)
    estimate = gcl.tasks.Predictor.fit(graph, x, rng.random(6000) < 0.2)[1]
    assert abs(estimate.others["features"]["roc_auc"] - 50) < 4 and "one fold" not in estimate.split


def test_edge_values_reach_the_predictor(rng):
    is_fraud = rng.random(NODE_COUNT) < 0.4
    edges = pd.DataFrame(rng.integers(NODE_COUNT, size=(3000, 2)), columns=["source", "target"])
    edges["amount"] = rng.lognormal(1.5 * is_fraud[edges["source"]]).round(2)
    nodes = pd.DataFrame(
        {"x": rng.normal(size=NODE_COUNT), "label": np.where(is_fraud, "yes", "no")}
    )
    used, ignored = (
        fit_predictor(rng, nodes, edges, directed=True, ignore=x)[1] for x in ((), "amount")
    )
    assert used.scores["roc_auc"] > 95 and ignored.scores["roc_auc"] < 60


def test_training_is_credited_only_against_the_same_predictor(planted):
    z = dict(gcl.evaluate.baselines(planted.graph))["two hops"]
    estimate = gcl.tasks.Predictor.fit(planted.graph, z, planted.labels, beside={"untrained": z})[1]
    assert estimate.gain == ("untrained predictor", 0, 0)
    assert estimate.others["untrained predictor"] == pytest.approx(estimate.scores)
