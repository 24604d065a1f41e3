import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxgcl as gcl
from jaxgcl import cli
from jaxgcl.report.scores import probe_section
from jaxgcl.runs import recipes
from jaxgcl.training import fitting

FIXTURES = Path(__file__).parent / "fixtures"
TABLES = "--edges edges.csv --nodes nodes.csv"
QUICK = "--steps 3 --set width=8"
FOR_NODES = [
    k for k, x in gcl.methods.BY_NAME.items() if not issubclass(x, gcl.methods.WholeGraphs)
]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command in a folder with two tables. Returns its status, output and errors."""
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def run(command):
        monkeypatch.setattr(sys, "argv", ["jaxgcl", *command.split()])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run


def snapshot(path):
    return {file.name: file.read_bytes() for file in Path(path).iterdir()}


def test_without_input_the_job_is_synthetic_and_says_so(run):
    status, out, _ = run("fit --method gca --steps 2 --set width=8 --set hidden= --set l2=.1")
    assert status == 0
    assert "synthetic data" in out and "No training: two hops" in out
    metrics = json.loads(Path("runs/synthetic-gca-1/metrics.json").read_text())
    assert metrics["synthetic"]
    assert list(metrics["scores"]) == ["trained", "untrained", "features", "two hops", "both"]
    assert (metrics["settings"]["hidden"], metrics["optimizer"]["l2"]) == ([], 0.1)
    assert np.load("runs/synthetic-gca-1/embeddings.npy").shape == (3000, 8)


def test_own_tables_to_predictions_and_a_new_process_agrees(run):
    Path("nodes.csv").write_text(Path("nodes.csv").read_text().replace(",a\n", ",=$<script>$\n"))
    assert run(f"fit {TABLES} --label class {QUICK} --out a")[0] == 0
    nodes = pd.read_csv("a/nodes.csv", dtype=str, keep_default_na=False)
    assert nodes.id.tolist()[::3] == ["007", "NA", "'=1+1"]
    assert json.loads(Path("a/ids.json").read_text())[6] == "=1+1"
    assert nodes.label[4] == "" and nodes.predicted[4] in ("'=$<script>$", "b")
    assert nodes.confidence.astype(float).between(0.5, 1).all()
    page = Path("a/report.html").read_text()
    assert page.count("<script") == 2 and "http" not in page

    command = [sys.executable, "-m", "jaxgcl", *f"embed a {TABLES} --out b".split()]
    subprocess.run(command, check=True)
    np.testing.assert_array_equal(np.load("a/embeddings.npy"), np.load("b/embeddings.npy"))


def test_a_finished_run_survives_refusal_and_a_failed_overwrite(run, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    run(f"fit {TABLES} {QUICK} --out a")
    before = snapshot("a")
    for flag in ("", "--resume"):
        assert "--overwrite" in run(f"fit {TABLES} {QUICK} --out a {flag}")[2]
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full_disk)
        assert run(f"fit {TABLES} {QUICK} --out a --seed 1 --overwrite")[0] == 1
    assert before.items() <= snapshot("a").items()
    assert run(f"fit {TABLES} {QUICK} --out a --seed 1 --overwrite")[0] == 0
    assert snapshot("a").keys() == before.keys()
    assert snapshot("a")["embeddings.npy"] != before["embeddings.npy"]


def test_resume_after_ctrl_c(run, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    fit = fitting.train_model
    with monkeypatch.context() as patch:
        patch.setattr(
            "jaxgcl.training.fitting.train_model", lambda *a, **k: fit(*a, **k, callback=interrupt)
        )
        assert "--resume" in run(f"fit {TABLES} {QUICK} --out a")[2]
    assert "unfinished" in run(f"fit {TABLES} {QUICK} --out a")[2]
    assert run(f"fit {TABLES} {QUICK} --out a --resume")[0] == 0
    run(f"fit {TABLES} {QUICK} --out b")
    assert snapshot("a")["embeddings.npy"] == snapshot("b")["embeddings.npy"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit nowhere", "no data set 'nowhere'"),
        ("fit --method magic", "no method 'magic'"),
        ("fit --set warmth=1", "no setting `warmth`"),
        ("fit --set temperature=-1", "positive"),
        ("fit --preset", "public graph"),
        ("fit --nodes nodes.csv", "--edges"),
        ("fit --edges absent.csv", "no file absent.csv"),
        (f"fit {TABLES} --label colour", "no column 'colour'"),
        (f"fit {TABLES} --out . --overwrite", "replace the input"),
        (f"embed edges.csv {TABLES} --out b", "not a model file"),
    ],
)
def test_an_error_is_one_line_and_writes_nothing(run, command, message):
    before = sorted(Path().iterdir())
    status, _, errors = run(command)
    assert (status, errors.count("\n")) == (1, 1)
    assert message in errors
    assert sorted(Path().iterdir()) == before


@pytest.mark.parametrize("name", FOR_NODES)
def test_every_listed_setting_is_accepted(run, name):
    listed = re.findall(r"^  (\w+=.*)", run(f"settings {name}")[1], re.M)
    assert len(listed) > len(gcl.methods.named(name)().to_dict())
    assert recipes.choose(name, None, listed, None) == recipes.choose(name, None, [], None)


@pytest.mark.parametrize(
    ("trained", "words"), [(90, "helped"), (80.3, "no clear difference"), (70, "did not help")]
)
def test_the_verdict_is_against_the_best_rival(trained, words):
    scores = {"trained": trained, "untrained": 50, "two hops": 80}
    table = {name: {"accuracy": score, "accuracy_std": 0} for name, score in scores.items()}
    assert words in gcl.report.verdict(table)


@pytest.mark.parametrize("spread", [0, 1.5])
def test_a_deviation_is_explained_only_where_one_is_shown(spread):
    section = probe_section({"trained": {"accuracy": 80, "accuracy_std": spread}})
    assert ("±" in section.text) == ("±" in section.rows[0][1]) == bool(spread)


def test_two_edge_tables_both_count(run):
    Path("more.csv").write_text("source,target,weight\nx,NA,4\n")
    Path("all.csv").write_text(Path("edges.csv").read_text() + "x,NA,4\n")
    assert "8 undirected edges" in run(f"fit {TABLES} --edges more.csv {QUICK} --out a")[1]
    run(f"fit --edges all.csv --nodes nodes.csv {QUICK} --out b")
    assert snapshot("a")["embeddings.npy"] == snapshot("b")["embeddings.npy"]


def test_a_model_file_alone_reads_tables_as_its_run_did(run):
    tables = "--edges format-1/payments.csv --nodes format-1/people.csv"
    flags = "--id key --source user_id --target item_id --untyped --weight amount --decimal ,"
    assert run(f"fit {tables} {flags} --directed --label class {QUICK} --out a")[0] == 0
    shutil.move("a/model.safetensors", "alone")
    assert run(f"embed alone {tables} --out b")[0] == 0
    assert snapshot("a")["embeddings.npy"] == snapshot("b")["embeddings.npy"]
    first, second = (pd.read_csv(f"{name}/nodes.csv") for name in "ab")
    pd.testing.assert_frame_equal(first.drop(columns="label"), second)


def test_similar_lists_the_nearest_ids(run):
    run(f"fit {TABLES} {QUICK} --out a")
    z, ids = np.load("a/embeddings.npy"), np.array(json.loads(Path("a/ids.json").read_text()))
    order = np.argsort(-z @ z[0] / np.linalg.norm(z, axis=1))
    status, out, _ = run("similar a 007 --top 3")
    assert status == 0 and [x.split()[0] for x in out.splitlines()] == ["id", *ids[order[1:4]]]
    assert "no node with the id '07'" in run("similar a 07")[2]


def test_a_narrow_console_and_an_escape_in_a_label_both_print(run):
    command = [sys.executable, "-m", "jaxgcl", "settings", "cca-ssg"]
    narrow = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert b"Defaults" in subprocess.run(command, env=narrow, capture_output=True).stdout
    Path("nodes.csv").write_text(Path("nodes.csv").read_text().replace(",a\n", ",\x1b[2J\n", 1))
    status, *printed = run(f"fit {TABLES} --label class {QUICK} --out a")
    for text in ("".join(printed), Path("a/report.html").read_text()):
        assert status == 0 and "\x1b" not in text and "x1b[2J" in text


@pytest.mark.parametrize("cache", ["cache", "edges.csv/unwritable"])
def test_compiled_programs_are_kept_and_a_broken_cache_is_harmless(run, cache):
    run(f"fit {TABLES} --method dgi --steps 0 --out a")
    env = {k: x for k, x in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    command = [sys.executable, "-m", "jaxgcl", *f"embed a {TABLES} --out b --overwrite".split()]
    for _ in range(2 if cache == "cache" else 1):
        done = subprocess.run(command, env=env | {"JAXGCL_CACHE": cache}, capture_output=True)
        assert (done.returncode, done.stderr) == (0, b"")
        assert snapshot("a")["embeddings.npy"] == snapshot("b")["embeddings.npy"]
        entries = list(Path("cache").glob("compiled/*-cache"))
        assert all(entry.read_bytes() != b"cut" for entry in entries)  # Each has been replaced.
        for entry in entries:
            entry.write_bytes(b"cut")
        assert bool(entries) == (cache == "cache")
