import functools
import http.server
import json
import os
import pickle
import threading
import zipfile

import jax
import numpy as np
import pytest

import jaxgcl as gcl
from jaxgcl.datasets import download

WIKI = {
    "features": [[0.5, -1], [1, 2], [0, 0], [-3, 1]],
    "labels": [0, 1, 1, 0],
    "links": [[1, 0], [0, 2], [], [2]],
    "train_masks": [[True, False, False, False], [False, True, False, False]],
    "val_masks": [[False, True, False, False], [True, False, False, False]],
    "stopping_masks": [[False, False, True, False]] * 2,
    "test_mask": [False, False, False, True],
}


@pytest.fixture
def upstream(tmp_path, monkeypatch):
    """A server on this machine that stands in for Wiki-CS's repository."""
    file = tmp_path / "data.json"
    file.write_text(json.dumps(WIKI))

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if not (refusal := next(tmp_path.glob("busy*"), None)):
                return super().do_GET()
            refusal.unlink()
            if "dropped" in refusal.name:
                self.send_response(200)
                self.send_header("Content-Length", "99")
                return self.end_headers()
            self.send_response(429)
            self.send_header("Retry-After", "0")
            self.end_headers()

    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url, blobs = f"http://127.0.0.1:{server.server_port}/", {file.name: download.blob_id(file)}
        monkeypatch.setattr(download, "sources", lambda: {"wiki-cs": {"url": url, "blobs": blobs}})
        monkeypatch.delenv("JAXGCL_DATA", raising=False)
        monkeypatch.setenv("JAXGCL_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield file
        server.shutdown()


def test_a_download_is_read_and_cached(upstream):
    data = gcl.datasets.load("wiki-cs")
    assert (data.graph.num_edges, data.labels.tolist()) == (3, WIKI["labels"])
    assert data.graph.host_features().tolist() == WIKI["features"]
    assert np.array(data.splits)[..., 0].tolist() == [[0, 1, 3], [1, 0, 3]]
    upstream.unlink()
    assert gcl.datasets.load("Wiki_CS", directed=True).graph.num_edges == 4


def test_a_damaged_cache_is_downloaded_again(upstream):
    download.fetch("wiki-cs", "data.json").write_text("{")
    assert gcl.datasets.load("wiki-cs").graph.num_nodes == 4


@pytest.mark.parametrize("harm", [lambda file: file.write_text("{"), lambda file: file.unlink()])
def test_a_bad_download_says_where_to_put_the_file(upstream, harm, tmp_path):
    harm(upstream)
    with pytest.raises(ValueError, match=r"save it as .*cache.wiki-cs.data\.json"):
        gcl.datasets.load("wiki-cs")
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_a_busy_server_is_asked_again_and_then_named(upstream, tmp_path):
    for i in range(7):  # Each makes the server refuse once.
        (tmp_path / f"busy{i}").touch()
    with pytest.raises(ValueError, match=r"http://127.*data\.json \(HTTP 429 Too Many Requests, 4"):
        gcl.datasets.load("wiki-cs")
    assert gcl.datasets.load("wiki-cs").graph.num_nodes == 4


def test_dropped_connection_is_retried(upstream, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "_MAX_WAIT_SECONDS", 0)
    (tmp_path / "busy-dropped").touch()
    assert gcl.datasets.load("wiki-cs").graph.num_nodes == 4


def test_collection_is_extracted_from_its_archive(upstream, tmp_path, monkeypatch):
    contents = {
        "A": "1, 2\n2, 1\n3, 4\n4, 3\n",
        "graph_indicator": "1\n1\n2\n2\n",
        "graph_labels": "0\n1\n",
    }
    with zipfile.ZipFile(path := tmp_path / "IMDB-BINARY.zip", "w") as archive:
        for name, content in contents.items():
            archive.writestr(f"IMDB-BINARY/IMDB-BINARY_{name}.txt", content)
    source = gcl.datasets.tu.sources()["tu/IMDB-BINARY"]
    assert list(source["blobs"]) == [path.name]
    local = {
        "url": download.sources()["wiki-cs"]["url"],
        "blobs": {path.name: download.blob_id(path)},
    }
    monkeypatch.setattr(download, "sources", lambda: {"tu/IMDB-BINARY": source | local})
    assert gcl.datasets.load("imdb-binary").labels.tolist() == [0, 1]


def test_blob_ids_are_gits(tmp_path):
    (tmp_path / "empty").touch()
    assert download.blob_id(tmp_path / "empty") == "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"


def test_a_pickle_that_would_run_code_is_refused(tmp_path, monkeypatch):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "planetoid").mkdir()
    (tmp_path / "planetoid/ind.cora.allx").write_bytes(pickle.dumps(MakesFolder()))
    monkeypatch.setenv("JAXGCL_DATA", str(tmp_path))
    with pytest.raises(ValueError, match=r"Refusing .*ind\.cora\.allx"):
        gcl.datasets.load("cora")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "nodes", "columns", "directed_edges", "splits"),
    [  # As PyTorch Geometric counts them, but without self-loops.
        ("cora", 2708, 1433, 10_556, 1),
        ("citeseer", 3327, 3703, 9104, 1),
        ("pubmed", 19_717, 500, 88_648, 1),
        ("texas", 183, 1703, 558, 10),
        ("cornell", 183, 1703, 554, 10),
        ("wisconsin", 251, 1703, 900, 10),
        ("actor", 7600, 932, 53_318, 10),
        ("amazon-photo", 7650, 745, 238_162, 20),
        ("amazon-computers", 13_752, 767, 491_722, 20),
        ("coauthor-cs", 18_333, 6805, 163_788, 20),
        ("coauthor-physics", 34_493, 8415, 495_924, 20),
        ("chameleon-filtered", 890, 2325, 17_708, 10),
        ("minesweeper", 10_000, 7, 78_804, 10),
    ],
)
def test_public_graphs(data_folder, name, nodes, columns, directed_edges, splits):
    data = gcl.datasets.load(name)
    assert data.graph.host_features().shape == (len(data.labels), columns) == (nodes, columns)
    assert (2 * data.graph.num_edges, len(data.splits)) == (directed_edges, splits)


