"""Graphs larger than memory, on one host or several."""

import dataclasses
import errno
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import warnings
from datetime import date
from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse as sp
import threadpoolctl
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import jaxgcl as gcl
from jaxgcl.graph import edges
from jaxgcl.graph.propagation import apply_operator, normalize_adjacency
from jaxgcl.methods.hop import inputs
from jaxgcl.ops import spill, threads
from jaxgcl.ops.chunked_matrix import is_chunked, multiply_rows, upload_matrix
from jaxgcl.preprocess.homophily import sample_columns
from jaxgcl.serialization import atomic_write
from jaxgcl.tables.arrays import TEXT
from jaxgcl.tables.formats.parts import concatenate_parts
from jaxgcl.tables.table import Table
from jaxgcl.training import memory, stores

N, HOP = 400, gcl.hop(width=64, batch_size=64)
# With these, every array of the small graph goes to disk, in many blocks.
TINY = {
    "spill._MEMORY_DIVISOR": 10**12,
    "chunking._CHUNK_ROWS": 96,
    "chunked_matrix._CHUNK_ENTRIES": 512,
}


def on_disk(patch):
    for name, value in TINY.items():
        patch.setattr(f"jaxgcl.ops.{name}", value)


@pytest.fixture(scope="module")
def reading(tmp_path_factory):
    folder = tmp_path_factory.mktemp("input")
    graph, labels, _ = gcl.datasets.planted(N, classes=3, columns=24, noise=3)
    edges = pd.DataFrame(np.transpose(graph.adjacency().nonzero()), columns=["source", "target"])
    (folder / "edges").mkdir()
    for i in range(3):
        edges[i::3].assign(weight=1 + i).to_parquet(folder / f"edges/{i}.parquet", index=False)
    np.save(folder / "x.npy", graph.host_features().astype(np.float64))
    classes = np.where(np.arange(N) % 2, labels.astype(str), None)
    pd.DataFrame({"id": range(N), "class": classes}).to_parquet(folder / "nodes.parquet")
    names = {"edges": "edges", "features": "x.npy", "nodes": "nodes.parquet"}
    return {flag: str(folder / name) for flag, name in names.items()} | {"label": "class"}


@pytest.fixture(scope="module")
def in_memory(reading):
    return gcl.runs.fit(method=HOP, steps=10, **reading)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("coefficients", [[2.0], [0, 0, 1.0], [0.5, -1, 0, 2]])
def test_chunked_propagation_matches_dense_formula(coefficients, is_large, monkeypatch):
    rng = np.random.default_rng(0)
    dense = rng.random((600, 600), np.float32) * (rng.random((600, 600)) < 0.004)
    dense[100:400], dense[7] = 0, 0.01  # Rows without entries, and one that spans two chunks.
    x, scale = rng.standard_normal((600, 40), np.float32), (dense.sum(1) + 1) ** -0.5
    s = scale[:, None] * (dense + np.eye(600)) * scale
    expected = sum(c * np.linalg.matrix_power(s, k) @ x for k, c in enumerate(coefficients))
    if is_large:
        on_disk(monkeypatch)
    matrix, rows = upload_matrix(sp.csr_array(dense), on_device=False), rng.integers(600, size=300)
    actual = apply_operator(normalize_adjacency(matrix), x, len(coefficients) - 1, coefficients)
    assert_allclose(actual[:], expected, atol=1e-5)
    assert_allclose(multiply_rows(matrix, rows, x), (dense @ x)[rows], atol=1e-5)


@given(st.integers(0, 300), st.booleans(), st.booleans())
def test_cleaning_in_parts_matches_the_dense_rule(count, weighted, directed):
    rng = np.random.default_rng(count)
    ends, weights = (12 * rng.random((2, count)) ** 3).astype(int), rng.integers(3, size=count)
    a, listed = np.zeros((2, 13, 13))
    np.add.at(a, tuple(ends), weights)
    np.add.at(listed, tuple(ends), 1)
    a = (a if weighted else listed > 0) * (1 - np.eye(13))
    with pytest.MonkeyPatch.context() as patch:
        on_disk(patch)
        patch.setattr(edges, "_SCAN_SIZE", 50)
        found = gcl.Edges(*ends, weights if weighted else None).checked(13).cleaned(13, directed)
    assert_array_equal(found.adjacency.toarray(), a if directed else np.maximum(a, a.T))
    assert found.adjacency.has_canonical_format and found.adjacency.data.all()
    assert found.self_loops == listed.trace()
    assert found.repeats == np.maximum(listed - 1, 0)[~np.eye(13, dtype=bool)].sum()


