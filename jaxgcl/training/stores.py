"""Where a checkpoint's arrays and header are kept: in one file, or in a directory through Orbax.

All of JAX's processes make the same calls.
"""

import os
from typing import Any

import jax
import numpy as np

from jaxgcl.serialization import atomic_write, safetensors_file

type Content = tuple[dict[str, np.ndarray], dict[str, Any]]


class FileStore:
    """A safetensors file, which each write replaces at once. Only the first process touches it."""

    def __init__(self, path: atomic_write.PathLike) -> None:
        self.path = atomic_write.to_local_path(path)

    def write(self, step: int, content: Content) -> None:
        """Replace what was there."""
        if not jax.process_index():
            safetensors_file.write_arrays(self.path, "checkpoint", *content)

    def read(self) -> Content | None:
        """Return what was last written, if anything was. The header has `format_version`."""
        is_readable = not jax.process_index() and self.path.exists()
        return safetensors_file.read_arrays(self.path, "checkpoint") if is_readable else None


class OrbaxStore:
    """A directory, here or in Google Cloud Storage, that keeps the last complete write."""

    def __init__(self, path: atomic_write.PathLike) -> None:
        try:
            import orbax.checkpoint
        except ModuleNotFoundError:
            raise ValueError(
                f"The checkpoint folder {path} needs Orbax. Install `jaxgcl[remote]`."
            ) from None
        self._orbax: Any = orbax.checkpoint
        self.path = path if _is_bucket(path) else atomic_write.to_local_path(path).absolute()

    def write(self, step: int, content: Content) -> None:
        """Add a step, and then remove the one before."""
        args, (arrays, header) = self._orbax.args, content
        # Orbax refuses an array without entries, so the header has its shape and dtype.
        empty = {name: (x.shape, str(x.dtype)) for name, x in arrays.items() if not x.size}
        arrays = {name: np.asarray(x) for name, x in arrays.items() if x.size}
        header = header | {"format_version": safetensors_file.FORMAT_VERSION, "empty": empty}
        items = args.Composite(arrays=args.StandardSave(arrays), header=args.JsonSave(header))
        with atomic_write.translate_write_errors(self.path), self._open_manager() as manager:
            manager.save(step, args=items)

    def read(self) -> Content | None:
        """Return the last step, if there is one."""
        args = self._orbax.args
        with self._open_manager() as manager:
            if (step := manager.latest_step()) is None:
                return None
            items = args.Composite(arrays=args.StandardRestore(), header=args.JsonRestore())
            try:
                restored = manager.restore(step, args=items)
            except Exception as error:  # Orbax raises this very class.
                raise safetensors_file.CorruptFileError.from_cause(
                    self.path, "checkpoint", error
                ) from None
        empty = {name: np.empty(*x) for name, x in restored.header.get("empty", {}).items()}
        return empty | {name: np.asarray(x) for name, x in restored.arrays.items()}, restored.header

    def _open_manager(self) -> Any:
        options = self._orbax.CheckpointManagerOptions(
            max_to_keep=1,
            step_prefix="jaxgcl",  # The directory's other contents are never taken for old steps.
            enable_async_checkpointing=False,
        )
        return self._orbax.CheckpointManager(self.path, options=options)


def open_store(path: atomic_write.PathLike) -> FileStore | OrbaxStore:
    """Return an `OrbaxStore` for a bucket, an existing directory, or a path that ends in "/"."""
    is_directory = (
        _is_bucket(path)
        or os.fspath(path).endswith("/")
        or atomic_write.to_local_path(path).is_dir()
    )
    return OrbaxStore(path) if is_directory else FileStore(path)


def _is_bucket(path: atomic_write.PathLike) -> bool:
    return os.fspath(path).startswith("gs://")
