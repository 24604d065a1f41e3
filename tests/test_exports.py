"""One graph, written the ways that tools export graphs and people type them."""

import bz2
import json
import lzma
import zipfile
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp
from sklearn.model_selection import cross_val_score
from sklearn.tree import DecisionTreeClassifier

import jaxgcl as gcl

N, M = 90, 400
rng = np.random.default_rng(0)
GRAPH = nx.gnm_random_graph(N, M, seed=0)
U, V = np.array([rng.permutation(edge) for edge in GRAPH.edges])[rng.permutation(M)].T
NUMBERS = np.arange(N).astype(str)
WORDS = np.array(["".join(rng.choice(list("bdgklmnprst"), 5)) + "a" for _ in range(N)])
PEOPLE = np.array([f"{a.title()} {b.title()}" for a, b in zip(WORDS, WORDS[::-1], strict=True)])
A, B = WORDS[U], WORDS[V]
Y = np.arange(N) % 3
X = (np.eye(4)[Y] * 9 + rng.normal(size=(N, 4))).round(4)
KINDS, W = rng.choice(["knows", "pays", "cites"], M), rng.integers(1, 9, M)
TIMES, ROWS = 1_600_000_000 + np.sort(rng.integers(10**7, size=M)), np.arange(M)
DATES = TIMES.astype("datetime64[s]")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def text(head, *columns, sep=","):
    rows = (sep.join(map(str, row)) for row in zip(*columns, strict=True))
    return "\n".join([*[head] * bool(head), *rows]) + "\n"


def saved(content, name="table.txt"):
    Path(name).write_text(content, "utf-8")
    return name


def assert_edges(tables, ids, weights=None):
    a, names = sp.triu(tables.adjacency()).tocoo(), tables.ids.astype(str)
    found = {frozenset(p): w for *p, w in zip(names[a.row], names[a.col], a.data, strict=True)}
    weights = np.ones(M) if weights is None else weights
    assert found == pytest.approx(
        {frozenset(p): w for *p, w in zip(ids[U], ids[V], weights, strict=True)}
    )
    assert tables.num_nodes == N


