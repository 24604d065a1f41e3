"""`jaxgcl recommend` as one call: from tables, or from a saved model and new edges."""

import dataclasses
import logging
import os
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxgcl import tables
from jaxgcl.methods.link_level.base import LinkMethod
from jaxgcl.ops import chunking
from jaxgcl.optimizers import Adam
from jaxgcl.preprocess.interaction_graph import InteractionGraph
from jaxgcl.report import links as sections
from jaxgcl.runs import directory, inputs, outputs
from jaxgcl.runs.candidates import read_candidates
from jaxgcl.runs.jobs import load_model, open_checkpoint
from jaxgcl.runs.results import Run
from jaxgcl.serialization.atomic_write import PathLike
from jaxgcl.settings import check_count
from jaxgcl.tasks.recommendation.recommender import Recommender, find_candidates, validate_method
from jaxgcl.training.model import Model

_ROLES = "source", "target"
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Recommendations(Run):
    """The results of `recommend`.

    Attributes:
        links: The content of `links.csv`: `source`, `target`, `rank` and `score`.
        pairs: The pairs that were given, with their `score`.
        recommender: What answers further questions.
    """

    links: pd.DataFrame
    pairs: pd.DataFrame | None = None
    recommender: Recommender


def recommend(
    data: Any = None,
    method: LinkMethod | None = None,
    *,
    top: int = 10,
    ids: Any = None,
    candidates: Any = None,
    pairs: Any = None,
    model: Model | PathLike | None = None,
    out: PathLike | bool | None = None,
    seed: int = 0,
    optimizer: Adam | None = None,
    steps: int | None = None,
    node_fraction: float = 1,
    holdout: bool = True,
    parquet: bool = False,
    overwrite: bool = False,
    resume: bool = False,
    **reading: Any,
) -> Recommendations:
    """Read a graph, find each node's likeliest missing links, and say how good they are.

    Args:
        data: A public graph's name, a `Dataset`, `Tables` or a graph, unless `edges` is given.
        method: By default, `gcl.links()`.
        top: The most recommendations for each source.
        ids: The sources to recommend for. By default, all; with `model`, those in the new edges.
        candidates: The only targets to recommend: a list of ids, a table or a file of them, or a
            column of the node table, as `"in_stock"` for its true cells or as `"genre=jazz"`.
        pairs: A table or a file of pairs to score, with the edges' two columns, or with
            `source` and `target`.
        model: A model of an earlier run, its file or its directory. Nothing is trained, and any
            edges that are given are added to those it knows.
        out: A directory for the results, or True for a new one under runs/.
        seed: The source of all randomness.
        optimizer: By default, the method's.
        steps: As for `Recommender.fit`.
        node_fraction: The same.
        holdout: The same.
        parquet: Write the tables as Parquet too.
        overwrite: Replace a run in the directory.
        resume: Go on with the unfinished run in the directory.
        **reading: The arguments of `gcl.tables.read`, such as `edges`, `nodes` and `time`.
    """
    check_count("top", top)
    if model is not None and not (method is optimizer is steps is None and not resume):
        raise ValueError("A saved model is not trained again. Leave out the settings of training.")
    if model is None and "nodes" in reading and "edges" not in reading:
        raise ValueError("Recommending needs `edges`: the table that holds both ids of each pair.")
    saved, saved_path = (None, None) if model is None else load_model(model)
    name = f"{inputs.get_input_name(data, reading).split('.')[0].removesuffix(' data')}-links"
    sources = [saved_path, pairs, _get_path(candidates), *inputs.list_input_files(data, reading)]
    table_names = ["nodes", "links", *["pairs"] * (pairs is not None)]
    request = directory.OutputRequest(out, name, sources, table_names, parquet, overwrite, resume)
    with (
        directory.lock_output_directory(request) as path,
        open_checkpoint(path, resume) as checkpoint,
    ):
        if saved is None:
            job_input, method = inputs.load_input(data, reading), validate_method(method)
            catalog = _describe_input(job_input, method)
        else:
            # Without edges, a node table only supplies the column of `candidates`.
            is_lookup = candidates is not None and data is None and reading.keys() == {"nodes"}
            added = _add_edges(Recommender(saved), data, {} if is_lookup else reading)
            job_input, recommender, new_sources = added
            catalog, ids = recommender.catalog, new_sources if ids is None else ids
        # An unknown id is refused before training.
        catalog.get_role_rows([] if ids is None else ids, "source")
        if candidates is not None:
            listed = read_candidates(candidates, catalog, job_input.graph, reading)
            candidates = catalog.ids[find_candidates(catalog, listed)]
        if pairs is not None:
            schema = saved.schema if saved else getattr(job_input.graph, "schema", None)
            pair_table = _read_pairs(pairs, schema, catalog)
        metrics: dict[str, Any] = {}
        parts = []
        if saved is None:
            training = {"optimizer": optimizer, "steps": steps, "node_fraction": node_fraction}
            recommender, metrics = _fit_recommender(
                job_input, method, seed, holdout=holdout, checkpoint=checkpoint, **training
            )
            parts += sections.describe_estimate(recommender.estimate) * holdout
        if weights := recommender.score_weights:
            metrics["score_weights"] = weights
            parts.append(sections.describe_weights(weights))
        frames = {"links": recommender.top(ids, top, candidates=candidates, progress=True)}
        parts.append(sections.recommendations(frames["links"], candidates))
        if pairs is not None:
            frames["pairs"] = pair_table.assign(
                score=recommender.score(pair_table["source"], pair_table["target"])
            )
            parts.append(sections.pairs(frames["pairs"]))
        graph, rows = recommender.catalog.as_graph()
        run = outputs.finish_run(
            path,
            job_input._replace(graph=graph),
            recommender.model,
            chunking.map_row_chunks(recommender.embeddings.__getitem__, rows),
            columns={},
            metrics=metrics | {"top": top},
            sections=parts,
            frames=frames,
            parquet=parquet,
        )
    fields = {field.name: getattr(run, field.name) for field in dataclasses.fields(run)}
    result = Recommendations(**fields, **frames, recommender=recommender)
    vars(result).update(vars(run))
    return result