def test_parts_with_text_ids_are_read_on_disk_as_in_memory(tmp_path, monkeypatch):
    parts = ["from;to;weight\nü;b;1\nb;cc;2\n", "", "from;to;weight\n", "from;to;weight\ncc;d;3\n"]
    for i, text in enumerate(parts):
        (tmp_path / f"{i}.csv").write_text(text, "utf-8")
    expected = gcl.tables.read(tmp_path)
    on_disk(monkeypatch)
    found = gcl.tables.read(tmp_path)
    assert list(found.ids) == list(expected.ids) == ["b", "cc", "d", "ü"]
    assert_array_equal(found.adjacency().toarray(), expected.adjacency().toarray())
    (tmp_path / "4.csv").write_text("from;to;weight\nd;b;1\nd;cc;-1\n")
    with pytest.raises(ValueError, match=r"4\.csv, line 3"):
        gcl.tables.read(tmp_path)


@pytest.mark.parametrize(
    "cells", [[1, 2], ["a", "bc"], [1.5, None], [[1], []], [date.min, date.max]]
)
def test_a_large_tables_columns_leave_memory(cells, monkeypatch):
    part = Table(
        {"x": pa.array(cells * 5000, TEXT if "a" in cells else None)}, np.arange(10_000), ("p",)
    )
    on_disk(monkeypatch)
    before = pa.total_allocated_bytes()
    whole = concatenate_parts([part, part], lambda table: table)
    assert pa.total_allocated_bytes() - before < 1000
    assert whole.columns["x"].to_pylist() == cells * 10_000


def test_small_work_shares_the_cores_and_leaves_the_libraries_as_they_were():
    def seen(item):
        with threadpoolctl.threadpool_limits(1, "blas"):
            warnings.simplefilter("ignore", BytesWarning)
            return item, threading.current_thread() is threading.main_thread()

    with threadpoolctl.threadpool_limits(2, "blas"):
        before = threadpoolctl.threadpool_info(), list(warnings.filters)
        assert threads.map_in_threads(seen, range(20)) == [(i, False) for i in range(20)]
        assert (threadpoolctl.threadpool_info(), warnings.filters) == before
    assert threads.map_in_threads(seen, range(3), row_count=10**6) == [(i, True) for i in range(3)]


def test_neighbours_are_drawn_by_weight():
    a = sp.csr_array([[0, 1.0, 3], [0, 0, 0], [5, 0, 0]])
    found = sample_columns(a, np.arange(9000) % 3, np.random.default_rng(0)).reshape(-1, 3)
    assert_allclose(found.mean(0), [1.75, 1, 0], atol=0.03)


@pytest.mark.parametrize("nodes", [{"": np.eye(40, 9)}, {"a": np.eye(30, 4), "b": 10}, {"": 40}])
def test_subclass_that_overrides_embed_runs_in_chunks(nodes, monkeypatch):
    class Doubled(gcl.hop):
        def embed(self, params, state, data):
            return 2 * super().embed(params, state, data)

    rng = np.random.default_rng(0)
    graph = gcl.HostGraph.of(gcl.Edges(*rng.integers(40, size=(2, 90)), rng.random(90)), nodes)
    model = gcl.fit(0, graph, HOP, steps=0)
    expected, doubled = (
        model.embed(graph),
        dataclasses.replace(model, method=Doubled(**HOP.to_dict())),
    )
    on_disk(monkeypatch)
    assert is_chunked(doubled.method.prepare(model.statistics, graph))
    assert_allclose(doubled.embed(graph) / 2, expected, atol=1e-5)
    assert doubled.width(graph) == 64


