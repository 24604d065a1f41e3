"""A finished run: its results by id, in memory or in a directory."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
lazy import pandas as pd

from jaxgcl.tasks.similarity import find_similar
lazy from jaxgcl.report import Section
lazy from jaxgcl.runs import outputs, storage
lazy from jaxgcl.training.model import Model


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Run:
    """The results of a job.

    Attributes:
        embeddings: A row for each node.
        ids: Each row's id.
        types: Each row's node type, if the graph has types.
        metrics: The content of `metrics.json`.
        folder: Where the results were written, if they were.
        sections: The parts of the report.
    """

    embeddings: np.ndarray
    ids: np.ndarray
    types: np.ndarray | None
    metrics: Mapping[str, Any]
    folder: Path | None = None
    sections: Sequence[Section] = ()

    @functools.cached_property
    def model(self) -> Model:
        """The fitted model, with its predictor."""

        return storage.load(Path(self.folder or "", "model.safetensors"))

    @functools.cached_property
    def nodes(self) -> pd.DataFrame:
        """The content of `nodes.csv`: each row's id, label, predictions and cluster."""

        frame = outputs.read_answers(Path(self.folder or "", "nodes.csv"), self.metrics)
        return frame.assign(id=self.ids.tolist())

    @functools.cached_property
    def predictions(self) -> pd.DataFrame | None:
        """The content of `predictions.csv`, if labels had times or a table of their own."""
        if "predictions.csv" not in self.metrics.get("files", ()):
            return None
        return outputs.read_answers(Path(self.folder or "", "predictions.csv"), self.metrics)

    def to_frame(self) -> pd.DataFrame:
        """Return the embeddings as a DataFrame indexed by id, or by type and id."""

        keys = {"id": self.ids} if self.types is None else {"type": self.types, "id": self.ids}
        return pd.DataFrame(self.embeddings, pd.DataFrame(keys).set_index(list(keys)).index)

    def similar(self, id: Any, top: int = 10, *, type: str | None = None) -> pd.DataFrame:
        """Return the nodes most like one; see `tasks.similar`."""

        return pd.DataFrame(find_similar(self.embeddings, self.ids, self.types, id, top, type))

    def __repr__(self) -> str:
        return f"Run({len(self.ids):,} nodes, in {self.folder or 'memory'})"


def load(folder: str | os.PathLike[str]) -> Run:
    """Open the directory of a finished run. Its embeddings are mapped into memory, not read."""
    path = Path(folder)
    if not (path / "metrics.json").is_file():
        raise ValueError(f"{folder} is not the directory of a finished run.")
    try:
        metrics, ids = (
            json.loads((path / f"{name}.json").read_bytes()) for name in ("metrics", "ids")
        )
        embeddings, types = np.asarray(np.load(path / "embeddings.npy", mmap_mode="r")), None
        if (path / "types.json").exists():
            counts = json.loads((path / "types.json").read_bytes())
            types = np.array(list(counts), object).repeat(list(counts.values()))
        if len(ids) != len(embeddings):
            raise ValueError(f"it has {len(ids)} ids for {len(embeddings)} embeddings")
    except (ValueError, EOFError) as error:
        raise ValueError(f"The run in {folder} is damaged: {error}") from None
    return Run(embeddings, np.array(ids, object), types, metrics, path)