def _get_path(value: object) -> object:
    return value if isinstance(value, str | os.PathLike) else None


def _describe_input(job_input: inputs.Input, method: LinkMethod) -> InteractionGraph:
    """Log what will be recommended to whom, and return the graph without its features."""
    catalog = InteractionGraph.fit(
        job_input.graph, method.scaling, None, method.source, method.target
    )
    _log.info("Recommending %s.", catalog)
    if (scale := catalog.rating_scale) and catalog.ratings is not None:
        _log.info(
            "%s ratings of %g or less are no positive feedback. Only those above %g count as hits.",
            f"{np.sum(catalog.ratings <= scale.neutral):,}",
            *scale[:2],
        )
    return catalog


def _fit_recommender(
    job_input: inputs.Input, method: LinkMethod | None, seed: int, **training: Any
) -> tuple[Recommender, dict[str, Any]]:
    started = time.perf_counter()
    recommender = Recommender.fit(seed, job_input.graph, method, **training)
    seconds, estimate = time.perf_counter() - started, recommender.estimate
    _log.info("Trained for %d steps and scored in %.1f s.", len(recommender.model.losses), seconds)
    metrics = {"seed": seed, "steps": len(recommender.model.losses), "seconds": round(seconds, 2)}
    if estimate is None:
        return recommender, metrics
    held_out: dict[str, object] = {
        "edges": estimate.held_out,
        "newest": estimate.newest,
        "share": estimate.share,
    }
    held_out |= {"sources": estimate.source_count, "strategy": estimate.strategy}
    scores = {"estimate": estimate.scores["model"], "scores": estimate.scores, "held_out": held_out}
    if new := estimate.new_sources:
        counts = {"edges": new.held_out, "sources": new.source_count}
        scores["new_sources"] = counts | {"scores": new.scores}
    return recommender, scores | metrics


def _add_edges(
    saved: Recommender, data: Any, reading: Mapping[str, Any]
) -> tuple[inputs.Input, Recommender, Any]:
    """Add any new edges to a model. Returns the sources among their ends too."""
    model, catalog = saved.model, saved.catalog
    if data is None and not reading:
        notes = (f"Recommending {catalog}.",)
        return (
            inputs.Input("a saved model", catalog.as_graph()[0], None, None, [], notes, {}),
            saved,
            None,
        )
    if model.schema and data is None and not reading.keys() & {"nodes", "features"}:
        # The model has the known nodes' features, so new edges can come alone.
        sides = {catalog.type_names[catalog.get_role_type(role)] for role in _ROLES}
        nodes = {
            source_type: tables.NodeLayout()
            for source_type in model.schema.nodes
            if source_type in sides
        }
        model = dataclasses.replace(model, schema=model.schema.replace(nodes=nodes), num_columns=0)
    job_input = inputs.load_input(data, reading, model)
    catalog, rows = catalog.merge_graph(job_input.graph)
    endpoints = rows[np.union1d(*job_input.graph.edges[:2])]
    if not (catalog.sources != catalog.targets).any():
        endpoints = rows[np.unique(job_input.graph.edges.senders)]
    return (
        job_input,
        saved.with_catalog(catalog),
        catalog.ids[endpoints[catalog.sources[endpoints]]],
    )


def _read_pairs(
    source: Any, schema: tables.Schema | None, catalog: InteractionGraph
) -> pd.DataFrame:
    """Read a table of pairs as the edges were read, and refuse an unknown id."""
    layouts = schema.edges if schema else ()
    untyped_schema = tables.Schema(layouts, {"": tables.NodeLayout()}) if layouts else None
    read: Any = tables.read(
        source, typed=False, weight="", time="", relation="", schema=untyped_schema
    )
    endpoints, first = [read.ids[rows] for rows in read.edges[:2]], read.schema.edges[0].source
    source_type = catalog.type_names[catalog.get_role_type("source")]
    if any(
        item.source == first and item.types[0] != source_type == item.types[1] for item in layouts
    ):
        endpoints.reverse()
    rows = {
        role: catalog.get_role_rows(ids, role) for role, ids in zip(_ROLES, endpoints, strict=True)
    }
    return pd.DataFrame({role: catalog.ids[item] for role, item in rows.items()})
