import jax
import numpy as np
import pytest
import scipy.stats

import jaxgcl as gcl
from experiments import __main__ as command
from experiments import authors_probes, claims, page, runs
from experiments.budgets import Planner
from experiments.studies import STUDIES
from experiments.variants import AuthorsASP


def test_every_study_runs_at_toy_size_and_resumes(tmp_path, monkeypatch):
    def run(*names):
        command.main(list(names), "toy", "", False, tmp_path, tmp_path / "results.md", tmp_path)

    def tables():
        return (tmp_path / "results.md").read_text().partition("## Method")[2]

    def counted(run, checkpoints):
        if len(performed) == 2 and not interrupted:
            interrupted.append(run)
            raise KeyboardInterrupt
        performed.append(run.key)
        # Compiling takes the time, so runs that differ only in their settings share one result.
        method = None if isinstance(run.recipe, str) else run.recipe.method
        kind = (type(method), getattr(method, "training", "")) if method else run.recipe
        if (kind, run.protocol) not in done:
            done[kind, run.protocol] = perform(run, checkpoints)
        return done[kind, run.protocol] | {"key": run.key}

    perform, performed, interrupted, done = runs.perform, [], [], {}
    monkeypatch.setattr(runs, "perform", counted)
    with pytest.raises(KeyboardInterrupt):
        run("all")
    with (tmp_path / "toy.jsonl").open("a") as file:
        file.write('{"key": "cut sh')
    run("page")
    assert "| not run |" in tables() and "Not run." in tables()
    run("all")
    wanted = {r.key for s in STUDIES.values() for cell in s(Planner("toy")).values() for r in cell}
    assert sorted(performed) == sorted(wanted)
    assert "| not run |" not in tables() and "Not run." not in tables()
    assert (tmp_path / "gca-rates-toy.png").exists()


def test_runs_get_the_working_memory_that_is_asked_for(tmp_path, monkeypatch):
    def report(*_):
        raise KeyboardInterrupt(gcl.devices.tuning().working_bytes)

    monkeypatch.setattr(gcl.devices, "TUNINGS", dict(gcl.devices.TUNINGS))
    monkeypatch.setattr(runs, "perform", report)
    with pytest.raises(KeyboardInterrupt, match=r"^2500000000$"):
        command.main(["gca-centrality"], "toy", records=tmp_path, gigabytes=2.5)


def test_short_runs_stay_side_by_side_until_full_runs_replace_them_all(tmp_path):
    def page_with(budget, row, score):
        for run in STUDIES["precision"](Planner(budget))[row, "gca on amazon-photo"]:
            records.add(run.describe() | {"key": run.key, "scores": {"accuracy": score}})
        page.write_page(tmp_path / "page.md", records, ("full", "laptop"))
        text = (tmp_path / "page.md").read_text("utf-8")
        return text.partition("## The same runs in float32")[2].partition("##")[0]

    records = gcl.Records(None)
    page_with("laptop", "float32", 11.1)
    page_with("laptop", "bfloat16", 22.2)
    text = page_with("full", "float32", 33.3)
    assert "11.1" in text and "22.2" in text and "33.3" in text
    text = page_with("full", "bfloat16", 44.4)
    assert "44.4" in text and "11.1" not in text and "22.2" not in text


def test_the_opening_table_sets_a_run_beside_the_published_figure(tmp_path):
    run = STUDIES["gca-centrality"](Planner("full"))["GCA, degree", "coauthor-cs"][0]
    records, scores = gcl.Records(None), {"accuracy": 11.1, "authors_probe": 22.2}
    records.add(run.describe() | {"key": run.key, "scores": scores})
    page.write_page(tmp_path / "page.md", records, ("full",))
    line = "| GCA, degree | coauthor-cs | 93.1 | 22.2 | 11.1 |  |  | 1, bfloat16 |"
    assert line in (tmp_path / "page.md").read_text("utf-8")


