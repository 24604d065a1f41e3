"""Typed sources keep their types, and a column that cannot be used is named."""

import decimal
import json
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxgcl as gcl
from jaxgcl.tables.formats.arrow_types import convert_table
from tests.tables.graphs import (
    EDGES,
    NODE_COUNT,
    NODE_IDS,
    SOURCES,
    TARGETS,
    get_features,
    get_kinds,
    get_pairs,
    make_pairs,
    write_csv,
    write_parquet,
)

UUIDS = [uuid.UUID(bytes=np.random.default_rng(i).bytes(16)) for i in range(NODE_COUNT)]
DAYS = np.datetime64("2024-01-01") + NODE_IDS
ROW_COUNT = 30


def make_decimals(values, dtype=None):
    return pa.array(map(decimal.Decimal, map(int, values)), dtype or pa.decimal128(38, 9))


def generate_integers(dtype, max_value=100):
    return st.just((dtype, st.integers(0, max_value)))


SCALAR_TYPES = st.one_of(
    st.just((pa.null(), st.none())),
    st.just((pa.bool_(), st.booleans())),
    st.just((pa.int64(), st.integers(-(2**63), 2**63 - 1))),
    st.just((pa.uint64(), st.integers(0, 2**64 - 1))),
    st.just((pa.float16(), st.floats(-100, 100, width=16))),
    st.just((pa.float64(), st.floats(-1e30, 1e30) | st.just(float("nan")))),
    st.just((pa.decimal32(5, 2), st.decimals(-99, 99, places=2))),
    st.just((pa.decimal256(70, 9), st.integers(0, 10**60).map(decimal.Decimal))),
    st.just((pa.binary(), st.binary(max_size=4))),
    st.just((pa.binary(3), st.binary(min_size=3, max_size=3))),
    st.just((pa.binary_view(), st.binary(max_size=4))),
    st.just((pa.uuid(), st.uuids().map(lambda value: value.bytes))),
    st.just((pa.month_day_nano_interval(), st.tuples(*[st.integers(0, 9)] * 3))),
    *(
        st.just((dtype, st.text("ab é", max_size=4)))
        for dtype in (pa.string(), pa.large_string(), pa.string_view(), pa.json_())
    ),
    *map(generate_integers, (pa.int8(), pa.date32(), pa.time32("s"), pa.time64("ns"))),
    generate_integers(pa.timestamp("ms", "Asia/Tokyo"), 10**13),
    generate_integers(pa.duration("ns"), 2**62),
)


