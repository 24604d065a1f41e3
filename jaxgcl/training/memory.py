"""Refusing a job that cannot fit in memory, and freeing what earlier jobs have left."""

import contextlib
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jaxtyping import PyTree

from jaxgcl import devices
from jaxgcl.graph.host_graph import HostGraph
from jaxgcl.methods.base import Method, call_embed
from jaxgcl.ops import spill
from jaxgcl.ops.chunked_matrix import is_chunked

_EMBEDDING, _NARROWER = "Embedding this graph", "Lower `width`."
_MAPPINGS = Path("/proc/self/maps")
_MAX_NEW_MAPPINGS = 6000
_min_mapping_count = float("inf")


def free_old_programs() -> None:
    """Drop JAX's compiled programs once they are many.

    Each holds memory mappings, and a process that reaches Linux's limit of 65,530 aborts.
    """
    global _min_mapping_count
    if not _MAPPINGS.exists():
        return
    if (count := _MAPPINGS.read_bytes().count(b"\n")) > _min_mapping_count + _MAX_NEW_MAPPINGS:
        jax.clear_caches()
        _min_mapping_count = _MAPPINGS.read_bytes().count(b"\n")
    _min_mapping_count = min(count, _min_mapping_count)


def check_sizes(method: Method, graph: HostGraph) -> None:
    """Refuse at once if the embeddings, or the first layer, cannot fit."""
    estimate = method.needs(graph)
    width = max([method.width, *getattr(method, "hidden", ())])
    _check_memory(estimate.device, _EMBEDDING, _NARROWER)
    _check_memory(
        estimate.host, _EMBEDDING, "Use a host with more memory.", spill.get_memory_limit(), "host"
    )
    _check_memory(
        16 * graph.num_columns * width, "The first layer", "Lower `width`, or use fewer columns."
    )
    if spill.is_large(estimate.arrays):
        check_disk(spill.get_scratch_directory(), estimate.arrays)


def check_disk(directory: Path, byte_count: int) -> None:
    """Refuse if a directory's disk lacks room. What a stopped run left there will be used again."""
    if byte_count > (free := shutil.disk_usage(directory).free + spill.count_spilled_bytes()):
        raise ValueError(
            f"This job needs about {byte_count / 1e9:.3g} GB of disk, and {directory} has "
            f"{free / 1e9:.3g} GB free. Make room, use another disk, or lower `width`."
        )


def check_embedding(method: Method, graph: HostGraph, *arguments: PyTree) -> None:
    """If embedding comes near the device's limit, compile it first to see that it fits."""
    if not is_chunked(arguments) and method.needs(graph).device > spill.get_device_memory() / 16:
        with devices.computing():
            _compile_within_memory(
                devices.CompiledFunction(call_embed), (method, *arguments), _EMBEDDING, _NARROWER
            )


def compile_training_loop(
    method: Method, function: devices.CompiledFunction, *arguments: PyTree
) -> Any:
    """Compile the training loop, or refuse if it takes more than the device has."""
    is_full_graph = getattr(method, "training", "minibatch") != "minibatch"
    smaller = "`batch_size` or `width`" if hasattr(method, "batch_size") else "`width`"
    advice = "Set `training` to 'minibatch'." if is_full_graph else f"Lower {smaller}."
    return _compile_within_memory(function, arguments, "A training step", advice)


@contextlib.contextmanager
def translate_out_of_memory(task: str = _EMBEDDING, advice: str = _NARROWER) -> Iterator[None]:
    """Turn the compiler's or the device's lack of memory into one line."""
    try:
        yield
    except RuntimeError as error:  # A GPU's libraries also fail to start if it is full.
        if not re.search("(?i)RESOURCE_EXHAUSTED|out.of.memory|STATUS_ALLOC_FAILED", str(error)):
            raise
        limit = "memory"
        with contextlib.suppress(RuntimeError):  # The backend itself may have failed to start.
            limit = f"{spill.get_device_memory() / 1e9:.3g} GB of memory"
        raise MemoryError(
            f"{task} does not fit in the device's {limit}, less what other processes hold. {advice}"
        ) from None


def _compile_within_memory(
    function: devices.CompiledFunction, arguments: PyTree, task: str, advice: str
) -> Any:
    with translate_out_of_memory(task, advice):
        program = function.jitted.lower(*arguments).compile()
    if usage := program.memory_analysis():
        outputs = usage.output_size_in_bytes - usage.alias_size_in_bytes
        _check_memory(
            usage.argument_size_in_bytes + usage.temp_size_in_bytes + outputs, task, advice
        )
    return program


def _check_memory(
    byte_count: int, task: str, advice: str, limit: int | None = None, owner: str = "device"
) -> None:
    if byte_count > (limit := limit or spill.get_device_memory()):
        raise ValueError(
            f"{task} needs at least {byte_count / 1e9:.3g} GB of memory, "
            f"and the {owner} has {limit / 1e9:.3g} GB. {advice}"
        )