def test_each_probe_of_the_same_runs_has_its_column(tmp_path):
    records, scores = gcl.Records(None), {"accuracy": 11.1, "penalised_probe": 33.3}
    run = STUDIES["asp-code"](Planner("full"))["the code", "citeseer"][0]
    records.add(run.describe() | {"key": run.key, "scores": scores})
    page.write_page(tmp_path / "page.md", records, ("full",))
    line = (tmp_path / "page.md").read_text("utf-8").partition("| the code | ")[2].split("\n")[0]
    ours, theirs, penalised = line.split(" | ")
    assert ours.startswith("11.1") and penalised.startswith("33.3") and "[73.0" in theirs


def test_a_claim_shows_one_seed_without_an_interval_or_a_verdict(tmp_path):
    def line_with(seeds):
        cells = STUDIES["gca-ablation"](Planner("laptop"))
        for row, score in (("GCA, degree", 90), ("both uniform", 88)):
            for run in cells[row, "amazon-computers"][:seeds]:
                records.add(run.describe() | {"key": run.key, "scores": {"accuracy": score}})
        page.write_page(tmp_path / "page.md", records, ("full", "laptop"))
        text = (tmp_path / "page.md").read_text("utf-8")
        return text.partition("| GCA beats GRACE | ")[2].partition(" |\n")[0]

    records = gcl.Records(None)
    assert line_with(0) == "undecided | amazon-computers not run"
    assert line_with(1) == "undecided | amazon-computers +2.0 on one seed (laptop)"
    assert line_with(2) == "confirmed | amazon-computers +2.0 ± 0.0 (laptop)"


def test_a_claim_is_judged_by_the_paired_interval():
    high, low = [80, 85, 90.5], [79, 84, 89.2]  # The seeds differ by more than the two sides do.
    gap, reach = claims.difference(high, low)
    interval = scipy.stats.ttest_rel(high, low).confidence_interval()
    assert (gap - reach, gap + reach) == pytest.approx(tuple(interval))
    assert claims.verdict([(gap, reach)]) == "confirmed"
    assert claims.verdict([(gap, reach)], by=5) == "contradicted"
    assert claims.verdict([(gap, reach), claims.difference(low, high)]) == "contradicted"
    for scores in ([], [90], [70, 95]):
        assert claims.verdict([(gap, reach), claims.difference(scores, low)]) == "undecided"


def test_the_authors_asp_reverses_the_cross_loss_and_embeds_with_dropout():
    graph, key = gcl.datasets.planted(60, columns=8).graph, jax.random.key(0)
    clean = AuthorsASP(width=4, neighbours=3, loss_weights=(0, 0, 1), dropout=0, dropout_by="entry")
    clean = clean.configure(graph)
    noisy = clean.replace(dropout=0.6)
    data = noisy.prepare(noisy.calibrate(graph), graph)
    params, _ = clean.init(key, data)
    own, _, plain, _ = data.draw_views(params, slice(None), key, 0, "entry", (0, 0))
    expected = gcl.losses.asp_info_nce(plain, own, 1, data.graph.node_mask)
    assert np.allclose(clean.loss(params, {}, key, data)[0], expected, rtol=1e-5)
    assert np.allclose(clean.embed(params, {}, data), data.embed(params), atol=1e-5)
    assert not np.allclose(noisy.embed(params, {}, data), data.embed(params), atol=0.1)


@pytest.mark.parametrize("probe", authors_probes.PROBES.values())
def test_the_authors_probes_learn_from_training_nodes_only(probe):
    labels, split = np.arange(90) % 2, np.split(np.arange(90), 3)
    z = np.eye(2, dtype=np.float32)[labels]
    assert authors_probes.accuracy(probe, z, labels, [split]) == 100
    labels[60:] = 1 - labels[60:]
    assert authors_probes.accuracy(probe, z, labels, [split]) == 0


def test_a_probes_penalty_outweighs_a_faint_signal():
    labels, split = (np.arange(90) % 3 == 0).astype(int), np.split(np.arange(90), 3)
    z, free = 0.3 * np.eye(2, dtype=np.float32)[labels], authors_probes.Probe(200, 1, by_loss=True)
    assert authors_probes.accuracy(free, z, labels, [split]) == 100
    penalised = authors_probes.accuracy(free._replace(l2=1), z, labels, [split])
    assert penalised == pytest.approx(200 / 3)  # It names the larger class for every node.
