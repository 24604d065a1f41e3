"""Checkpoints in a folder or at an address."""

import functools
import shutil
import sys
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

import jaxgcl as gcl
from jaxgcl.training import stores

HOP = gcl.hop(width=64, batch_size=64)


def test_an_address_does_not_become_a_local_folder(planted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert stores.open_store("gs://bucket/x").path == "gs://bucket/x"  # Orbax gets it as it is.
    for address in ("ftp://host/x", "ftp://host/x/", Path("gs://bucket/x")):
        with pytest.raises(ValueError, match="is an address"):
            gcl.fit(0, planted.graph, HOP, steps=0, checkpoint=address)
    with pytest.raises(ValueError, match="is an address"):
        gcl.runs.fit(planted, out=Path("gs://bucket/x"))
    assert not list(tmp_path.iterdir())


def test_a_folder_keeps_the_last_step_and_resumes_to_the_unbroken_result(planted, tmp_path):
    (tmp_path / "3").mkdir()  # Not ours, though it is named as Orbax names a step.
    fit = functools.partial(gcl.fit, 0, planted.graph, HOP.replace(patience=20))
    fit(steps=4, checkpoint=tmp_path)
    seen = []
    resumed = fit(steps=9, checkpoint=f"{tmp_path}/", callback=lambda step, _: seen.append(step))
    assert seen[0] == 5 and sorted(x.name for x in tmp_path.iterdir()) == ["3", "jaxgcl_9"]
    assert_array_equal(resumed.embed(planted.graph), fit(steps=9).embed(planted.graph))
    with pytest.raises(ValueError, match="another key"):
        gcl.fit(1, planted.graph, HOP.replace(patience=20), checkpoint=tmp_path)
    shutil.rmtree(tmp_path / "jaxgcl_9/arrays/ocdbt.process_0")
    with pytest.raises(ValueError, match="damaged"):
        fit(checkpoint=tmp_path)


def test_a_folder_without_orbax_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    with pytest.raises(ValueError, match=r"jaxgcl\[remote\]"):
        stores.open_store(tmp_path)
