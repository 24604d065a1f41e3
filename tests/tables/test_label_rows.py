"""Labels with times, and columns that would inflate an estimate."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import jaxgcl as gcl
from tests.shop import make_shop

TABLES, LABELS = make_shop(order_count=200)
ORDERS = TABLES["orders"].drop(columns="order_id")


def read_rows(labels=LABELS, orders=ORDERS, **arguments):
    labels.to_csv("labels.csv", index=False)
    orders.to_csv("orders.csv", index=False)
    return gcl.tables.read(
        "orders.csv", labels="labels.csv", label="leaves", typed=True, **arguments
    )


def replace_cell(frame, column, row, value):
    frame = frame.astype({column: object})
    frame.loc[row, column] = value
    return frame


def test_rows_keep_their_order_and_may_name_nodes_without_edges():
    labels = replace_cell(
        LABELS.sample(frac=1, random_state=0, ignore_index=True), "customer_id", 0, 777
    )
    tables = read_rows(labels)
    assert_array_equal(tables.ids[tables.label_rows.nodes].astype(int), labels["customer_id"])
    assert_array_equal(tables.label_rows.labels, labels["leaves"])
    assert_array_equal(tables.label_rows.known_times - tables.label_rows.times, 30)
    assert_array_equal(np.subtract(*read_rows(horizon="2w").label_rows[2:0:-1]), 14)


@pytest.mark.parametrize("unit", ["s", "ms", "us"])
def test_epoch_times_compare_with_dates(unit):
    epoch = ORDERS.assign(date=ORDERS["date"].dt.as_unit(unit).astype("int64"))
    assert_array_equal(read_rows(orders=epoch).edges.times, read_rows().edges.times)


def test_months_are_dates():
    rows = read_rows(LABELS[:60].assign(date="2024-03")).label_rows
    assert_array_equal(rows.times, read_rows(LABELS[:60]).label_rows.times)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"labels": replace_cell(LABELS, "date", 3, "2024-13-45")},
            "labels.csv, line 5: '2024-13-45'",
        ),
        (
            {"labels": replace_cell(LABELS, "date", 3, None)},
            "labels.csv, line 5: '' in column 'date' is empty",
        ),
        (
            {"orders": replace_cell(ORDERS, "date", 3, "yesterday")},
            "orders.csv, line 5: 'yesterday'",
        ),
        (
            {"orders": replace_cell(ORDERS, "date", 3, None)},
            "orders.csv, line 5: '' in column 'date' is empty",
        ),
        (
            {"labels": replace_cell(LABELS, "customer_id", 3, 2)},
            "line 5, repeats an earlier id and time",
        ),
        ({"labels": LABELS.drop(columns="date")}, "line 62, repeats an earlier id"),
        (
            {"labels": LABELS.assign(customer_id=LABELS["customer_id"] + 900)},
            "line 2: '900' .* is in no edge",
        ),
        ({"labels": LABELS.assign(end=LABELS["date"])}, "Set `label_time`"),
        ({"orders": ORDERS.assign(date=np.arange(200))}, "The times cannot be compared"),
        ({"horizon": "90"}, "must be a duration such as 90d"),
        (
            {
                "nodes": {"customer": TABLES["customers"]},
                "labels": replace_cell(LABELS, "customer_id", 3, 777),
            },
            "line 5: '777'",
        ),
    ],
)
def test_a_bad_row_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        read_rows(**arguments)


def test_labels_without_times_belong_to_their_nodes():
    tables = read_rows(LABELS[59::-1].drop(columns="date"), time="")
    assert_array_equal(tables.labels[tables.rows["customer"]], LABELS["leaves"][:60])


def test_a_column_that_holds_the_latest_label_is_refused():
    status = LABELS["leaves"][-60:].map({"yes": "gone", "no": "active"}).to_numpy()
    with pytest.raises(ValueError, match=r"'status' .* repeats the label"):
        read_rows(nodes={"customer": TABLES["customers"].assign(status=status)})


def test_a_column_that_only_labelled_events_have_is_refused():
    orders = TABLES["orders"].sort_values("date", ignore_index=True)
    late = pd.Series(np.random.default_rng(0).choice(["y", "n"], 150))
    nodes = TABLES | {"orders": orders.assign(late=late, delay=orders["rating"][:150] * 1.5)}
    with pytest.raises(ValueError, match=r"'delay' .* filled only in labelled rows"):
        gcl.tables.read(nodes=nodes, label="late", label_time="date")


def read_column(make_values, **arguments):
    """Read a node table with one more column, made from the classes and a mask of the labelled."""
    rng = np.random.default_rng(0)
    classes, is_labelled = rng.integers(3, size=400), rng.random(400) < 0.5
    nodes = pd.DataFrame(
        {
            "id": range(400),
            "x": rng.normal(size=400),
            "suspect": make_values(rng, classes, is_labelled),
        }
    )
    nodes["label"] = pd.Series(classes).map("c{}".format).where(is_labelled)
    tables = gcl.tables.read(
        pd.DataFrame({"source": [0], "target": [1]}), nodes, label="label", **arguments
    )
    return [column.name for column in tables.columns.encodings]


REFUSED = {
    "near copy": lambda rng, y, _: np.where(rng.random(400) < 0.015, 7, y),
    "subcategory": lambda rng, y, _: [f"{k}-{rng.integers(3)}" for k in y],
    "earlier years": lambda rng, _, is_labelled: rng.integers(2013, 2016, 400) - 3 * is_labelled,
    "earlier dates": lambda rng, _, is_labelled: pd.to_datetime(
        rng.integers(19_000, 19_100, 400) - 100 * is_labelled, unit="D"
    ),
}
LEFT_OUT = {
    "only labelled": lambda rng, y, is_labelled: np.where(
        is_labelled, y + rng.normal(size=400), np.nan
    ),
    "zero placeholder": lambda rng, y, is_labelled: is_labelled * (y + rng.normal(size=400)),
    "one class only": lambda rng, y, is_labelled: np.where(
        is_labelled & (y == 0), rng.normal(size=400), np.nan
    ),
    "split": lambda rng, _, is_labelled: np.where(is_labelled, "train", "test"),
    "row number": lambda *_: np.arange(1, 401),
}
USED = {
    "informative": lambda rng, y, _: np.where(rng.random(400) < 0.2, rng.integers(3, size=400), y),
    "sparse": lambda rng, *_: np.where(rng.random(400) < 0.1, rng.normal(size=400), np.nan),
    "mild shift": lambda rng, _, is_labelled: rng.normal(size=400) + is_labelled,
    "many categories": lambda rng, *_: rng.choice([f"k{i}" for i in range(150)], 400),
}


@pytest.mark.parametrize("case", [*REFUSED, *LEFT_OUT, *USED])
def test_a_column_that_inflates_the_estimate_is_refused_or_left_out(case):
    if case in REFUSED:
        with pytest.raises(ValueError, match="'suspect'"):
            read_column(REFUSED[case])
    else:
        assert ("suspect" in read_column((LEFT_OUT | USED)[case])) == (case in USED)


def test_a_column_in_kinds_is_trusted():
    assert "suspect" in read_column(REFUSED["subcategory"], kinds={"suspect": "category"})
