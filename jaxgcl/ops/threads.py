"""Running independent work on the host on all cores."""

import functools
import os
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import scipy.linalg  # noqa: F401 (its BLAS must be loaded before the libraries are listed)
from threadpoolctl import ThreadpoolController

_MAX_CONCURRENT_ROWS = 30_000


def map_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], row_count: int = 0
) -> list[R]:
    """Map `function` over `items`, each on one core.

    Items with a large `row_count` run in sequence, as each fills the cores and much of the memory.
    """
    if row_count > _MAX_CONCURRENT_ROWS:
        return list(map(function, items, strict=True))
    pool = ThreadPoolExecutor(os.process_cpu_count())
    # Threads that change these settings temporarily may restore them in the wrong order.
    with _find_blas_libraries().limit(limits=1), warnings.catch_warnings():
        try:
            return list(pool.map(function, items))
        finally:
            pool.shutdown(cancel_futures=True)  # Ctrl-C waits only for the running items.


@functools.cache
def _find_blas_libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
