"""Rows with times: no later event reaches a prediction, and the estimate holds on later rows."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import roc_auc_score

import jaxgcl as gcl
from jaxgcl.tasks.prediction import folds, temporal
from tests.shop import DAY, START, hide_labels, make_shop, to_arguments

TABLES, LABELS = make_shop()
FIRST_TEST_DAY = 270


@pytest.fixture(scope="module", autouse=True)
def use_fewer_snapshots():
    """Each snapshot has its own shapes, and so compiles again."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(temporal, "_INTERVAL_COUNT", 1)
        yield


def fit_shop(tables, layout, **arguments):
    labels = hide_labels(LABELS, FIRST_TEST_DAY)
    arguments |= to_arguments(tables, layout)
    return gcl.runs.fit(
        None, gcl.hop(width=16), steps=3, labels=labels, label="leaves", clusters=2, **arguments
    )


def rewrite_future(day, change):
    """Delete or change every order from `day` on."""
    orders = TABLES["orders"].copy()
    is_later = orders["date"] >= START + day * DAY
    if change == "delete":
        return TABLES | {"orders": orders[~is_later]}
    orders.loc[is_later, "rating"] = -100
    orders.loc[is_later, "customer_id"] = orders.loc[is_later, "customer_id"] // 2
    orders.loc[is_later, "date"] = START + day * DAY
    return TABLES | {"orders": orders}


def embed_degrees(graph):
    return np.c_[np.log1p(graph.cleaned.adjacency.sum(1)), np.ones(graph.num_nodes)].astype("f")


def predict_rows(tables):
    predictor, estimate = gcl.tasks.TemporalPredictor.fit(tables, embed_degrees)
    return predictor.predict(tables, embed_degrees, *tables.label_rows[:2]), estimate


@pytest.fixture(scope="module", params=["edges", "keys"])
def fitted(request, tmp_path_factory):
    run = fit_shop(TABLES, request.param, out=tmp_path_factory.mktemp("run"))
    return run, request.param


def test_the_estimate_holds_on_later_rows(fitted):
    run, _ = fitted
    predictions = gcl.runs.load(run.folder).predictions
    assert_array_equal(predictions["customer_id"].astype(int), LABELS["customer_id"])
    is_test = predictions["label"].isna()
    score = 100 * roc_auc_score(LABELS["leaves"][is_test] == "yes", predictions["p_yes"][is_test])
    low, high = run.metrics["intervals"]["roc_auc"]
    assert 72 < score < 90  # With the next month's ratings it would be above 95.
    assert low - 5 < score < high + 5 and high < 92
    assert run.metrics["split"].startswith("forward in time: the rows from 2024-")


@pytest.mark.parametrize("change", ["delete", "change"])
def test_later_events_do_not_move_a_saved_models_predictions(fitted, change):
    run, layout = fitted
    rows = LABELS[LABELS["date"] <= START + 150 * DAY].drop(columns="leaves")
    later = gcl.runs.embed(
        run.folder, labels=rows, **to_arguments(rewrite_future(150, change), layout)
    )
    assert_allclose(later.predictions["p_yes"], run.predictions["p_yes"][: len(rows)], atol=1e-6)


def test_later_events_do_not_move_a_new_fits_predictions(fitted):
    run, layout = fitted
    again = fit_shop(
        rewrite_future(FIRST_TEST_DAY, "delete" if layout == "edges" else "change"), layout
    )
    is_earlier = LABELS["date"] <= START + FIRST_TEST_DAY * DAY
    differences = (again.predictions["p_yes"] - run.predictions["p_yes"]).abs()
    assert differences[is_earlier].max() < 1e-6 and differences[~is_earlier].max() > 0.1


def test_embed_at_a_date_answers_every_node_as_its_row(fitted):
    run, layout = fitted
    date = START + 150 * DAY
    later = gcl.runs.embed(run.folder, at=str(date.date()), **to_arguments(TABLES, layout))
    expected = run.predictions["p_yes"][LABELS["date"] == date]
    assert_allclose(later.predictions["p_yes"], expected, atol=1e-6)
    assert_allclose(later.nodes["p_yes"].dropna(), expected, atol=1e-6)
    assert len(later.ids) == 72 + (layout == "keys") * np.sum(TABLES["orders"]["date"] < date)
    with pytest.raises(ValueError, match="`at` is 'soon', but must be a date"):
        gcl.runs.embed(run.folder, at="soon", **to_arguments(TABLES, layout))


def test_without_a_date_every_node_is_answered_after_the_last_event(fitted):
    run, layout = fitted
    arguments = to_arguments(TABLES, layout)
    nodes = gcl.runs.embed(run.folder, **arguments).nodes
    frame = run.model.predict(gcl.tables.read(**arguments, schema=run.model.schema))
    assert nodes["p_yes"].count() == 60
    assert_allclose(frame["p_yes"], nodes["p_yes"], atol=1e-6)