def test_a_run_on_disk_equals_the_one_in_memory(reading, in_memory, tmp_path, monkeypatch):
    on_disk(monkeypatch)
    run = gcl.runs.fit(method=HOP, steps=10, out=tmp_path, **reading)
    assert spill._is_mapped(run.embeddings) and not spill._is_mapped(in_memory.embeddings)
    assert_allclose(np.load(tmp_path / "embeddings.npy"), in_memory.embeddings, atol=1e-4)
    pd.testing.assert_frame_equal(run.nodes, in_memory.nodes, atol=0.02)
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("columns", [0, 20])
def test_recommendations_on_disk_equal_the_pure_functions(columns, monkeypatch):
    rng = np.random.default_rng(0)
    listed = gcl.Edges(
        rng.integers(150, size=900), 150 + rng.integers(99, size=900), rng.random(900)
    )
    graph = gcl.HostGraph.of(listed, {"user": 150, "item": rng.normal(size=(100, columns))})
    model = gcl.fit(0, graph, gcl.links(width=24), steps=3)
    expected = model.embed(graph)
    on_disk(monkeypatch)
    catalog = model.method.calibrate(graph)["catalog"]
    found = gcl.Recommender(model).with_catalog(catalog).embeddings
    assert spill._is_mapped(found) and spill._is_mapped(catalog.pairs)
    assert_allclose(found, expected, atol=1e-4)


def test_recommend_trains_on_the_given_fraction_and_serves_every_node(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    users = rng.integers(600, size=9000)
    items = users % 4 + 4 * (50 * rng.random(9000) ** 2).astype(int)  # Four tastes.
    frame = pd.DataFrame({"user": [f"u{i}" for i in users], "item": [f"i{i}" for i in items]})
    monkeypatch.setattr(spill, "get_device_memory", lambda: 2_000_000)
    options = {"method": gcl.links(width=16), "edges": frame, "steps": 30, "top": 3}
    with pytest.raises(ValueError, match=r"device's 0\.002 GB.*`node_fraction` at") as refusal:
        gcl.runs.recommend(**options)
    node_fraction = float(str(refusal.value).split()[-3])
    run = gcl.runs.recommend(**options, node_fraction=node_fraction, out=tmp_path)
    share, model = run.metrics["held_out"]["share"], gcl.load(tmp_path / "model.safetensors")
    assert 0.2 < share < 0.6 and len(model.params["vectors"]) < 500
    assert f"best-linked {share:.0%}" in (tmp_path / "report.html").read_text("utf-8")
    source, target = (run.links[end].str[1:].astype(int) for end in ("source", "target"))
    assert source.nunique() == 600 and np.mean(source % 4 == target % 4) > 0.95
    assert not set(zip(source, target, strict=True)) & set(zip(users, items, strict=True))
    pd.testing.assert_frame_equal(gcl.Recommender(model).top(k=3), run.links)


def test_a_large_graph_trains_on_pairs_of_neighbours(monkeypatch):
    graph = gcl.datasets.planted(N, columns=8).graph
    statistics = HOP.calibrate(graph)
    whole = HOP.prepare(statistics, graph)
    monkeypatch.setattr(inputs, "_PAIR_COUNT", 128)
    pairs = HOP.prepare(statistics, graph)
    nodes, partners = (
        np.abs(np.asarray(part)[:, None] - np.asarray(full)[:N]).max(2).argmin(1)
        for part, full in (
            (pairs.sampler.graph.features, whole.components),
            (pairs.context, whole.context),
        )
    )
    a = graph.adjacency()
    assert len(set(nodes)) == 128
    assert_allclose(pairs.context, whole.context[partners], atol=1e-5)
    assert np.where(a.sum(1)[nodes], a[nodes, partners], nodes == partners).all()


def test_a_full_disk_midway_loses_nothing_and_the_run_resumes(reading, tmp_path, monkeypatch):
    on_disk(monkeypatch)
    options = {"method": HOP, "steps": 10, "out": tmp_path, **reading, "label": None}
    gcl.runs.fit(**options, seed=1)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    fill, written, room = atomic_write._write_content, [], [1]

    def filling(path, content):
        if path.parent.name == ".blocks":
            room[0] -= (tmp_path / "checkpoint.safetensors").exists()  # It fills after training.
            if room[0] < 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            written.append(path.name.split(".")[2])
        fill(path, content)

    monkeypatch.setattr(atomic_write, "_write_content", filling)
    with pytest.raises(OSError, match=r"Could not write .*npy: No space left"):
        gcl.runs.fit(**options, overwrite=True)
    assert all(file.read_bytes() == content for file, content in before.items())
    room[0] = np.inf
    resumed = gcl.runs.fit(**options, resume=True)
    assert len(written) == len(set(written)) > 3  # No stripe was computed twice.
    assert_array_equal(resumed.embeddings, gcl.runs.fit(**options, overwrite=True).embeddings)


def test_a_job_that_cannot_fit_is_refused_before_it_trains(reading, tmp_path, monkeypatch):
    monkeypatch.setattr(gcl.hop, "calibrate", None)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50_000))
        with pytest.raises(ValueError, match=r"needs about 0\.000102 GB of disk"):
            gcl.runs.fit(method=HOP, out=tmp_path / "run", **reading)
    monkeypatch.setenv("JAXGCL_MEMORY_GB", "0.00005")
    with pytest.raises(ValueError, match="of memory, and the host has 5e-05 GB"):
        gcl.runs.fit(method=HOP, out=tmp_path / "run", **reading)
    assert not list(tmp_path.iterdir())


