"""Partitioned directories, workbooks, separators, and headers with type suffixes."""

import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgcl as gcl
from tests.tables.graphs import (
    EDGE_COUNT,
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

PAIRS = make_pairs(SOURCES, TARGETS)
ROWS = np.arange(EDGE_COUNT)


@pytest.mark.parametrize("file_format", ["parquet", "csv", "orc"])
def test_partition_keys_are_columns(file_format):
    edges = EDGES.assign(type=np.array(["a/b", "c d"])[ROWS % 2], day=20240101 + ROWS % 3)
    nodes = pd.DataFrame({"id": NODE_IDS, "class": np.array(["007", "7", None])[NODE_IDS % 3]})
    for name, frame, keys in (("edges", edges, ["type", "day"]), ("nodes", nodes, ["class"])):
        options = {"partitioning": keys, "partitioning_flavor": "hive"}
        ds.write_dataset(
            pa.table(frame), name, format=file_format.replace("orc", "parquet"), **options
        )
    for path in Path().rglob("*.parquet") if file_format == "orc" else ():
        pd.read_parquet(path).to_orc(path.with_suffix(".orc"))
        path.unlink()
    tables = gcl.tables.read("edges", "nodes", label="class")
    assert (get_pairs(tables), tables.relations) == (PAIRS, ("a/b", "c d"))
    assert set(tables.edges.times) == {19723, 19724, 19725}
    assert tables.labels.tolist() == [["007", "7", None][int(i) % 3] for i in tables.ids]


def test_parts_of_different_types_are_unified():
    Path("edges").mkdir()
    narrow = EDGES[:100].astype("int8").assign(weight=2)
    narrow.to_parquet("edges/0.parquet", index=False)
    EDGES[100:].assign(weight=0.5).to_parquet("edges/1.parquet", index=False)
    tables = gcl.tables.read("edges")
    assert tables.ids.tolist() == NODE_IDS.tolist()
    assert_array_equal(tables.edges.weights, np.where(ROWS < 100, 2, 0.5))


@pytest.mark.parametrize("name", ["table", "table/day=1"])
def test_delta_table_is_refused(name):
    for directory in ("table/_delta_log", "table/day=1"):
        Path(directory).mkdir(parents=True)
    EDGES.to_parquet("table/day=1/removed.parquet")
    with pytest.raises(ValueError, match="Delta table"):
        gcl.tables.read(name)


def test_workbook_equals_csv():
    dates = [datetime.date(2024, 1, 1) + datetime.timedelta(int(i)) for i in NODE_IDS]
    codes = np.array(["007", "NA", "7"])[NODE_IDS % 3]
    nodes = pd.DataFrame({"id": NODE_IDS, "x": NODE_IDS / 8, "joined": dates, "class": codes})
    with pd.ExcelWriter("book.xlsx") as book:
        EDGES.to_excel(book, sheet_name="Payments", index=False, startrow=2, startcol=1)
        nodes.to_excel(book, sheet_name="Nodes", index=False)
    paths = write_csv("edges.csv", EDGES), write_csv("nodes.csv", nodes)
    expected = gcl.tables.read(*paths, label="class")
    actual = gcl.tables.read("book.xlsx#payments", "book.xlsx", label="class")
    assert (get_pairs(actual), actual.ids.tolist()) == (PAIRS, expected.ids.tolist())
    assert actual.labels.tolist() == expected.labels.tolist()
    assert_array_equal(get_features(actual), get_features(expected))
    with pytest.raises(ValueError, match=r"'Payments', 'Nodes'\. Name one"):
        gcl.tables.read("book.xlsx")


def test_workbook_with_rounded_ids_or_damage_is_refused():
    (EDGES * 1000 + 10**17).to_excel("book.xlsx", index=False)
    with pytest.raises(ValueError, match="rounded"):
        gcl.tables.read("book.xlsx")
    Path("book.xlsx").write_bytes(Path("book.xlsx").read_bytes()[:500])
    with pytest.raises(ValueError, match="not a valid workbook"):
        gcl.tables.read("book.xlsx")


@pytest.mark.parametrize("separator", ["::", "||", "~|~", "<SEP>", " -> ", "\x01", "¦"])
def test_separator_may_have_several_characters(separator):
    Path("edges.dat").write_text(
        "".join(f"n{a}{separator}n{b}\n" for a, b in EDGES.to_numpy()), "utf-8"
    )
    expected = make_pairs(*(np.char.add("n", x.astype(str)) for x in (SOURCES, TARGETS)))
    for argument in [separator, *[None] * (separator != "¦")]:
        assert get_pairs(gcl.tables.read("edges.dat", separator=argument)) == expected


@pytest.mark.parametrize("template", ["Gene::{}", "http://a/{}", "(<b>{})", "{}=>"])
def test_punctuation_in_ids_is_no_separator(template):
    edges = EDGES.map(template.format)
    tables = gcl.tables.read(write_csv("edges.csv", edges, header=False))
    assert get_pairs(tables) == make_pairs(edges["source"], edges["target"])


def test_long_separator_is_found_below_a_title():
    Path("edges.dat").write_text("Our ratings\nsource:::target\na:::b\nb:::c\n")
    assert gcl.tables.read("edges.dat").ids.tolist() == ["a", "b", "c"]


def test_feature_matrix_in_csv_may_have_gaps():
    x = np.c_[NODE_IDS / 2, np.where(NODE_IDS == 5, np.nan, NODE_IDS % 2)]
    tables = gcl.tables.read(EDGES, features=write_csv("x.csv", x, header=False))
    assert_array_equal(get_features(tables)[:, 2], NODE_IDS == 5)


def test_number_beyond_float32_is_named():
    with pytest.raises(ValueError, match=r"line 2: .* in column 'x' is not a finite number"):
        gcl.tables.read(EDGES, pd.DataFrame({"id": NODE_IDS, "x": NODE_IDS * 1e300}))


def test_quotes_protect_a_long_separator():
    Path("edges.dat").write_text('from::to\n"a::b"::c\nc::"d"\n')
    assert gcl.tables.read("edges.dat").ids.tolist() == ["a::b", "c", "d"]


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_quoted_cells_may_span_lines(separator):
    addresses = [f'Flat {i % 4}\r\nHigh Street\n# 5, "Old" Town\nOld Leeds\nU K' for i in NODE_IDS]
    nodes = write_csv("nodes.csv", {"id": NODE_IDS, "address": addresses}, sep=separator)
    tables = gcl.tables.read(EDGES, nodes)
    assert (tables.num_nodes, tables.num_columns) == (NODE_COUNT, 4)


def test_type_suffixes_select_encodings_and_are_not_part_of_names():
    edges = {"user_id:token": SOURCES, "item_id:token": TARGETS, "timestamp:float": ROWS}
    users = {"user_id:token": NODE_IDS, "job:token": NODE_IDS % 3, "age:float": NODE_IDS % 7}
    genres = np.array(["Drama War", "War", "Noir Drama", "Noir"])[NODE_IDS % 4]
    items = {"item_id:token": NODE_IDS, "genre:token_seq": genres}
    files = {"shop.inter": edges, "shop.user": users, "shop.item": items}
    edge_path, *node_paths = (write_csv(name, x, sep="\t") for name, x in files.items())
    tables = gcl.tables.read(edge_path, node_paths, typed=True, ignore=["age"])
    assert {name: x.shape[1] for name, x in tables.nodes.items()} == {"user": 3, "item": 3}
    assert tables.schema.edges[0].time == "timestamp:float"
    assert gcl.tables.read(edge_path, node_paths, typed=True, label="genre").schema.task == "tags"
    # A stored schema keeps the names of its node types.
    stored = tables.schema.replace(
        edges=(tables.schema.edges[0].replace(types=("user_token", "item_token")),),
        nodes={f"{name}_token": layout for name, layout in tables.schema.nodes.items()},
    )
    assert list(gcl.tables.read(edge_path, node_paths, schema=stored).nodes) == list(stored.nodes)


@pytest.mark.parametrize("header", [False, True, list("abcdef")])
@pytest.mark.parametrize("has_ids", [False, True])
def test_feature_matrix_in_csv(header, has_ids):
    expected = np.random.default_rng(0).normal(size=(NODE_COUNT, 6)).round(4)
    frame = pd.DataFrame(expected)
    (frame[::-1] if has_ids else frame).to_csv("x.csv", header=header, index=has_ids)
    tables = gcl.tables.read(EDGES, features="x.csv")
    actual = get_features(tables)[np.argsort(tables.ids.astype(int))]
    assert_allclose(actual - actual[0], expected - expected[0], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "times"),
    [
        ("order_date", 20231230 + ROWS % 2 + 8871 * (ROWS > 400)),
        ("Bestelldatum", (pd.Timestamp("2020") + pd.to_timedelta(ROWS, "D")).strftime("%Y%m%d")),
        (
            "created_dt",
            (pd.Timestamp("2020") + pd.to_timedelta(ROWS, "D")).strftime("%Y%m%d120500"),
        ),
        ("unixReviewTime", 1_400_000_000 + ROWS),
    ],
)
def test_numbers_that_are_times_are_recognized(name, times):
    tables = gcl.tables.read(write_csv("edges.csv", EDGES.assign(**{name: times})))
    assert tables.schema.edges[0].time == name
    days = {"order_date": 3, "unixReviewTime": (EDGE_COUNT - 1) / 86_400}.get(name, EDGE_COUNT - 1)
    assert np.ptp(tables.edges.times) == pytest.approx(days)


