"""A safetensors file of named arrays and a JSON header, with a checksum of both."""

import hashlib
import json
import os
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from jaxgcl.serialization.atomic_write import PathLike, to_local_path, write_files

FORMAT_VERSION = 2

type Arrays = dict[str, np.ndarray]
type Header = dict[str, Any]


class CorruptFileError(ValueError):
    """A model file or a checkpoint cannot be trusted."""

    @classmethod
    def from_cause(cls, path: PathLike, file_type: str, cause: object) -> CorruptFileError:
        """Name the file and the cause."""
        cause = f"it lacks {cause}" if isinstance(cause, KeyError) else cause
        return cls(
            f"{path} is truncated, damaged or not a {file_type} file ({cause}). "
            "Restore it from a copy."
        )


def serialize_arrays(file_type: str, arrays: Arrays, header: Header) -> bytes:
    """Return the content of a file."""
    arrays = {name: np.asarray(x, order="C") for name, x in arrays.items()}
    metadata = {
        "format": f"jaxgcl {file_type}",
        "format_version": str(FORMAT_VERSION),
        "header": json.dumps(header),
    }
    checksum = _compute_checksum(arrays, metadata["header"])
    return safetensors.numpy.save(arrays, metadata | {"sha256": checksum})


def write_arrays(path: PathLike, file_type: str, arrays: Arrays, header: Header) -> None:
    """Write a file atomically."""
    write_files({to_local_path(path): serialize_arrays(file_type, arrays, header)})


def read_arrays(path: PathLike, file_type: str) -> tuple[Arrays, Header]:
    """Read a file, and refuse one that is corrupt, of another type or of a newer format.

    The header gains the key `format_version`. Version 1 had no checksum.
    """
    try:
        with safetensors.safe_open(os.fspath(path), "numpy") as file:
            metadata, names = file.metadata() or {}, file.keys()
            if metadata.get("format") != f"jaxgcl {file_type}":
                raise ValueError(f"{path} is not a jaxgcl {file_type} file.")
            if (version := metadata["format_version"]) not in ("1", "2"):
                raise ValueError(
                    f"{path} has format version {version}, and this jaxgcl reads versions up to "
                    f"{FORMAT_VERSION}. Upgrade jaxgcl."
                )
            arrays = {name: file.get_tensor(name) for name in names}
        header = metadata["header"]
        if metadata.get("sha256") != (
            _compute_checksum(arrays, header) if version != "1" else None
        ):
            raise CorruptFileError.from_cause(path, file_type, "its checksum is wrong")
        return arrays, json.loads(header) | {"format_version": int(version)}
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError) as error:
        raise CorruptFileError.from_cause(path, file_type, error) from None


def _compute_checksum(arrays: Arrays, header: str) -> str:
    digest = hashlib.sha256(header.encode())
    for name, x in sorted(arrays.items()):
        digest.update(f"{name} {x.dtype} {x.shape}".encode())
        digest.update(x.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
