"""Tables that are joined by foreign keys."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import jaxgcl as gcl
from tests.shop import DAY, make_shop

TABLES, LABELS = make_shop(order_count=200)


def read_shop(changes=None, **arguments):
    return gcl.tables.read(nodes=TABLES | (changes or {}), **arguments)


def get_keys(tables, name):
    return dict(tables.schema.nodes[name].foreign_keys)


def test_each_table_is_a_type_and_each_key_a_relation():
    for name, frame in TABLES.items():
        frame.to_csv(f"{name}.csv", index=False)
    tables = gcl.tables.read(nodes=[f"{name}.csv" for name in TABLES])
    assert get_keys(tables, "orders") == {"customer_id": "customers", "product_id": "products"}
    assert tables.schema.nodes["orders"].time == "date"
    assert [x.name for x in tables.schema.nodes["orders"].columns.encodings] == ["rating"]
    senders, receivers = tables.adjacency("orders-productid-products")[
        tables.rows["orders"]
    ].nonzero()
    assert_array_equal(tables.ids[receivers].astype(int), TABLES["orders"]["product_id"][senders])
    assert "Column 'customer_id': foreign key to 'customers'." in str(tables)


@pytest.mark.parametrize("name", ["CustomerID", "customer", "billing_customer_id", "buyer_id"])
def test_a_key_is_found_by_its_name(name):
    orders = TABLES["orders"].rename(columns={"customer_id": name}).drop(columns="order_id")
    assert get_keys(read_shop({"orders": orders}), "orders")[name] == "customers"


def test_text_keys_are_found_by_their_values_and_numbers_are_not():
    customers = pd.DataFrame({"email": [f"c{i}@example.com" for i in range(60)]})
    orders = TABLES["orders"].assign(
        who=customers["email"][TABLES["orders"]["customer_id"]].to_numpy(),
        status_id=np.arange(200) % 5,
    )
    tables = read_shop({"customers": customers, "orders": orders.drop(columns="customer_id")})
    assert get_keys(tables, "orders") == {"product_id": "products", "who": "customers"}


def test_keys_can_be_overridden():
    orders = TABLES["orders"].rename(columns={"customer_id": "c"})
    tables = read_shop(
        {"orders": orders}, foreign_keys={"orders.c": "customer", "orders.product_id": ""}
    )
    assert get_keys(tables, "orders") == {"c": "customers"}
    with pytest.raises(ValueError, match=r"TABLE\.COLUMN=TABLE"):
        read_shop(foreign_keys={"c": "customers"})


def test_a_key_without_a_row_is_named():
    orders = TABLES["orders"].copy()
    orders.loc[4, "product_id"] = 99
    tables = read_shop({"orders": orders})
    assert tables.num_edges == 399 and "1 keys have no row there" in str(tables)
    with pytest.raises(
        ValueError, match=r"line \d+: '\d+' in column 'product_id' is no id of 'products'"
    ):
        read_shop({"orders": orders.assign(product_id=orders["product_id"] + 100)})


def test_an_undated_row_takes_the_time_of_its_event():
    lines = pd.DataFrame({"order_id": np.arange(400) // 2, "quantity": np.arange(400) % 7})
    tables = read_shop({"lines": lines}, labels=LABELS, label="leaves")
    assert_array_equal(
        tables.node_times[tables.rows["lines"]], tables.node_times[tables.rows["orders"]].repeat(2)
    )
    lines.loc[3, "order_id"] = 999
    with pytest.raises(ValueError, match="'999' in column 'order_id' refers to no row"):
        read_shop({"lines": lines}, labels=LABELS, label="leaves")


def test_a_dated_table_without_keys_dates_the_rows_that_refer_to_it():
    orders = TABLES["orders"]
    changes = {
        "orders": orders.drop(columns="date").assign(visit_id=range(200)),
        "visits": orders[["date"]].assign(id=range(200)),
    }
    tables, expected = (read_shop(x, labels=LABELS, label="leaves") for x in (changes, {}))
    assert_array_equal(
        tables.node_times[tables.rows["orders"]], expected.node_times[expected.rows["orders"]]
    )


def test_a_birthday_stays_a_feature_and_a_later_date_does_not():
    orders, born = TABLES["orders"], pd.date_range("1970", periods=60, freq="100D")
    customers = TABLES["customers"].assign(
        birth_date=born, product_id=np.arange(60) % 12, cancelled=LABELS["date"].max()
    )
    customers.loc[::2, "cancelled"] = None
    changes = {"customers": customers, "orders": orders.assign(returned=orders["date"] + 9 * DAY)}
    nodes = read_shop(changes, labels=LABELS, label="leaves").schema.nodes
    assert (nodes["customers"].time, nodes["orders"].time) == (None, "date")
    assert [x.name for k in ("customers", "orders") for x in nodes[k].columns.encodings] == [
        "age",
        "birth_date",
        "rating",
    ]


def test_tables_without_a_key_are_refused():
    with pytest.raises(ValueError, match="Give `edges`, or name a key"):
        gcl.tables.read(nodes={name: TABLES[name] for name in ("customers", "products")})
