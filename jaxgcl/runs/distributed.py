"""One job over several of JAX's processes, which share the run's directory."""

import contextlib
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from jaxgcl.ops import spill
from jaxgcl.runs import directory

_MIN_SHARDED_NODES = 20_000  # Below this, communication outweighs one host's extra devices.
_POLL_SECONDS = 0.2


def join_cluster(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Connect to the other processes, before JAX is first used.

    JAX detects the arguments that are None on a TPU pod, and under Slurm or Open MPI.
    """
    host, _, port = (coordinator or "").rpartition(":")
    if coordinator is not None and not (host and port.isdigit()):
        raise ValueError(f"--coordinator is {coordinator!r}, but must be HOST:PORT.")
    is_explicit = None not in (coordinator, processes, process_id)
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            cluster_detection_method="deactivate" if is_explicit else None,
            coordinator_bind_address=coordinator if host in ("localhost", "127.0.0.1") else None,
            heartbeat_timeout_seconds=30,
        )
    except ValueError as error:
        raise ValueError(
            f"The processes cannot be joined: {error} Outside a TPU pod, Slurm or Open MPI, give "
            "all of --coordinator, --processes and --process-id."
        ) from None


def create_mesh(node_count: int) -> Mesh | None:
    """Return the devices that train together, in the order of their physical ring, or None."""
    if jax.process_count() == 1 and (node_count < _MIN_SHARDED_NODES or jax.device_count() == 1):
        return None
    if len({getattr(device, "slice_index", 0) for device in jax.devices()}) > 1:
        return Mesh(np.array(jax.devices()), "nodes")  # `make_mesh` takes only one slice.
    return jax.make_mesh((jax.device_count(),), ("nodes",))


@contextlib.contextmanager
def share_output_directory(request: directory.OutputRequest) -> Iterator[Path | None]:
    """Lock the directory in the first process. The others leave the block only after it does.

    They wait on a file, since a collective, and JAX's barrier at exit, have timeouts.
    """
    if jax.process_count() == 1:
        with directory.lock_output_directory(request) as path:
            yield path
        return
    if request.out is True or not request.out:
        raise ValueError("Several processes need --out, in a directory that they all share.")
    path, is_first = Path(request.out), jax.process_index() == 0
    token = int(multihost_utils.broadcast_one_to_all(np.int32(secrets.randbits(31))))
    marker = path / directory.SCRATCH / f"running-{token}"
    with contextlib.ExitStack() as stack:
        stack.enter_context(spill.use_scratch_directory(marker.parent))
        if is_first:
            stack.enter_context(directory.lock_output_directory(request))
            marker.parent.mkdir(exist_ok=True)
            marker.touch()
            stack.callback(marker.unlink)
        multihost_utils.sync_global_devices("locked")
        if not multihost_utils.process_allgather(marker.exists()).all():
            raise ValueError(f"Not all of the processes see {path}. They must share it.")
        yield path
    while marker.exists():
        time.sleep(_POLL_SECONDS)
