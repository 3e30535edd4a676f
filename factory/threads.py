"""How a command uses the processor's cores, so that it stays fast on a machine that is shared.

The threads of a numerical library wait for each other by spinning. When another program holds one
of the cores, they spend their share of the processor waiting for a thread that is not running.
"""

import importlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

_SLEEP_WHEN_IDLE = {
    "OMP_WAIT_POLICY": "PASSIVE",  # PyTorch's threads sleep at once.
    "OPENBLAS_THREAD_TIMEOUT": "20",  # NumPy's and SciPy's sleep after 2²⁰ processor cycles.
}


@contextmanager
def limited_spinning() -> Iterator[None]:
    """Keep the libraries' threads from spinning, except where the user has made a setting.

    Enter this before NumPy or PyTorch is imported, because they read the environment only then.
    The workers of a private Ray cluster inherit it.
    """
    for name, value in _SLEEP_WHEN_IDLE.items():
        os.environ.setdefault(name, value)
    # OpenBLAS also spins inside each product, whatever its settings, and the smaller the product
    # the more that costs. NumPy's products here are small, so its OpenBLAS gets one thread. SciPy
    # loads its own copy later, which keeps its threads for the ridge's large products.
    with nullcontext() if "OPENBLAS_NUM_THREADS" in os.environ else one_blas_thread():
        yield


def one_blas_thread() -> AbstractContextManager[object]:
    """Limit NumPy's BLAS, and any other that is already loaded, to one thread for a block."""
    from threadpoolctl import threadpool_limits

    importlib.import_module("numpy")
    return threadpool_limits(1, user_api="blas")


def usable_cores() -> int:
    """Return the number of cores that this process may run on, or OMP_NUM_THREADS if smaller."""
    is_linux = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if is_linux else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return min(cores, max(int(asked), 1)) if asked.isdecimal() else cores