READ = {
    "triples": (text("head,relation,tail", A, KINDS, B), WORDS),
    "triples without a header": (text("", A, KINDS, B, sep="\t"), WORDS),
    "subject and object": (text("predicate|subject|object", KINDS, A, B, sep="|"), WORDS),
    "SIF": (text("", A, ["pp"] * M, B, sep=" "), WORDS),
    "Neo4j": (text(":START_ID(Person),:TYPE,:END_ID(Person)", A, KINDS, B), WORDS),
    "Gephi": (text("Source,Target,Type,Id,Weight", U, V, ["Undirected"] * M, ROWS, W), NUMBERS, W),
    "a payment's number": (text("payment_no,payer,payee", 10**6 + ROWS, A, B), WORDS),
    "row numbers among numbers": (text("nr,caller,callee", ROWS, U, V), NUMBERS),
    "unknown names": (text("Datum;Absender;Empfänger;Betrag", DATES, A, B, W, sep=";"), WORDS),
    "calls": (text("started,caller,callee,minutes", DATES, U, V, W), NUMBERS),
    "start and end as times": (
        text("start,end,pilot,copilot", DATES, DATES + np.timedelta64(9, "s"), A, B),
        WORDS,
    ),
    "a source of the data": (text("source,from,to", KINDS, A, B), WORDS),
    "names beside ids": (text("src_name,src_id,dst_name,dst_id", A, U, B, V), NUMBERS),
    "two roles": (text("follower_id,followee_id", U, V), NUMBERS),
    "a user and a friend": (text("userId,friendId", U, V), NUMBERS),
    "numbered columns": (text("protein1 protein2 combined_score", U, V, W, sep=" "), NUMBERS),
    "letters": (text("person_a,person_b", A, B), WORDS),
    "names with spaces": (text("Who,Whom", PEOPLE[U], PEOPLE[V]), PEOPLE),
    "names with spaces and no header": (text("", PEOPLE[U], PEOPLE[V]), PEOPLE),
    "ids as floats": (text("source,target", U, V.astype(float)), NUMBERS),
    "numpy.savetxt": (text("", *([f"{x:.18e}" for x in e] for e in (U, V)), sep=" "), NUMBERS),
    "times": (text("", U, V, TIMES, sep=" "), NUMBERS),
    "milliseconds": (text("", U, V, TIMES * 1000), NUMBERS),
    "times first": (text("", TIMES, U, V, sep="\t"), NUMBERS),
    "fractions": (text("", U, V, W / 10, sep=" "), NUMBERS, W / 10),
    "KONECT": (text("% sym weighted\n% 400 90 90", U, V, W / 10, TIMES, sep=" "), NUMBERS, W / 10),
    "a header as a comment": (text("# source target weight", U, V, W, sep=" "), NUMBERS, W),
    "SNAP": (
        text("# Directed graph, each pair once\n# FromNodeId\tToNodeId", U, V, sep="\t"),
        NUMBERS,
    ),
    "counts first": (text(f"{N} {M}", U, V, sep=" "), NUMBERS),
    "DIMACS": (text(f"c a graph\np edge {N} {M}", ["e"] * M, U, V, sep=" "), NUMBERS),
    "R": (text('"from" "to"', *([f'"{x}"' for x in c] for c in (ROWS, A, B)), sep=" "), WORDS),
    "pandas": (text(",0,1", ROWS, U, V), NUMBERS),
    "no attributes": (text("", U, V, ["{}"] * M, sep=" "), NUMBERS),
    "semicolons in a cell": (text("from,to,evidence", A, B, ["mail;phone"] * M), WORDS),
    "the same without a header": (text("", A, B, ["mail;phone"] * M), WORDS),
    "decimal commas": (text("", U, V, [f"0,{w}" for w in W], sep=";"), NUMBERS, W / 10),
    "short first rows": (text("", A[:3], B[:3]) + text("", A[3:], B[3:], ["old"] * (M - 3)), WORDS),
    "a title of many words": (text("Who knows whom in our club", U, V, sep=" "), NUMBERS),
    "two rows of names": (text("Parties,Sums,\npayer,payee,amount", A, B, W), WORDS),
    "joined files": (text("payer,payee", A[:9], B[:9]) + text("payer,payee", A[9:], B[9:]), WORDS),
    "JSON records": (pd.DataFrame({"u": A, "v": B}).to_json(orient="records"), WORDS),
    "JSON lines": (pd.DataFrame({"u": U, "v": V}).to_json(orient="records", lines=True), NUMBERS),
}


@pytest.mark.parametrize("case", READ)
def test_an_export_is_read_without_a_flag(case):
    content, *expected = READ[case]
    assert_edges(gcl.tables.read(saved(content)), *expected)


