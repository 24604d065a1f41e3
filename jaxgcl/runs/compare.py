"""Any methods over data sets and seeds, beside the baselines that need no training."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxgcl import datasets as published
from jaxgcl import devices
from jaxgcl.datasets import Dataset
from jaxgcl.graph.host_graph import to_host_graph
from jaxgcl.methods import Method, name_of, named
from jaxgcl.presets import Preset
from jaxgcl.runs.comparison import Cell, Comparison
from jaxgcl.runs.trials import Record, Records, Scorer, Trial, baseline_names, usual_scores
from jaxgcl.serialization.atomic_write import PathLike
from jaxgcl.training import fingerprints

_log = logging.getLogger(__name__)


def compare(
    methods: Mapping[str, Any] | Iterable[Any],
    datasets: Mapping[str, Any] | Iterable[str],
    seeds: int | Iterable[int] = 3,
    *,
    folder: PathLike | None = None,
    steps: int | None = None,
    baselines: bool = True,
    score: Scorer = usual_scores,
    rerun_stale: bool = True,
    precision: devices.Precision | None = None,
) -> Comparison:
    """Train and score each method on each data set with each seed.

    Args:
        methods: A list, or a map from the names to show. Each is a method, its name, a `Preset`,
            or a function from a data set's name to one of these.
        datasets: Names for `datasets.load`, or a map from names to `Dataset`s or labelled `Tables`.
        seeds: A list, or how many to count from 0.
        folder: Keeps a record of each run, so that calling again does only what is missing.
        steps: In place of each method's own.
        baselines: Add each method's step 0, and the embeddings that need no training.
        score: A function of the embeddings, the `Dataset` and the seed, which gives a number, or
            several by name. By default, `linear_probe` for nodes and `svm_probe` for whole graphs.
        rerun_stale: Repeat a run if the code of its method has changed. Otherwise, it is marked.
        precision: As in `fit`.
    """
    rows, columns = _by_name("methods", methods), _by_name("datasets", datasets)
    seeds = list(range(seeds) if isinstance(seeds, int) else dict.fromkeys(map(int, seeds)))
    if not seeds:
        raise ValueError("`seeds` must give one or more seeds.")
    # Every mistake in the arguments shows before anything trains.
    recipes = {name: {row: _recipe(x, name, steps) for row, x in rows.items()} for name in columns}
    loaded = {name: _dataset(source) for name, source in columns.items()}
    precision = precision or devices.DEFAULT_PRECISION
    records, cells = Records(folder), dict[Cell, list[Record]]()
    for name, data in loaded.items():
        plan: dict[str, Preset | str] = dict(recipes[name])
        if baselines:
            plan |= {f"{row}, step 0": x._replace(steps=0) for row, x in recipes[name].items()}
            plan |= {f"no training: {baseline}": baseline for baseline in baseline_names(data)}
        protocol = _protocol(data, isinstance(columns[name], str) and columns[name] == name, score)
        for row, recipe in plan.items():
            for trial in (Trial(name, recipe, seed, protocol, precision) for seed in seeds):
                if (record := records.find(trial)) is None or (record["stale"] and rerun_stale):
                    _log.info("Running %s on %s with seed %d.", row, name, trial.seed)
                    checkpoints = Path(folder, "checkpoints") if folder else None
                    records.add(record := trial.perform(data, score, checkpoints))
                cells.setdefault((row, name), []).append({"stale": False} | record)
    return Comparison(cells, seeds=len(seeds))


def _by_name(what: str, given: Any) -> dict[str, Any]:
    def name(x: Any) -> str:
        if isinstance(x, str):
            return x
        if what == "datasets":
            raise TypeError("Name your own data sets, as in `{'mine': dataset}`.")
        x = x.method if isinstance(x, Preset) else x
        return (name_of(x) or type(x).__name__) if isinstance(x, Method) else x.__name__

    given = [given] if isinstance(given, str | Method | Preset) else given
    pairs = list(given.items() if isinstance(given, Mapping) else ((name(x), x) for x in given))
    if not pairs or len(dict(pairs)) < len(pairs):
        raise ValueError(
            f"`{what}` needs one or more entries, each with a name of its own, but has "
            f"{[name for name, _ in pairs]}. Pass a dictionary to choose the names."
        )
    return {str(name): x for name, x in pairs}


def _recipe(given: Any, dataset: str, steps: int | None) -> Preset:
    given = given(dataset) if callable(given) and not isinstance(given, type) else given
    given = named(given) if isinstance(given, str) else given
    given = given() if isinstance(given, type) else given
    if isinstance(given, Method):
        given = Preset(given, given.optimizer, given.steps)
    if not isinstance(given, Preset):
        raise TypeError(f"{given!r} is not a method, such as `gcl.gca()`, nor a `Preset`.")
    return given if steps is None else given._replace(steps=steps)


def _dataset(source: Any) -> Dataset:
    if isinstance(source, str):
        return published.load(source)
    if isinstance(source, tuple):
        return Dataset(*source)
    if getattr(source, "labels", None) is None:
        raise TypeError(f"{source!r} has no labels to score. Pass a `gcl.datasets.Dataset`.")
    return Dataset(source, source.labels, [])


def _protocol(data: Dataset, is_published: bool, score: Scorer) -> str:
    """Fingerprint a data set or a scorer of the user's, so that a change to either is run anew."""
    parts = ["usual" if score is usual_scores else f"score {fingerprints.hash_code(score)}"]
    if not is_published:
        host = to_host_graph(data.graph)
        content = host.edges, host.nodes, host.directed, host.membership, data.labels, data.splits
        parts.append(f"data {fingerprints.hash_value(content)}")
    return ", ".join(parts)
