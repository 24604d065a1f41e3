"""A run's directory: the one list of its files, who may write them, and what may be replaced."""

import contextlib
import itertools
import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import filelock

from jaxgcl.ops import spill
from jaxgcl.serialization import atomic_write

MODEL = "model.safetensors"
METRICS = "metrics.json"  # Written last, so it marks a finished run. It lists the run's files.
CHECKPOINT = "checkpoint.safetensors"
UNFINISHED_MODEL = "unfinished-model.safetensors"  # Trained, but without predictor or clusters.
SCRATCH = ".blocks"  # Large arrays, while the run is unfinished.
_LOCK = ".lock"
_PROGRESS_FILES = CHECKPOINT, UNFINISHED_MODEL
_COMMON_FILES = METRICS, MODEL, "embeddings.npy", "ids.json", "types.json", "report.html"


class OutputRequest(NamedTuple):
    """What a job will write, and what it must not replace.

    Attributes:
        out: The directory, True for a new one under runs/, or None for none.
        name: For a new directory.
        inputs: Whatever the job reads, among which paths are protected.
        tables: The names of the tables that it writes.
        parquet: Whether it writes them as Parquet too.
        overwrite: Whether earlier results may be replaced.
        resume: Whether an unfinished run may continue.
    """

    out: atomic_write.PathLike | bool | None
    name: str
    inputs: Iterable[object] = ()
    tables: Collection[str] = ("nodes",)
    parquet: bool = False
    overwrite: bool = False
    resume: bool = False


def list_result_files(tables: Collection[str], parquet: bool = True) -> list[str]:
    """List the files that a run with these `tables` may write."""
    suffixes = ("csv", "parquet") if parquet else ("csv",)
    return [*_COMMON_FILES, *(f"{table}.{suffix}" for table in tables for suffix in suffixes)]


def is_unfinished(path: Path) -> bool:
    """Return whether the directory `path` holds a run that was stopped."""
    return any((path / name).exists() for name in _PROGRESS_FILES)


@contextlib.contextmanager
def lock_output_directory(request: OutputRequest) -> Iterator[Path | None]:
    """Hold a directory for one run, or refuse before any work. If it stays empty, it is removed."""
    out = request.out
    if request.resume and (out is True or not out):
        raise ValueError("--resume needs the unfinished run's directory as --out.")
    if not out:
        yield None
        return
    path = Path("runs") if out is True else atomic_write.to_local_path(out)
    if path.exists() and not path.is_dir():
        raise ValueError(f"--out {path} is a file. Name a directory.")
    created = [directory for directory in (path, *path.parents) if not directory.exists()]
    if out is True:
        created.insert(0, path := _create_run_directory(request.name))
    path.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path / _LOCK)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(
            f"Another run is writing to {path}. Choose another --out, or if both are processes of "
            "one job, add --distributed."
        ) from None
    try:
        _check_replacement(path, request)
        for name in (*list_result_files(request.tables), *_PROGRESS_FILES):
            atomic_write.remove_temporary_files(path / name)
        if not request.resume:
            shutil.rmtree(path / SCRATCH, ignore_errors=True)
        with spill.use_scratch_directory(path / SCRATCH):
            yield path
    finally:
        if not is_unfinished(path):
            shutil.rmtree(path / SCRATCH, ignore_errors=True)
        lock.release()
        for remove in ((path / _LOCK).unlink, *(directory.rmdir for directory in created)):
            with contextlib.suppress(OSError):
                remove()


def write_results(path: Path, contents: Mapping[str, atomic_write.Content]) -> None:
    """Write every file in full, and then replace the run that was in `path`."""
    stale = {*_list_previous_files(path), *_PROGRESS_FILES} - contents.keys()
    names = sorted(contents, key=METRICS.__eq__)
    atomic_write.write_files({path / name: contents[name] for name in names})
    for name in stale:
        (path / name).unlink(missing_ok=True)


def discard_progress(path: Path) -> None:
    """Remove what an unfinished run left in `path`."""
    for name in _PROGRESS_FILES:
        (path / name).unlink(missing_ok=True)


def _create_run_directory(name: str) -> Path:
    """Create the first unused directory of runs/NAME-1, runs/NAME-2, and so on."""
    for index in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (path := Path("runs", f"{name}-{index}")).mkdir(parents=True)
            break
    return path


def _list_previous_files(path: Path) -> list[str]:
    """List the files of the finished run in `path`. Other files there are the user's."""
    try:
        metrics = json.loads((path / METRICS).read_bytes())
        # A run of jaxgcl 0.2 has no list, and does not say whether it wrote pairs.
        names = metrics.get("files") or list_result_files(("nodes", "links")) * (
            "method" in metrics
        )
    except OSError, ValueError, AttributeError:
        return []
    return [
        name
        for name in list_result_files(("nodes", "links", "pairs", "predictions"))
        if name in names
    ]


def _check_replacement(path: Path, request: OutputRequest) -> None:
    names = [*list_result_files(request.tables, request.parquet), *_list_previous_files(path)]
    replaced = [path / name for name in (*names, *_PROGRESS_FILES) if (path / name).exists()]
    for source in _list_paths(list(request.inputs)):
        if any(source.samefile(file) for file in (path, *replaced)):
            raise ValueError(f"The results would replace the input {source}. Choose another --out.")
        if source.is_dir() and path.resolve().is_relative_to(source.resolve()):
            raise ValueError(f"The results would join the parts in {source}. Choose another --out.")
    if request.overwrite or (request.resume and is_unfinished(path)):
        return
    if is_unfinished(path):
        raise ValueError(
            f"{path} holds an unfinished run. Add --resume, or --overwrite to restart."
        )
    if replaced:
        content = "a finished run" if (path / METRICS).exists() else replaced[0].name
        raise ValueError(
            f"{path} already holds {content}. Add --overwrite, or choose another --out."
        )


def _list_paths(value: object) -> Iterator[Path]:
    """List the existing paths in nested arguments, also those given as `TYPE=FILE`."""
    if isinstance(value, str | os.PathLike) and str(value):
        spellings = {str(value), str(value).partition("=")[2] or str(value)}
        yield from filter(Path.exists, (Path(spelling).expanduser() for spelling in spellings))
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _list_paths(item)
