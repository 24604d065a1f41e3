"""Writing files so that a crash leaves their previous content."""

import contextlib
import os
import re
import types
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np

PathLike = str | os.PathLike[str]
Content = bytes | str | np.ndarray | Callable[[IO[bytes]], object]


def to_local_path(path: PathLike) -> Path:
    """Return `path` as a `Path`. A URL is refused, as it would become a directory such as `gs:`."""
    if re.match(r"[a-zA-Z][\w+.-]+:/", os.fspath(path)):
        raise ValueError(f"{path} is an address. Mount that storage, and name a path in it.")
    return Path(path)


def write_files(contents: Mapping[Path, Content]) -> None:
    """Write every file in full before any replaces an existing one.

    A content is bytes, text, an array for a `.npy` file, or a function that fills a binary file.
    Of several files, the last marks the set as complete: it is moved aside first and replaced last.
    If a file cannot be moved, as on Windows while it is mapped, all are restored.
    """
    temporary = {path: _create_temporary_name(path) for path in contents}
    existing = [path for path in reversed([*contents]) if path.exists() and len(contents) > 1]
    backups = {path: _create_temporary_name(path) for path in existing}
    try:
        for path, content in contents.items():
            with translate_write_errors(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                remove_temporary_files(path)
                _write_content(temporary[path], content)
        with contextlib.ExitStack() as rollback:
            for path, source, target in (
                *((path, path, backup) for path, backup in backups.items()),
                *((path, source, path) for path, source in temporary.items()),
            ):
                with translate_write_errors(path):
                    source.replace(target)
                if len(contents) > 1:
                    rollback.callback(target.replace, source)
            rollback.pop_all()
        for backup in backups.values():
            with contextlib.suppress(PermissionError):  # It is mapped. The next write removes it.
                backup.unlink()
    finally:
        for path in filter(Path.exists, temporary.values()):
            path.unlink()


def _create_temporary_name(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex}.{path.name}")


@contextlib.contextmanager
def translate_write_errors(path: PathLike) -> Iterator[None]:
    """Make an `OSError` within the block name `path` and the cause."""
    try:
        yield
    except OSError as error:
        raise type(error)(f"Could not write {path}: {error.strerror or error}.") from None


def remove_temporary_files(path: Path) -> None:
    """Remove the partial copies of `path` that a killed process left."""
    for file in path.parent.glob(".*"):
        if re.fullmatch(r"(\.[0-9a-f]{32}\.)+" + re.escape(path.name), file.name):
            with contextlib.suppress(FileNotFoundError, PermissionError):
                file.unlink()


def _write_content(path: Path, content: Content) -> None:
    with path.open("wb") as file:
        if isinstance(content, np.ndarray):
            # Given a real file, NumPy would lose the cause of a failed write.
            np.save(types.SimpleNamespace(write=file.write), content)
        elif callable(content):
            content(file)
        else:
            file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())