def test_a_table_may_have_no_rows_yet(tmp_path):
    """Neither by the last label, in training, nor at all, in later tables."""
    reviews = TABLES["orders"][:50].drop(columns="order_id").assign(date=START + 300 * DAY)
    run = fit_shop(TABLES | {"reviews": reviews}, "keys")
    reviews[:0].to_csv(tmp_path / "reviews.csv", index=False)
    later = gcl.runs.embed(
        run.model, nodes=TABLES | {"reviews": tmp_path / "reviews.csv"}, at=START + 150 * DAY
    )
    expected = run.predictions["p_yes"][LABELS["date"] == START + 150 * DAY]
    assert_allclose(later.predictions["p_yes"], expected, atol=1e-6)


def test_labels_without_times_are_refused_beside_edges_with_times():
    customers = TABLES["customers"].assign(leaves=LABELS["leaves"][:60])
    for arguments in (
        {"nodes": TABLES | {"customers": customers}},
        to_arguments(TABLES, "edges") | {"nodes": {"customer": customers}},
    ):
        with pytest.raises(ValueError, match=r"--label-time.*--time ''"):
            gcl.runs.fit(**arguments, label="leaves")


def test_positions_and_labels_before_every_edge_are_refused():
    arguments = to_arguments(TABLES, "edges") | {"label": "leaves"}
    with pytest.raises(ValueError, match="position"):
        gcl.runs.fit(None, gcl.hop(positions=True), labels=LABELS, **arguments)
    with pytest.raises(
        ValueError, match="Every label comes before every edge: the last, in row 541"
    ):
        gcl.runs.fit(labels=LABELS.assign(date=LABELS["date"] - 999 * DAY), **arguments)


def test_a_label_is_unknown_until_its_horizon():
    """A label that looks 90 days ahead repeats for three rows, which would give each other away."""
    rng = np.random.default_rng(0)
    by_quarter = rng.choice(["yes", "no"], (4, 60))
    labels = LABELS.assign(leaves=by_quarter.repeat(3, 0)[:10].ravel())
    arguments = to_arguments(TABLES, "edges") | {"labels": labels, "label": "leaves"}
    leaky, honest = (
        predict_rows(gcl.tables.read(**arguments, horizon=x))[1] for x in (None, "90d")
    )
    assert leaky.scores["roc_auc"] > 65 and abs(honest.scores["roc_auc"] - 50) < 8


def test_a_group_is_predicted_without_its_own_labels():
    constant = np.random.default_rng(0).choice(["yes", "no"], 60)
    arguments = to_arguments(TABLES, "edges") | {
        "labels": LABELS.assign(leaves=np.tile(constant, 10)),
        "label": "leaves",
    }
    seen, unseen = (
        predict_rows(gcl.tables.read(**arguments, group=x))[1] for x in (None, "customer_id")
    )
    assert seen.scores["roc_auc"] > 95 and unseen.intervals["roc_auc"][0] < 50
    assert "other groups" in unseen.split


def test_an_event_is_predicted_from_its_own_columns_and_its_parents_history():
    rng, orders = np.random.default_rng(0), TABLES["orders"].sort_values("date")[:1200]
    effects = rng.normal(size=60)[orders["customer_id"]] + orders["rating"]
    is_test = np.arange(1200) >= 900
    nodes = TABLES | {
        "orders": orders.assign(tip=(effects + rng.normal(0, 0.3, 1200)).mask(is_test))
    }
    frame, estimate = predict_rows(gcl.tables.read(nodes=nodes, label="tip", label_time="date"))
    r2 = 100 * (
        1 - np.mean((frame["predicted"].to_numpy() - effects)[is_test] ** 2) / effects.var()
    )
    assert r2 > 80 and estimate.scores["r2"] > 75  # The own rating alone explains 55.


@pytest.mark.parametrize("times", [[0], [-50, 200]])
def test_one_label_time_and_times_before_any_event_give_answers(times):
    rows = pd.concat(
        [LABELS[:60].assign(date=START + (100 + day) * DAY * np.sign(day + 1)) for day in times]
    )
    frame, estimate = predict_rows(
        gcl.tables.read(**to_arguments(TABLES, "edges"), labels=rows, label="leaves")
    )
    assert frame["p_yes"].between(0, 1).all()
    assert estimate.split.startswith("forward" if len(times) > 1 else "random")


@pytest.mark.parametrize("seed", range(5))
def test_forward_folds_train_only_on_labels_known_before_their_rows(seed):
    rng = np.random.default_rng(seed)
    times, groups = rng.integers(40, size=300).astype(float), rng.integers(20, size=300)
    splits = folds.list_forward_folds(times, times + 5, groups)
    assert sum(len(fold.validation) for fold in splits) > 120
    for is_training, validation in splits:
        assert times[is_training].max() + 5 <= times[validation].min()
        assert not np.isin(groups[validation], groups[is_training]).any()