NEIGHBOURS = [list(GRAPH[i]) for i in range(N)]
ADJACENCY = nx.to_numpy_array(GRAPH, dtype=int)
ASKED = {
    "users and items": (text("user_id,item_id", U % 40, V), "--typed"),
    "ratings": (text("userId,movieId,rating,timestamp", U % 40, V, W, TIMES), "--typed"),
    "unknown kinds": (text("Patient,Arzt", U, V), "--typed"),
    "two counts without names": (text("", U % 40, V, sep=" "), "--typed"),
    "rounded ids": (text("source,target", [f"{4.5e15 + i * 1e9:.5E}" for i in U], V), "rounded"),
    "codes or weights": (text("", U, V, W % 3, sep=" "), "weights, ratings, kinds"),
    "three parties": (text("buyer,seller,referrer", A, B, rng.permutation(A)), "`source`"),
    "dictionaries": (text("", U, V, [{"weight": 1.5}] * M, sep=" "), "write_weighted_edgelist"),
    "a matrix": (text("", *ADJACENCY.T, sep=" "), "adjacency matrix"),
    "a matrix with names": (pd.DataFrame(ADJACENCY, WORDS, WORDS).to_csv(), "adjacency matrix"),
    "a matrix with numbers": (pd.DataFrame(ADJACENCY).to_csv(), "adjacency matrix"),
    "a matrix of users": (pd.DataFrame(ADJACENCY[:, :30], WORDS).to_csv(), "adjacency matrix"),
    "neighbours": ("\n".join(nx.generate_adjlist(GRAPH)), "adjacency list"),
    "neighbours by name": (
        "\n".join(",".join(WORDS[[i, *n]]) for i, n in enumerate(NEIGHBOURS)),
        "adjacency list",
    ),
    "neighbours in a cell": (text("id;near", NUMBERS, NEIGHBOURS, sep=";"), "adjacency list"),
    "neighbours after a colon": (
        "\n".join(f"{i}: {' '.join(map(str, n))}" for i, n in enumerate(NEIGHBOURS)),
        "adjacency list",
    ),
    "nearest four": (
        text("", *((np.arange(N) + k) % N for k in (0, 1, 5, 9, 40)), sep=" "),
        "neighbours",
    ),
    "nearest two": (
        text("", *((np.arange(N) + k) % N for k in (0, 1, 5)), sep=" "),
        "neighbours|weight",
    ),
    "GraphML": ("\n".join(nx.generate_graphml(GRAPH)), "read_graphml"),
    "GEXF": ("\n".join(nx.generate_gexf(GRAPH)), "read_gexf"),
    "GML": ("\n".join(nx.generate_gml(GRAPH)), "read_gml"),
    "Pajek": ("\n".join(nx.generate_pajek(GRAPH)), "read_pajek"),
    "DOT": ("digraph G {\n  a -> b;\n}", "read_dot"),
    "node-link": (json.dumps(nx.node_link_data(GRAPH, edges="links")), "node-link"),
    "a gap among numbers": (text("source,target", U, V) + "3,NULL\n", "line 402, has 'NULL'"),
    "a row of units": (text("source,target\n-,-", U, V), "line 2, has '-'"),
    "one end": (text("target,weight", V, W), "two columns"),
    "an open quote": (text("source,target", A, B).replace(f",{B[9]}", f',"{B[9]}', 1), "quote"),
}


@pytest.mark.parametrize("case", ASKED)
def test_an_ambiguous_or_foreign_file_is_refused_with_its_cause(case):
    content, cause = ASKED[case]
    with pytest.raises(ValueError, match=cause):
        gcl.tables.read(saved(content))


@pytest.mark.parametrize("kind", ["csv", "parquet", "json", "csv.gz"])
def test_a_folder_of_parts(kind):
    frame, folder = pd.DataFrame({"src": A, "dst": B}), Path("parts")
    (folder / "day=2").mkdir(parents=True)
    for empty in ("_SUCCESS", ".part-0.crc", "part-9.csv"):
        (folder / empty).touch()
    options = {"orient": "records", "lines": True} if kind == "json" else {"index": False}
    for i, name in enumerate(["part-0", "part-1", "day=2/part-0"]):
        part = frame[i::3].iloc[:, :: -1 if i == 1 else 1]
        getattr(part, f"to_{kind.split('.')[0]}")(folder / f"{name}.{kind}", **options)
    assert_edges(gcl.tables.read(folder), WORDS)


def test_parts_below_one_header_and_several_tables():
    Path("parts").mkdir()
    saved(text("source,target", A[:99], B[:99]), "parts/xaa")
    saved(text("", A[99:], B[99:]), "parts/xab")
    assert_edges(gcl.tables.read("parts"), WORDS)
    assert_edges(
        gcl.tables.read(["parts/xaa", pd.DataFrame({"to": B[99:], "from": A[99:]})]), WORDS
    )
    with pytest.raises(ValueError, match=r"xab, line 302, lacks"):
        gcl.tables.read(Path(saved(text("", A[99:], B[99:]) + "lone,\n", "parts/xab")).parent)


