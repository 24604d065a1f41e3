"""`jaxgcl fit` and `jaxgcl embed`, each as one call."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxgcl import devices, methods
from jaxgcl.ops import spill
from jaxgcl.optimizers import Adam, Optimizer
from jaxgcl.runs import (
    directory,
    distributed,
    inputs,
    outputs,
    point_in_time,
    postprocessing,
    storage,
)
from jaxgcl.runs.results import Run
from jaxgcl.serialization.atomic_write import PathLike
from jaxgcl.tasks.clustering import Clusters
from jaxgcl.tasks.prediction.temporal import TemporalPredictor
from jaxgcl.training import checkpoints, fitting, memory
from jaxgcl.training.loop import as_key
from jaxgcl.training.model import Model, attach_ids, embed_inputs, reset_model

_JOB = "This job", "Lower `width`."
_log = logging.getLogger(__name__)


def fit(
    data: Any = None,
    method: methods.Method | None = None,
    *,
    out: PathLike | bool | None = None,
    seed: int = 0,
    optimizer: Optimizer | None = None,
    steps: int | None = None,
    precision: devices.Precision | None = None,
    start: Model | PathLike | None = None,
    clusters: int | None = None,
    splits: int = 3,
    parquet: bool = False,
    overwrite: bool = False,
    resume: bool = False,
    checkpoint: PathLike | None = None,
    **reading: Any,
) -> Run:
    """Read a graph, embed it, predict its label, say how good that is, and write it all down.

    Under `jax.distributed`, every process makes this call. The first one's run has the answers.

    Args:
        data: A public graph's name, a `Dataset`, `Tables` or a graph, unless `edges` is given.
        method: By default, `gcl.hop()`.
        out: A directory for the results, or True for a new one under runs/.
        seed: The source of all randomness.
        optimizer: By default, the method's.
        steps: By default, the method's.
        precision: As for `gcl.fit`.
        start: An earlier model or its directory, to go on from. Tables are read as it read its own.
        clusters: How many clusters to make of each node type. By default, it is found out.
        splits: The most of a data set's own splits to score on.
        parquet: Write `nodes.parquet` too, with the embeddings in it.
        overwrite: Replace a run in the directory.
        resume: Go on with the unfinished run in the directory.
        checkpoint: As for `gcl.fit`, to keep training's progress outside the run's directory.
        **reading: The arguments of `gcl.tables.read`, such as `edges`, `nodes` and `label`.
    """
    start_model, start_path = (None, None) if start is None else load_model(start)
    resolved_method = method or (start_model.method if start_model else methods.DEFAULT())
    method_name = methods.name_of(resolved_method) or "own"
    name = (
        f"{inputs.get_input_name(data, reading).split('.')[0].removesuffix(' data')}-{method_name}"
    )
    sources = [start_path, *inputs.list_input_files(data, reading)]
    request = directory.OutputRequest(
        out, name, sources, inputs.list_output_tables(data, reading), parquet, overwrite, resume
    )
    with distributed.share_output_directory(request) as path, memory.translate_out_of_memory(*_JOB):
        with spill.share_between_processes():
            job_input = inputs.load_input(data, reading, start_model)
            job_input = postprocessing.check_labels(
                job_input._replace(splits=job_input.splits[:splits])
            )
            graph, mesh = job_input.graph, distributed.create_mesh(job_input.graph.num_nodes)
            if path:
                _check_disk(path, resolved_method, job_input)
            started = time.perf_counter()
            with open_checkpoint(path, resume) as local_checkpoint:
                checkpoint = checkpoint or local_checkpoint
                precision = checkpoints.resolve_precision(precision, checkpoint)
                options: dict[str, Any] = {
                    "optimizer": optimizer,
                    "steps": steps,
                    "precision": precision,
                }
                training_graph, method = point_in_time.restrict_training(
                    job_input, method, start_model
                )
                key = as_key(seed)
                prepared = fitting.prepare_graph(training_graph, method, steps, start_model)
                model = fitting.train_model(
                    key, prepared, **options, mesh=mesh, checkpoint=checkpoint
                )
                _save_unfinished_model(path, model)
                if training_graph is graph:
                    embeddings = attach_ids(embed_inputs(model, graph, prepared.data), graph)
                else:
                    embeddings = model.embed(graph, warn=False)
                seconds, baselines = time.perf_counter() - started, {}
                if job_input.labels is not None and not job_input.has_label_times:
                    untrained = reset_model(model, key, prepared.data)
                    baselines["untrained"] = embed_inputs(untrained, graph, prepared.data)
                del prepared
        if jax.process_index():
            ids = np.arange(len(embeddings)) if graph.ids is None else graph.ids
            return Run(embeddings, ids, graph.types, {}, path)
        _log.info("Trained for %d steps and embedded in %.1f s.", len(model.losses), seconds)
        used_devices = mesh.devices.ravel() if mesh else jax.local_devices()[:1]
        optimizer = model.method.optimizer if optimizer is None else optimizer
        metrics = {
            "optimizer": optimizer.to_dict() if isinstance(optimizer, Adam) else None,
            "steps": model.method.steps if steps is None else steps,
            "seed": seed,
            "precision": precision,
            "devices": [device.device_kind for device in used_devices],
            "seconds": round(seconds, 2),
        }
        if job_input.has_label_times:
            model = dataclasses.replace(
                model, clusters=Clusters.fit(embeddings, graph.rows, clusters, seed)
            )
            job_outputs = point_in_time.answer_rows(job_input, model, embeddings, seed)
        else:
            job_outputs = postprocessing.fit_heads(
                job_input, model, embeddings, baselines, seed, clusters, options
            )
        return _finish_job(path, job_input, embeddings, job_outputs, metrics, parquet)


def embed(
    model: Model | PathLike,
    data: Any = None,
    *,
    at: object = None,
    out: PathLike | None = None,
    parquet: bool = False,
    overwrite: bool = False,
    **reading: Any,
) -> Run:
    """Apply a model, and its predictor, to a grown or another graph. Nothing is trained.

    Args:
        model: A model, its file, or the directory of its run.
        data: A public graph's name, a `Dataset`, `Tables` or a graph, unless `edges` is given.
        at: A date or time. Every node is embedded and predicted from what was known before it.
        out: A directory for the results.
        parquet: Write `nodes.parquet` too, with the embeddings in it.
        overwrite: Replace a run in the directory.
        **reading: The arguments of `gcl.tables.read`. What they leave open is as in the model.
            With `label`, the predictor is fitted again, on the labels in the new table.
    """
    if data is None and not reading.keys() & {"edges", "nodes"}:
        raise ValueError("Name the graph to embed, with `edges` or `dataset`.")
    model, source = load_model(model)
    sources = [source, *inputs.list_input_files(data, reading)]
    is_temporal = isinstance(model.predictor, TemporalPredictor)
    table_names = (
        ["nodes", "predictions"] if is_temporal else inputs.list_output_tables(data, reading)
    )
    request = directory.OutputRequest(out, "embed", sources, table_names, parquet, overwrite)
    with directory.lock_output_directory(request) as path:
        job_input = inputs.load_input(data, reading, model)
        job_input = point_in_time.apply_time_limit(
            job_input._replace(splits=job_input.splits[:3]), model, at
        )
        job_input = postprocessing.check_labels(job_input)
        visible = point_in_time.select_visible(job_input)
        embeddings = model.embed(visible, warn=False)
        if job_input.has_label_times:
            job_outputs = point_in_time.answer_rows(job_input, model, embeddings)
        else:
            job_outputs = postprocessing.apply_heads(
                job_input._replace(graph=visible), model, embeddings
            )
        return _finish_job(
            path, job_input._replace(graph=visible), embeddings, job_outputs, {}, parquet
        )


def load_model(model: Model | PathLike) -> tuple[Model, Path | None]:
    """Return a model as it is, or load it from its file or directory. Return the file too."""
    if isinstance(model, Model):
        return model, None
    path = Path(model) / directory.MODEL if Path(model).is_dir() else Path(model)
    is_finished = path.with_name(directory.METRICS).exists()
    if path.name == directory.MODEL and not is_finished and directory.is_unfinished(path.parent):
        raise ValueError(
            f"{path.parent} holds an unfinished run. Finish it: repeat its command with --resume."
        )
    return storage.load(path), path


def _check_disk(path: Path, method: methods.Method, job_input: inputs.Input) -> None:
    if not isinstance(method, methods.Method):
        return  # `fit` says what is wrong with it.
    arrays = method.needs(job_input.graph).arrays * (1 + (job_input.labels is not None))
    memory.check_sizes(method, job_input.graph)
    results = 4 * method.num_rows(job_input.graph) * method.width
    memory.check_disk(path, results + arrays * spill.is_large(arrays))


def _save_unfinished_model(path: Path | None, model: Model) -> None:
    """Save a trained model at once, whatever happens to the rest of the job."""
    if path:
        storage.save(path / directory.UNFINISHED_MODEL, model)


@contextlib.contextmanager
def open_checkpoint(path: Path | None, resume: bool) -> Iterator[Path | None]:
    """Yield the checkpoint in a run's directory, which starts empty unless the run is resumed."""
    if path and not resume and not jax.process_index():
        directory.discard_progress(path)
    try:
        yield path and path / directory.CHECKPOINT
    except KeyboardInterrupt:
        if path and directory.is_unfinished(path):
            _log.warning("Stopped. To go on, repeat the command with --resume --out %s", path)
        raise
    except FloatingPointError:
        if path and not jax.process_index():
            directory.discard_progress(path)  # Resuming would lead to the same failure.
        raise


def _finish_job(
    path: Path | None,
    job_input: inputs.Input,
    embeddings: np.ndarray,
    job_outputs: postprocessing.JobOutputs,
    metrics: dict[str, Any],
    parquet: bool,
) -> Run:
    return outputs.finish_run(
        path,
        job_input,
        job_outputs.model,
        embeddings,
        columns=job_outputs.columns,
        metrics=job_outputs.metrics | {"drift": getattr(job_input.graph, "drift", ())} | metrics,
        sections=job_outputs.sections,
        frames=job_outputs.frames,
        parquet=parquet,
    )
