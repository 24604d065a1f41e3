"""The memory limit, and memory-mapped files for the arrays that take too much of it.

The system can drop the pages of a mapped file. Where an array is stored changes no value.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any, Literal

import jax
import numpy as np
import psutil
import scipy.sparse as sp
from jax.experimental import multihost_utils

from jaxgcl.serialization.atomic_write import translate_write_errors

_MEMORY_DIVISOR = 64  # An array that takes more than the limit over this is spilled.
_MAX_PARTS = 16  # For each process, of work in which each part may scan the whole input.


@dataclasses.dataclass(frozen=True)
class SpillContext:
    """Where arrays are spilled, and how many processes compute them together."""

    directory: Path | None = None
    process_count: int = 1
    memory_limit: int | None = None
    file_indices: Iterator[int] = dataclasses.field(default_factory=itertools.count)

    def wait_for_processes(self) -> None:
        """Block until every process has made this call."""
        if self.process_count > 1:
            multihost_utils.sync_global_devices("spill")

    def is_local(self, index: int, count: int) -> bool:
        """Return whether this process computes the part `index` of `count`."""
        return self.process_count == 1 or index * self.process_count // count == jax.process_index()


_context: ContextVar[SpillContext] = ContextVar("spill", default=SpillContext())  # noqa: B039
get_context = _context.get


@contextlib.contextmanager
def use_scratch_directory(directory: Path) -> Iterator[None]:
    """Spill to `directory`, where a later call finds the column chunks that were finished."""
    with _context.set(SpillContext(directory)):
        yield


@contextlib.contextmanager
def share_between_processes() -> Iterator[None]:
    """Let each of JAX's processes compute and write only its part of every spilled array.

    They must all see the scratch directory, and make the same calls.
    """
    context = get_context()
    if jax.process_count() > 1:
        limit = int(multihost_utils.process_allgather(np.float32(get_memory_limit())).min())
        context = SpillContext(context.directory, jax.process_count(), limit)
    with _context.set(context):
        yield


def get_memory_limit() -> int:
    """Return the bytes of memory that the host or its container has, or `JAXGCL_MEMORY_GB`."""
    if gigabytes := os.environ.get("JAXGCL_MEMORY_GB"):
        return int(float(gigabytes) * 1e9)
    return _read_memory_limit(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))


def describe_memory_limit() -> str:
    """Name the limit on this process's memory, or else on its address space."""
    if hasattr(psutil, "RLIMIT_AS") and (size := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) > 0:
        return f"its {size / 1e9:.3g} GB of address space (ulimit -v)"
    return f"its limit of {get_memory_limit() / 1e9:.3g} GB"


def get_device_memory() -> int:
    """Return one device's memory in bytes. A CPU has the host's limit."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or get_memory_limit()


def get_spill_threshold() -> int:
    """Return the bytes of the largest array that stays in memory."""
    context = get_context()
    return (context.memory_limit or get_memory_limit()) // (_MEMORY_DIVISOR * context.process_count)


def is_large(byte_count: int) -> bool:
    """Return whether an array of `byte_count` bytes is spilled."""
    return byte_count > get_spill_threshold()


def get_scratch_directory() -> Path:
    """Return the directory of spilled arrays."""
    directory = get_context().directory or Path(tempfile.gettempdir())
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def count_spilled_bytes() -> int:
    """Count the bytes of the finished column chunks in the scratch directory."""
    directory = get_context().directory
    return sum(file.stat().st_size for file in directory.glob("*.npy")) if directory else 0


def count_parts(byte_count: int) -> int:
    """Return the number of parts for work on `byte_count` bytes. It is 1 if they fit in memory."""
    if not is_large(byte_count):
        return 1
    process_count = get_context().process_count
    part_count = byte_count // (4 * process_count * get_spill_threshold() + 1) + 2
    return process_count * min(part_count, _MAX_PARTS)


def concatenate_on_disk(
    compute_part: Callable[[int], Sequence[np.ndarray]], part_count: int
) -> list[np.ndarray]:
    """Concatenate, in mapped files, the vectors that `compute_part` returns for each index."""
    indices = [index for index in range(part_count) if get_context().is_local(index, part_count)]
    with contextlib.ExitStack() as stack:
        files: dict[int, tuple[IO[bytes], np.dtype]] = {}

        def append_part(index: int) -> None:
            for i, x in enumerate(compute_part(index)):
                files[i] = files.get(i) or (stack.enter_context(open_local_file()), x.dtype)
                files[i][0].write(np.ascontiguousarray(x if indices else x[:0]).data)

        for index in indices or [0]:  # A process without a part still needs the dtypes.
            append_part(index)
        return [map_local_files(*item) for item in files.values()]


def concatenate_vectors(
    compute_part: Callable[[int], np.ndarray], part_count: int, byte_count: int
) -> np.ndarray:
    """Concatenate the vectors that `compute_part` returns, on disk if `byte_count` is large."""
    if is_large(byte_count):
        return concatenate_on_disk(lambda index: [compute_part(index)], part_count)[0]
    return np.concatenate(list(map(compute_part, range(part_count))))


def spill_to_disk(x: Any, *, always: bool = False) -> Any:
    """Move an array, or a CSR matrix's arrays, to a mapped file if they are large."""
    if sp.issparse(x):
        x.data = spill_to_disk(x.data)
        x.indices = spill_to_disk(x.indices)
        return x
    if not (always or is_large(x.nbytes)) or x.dtype == object or _is_mapped(x):
        return x
    with _open_temporary_file() as file:
        file.write(np.ascontiguousarray(x).data)
        return _map_file(file, x.dtype, x.shape)