def test_embedding_is_measured_before_training(planted, monkeypatch):
    class Greedy(gcl.dgi):
        def embed(self, params, state, data):
            z = super().embed(params, state, data)
            return jax.numpy.sort(z[:, None] * z[None], 1)[:, 3]

    monkeypatch.setenv("JAXGCL_MEMORY_GB", "0.0009")
    with pytest.raises(ValueError, match="Embedding this graph needs at least"):
        gcl.fit(0, planted.graph, Greedy(width=64))


def test_the_model_is_saved_before_embedding(planted, tmp_path, monkeypatch):
    jax.clear_caches()

    def fail(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory\nallocating 20 GB")

    monkeypatch.setattr(gcl.hop, "embed", fail)
    with pytest.raises(MemoryError, match=r"^Embedding this graph does not fit.*`width`\.$"):
        gcl.runs.fit(planted, HOP, steps=2, out=tmp_path)
    assert len(gcl.load(tmp_path / "unfinished-model.safetensors").losses) == 2
    with pytest.raises(MemoryError, match=r"^A training step does not fit.*'minibatch'\.$"):
        memory.compile_training_loop(gcl.gca(), SimpleNamespace(jitted=SimpleNamespace(lower=fail)))


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/pod/job", "pod/memory.max"),
        ("0::/pod/job", "pod/job/memory.high"),
        ("4:memory:/docker/1", "memory/memory.limit_in_bytes"),
    ],
)
def test_the_budget_is_the_containers(line, file, tmp_path):
    (tmp_path / "cgroup").write_text(f"3:cpu:/\n{line}\n")
    (tmp_path / "pod/job").mkdir(parents=True)
    (tmp_path / "pod/job/memory.max").write_text("max\n")
    atomic_write.write_files({tmp_path / file: "123456789\n"})
    assert spill._read_memory_limit(tmp_path / "cgroup", tmp_path) == 123456789


def test_two_processes_share_the_command_and_match_one(reading, in_memory, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    script = "from jaxgcl import cli; from jaxgcl.ops import chunked_matrix, chunking, spill; "
    script += "; ".join(f"{name} = {value}" for name, value in TINY.items())
    words = [f"--{flag}={value}" for flag, value in reading.items()]
    words += f"--set width=64 --set batch_size=64 --steps 10 --out {tmp_path}/run".split()
    words += ["--checkpoint", f"{tmp_path}/steps"]
    words += ["--coordinator", address, "--processes", "2", "--process-id"]
    command = [sys.executable, "-c", f"{script}; cli.main()", "fit", *words]
    jobs = [subprocess.Popen([*command, i], stdout=subprocess.PIPE, text=True) for i in "01"]
    try:
        first, second = (job.communicate(timeout=300)[0] for job in jobs)
    finally:
        for job in jobs:
            job.kill()
    assert [job.returncode for job in jobs] == [0, 0]
    assert "Wrote" in first and "Wrote" not in second
    stripes = np.array(re.findall(r"block (\d) of (\d)", first.partition("Trained")[0]), int)
    assert stripes[:, 1].max() > 1 and (2 * stripes[:, 0] <= stripes[:, 1] + 1).all()  # Its half.
    assert_allclose(np.load(tmp_path / "run/embeddings.npy"), in_memory.embeddings, atol=1e-4)
    assert len(stores.open_store(tmp_path / "steps").read()[0]["losses"]) == 10
