"""A label is never changed silently."""

import numpy as np
import pytest

import jaxgcl as gcl
from tests.tables.graphs import EDGES, NODE_COUNT, NODE_IDS, write_csv


def read_labels(values, **options):
    labels = np.resize(np.array(values, object), NODE_COUNT)
    nodes = write_csv("nodes.csv", {"id": NODE_IDS, "y": labels})
    return gcl.tables.read(EDGES, nodes, label="y", **options)


@pytest.mark.parametrize(
    ("values", "expected", "phrases"),
    [
        (["a", "b", "n/a", "Unknown", ""], {"a", "b", None}, ["'Unknown', 'n/a'"]),
        (["YES", "NO", "NA"], {"YES", "NO", None}, ["with 'NA'"]),
        (["0", "1", "2", "-1"], {"0", "1", "2", None}, ["with '-1'"]),
        (
            ["Yes", "Yes", "yes", "No", "No", "no."],
            {"Yes", "No"},
            ["'yes' is read as 'Yes'", "'no.'"],
        ),
        (["1.0", "1.0", "1", "0.0"], {"1.0", "0.0"}, ["'1' is read as '1.0'"]),
        (["AA", "Aa", "aa", "BB"], {"AA", "Aa", "aa", "BB"}, ["'Aa' is kept apart"]),
        (["NA", "EMEA", "APAC", ""], {"NA", "EMEA", "APAC", None}, []),
        (["007", "01", "1"], {"007", "01", "1"}, []),
        (["(0, 18]", "(18, 65]", "(65, 99]"], {"(0, 18]", "(18, 65]", "(65, 99]"}, []),
        (["Salem, OR", "Salem, MA", "Troy, OR"], {"Salem, OR", "Salem, MA", "Troy, OR"}, []),
        (["art, b", "b, c", "Art"], {("art", "b"), ("b", "c"), ("art",)}, ["'Art' is read as"]),
    ],
)
def test_each_changed_spelling_is_named(values, expected, phrases):
    tables = read_labels(values)
    assert set(tables.labels) == expected
    assert all(phrase in repr(tables) for phrase in phrases)


def test_ambiguous_na_is_refused_with_both_remedies():
    values = ["NA", "EMEA", "APAC"]
    with pytest.raises(ValueError, match="'NA' could be a class"):
        read_labels(values)
    assert set(read_labels(values, missing=["NA"]).labels) == {None, "EMEA", "APAC"}
    assert set(read_labels(values, kinds={"y": "category"}).labels) == set(values)


def test_category_kind_keeps_every_class():
    values = ["-1", "unknown", "a", "A", "a|b"]
    assert set(read_labels([*values, ""], kinds={"y": "category"}).labels) == {*values, None}