def test_other_containers():
    content = text("source,target", A, B).encode()
    Path("e.csv.bz2").write_bytes(bz2.compress(content))
    Path("e.csv.xz").write_bytes(lzma.compress(content))
    with zipfile.ZipFile("e.zip", "w") as archive:
        archive.writestr("e.csv", content)
    pd.DataFrame({"a": A, "b": B}).astype("category").to_feather("e.feather")
    for name in ("e.csv.bz2", "e.csv.xz", "e.zip", "e.feather"):
        assert_edges(gcl.tables.read(name), WORDS)
    for source in (np.c_[U, V], np.stack([U, V]), sp.csr_array(ADJACENCY)):
        assert_edges(gcl.tables.read(source), NUMBERS)


def test_matrix_market_keeps_lone_nodes_and_two_kinds():
    scipy.io.mmwrite("a.mtx", sp.coo_array(np.pad(ADJACENCY, (0, 2))), symmetry="symmetric")
    tables = gcl.tables.read("a.mtx", features=np.eye(N + 2))
    assert tables.ids.tolist() == list(range(1, N + 3))
    assert (tables.adjacency()[:N, :N] == ADJACENCY).all()
    scipy.io.mmwrite("b.mtx", sp.coo_array(ADJACENCY[:, :30]))
    assert gcl.tables.read("b.mtx").rows == {"row": slice(0, N), "column": slice(N, N + 30)}


def sentences(filler, words, gap=""):
    return [gap.join([*rng.choice(filler, 5), words[y], *rng.choice(filler, 5)]) for y in Y]


def listing(separator, first=10):
    return [
        separator.join(
            map(str, rng.permutation([first + y, *rng.integers(first + 5, first + 80, 2)]))
        )
        for y in Y
    ]


FEATURES = {
    "JSON vectors": (list(map(json.dumps, X.tolist())), "vector"),
    "NumPy's vectors": (list(map(str, X)), "vector"),
    "Neo4j's vectors": ([";".join(map(str, x)) for x in X], "vector"),
    "PostgreSQL's vectors": (["{" + ",".join(map(str, x)) + "}" for x in X], "vector"),
    "vectors with a gap": ([None, *(" ".join(map(str, x)) for x in X[1:])], "vector"),
    "flags": ([str(np.eye(3, dtype=int)[y].tolist()) for y in Y], "vector"),
    "ids with spaces": (listing(" "), "list"),
    "ids of three digits": (listing(" ", 100), "list"),
    "ids with commas": (listing(","), "list"),
    "tags": ([f"tag {y};tag {3 + i % 7}" for i, y in enumerate(Y)], "list"),
    "Python's lists": ([str([f"t{y}", f"u{i % 7}"]) for i, y in enumerate(Y)], "list"),
    "Chinese": (
        sentences(list("的一是在不了有和人这中大为上个国"), ["足球", "股票", "音乐"]),
        "text",
    ),
    "Thai": (sentences(["และ", "ของ", "ที่", "ใน"], ["ฟุตบอล", "หุ้น", "ดนตรี"]), "text"),
    "Hindi": (sentences(["और", "का", "में", "है"], ["कील", "कुल", "काल"], " "), "text"),
    "Russian": (sentences(["и", "на", "что", "это"], ["футбол", "акции", "музыка"], " "), "text"),
    "words for a gap": (
        ["unknown" if i % 19 == 6 else str(y * 9 + i / 99) for i, y in enumerate(Y)],
        "number",
    ),
    "units": ([f"{y * 9 + i / 99:.2f} kg" for i, y in enumerate(Y)], "number"),
    "money": ([f"({y * 9000 + i:,}.50 €)" for i, y in enumerate(Y)], "number"),
    "short years": ([f"{13 + i % 9}/{1 + 4 * y}/24" for i, y in enumerate(Y)], "date"),
}


def assert_tells_the_class(tables):
    x, y = tables.host_features(), Y[pd.Index(WORDS).get_indexer(tables.ids)]
    assert (
        cross_val_score(
            DecisionTreeClassifier(random_state=0), sp.csr_matrix(x).toarray(), y, cv=3
        ).mean()
        > 0.9
    )