def test_stated_direction_is_used():
    assert gcl.tables.read(EDGES.assign(Type="Directed")).directed
    assert not gcl.tables.read(EDGES.assign(Type="Undirected")).directed
    assert not gcl.tables.read(EDGES.assign(Type="Directed"), directed=False).directed
    with pytest.raises(ValueError, match="--directed"):
        gcl.tables.read(EDGES.assign(Type=np.where(ROWS % 2, "Directed", "Undirected")))


@pytest.mark.parametrize("copies", [[], ["shared name"]])
def test_endpoints_in_one_cell_are_refused(copies):
    names = [f"G{a} (binds) G{b}" for a, b in EDGES.to_numpy()]
    columns = {
        "SUID": 500 + ROWS,
        "interaction": "binds",
        **dict.fromkeys(["name", *copies], names),
    }
    with pytest.raises(ValueError, match="split it"):
        gcl.tables.read(write_csv("edges.csv", columns))


@pytest.mark.parametrize("columns", [{"weight": 1.5, "date": "2020-01-01"}, {"amount": ROWS}])
def test_attribute_is_no_endpoint(columns):
    with pytest.raises(ValueError, match="needs two columns"):
        gcl.tables.read(EDGES[["target"]].assign(**columns))


def test_node_types_may_hold_digits():
    edges = pd.DataFrame({"source": ["a", "b"], "target": ["c", "d"]})
    edges = edges.assign(source_type="tier1", target_type="tier2")
    nodes = pd.DataFrame({"id": list("abcd"), "type": ["tier1", "Tier1", "tier2", "tier2"]})
    tables = gcl.tables.read(edges, nodes, typed=True)
    assert tables.types.tolist() == ["tier1", "tier1", "tier2", "tier2"]


