"""One run of a comparison: what decides it, how it is done, and the record that it leaves."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgcl import devices, evaluate, methods, nn
from jaxgcl.datasets import Dataset
from jaxgcl.evaluate.graph_classification import graph_baselines, svm_probe
from jaxgcl.optimizers import Adam
from jaxgcl.presets import Preset
from jaxgcl.serialization.atomic_write import PathLike
from jaxgcl.training import fingerprints, loop
from jaxgcl.training.fitting import fit

Record = dict[str, Any]
Scorer = Callable[[Any, Dataset, int], Mapping[str, float] | float]


def usual_scores(embeddings: Any, data: Dataset, seed: int) -> Mapping[str, float]:
    """Score nodes by `linear_probe` on the seed's splits, and whole graphs by `svm_probe`."""
    if np.asarray(data.labels).dtype.kind == "f" and np.any(np.nan_to_num(data.labels) % 1):
        raise ValueError("These labels are numbers, not classes. Give a function as `score`.")
    if _labels_graphs(data):
        return svm_probe(embeddings, data.labels, seed=seed).summary()
    return evaluate.linear_probe(embeddings, data.labels, seed_splits(data, seed) or None).summary()


def seed_splits(data: Dataset, seed: int) -> list[Any]:
    """Return a data set's splits. Of over ten, each seed takes a third."""
    return data.splits[seed % 3 :: 3] if len(data.splits) > 10 else data.splits


def baseline_names(data: Dataset) -> tuple[str, ...]:
    """Name the embeddings of a data set that need no training."""
    whole = _labels_graphs(data)
    return ("summed features", "Weisfeiler-Lehman") if whole else ("features", "two hops", "both")


class Trial(NamedTuple):
    """Everything that decides a result, apart from the code.

    Attributes:
        dataset: The name of the data set.
        recipe: What to train, or the name of a baseline, or `"raw features"`.
        seed: The source of all randomness.
        protocol: Tells apart runs whose data or scoring differ under one name.
        precision: As in `devices.computing`.
    """

    dataset: str
    recipe: Preset | str
    seed: int
    protocol: str = "usual"
    precision: devices.Precision = "float32"

    def describe(self) -> Record:
        """Return the trial as JSON. What is no plain value appears as a fingerprint."""
        recipe: Any = self.recipe
        if not isinstance(recipe, str):
            method, optimizer, steps = recipe
            recipe = {
                "method": methods.name_of(method) or type(method).__qualname__,
                "settings": {name: _plain(x) for name, x in method.to_dict().items()},
                "optimizer": optimizer.to_dict()
                if isinstance(optimizer, Adam)
                else _plain(optimizer),
                "steps": steps,
            }
        return self._asdict() | {"recipe": recipe}

    @property
    def key(self) -> str:
        """A name that changes with any setting."""
        return hashlib.sha256(json.dumps(self.describe(), sort_keys=True).encode()).hexdigest()[:16]

    @property
    def code(self) -> str:
        """A name that changes with the code, yours or ours, that embeds and usually scores."""
        if isinstance(self.recipe, str):
            return _package_code(None)
        method = self.recipe.method
        own = [x for x in method.to_dict().values() if _plain(x) is not x]
        if methods.name_of(method) and not own:
            return _package_code(methods.name_of(method))
        return fingerprints.hash_code((type(method), own, loop.step, usual_scores))

    def perform(
        self, data: Dataset, score: Scorer = usual_scores, checkpoints: PathLike | None = None
    ) -> Record:
        """Train and score. With a folder for checkpoints, an interrupted run goes on."""
        started, steps, graph, code = time.perf_counter(), 0, data.graph, self.code
        file = None if checkpoints is None else Path(checkpoints, f"{self.key}-{code}.safetensors")
        if isinstance(self.recipe, str):
            if self.recipe not in (*baseline_names(data), "raw features"):
                raise ValueError(f"There is no baseline {self.recipe!r} for this data set.")
            known = graph_baselines if _labels_graphs(data) else evaluate.baselines
            found = (z for name, z in known(graph) if name == self.recipe)
            z: Any = next(found) if self.recipe in baseline_names(data) else graph.host_features()
        else:
            method, optimizer, most = self.recipe
            options: dict[str, Any] = {"precision": self.precision, "checkpoint": file}
            key = jax.random.key(self.seed)
            model = fit(key, graph, method, optimizer=optimizer, steps=most, **options)
            z, steps = model.embed(graph), len(model.losses)
        if _labels_graphs(data) and z.shape[0] == graph.num_nodes:
            z = np.asarray(nn.pool(z, graph))
        seconds, scores = time.perf_counter() - started, score(z, data, self.seed)
        if file:
            file.unlink(missing_ok=True)
        scores = scores if isinstance(scores, Mapping) else {"score": scores}
        return {
            "key": self.key,
            "code": code,
            **self.describe(),
            "scores": {name: float(f"{value:.5g}") for name, value in scores.items()},
            "steps_taken": steps,
            "seconds": round(seconds, 1),
            "device": jax.devices()[0].device_kind,
            "versions": {
                p: importlib.metadata.version(p) for p in ("jaxgcl", "jax", "scikit-learn")
            },
        }


class Records:
    """The finished trials in a folder, as a file of JSON lines for each data set."""

    def __init__(self, folder: PathLike | None) -> None:
        """Without a folder, records last as long as this object."""
        self._folder, self._by_key = folder and Path(folder), dict[str, list[Record]]()
        for file in sorted(Path(folder).glob("*.jsonl")) if folder else ():
            for line in file.read_text("utf-8").splitlines():
                # A line may be empty, cut short by a kill, or somebody else's.
                with contextlib.suppress(json.JSONDecodeError, KeyError, TypeError):
                    self._note(json.loads(line))

    def find(self, trial: Trial) -> Record | None:
        """Return a trial's latest record, if any. Its `"stale"` says whether other code made it."""
        if not (records := self._by_key.get(trial.key)):
            return None
        code = trial.code
        fresh = [record for record in records if record.get("code") == code]
        return (fresh or records)[-1] | {"stale": not fresh}

    def add(self, record: Record) -> None:
        """Keep a record."""
        self._note(record)
        if not self._folder:
            return
        path = Path(self._folder, re.sub(r"[^\w-]", "_", record["dataset"]) + ".jsonl")
        path.parent.mkdir(parents=True, exist_ok=True)
        cut_short = path.exists() and not path.read_bytes().endswith(b"\n")
        with path.open("a", encoding="utf-8") as file:
            file.write("\n" * cut_short + json.dumps(record, separators=(",", ":")) + "\n")

    def _note(self, record: Record) -> None:
        self._by_key.setdefault(record["key"], []).append(record)


def _labels_graphs(data: Dataset) -> bool:
    return data.graph.membership is not None and len(data.labels) != data.graph.num_nodes


def _plain(value: Any) -> Any:
    leaves = value if type(value) is tuple else (value,)
    plain = all(isinstance(x, str | int | float | None) for x in leaves)
    return value if plain else fingerprints.hash_value(value)


@functools.cache
def _package_code(name: str | None) -> str:
    """Fingerprint a built-in method, or the baselines."""
    kind = name and methods.named(name)
    parts = (kind, loop.step) if kind else (evaluate.baselines, graph_baselines)
    return fingerprints.hash_code((parts, usual_scores))