@pytest.mark.parametrize("case", FEATURES)
def test_cells_become_features(case):
    cells, kind = FEATURES[case]
    pd.DataFrame({"id": WORDS, "x": cells}).to_csv("nodes.csv", index=False)
    tables = gcl.tables.read(np.c_[A, B], "nodes.csv")
    assert [column.kind for column in tables.columns.encodings] == [kind]
    assert_tells_the_class(tables)
    again = gcl.tables.read(np.c_[A, B], "nodes.csv", schema=tables.schema)
    assert (again.host_features() != tables.host_features()).sum() == 0 and not again.drift


def test_features_by_id_and_lists_in_parquet():
    frame, nodes = (
        pd.DataFrame(X, WORDS).sample(frac=1, random_state=0),
        pd.DataFrame({"id": WORDS}),
    )
    frame.rename_axis("name").to_csv("x.csv")
    for features in (frame, frame.reset_index(), "x.csv"):
        assert_tells_the_class(gcl.tables.read(np.c_[A, B], nodes, features))
        assert_tells_the_class(gcl.tables.read(np.c_[A, B], None, features))
    for cells in (list(X), [[f"t{y}", "all"] for y in Y]):
        nodes.assign(x=cells).to_parquet("nodes.parquet")
        assert_tells_the_class(gcl.tables.read(np.c_[A, B], "nodes.parquet"))


KNOWN = np.arange(N) < 45
LABELS = {
    "-1 for none": (np.where(KNOWN, Y, -1), "classes", 3),
    "-999 for none": (np.where(KNOWN, Y % 2, -999), "classes", 2),
    "signs": (np.where(Y > 0, 1, -1), "classes", 2),
    "a word for none": (np.where(KNOWN, Y.astype(str), "Unknown"), "classes", 3),
    "floats among integers": (
        [f"{y}{'.0' * int(k)}" for y, k in zip(Y, KNOWN, strict=True)],
        "classes",
        3,
    ),
    "many numbered classes": (np.arange(N) % 30, "classes", 30),
    "counts": (np.arange(N) ** 2 // 9, "number", len(set(np.arange(N) ** 2 // 9))),
    "prices": ([f"${1000 + i:,}.50" for i in range(N)], "number", N),
    "tags": (["A|B", "b", "C|a"] * (N // 3), "tags", 3),
    "classes with commas": (["Paris, France", "Rome, Italy", "Oslo"] * (N // 3), "classes", 3),
}


def labelled(cells, **options):
    pd.DataFrame({"id": WORDS, "x": X[:, 3], "y": cells}).to_csv("nodes.csv", index=False)
    return gcl.tables.read(np.c_[A, B], "nodes.csv", label="y", **options)


@pytest.mark.parametrize("case", LABELS)
def test_the_task_follows_the_label(case):
    cells, task, count = LABELS[case]
    tables = labelled(cells)
    assert (tables.schema.task, pd.Series(tables.labels).nunique()) == (task, count)


def test_minus_one_beside_zero_and_one_is_asked_about():
    with pytest.raises(ValueError, match="-1 could be a label"):
        labelled(Y - 1)
    assert set(labelled(Y - 1, task="classes").labels) == {"-1", "0", "1"}
    assert set(labelled(Y - 1, missing="-1").labels) == {None, "0", "1"}


@pytest.mark.parametrize("ends", ["paper,subject", "user,destination", "object_id,tag"])
def test_a_word_for_an_end_is_a_node_type_beside_another_type(ends):
    Path("e.csv").write_text(text(ends, U, V))
    with pytest.raises(ValueError, match="--typed"):
        gcl.tables.read("e.csv")
    both = gcl.tables.read(["e.csv", pd.DataFrame({"tag": [1], "user": [2]})], typed=True)
    assert set(both.nodes) == {*ends.replace("_id", "").split(","), "tag", "user"}
    Path("e.csv").write_text(text("subject,object", U, V))
    assert gcl.tables.read("e.csv").types is None