def test_the_default_beats_no_training_on_cora(data_folder):
    graph, labels, splits = gcl.datasets.load("cora")
    embeddings = dict(gcl.evaluate.baselines(graph))
    embeddings["trained"] = gcl.fit(jax.random.key(0), graph).embed(graph)
    score = {
        k: gcl.evaluate.linear_probe(z, labels, splits).accuracy[0] for k, z in embeddings.items()
    }
    assert score["trained"] > score["two hops"] > 81.5


def tu_folder(folder, **parts):
    folder.mkdir(exist_ok=True)
    for name, text in ({"A": "1, 2|2, 1|3, 4", "graph_indicator": "1|1|2|2|2"} | parts).items():
        (folder / f"TOY_{name}.txt").write_text(text.replace("|", "\n"))
    return folder


def test_tu_format(tmp_path):
    tu_folder(tmp_path, graph_labels="1|-1", node_labels="0|4|4|0|0", edge_labels="7|7|9")
    graph, labels, _ = gcl.datasets.read_tu(tmp_path)
    assert (graph.num_edges, labels.tolist()) == (2, [1, 0])
    assert graph.membership[:6].tolist() == [0, 0, 1, 1, 1, -1]
    assert graph.host_features()[:, 1].tolist() == [0, 1, 1, 0, 0]
    assert graph.edge_features[:4, 1].tolist() == [0, 0, 1, 1]


def test_two_tu_folders_share_one_vocabulary_or_are_refused(tmp_path):
    first = tu_folder(tmp_path / "a", graph_labels="3|5", node_labels="0|4|4|0|0")
    second = tu_folder(tmp_path / "b", graph_labels="5|5", node_labels="4|4|4|4|6")
    graph, labels, _ = gcl.datasets.read_tu(second, like=first)
    assert (graph.host_features().tolist(), labels.tolist()) == ([[0, 1]] * 4 + [[0, 0]], [1, 1])
    model = gcl.fit(
        jax.random.key(0), gcl.datasets.read_tu(first).graph, gcl.graphcl(layers=1), steps=0
    )
    gcl.save(tmp_path / "model", model)
    assert gcl.load(tmp_path / "model").embed(graph).shape == (2, 32)
    with pytest.raises(ValueError, match="like="):
        gcl.load(tmp_path / "model").embed(gcl.datasets.read_tu(second).graph)


def test_a_tu_set_may_have_numbers_or_nothing_for_labels(tmp_path):
    assert gcl.datasets.read_tu(tu_folder(tmp_path)).labels.tolist() == [-1, -1]
    data = gcl.datasets.read_tu(tu_folder(tmp_path, graph_attributes="-0.5|2"))
    assert data.labels.tolist() == [-0.5, 2]
    with pytest.raises(ValueError, match="has 3 rows, but needs 2"):
        gcl.datasets.read_tu(tu_folder(tmp_path, graph_labels="1|2|3"))


@pytest.mark.parametrize(
    ("name", "graphs", "nodes", "columns"),
    [("mutag", 188, 3371, 7), ("proteins", 1113, 43_471, 3), ("imdb-binary", 1000, 19_773, 136)],
)
def test_public_collections(data_folder, name, graphs, nodes, columns):
    data = gcl.datasets.load(name)
    assert (len(data.labels), data.graph.host_features().shape) == (graphs, (nodes, columns))


@pytest.mark.parametrize("homophily", [0.1, 0.8])
def test_the_generator_follows_its_arguments(homophily):
    even, skewed = (gcl.datasets.planted(4000, homophily=homophily, skew=s) for s in (0, 0.7))
    edges = even.graph.adjacency().tocoo()
    same = even.labels[edges.row] == even.labels[edges.col]
    assert same.mean() == pytest.approx(homophily, abs=0.02)
    assert edges.nnz / 4000 == pytest.approx(10, abs=0.2)
    assert skewed.graph.adjacency().sum(1).max() > 10 * edges.sum(1).max()