def test_weights_below_float32_are_kept_or_refused():
    assert gcl.tables.read(EDGES.assign(weight=np.r_[1e-60, ROWS[1:]])).num_edges == EDGE_COUNT
    with pytest.raises(ValueError, match=r"median of the `weights` is 1e-50"):
        gcl.tables.read(EDGES.assign(weight=1e-50))


def test_mixed_currencies_are_refused():
    amounts = [f"{'$¥'[i % 2]}{i + 1}" for i in ROWS]
    nodes = pd.DataFrame({"id": NODE_IDS, "amount": amounts[:NODE_COUNT]})
    for arguments, options in (
        ((EDGES, nodes), {}),
        ((EDGES, nodes), {"label": "amount"}),
        ((EDGES.assign(amount=amounts),), {"weight": "amount"}),
    ):
        with pytest.raises(ValueError, match=r"'amount'.* mixes the currencies '\$', '¥'"):
            gcl.tables.read(*arguments, **options)


def test_missing_words_apply_to_typed_numbers():
    nodes = write_parquet("nodes.parquet", {"id": NODE_IDS, "x": np.r_[-999, NODE_IDS[1:]]})
    tables = gcl.tables.read(EDGES, nodes, missing=["-999"])
    assert get_kinds(tables) == {"x": "number"}
    assert get_features(tables)[:2].tolist() == [[0, 1], [-59, 0]]