def make_array(dtype, values):
    if isinstance(dtype, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(dtype, pa.array(values, dtype.storage_type))
    return pa.array(values, dtype)


@st.composite
def generate_array(draw, length=ROW_COUNT, depth=2):
    """Draw an array of a scalar type, or of a container of generated arrays."""
    containers = ["list", "view", "fixed", "struct", "map", "dictionary", "runs", "union"]
    container = draw(st.sampled_from([None, *containers * bool(depth)]))
    rng = np.random.default_rng(draw(st.integers(0, 9)))
    if container is None:
        dtype, strategy = draw(SCALAR_TYPES)
        pool = draw(st.lists(strategy | st.none(), min_size=1, max_size=5))
        return make_array(dtype, [pool[i] for i in rng.integers(len(pool), size=length)])
    children = draw(generate_array(2 * length, depth - 1))
    is_null = pa.array(rng.random(length) < 0.2)
    offsets = np.sort(rng.integers(2 * length + 1, size=length + 1)).astype(np.int32)
    match container:
        case "list":
            return pa.ListArray.from_arrays(offsets, children, mask=is_null)
        case "view":
            return pa.ListViewArray.from_arrays(offsets[:-1], np.diff(offsets), children)
        case "fixed":
            return pa.FixedSizeListArray.from_arrays(children, 2, mask=is_null)
        case "struct":
            names = draw(st.sampled_from([["a"], ["a", "b"], ["indices", "values"]]))
            return pa.StructArray.from_arrays([children[:length]] * len(names), names, mask=is_null)
        case "map":
            return pa.MapArray.from_arrays(offsets, pa.array(range(2 * length)), children)
        case "dictionary":
            return pa.DictionaryArray.from_arrays(rng.integers(length, size=length), children)
        case "runs":
            return pa.RunEndEncodedArray.from_arrays([1, length], children[:2])
    type_codes = pa.array(np.zeros(length, np.int8))
    return pa.UnionArray.from_sparse(type_codes, [children[:length]])


@settings(max_examples=150)
@given(generate_array(), st.sampled_from(["feature", "attribute", "label", "weight", "source"]))
def test_generated_column_is_used_or_named(tmp_path_factory, values, role):
    columns = {"id": range(ROW_COUNT), "source": range(ROW_COUNT), "target": [0] * ROW_COUNT}
    nodes = pa.table({"id": columns.pop("id"), "value": values})
    path = tmp_path_factory.mktemp("types") / "table.arrows"
    table = nodes if role in ("feature", "label") else pa.table(columns | {"value": values})
    with pa.ipc.new_stream(path, table.schema) as stream:
        stream.write_table(table, max_chunksize=17)
    arguments = (pa.table(columns), path) if role in ("feature", "label") else (path,)
    options = {} if role in ("feature", "attribute") else {role: "value"}
    try:
        text = "\n".join(gcl.tables.read(*arguments, **options).notes)
    except ValueError as error:
        assert not isinstance(error, pa.ArrowException)
        assert role not in ("feature", "attribute") or "vector" in str(error)
        text = str(error)
    assert "'value" in text


ID_TYPES = {
    "decimal": (make_decimals(NODE_IDS), NODE_IDS),
    "long decimal": (
        make_decimals([10**20 + int(i) for i in NODE_IDS]),
        10**20 + NODE_IDS.astype(object),
    ),
    "UUID": (pa.array([value.bytes for value in UUIDS], pa.uuid()), UUIDS),
    "binary": (
        pa.array([b"\xff" + value.bytes for value in UUIDS]),
        [f"0xff{x.hex}" for x in UUIDS],
    ),
    "text as binary": (pa.array([f"é{i}".encode() for i in NODE_IDS]), [f"é{i}" for i in NODE_IDS]),
    "date": (pa.array(DAYS), DAYS),
}


@pytest.mark.parametrize("name", ID_TYPES)
def test_ids_keep_their_spelling(name):
    ids, expected = ID_TYPES[name][0], np.array(ID_TYPES[name][1])
    edges = write_parquet(
        "edges.parquet", {"source": ids.take(SOURCES), "target": ids.take(TARGETS)}
    )
    nodes = write_csv("nodes.csv", {"id": list(map(str, expected))})
    for arguments in ((edges,), (edges, nodes)):
        assert get_pairs(gcl.tables.read(*arguments)) == make_pairs(
            expected[SOURCES], expected[TARGETS]
        )


def test_json_ids_that_resemble_dates_stay_as_typed():
    days = DAYS.astype(str)
    rows = ({"from": {"id": days[a]}, "to": days[b]} for a, b in EDGES.to_numpy())
    Path("edges.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert get_pairs(gcl.tables.read("edges.jsonl")) == make_pairs(days[SOURCES], days[TARGETS])


FEATURE_TYPES = {
    "duration": (pd.to_timedelta(NODE_IDS, unit="D"), "number", NODE_IDS - 59),
    "period": (pd.period_range("2024-01-01", periods=NODE_COUNT), "date", NODE_IDS - 59),
    "sparse": (pd.arrays.SparseArray(NODE_IDS % 2), "number", NODE_IDS % 2),
    "interval": (pd.cut(NODE_IDS, [-1, 49.5, np.inf]), "category", NODE_IDS < 50),
    "float16 lists": ([np.float16([i / 2, 1]) for i in NODE_IDS], "vector", NODE_IDS / 2),
}


@pytest.mark.parametrize("name", FEATURE_TYPES)
def test_pandas_types_become_features(name):
    values, kind, expected = FEATURE_TYPES[name]
    nodes = pd.DataFrame({"id": NODE_IDS, "x": values})
    sources = [nodes]
    if name not in ("sparse", "interval"):  # pandas cannot write and read these.
        nodes.to_feather("nodes.feather")
        sources.append("nodes.feather")
    for source in [*sources, *[write_csv("nodes.csv", nodes)] * (name == "interval")]:
        tables = gcl.tables.read(EDGES, source)
        assert get_kinds(tables) == {"x": kind}
        assert_allclose(get_features(tables)[:, 0], expected)


@pytest.mark.parametrize("suffix", ["parquet", "json", "csv"])
def test_sparse_vectors_keep_their_indices(suffix):
    rng = np.random.default_rng(0)
    expected = (rng.random((NODE_COUNT, 20)) * (rng.random((NODE_COUNT, 20)) < 0.15)).round(3)
    vectors = [
        {"type": 0, "size": 20, "indices": np.flatnonzero(x).tolist(), "values": x[x > 0].tolist()}
        for x in expected
    ]
    vectors[3] = {"type": 1, "size": None, "indices": None, "values": expected[3].tolist()}
    nodes, name = pd.DataFrame({"id": NODE_IDS, "x": vectors}), f"nodes.{suffix}"
    if suffix == "csv":
        texts = [
            f"(20,{x['indices']},{x['values']})" if x["size"] else x["values"] for x in vectors
        ]
        write_csv(name, nodes.assign(x=texts))
    elif suffix == "json":
        nodes.to_json(name, orient="records", lines=True)
    else:
        nodes.to_parquet(name)
    tables = gcl.tables.read(EDGES, name)
    assert_allclose(get_features(tables), expected, atol=1e-6)
    assert_allclose(
        get_features(gcl.tables.read(EDGES, name, schema=tables.schema)), expected, atol=1e-6
    )
    vectors[5] = {"type": 0, "size": 20, "indices": [20], "values": [1.0]}
    with pytest.raises(ValueError, match=r"line 6.*column 'x' is not a vector of 20"):
        gcl.tables.read(EDGES, nodes.assign(x=vectors))


def test_stored_encoding_finds_a_field_of_a_vector_struct():
    vectors = [{"type": 1, "size": None, "indices": None, "values": [i, 0.5]} for i in NODE_IDS]
    stored = gcl.tables.Columns((gcl.tables.Column("x.values", "vector", width=2),))
    tables = gcl.tables.read(EDGES, pa.table({"id": NODE_IDS, "x": vectors}), columns=stored)
    assert_allclose(get_features(tables), [x["values"] for x in vectors])


def test_integral_decimal_label_is_classification():
    nodes = pa.table({"id": NODE_IDS, "class": make_decimals(NODE_IDS % 3)})
    tables = gcl.tables.read(EDGES, nodes, label="class")
    assert (tables.schema.task, set(tables.labels)) == ("classes", {0, 1, 2})


def test_unsupported_column_is_named_and_can_be_ignored():
    nodes = pa.table({"id": NODE_IDS, "orders": [[{"a": 1, "b": 2}]] * NODE_COUNT})
    assert "'orders': not used, since it has the type list" in repr(gcl.tables.read(EDGES, nodes))
    assert gcl.tables.read(EDGES, nodes, ignore=["orders"]).num_columns == 0


def test_list_column_may_hold_over_2_to_the_31_values():
    count = 2**30 + 8
    flags = pa.Array.from_buffers(
        pa.bool_(), count, [None, pa.py_buffer(np.zeros(count // 8, "u1"))]
    )
    lists = pa.ListArray.from_arrays([0, count], flags)
    table = convert_table(pa.table({"x": pa.chunked_array([lists, lists])}), "table")
    assert sum(len(chunk.values) for chunk in table.columns["x"].chunks) == 2 * count
