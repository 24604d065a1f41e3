import gc
import os
import tempfile
from pathlib import Path

# The tests are small, so compilation is most of their time.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + (
    " --xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
)
os.environ.update(NUMBA_OPT="0", NUMBA_LOOP_VECTORIZE="0")
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")  # Two workers run side by side.
# Workers and commands inherit one temporary cache of compiled programs, in place of the user's.
if "JAXGCL_TEST_CACHE" not in os.environ:
    _cache_directory = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    os.environ["JAXGCL_TEST_CACHE"] = _cache_directory.name
os.environ["JAX_COMPILATION_CACHE_DIR"] = os.environ["JAXGCL_TEST_CACHE"]
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"

import jax
import numpy as np
import pytest
from hypothesis import settings

import jaxgcl as gcl

gc.set_threshold(100_000)  # Tracing makes many objects, and little garbage.
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="module", autouse=True)
def clear_compiled_programs():
    """Each holds memory mappings, and a process that reaches Linux's 65,530 aborts."""
    jax.clear_caches()


@pytest.fixture(scope="session")
def graph():
    """Directed and padded, with unequal weights, a hub and an isolated last node."""
    rng = np.random.default_rng(0)
    senders = np.r_[rng.integers(29, size=80), np.arange(1, 25)]
    receivers = np.r_[rng.integers(29, size=80), np.zeros(24, int)]
    weights = rng.uniform(0.2, 2, len(senders))
    return gcl.Graph.from_edges(senders, receivers, rng.normal(size=(30, 6)), weights, True)


@pytest.fixture(scope="session")
def planted():
    return gcl.datasets.planted(120, classes=3, columns=12, noise=2, degree=6)


@pytest.fixture
def data_folder():
    folder = os.environ.get("JAXGCL_DATA")
    if not folder or not Path(folder, "planetoid").is_dir():
        pytest.skip("JAXGCL_DATA does not hold the public graphs")
    return Path(folder)
