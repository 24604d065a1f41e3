"""No file is lost, and an unfinished run is never taken for a finished one."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pandas as pd
import pytest

import jaxgcl as gcl
from jaxgcl.runs import directory
from jaxgcl.training import fitting

FIXTURES = Path(__file__).parent.parent / "fixtures"
ARGUMENTS = {"edges": "edges.csv", "nodes": "people.csv", "label": "class"}
TRAINING = {"method": gcl.hop(width=8), "steps": 3, "out": "run"}


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(FIXTURES / "edges.csv", "edges.csv")
    shutil.copy(FIXTURES / "nodes.csv", "people.csv")


@pytest.fixture(scope="module")
def link_model():
    return gcl.runs.recommend(
        method=gcl.links(width=8), edges=FIXTURES / "edges.csv", steps=0
    ).model


def read_files(path):
    return {file.name: file.read_bytes() for file in Path(path).iterdir()}


def interrupt_fit(**arguments):
    """Stop `fit` between training and the predictor."""
    interruption = mock.patch.object(gcl.tasks.Predictor, "fit", side_effect=KeyboardInterrupt)
    with interruption, contextlib.suppress(KeyboardInterrupt):
        gcl.runs.fit(**ARGUMENTS, **TRAINING, **arguments)


def test_pairs_are_protected_as_input_and_removed_as_stale_output(link_model):
    content = "source,target,note\nx,7,call back\n"
    Path("pairs.csv").write_text(content)
    with pytest.raises(ValueError, match=r"would replace the input pairs\.csv"):
        gcl.runs.recommend(model=link_model, pairs="pairs.csv", out=".", overwrite=True)
    for _ in range(2):  # A file that no run wrote is the user's.
        gcl.runs.recommend(model=link_model, out=".", overwrite=True)
    assert Path("pairs.csv").read_text() == content

    run = gcl.runs.recommend(model=link_model, pairs="pairs.csv", out="run", parquet=True)
    assert sorted(run.metrics["files"]) == sorted(read_files("run"))
    run = gcl.runs.recommend(model=link_model, out="run", overwrite=True)
    assert sorted(run.metrics["files"]) == sorted(read_files("run"))
    assert not list(Path("run").glob("pairs.*"))


def test_mapped_features_of_tables_are_protected():
    np.save("embeddings.npy", np.eye(8))
    tables = gcl.tables.read("edges.csv", "people.csv", "embeddings.npy")
    with pytest.raises(ValueError, match="would replace the input"):
        gcl.runs.fit(tables, out=".", overwrite=True)


@pytest.mark.parametrize("options", [{}, {"checkpoint": "external.safetensors"}])
def test_unfinished_run_is_refused_until_it_is_resumed(options):
    interrupt_fit(**options)
    for model in ("run", "run/model.safetensors"):
        with pytest.raises(ValueError, match="unfinished run"):
            gcl.runs.embed(model, edges="edges.csv", nodes="people.csv")
    with pytest.raises(ValueError, match="unfinished run"):
        gcl.runs.fit(**ARGUMENTS, **TRAINING, **options)
    run = gcl.runs.fit(**ARGUMENTS, **TRAINING, **options, resume=True)
    assert sorted(run.metrics["files"]) == sorted(read_files("run"))
    assert "predicted" in gcl.runs.embed("run", edges="edges.csv", nodes="people.csv").nodes


@pytest.mark.parametrize("failing_call", [1, 3, 9])
def test_failed_rename_leaves_the_old_run_whole(link_model, monkeypatch, failing_call):
    """Windows refuses to move a file that is mapped."""
    gcl.runs.recommend(model=link_model, out="run")
    expected, replace, calls = read_files("run"), Path.replace, []

    def replace_or_fail(source, target):
        calls.append(source)
        if len(calls) == failing_call:
            raise PermissionError(13, "Access is denied")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    with pytest.raises(PermissionError, match=r"Could not write run.*Access is denied"):
        gcl.runs.recommend(model=link_model, out="run", top=1, overwrite=True)
    assert read_files("run") == expected


@pytest.mark.parametrize("classes", [("007", "7"), ("0", "1"), (0, 1), (False, True)])
def test_loaded_run_keeps_its_classes(classes):
    nodes = pd.read_csv("people.csv", dtype=str, keep_default_na=False)
    nodes["class"] = pd.Series(
        [{"a": classes[0], "b": classes[1]}.get(x) for x in nodes["class"]], dtype=object
    )
    run = gcl.runs.fit(**ARGUMENTS | {"nodes": nodes}, **TRAINING)
    predicted = gcl.runs.load("run").nodes["predicted"].tolist()
    assert predicted == run.nodes["predicted"].tolist()
    assert {type(x) for x in predicted} == {type(classes[0])}
    if classes[0] == "007":  # As jaxgcl 0.2 wrote it.
        metrics = {key: x for key, x in run.metrics.items() if key not in ("classes", "files")}
        Path("run/metrics.json").write_text(json.dumps(metrics))
        assert gcl.runs.load("run").nodes["predicted"].tolist() == predicted


def test_identical_embeddings_are_reported():
    pairs = [(f"g{k}_{i}", f"g{k}_{j}") for k in range(6) for i in range(10) for j in range(i)]
    cliques = pd.DataFrame(pairs, columns=["source", "target"])
    run = gcl.runs.fit(method=gcl.dgi(width=8), edges=cliques, steps=0)
    assert [section.title for section in run.sections] == ["The embeddings have collapsed"]
    assert "links" not in run.metrics


def test_sigterm_saves_the_current_step_before_it_is_delivered(planted):
    def terminate(step, _):
        if step == 2:
            signal.raise_signal(signal.SIGTERM)

    def exit_process(*_):
        raise SystemExit

    options = {"checkpoint": "checkpoint", "checkpoint_seconds": 1e6, "callback_every": 1}
    previous, steps = signal.signal(signal.SIGTERM, exit_process), []
    try:
        with pytest.raises(SystemExit):
            gcl.fit(0, planted.graph, gcl.hop(width=8), steps=9, **options, callback=terminate)
        assert signal.getsignal(signal.SIGTERM) is exit_process
    finally:
        signal.signal(signal.SIGTERM, previous)
    options["callback"] = lambda step, _: steps.append(step)
    gcl.fit(0, planted.graph, gcl.hop(width=8), steps=9, **options)
    assert steps[0] == 4


@pytest.mark.parametrize(
    "message", ["RESOURCE_EXHAUSTED: 2 GB", "INTERNAL: CUDA_ERROR_OUT_OF_MEMORY"]
)
def test_full_device_gives_one_line_that_names_the_limit(message, monkeypatch):
    failure = mock.Mock(side_effect=jax.errors.JaxRuntimeError(message))
    monkeypatch.setattr(fitting, "run_steps", failure)
    with pytest.raises(MemoryError, match=r"^Training does not fit in the device's [\d.]+ GB.*\.$"):
        gcl.runs.fit(**ARGUMENTS, **TRAINING)
    assert not directory.is_unfinished(Path("run"))


@pytest.mark.skipif(sys.platform != "linux", reason="It needs ulimit -v.")
def test_address_space_limit_gives_one_line():
    header = "%%MatrixMarket matrix coordinate pattern general\n190000000 190000000 2\n"
    Path("edges.mtx").write_text(header + "1 2\n2 3\n")
    command = 'ulimit -v 4500000 && exec "$0" -m jaxgcl fit --edges edges.mtx --out run'
    result = subprocess.run(["bash", "-c", command, sys.executable], capture_output=True, text=True)
    assert result.stderr.startswith("Error: The job needs more memory than its 4.61 GB of address")