@contextlib.contextmanager
def open_local_file() -> Iterator[IO[bytes]]:
    """Open the file for this process's share of an array, which `map_local_files` then maps."""
    context = get_context()
    if context.process_count == 1:
        with _open_temporary_file() as file:
            yield file
        return
    path = get_scratch_directory() / f"rows-{next(context.file_indices)}.{jax.process_index()}"
    with translate_write_errors(path), path.open("wb") as file:
        yield file


def map_local_files(file: IO[bytes], dtype: np.dtype) -> np.ndarray:
    """Map the concatenation of every process's `file`, as a vector.

    Each file has one writer, since a mounted bucket keeps only one of several.
    """
    context = get_context()
    if context.process_count == 1:
        return _map_file(file, dtype, (file.seek(0, os.SEEK_END) // dtype.itemsize,))
    file.close()  # A network file system shows what was written once the file is closed.
    context.wait_for_processes()
    path = Path(file.name).with_suffix(".0")
    if jax.process_index() == 0:
        with path.open("ab") as writer:
            for index in range(1, context.process_count):
                with path.with_suffix(f".{index}").open("rb") as reader:
                    shutil.copyfileobj(reader, writer, 2**24)
                path.with_suffix(f".{index}").unlink()
    context.wait_for_processes()
    with path.open("rb") as reader:
        return _map_file(reader, dtype, (reader.seek(0, os.SEEK_END) // dtype.itemsize,), "c")


@contextlib.contextmanager
def _open_temporary_file() -> Iterator[IO[bytes]]:
    """Open a file that is deleted once nothing maps it, even if the process is killed."""
    directory = get_scratch_directory()
    with translate_write_errors(directory), tempfile.TemporaryFile(dir=directory) as file:
        yield file


def _map_file(
    file: IO[bytes], dtype: np.dtype, shape: tuple[int, ...], mode: Literal["r+", "c"] = "r+"
) -> np.ndarray:
    file.flush()
    if not all(shape):
        return np.empty(shape, dtype)
    return np.asarray(np.memmap(file, dtype, mode, shape=shape))


def _is_mapped(x: object) -> bool:
    return isinstance(x, np.memmap) or (isinstance(x, np.ndarray) and _is_mapped(x.base))


@functools.cache
def _read_memory_limit(cgroup_file: Path, root: Path) -> int:
    """Return the lowest of the host's memory and the limits of this process's control groups."""
    limits = [psutil.virtual_memory().total]
    for line in cgroup_file.read_text().splitlines() if cgroup_file.exists() else ():
        _, controllers, group = line.split(":", 2)
        names = ["memory.limit_in_bytes"] if controllers else ["memory.max", "memory.high"]
        directories = Path(group.lstrip("/")), *Path(group.lstrip("/")).parents
        for directory, name in itertools.product(directories, names):
            with contextlib.suppress(OSError, ValueError):  # There is none, or it is "max".
                limits.append(int((root / controllers / directory / name).read_text()))
    return min(limits)
