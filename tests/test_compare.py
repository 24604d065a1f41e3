import json
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

import jaxgcl as gcl
from jaxgcl.cli import app
from jaxgcl.training import fingerprints

SOURCE = """
import jaxgcl as gcl

SIGN = {sign}

def flipped(x):
    '''{words}'''
    return SIGN * x

class Mine(gcl.Method):
    steps = 0

    def init(self, key, data):
        return {{}}, {{}}

    def embed(self, params, state, data):
        return flipped(data.features * 0 + 1)

toy = gcl.datasets.planted(60, classes=2, columns=4)
"""


def mine(sign, words=""):
    space = {"__name__": __name__}
    exec(SOURCE.format(sign=sign, words=words), space)
    return space["Mine"]()


def test_methods_of_equal_name_and_settings_show_their_own_numbers_and_resume(planted, tmp_path):
    def run(methods, data=planted, **options):
        options |= {"folder": tmp_path, "baselines": False, "score": first_entry}
        table = gcl.compare(methods, {"a/b": data}, 2, **options)
        return table, len((tmp_path / "a_b.jsonl").read_text().splitlines())

    def first_entry(z, data, seed):
        return z[0, 0] + seed

    table, count = run({"one": mine(10), "other": mine(20)})
    assert table.to_frame()["mean"].tolist() == [10.5, 20.5] and count == 4
    assert run({"one": mine(10, "Only a docstring is new.")})[1] == 4
    marked, count = run({"one": mine(10), "edited": mine(30)}, rerun_stale=False)
    assert marked.to_frame()["stale"].tolist() == [False, True] and count == 4
    assert "| edited | 20.5 ± 0.7 † |" in marked.to_markdown()
    assert run({"edited": mine(30)})[0].scores("edited", "a/b") == [30, 31]
    assert run({"one": mine(10)}, planted._replace(labels=planted.labels[::-1]))[1] == 8


def test_the_table_in_each_form():
    def records(*scores):
        shared = {"seed": 0, "seconds": 1, "stale": False}
        return [shared | {"scores": {"accuracy": x, "f1": x / 100}} for x in scores]

    cells = {("a_1|50%", "cora"): records(80, 82), ("b", "cora"): records(70), ("b", "x"): []}
    table = gcl.Comparison(cells, seeds=2, published={("b", "cora"): 71})
    assert table.to_markdown().splitlines()[2:] == [
        r"| a_1\|50% | 81.0 ± 1.4 |  |",
        r"| b | 70.0 (n = 1) \[71.0\] | not run |",
    ]
    assert r"a\_1$|$50\% & 81.0 $\pm$ 1.4 &  \\" in table.to_latex().splitlines()
    assert "0.810 ± 0.014" in table.replace(metric="f1").to_markdown()
    assert table.to_frame().loc[("a_1|50%", "cora"), "std"] == pytest.approx(np.sqrt(2))
    assert table.to_frame(runs=True)["accuracy"].tolist() == [80, 82, 70]
    with pytest.raises(ValueError, match="'auc'"):
        table.replace(metric="auc").to_markdown()


def test_mistakes_show_before_anything_trains(planted, tmp_path):
    for methods, datasets, words in [
        ([gcl.gca(), gcl.gca(width=8)], {"toy": planted}, "name of its own"),
        (["gca", "gcaa"], {"toy": planted}, "no method"),
        (["gca"], {"toy": planted, "other": "corra"}, "no data set"),
    ]:
        with pytest.raises(ValueError, match=words):
            gcl.compare(methods, datasets, folder=tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_command_runs_a_users_file_beside_the_baselines(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (file := tmp_path / "my_methods.py").write_text(SOURCE.format(sign=1, words=""))
    words = ["compare", "--method", f"{file}:Mine", "--dataset", f"{file}:toy", "--seeds", "2"]
    result = CliRunner().invoke(app, [*words, "--out", str(tmp_path)], catch_exceptions=False)
    rows = [line.split(" | ")[0][2:] for line in result.stdout.splitlines()[-5:]]
    assert rows[:2] == ["Mine", "Mine, step 0"] and "no training: two hops" in rows
    assert (tmp_path / "table.md").read_text("utf-8") in result.stdout
    assert len((tmp_path / "toy.jsonl").read_text().splitlines()) == 8


def test_the_packages_code_counts_and_has_one_name_in_every_process(monkeypatch):
    code = "fingerprints.hash_code((gcl.methods.GCA, gcl.training.step, optax.adam(0.1)))"
    start = "import json, optax, jaxgcl as gcl; from jaxgcl.training import fingerprints"
    line = [sys.executable, "-c", f"{start}; print(json.dumps({code}))"]
    space = {}
    exec(start, space)
    assert json.loads(subprocess.run(line, check=True, capture_output=True).stdout) == eval(
        code, space
    )
    before = fingerprints.hash_code(gcl.methods.GCA), fingerprints.hash_code(gcl.methods.DGI)
    monkeypatch.setitem(gcl.devices.TUNINGS, "cpu", gcl.devices.TUNINGS["gpu"])
    assert fingerprints.hash_code(gcl.methods.GCA) == before[0]
    monkeypatch.setattr("jaxgcl.ops.logsumexp.operands._MAX_LOGIT", 30.0)
    assert fingerprints.hash_code(gcl.methods.GCA) != before[0]
    assert fingerprints.hash_code(gcl.methods.DGI) == before[1]


def test_a_change_to_the_probe_makes_a_record_stale(monkeypatch):
    trial = gcl.Trial("toy", gcl.presets.Preset(mine(1), gcl.Adam(), 0), 0)
    records = gcl.Records(None)
    records.add({"key": trial.key, "code": trial.code})
    assert not records.find(trial)["stale"]
    monkeypatch.setattr("jaxgcl.evaluate.logistic_probe._STRENGTHS", (1,))
    assert records.find(trial)["stale"]
