"""A generated database of orders, in which a customer's recent ratings decide who leaves."""

import numpy as np
import pandas as pd

START, DAY = pd.Timestamp("2024-01-01"), pd.Timedelta(days=1)
LABEL_DAYS = np.arange(60, 360, 30)


def make_shop(customer_count=60, order_count=2500, seed=0):
    """Return the tables by name, and rows of (customer_id, date, leaves)."""
    rng = np.random.default_rng(seed)
    moods = rng.normal(size=(customer_count, 13))  # A new one for each 30 days.
    customers, days = (
        rng.integers(customer_count, size=order_count),
        rng.uniform(0, 360, order_count),
    )
    orders = {
        "order_id": np.arange(order_count),
        "customer_id": customers,
        "product_id": rng.integers(12, size=order_count),
        "date": pd.DatetimeIndex(START + days * DAY).floor("s"),
        "rating": (
            3 + moods[customers, (days // 30).astype(int)] + rng.normal(0, 0.5, order_count)
        ).round(),
    }
    tables = {
        "customers": {
            "customer_id": range(customer_count),
            "age": rng.integers(18, 80, customer_count),
        },
        "products": {"id": range(12), "price": rng.uniform(1, 9, 12).round(2)},
        "orders": orders,
    }
    ids, days = (
        np.tile(np.arange(customer_count), len(LABEL_DAYS)),
        LABEL_DAYS.repeat(customer_count),
    )
    # The month before a row tells something of its label, and the month after tells all.
    risk = moods[ids, days // 30 - 1] + moods[ids, days // 30]
    labels = {
        "customer_id": ids,
        "date": START + days * DAY,
        "leaves": np.where(risk < -0.5, "yes", "no"),
    }
    return {name: pd.DataFrame(columns) for name, columns in tables.items()}, pd.DataFrame(labels)


def to_arguments(tables, layout):
    """Return the arguments of `read`, with the orders as edges or joined by foreign keys."""
    if layout == "keys":
        return {"nodes": tables}
    return {"edges": tables["orders"].drop(columns="order_id"), "typed": True}


def hide_labels(labels, first_day):
    return labels.assign(leaves=labels["leaves"].where(labels["date"] < START + first_day * DAY))
