"""How work that falls into independent items is run. `factory.cluster.on_ray` is the other way."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import numpy as np
from threadpoolctl import ThreadpoolController, threadpool_limits

from factory.bars import with_progress

Result = dict[str, np.ndarray]
# From a name, a function of an item's number and the count, to (number, result) in any order.
MapIndices = Callable[[str, Callable[[int], Result], int], Iterable[tuple[int, Result]]]
Executor = Callable[[], AbstractContextManager[MapIndices]]

WORTH_A_CLUSTER_S = 30  # of one core: starting Ray and its workers takes about half of that
_MOST_THREADS = 4  # Each thread holds an item's arrays, and more would wait for Python's lock.


def in_this_process() -> AbstractContextManager[MapIndices]:
    return nullcontext(partial(_map_with, map))


@contextmanager
def in_threads() -> Iterator[MapIndices]:
    """Run several items at once in this process, each with one BLAS thread as on Ray.

    These threads never wait for each other, as BLAS threads do, so a busy machine slows them only
    by the time that it takes from them.
    """
    threads = ThreadPoolExecutor(thread_count())
    with threadpool_limits(1, user_api="blas"):
        try:
            yield partial(_map_with, threads.map)
        finally:
            threads.shutdown(cancel_futures=True)


def thread_count() -> int:
    """Return how many threads `in_threads` uses. Like BLAS, it obeys OMP_NUM_THREADS."""
    libraries = ThreadpoolController().select(user_api="blas").info()
    allowed = min((library["num_threads"] for library in libraries), default=os.cpu_count() or 1)
    return min(allowed, _MOST_THREADS)


def _map_with(
    mapper: Callable[..., Iterable[Result]],
    name: str,
    function: Callable[[int], Result],
    count: int,
) -> Iterable[tuple[int, Result]]:
    return followed(name, enumerate(mapper(function, range(count))), count)


def followed[T](name: str, items: Iterable[T], count: int) -> Iterable[T]:
    """With a bar, whose label is the map's name in words."""
    return with_progress(name.replace("_", " ").capitalize(), items, count)


def gather(
    map_indices: MapIndices, name: str, function: Callable[[int], Result], count: int
) -> list[Result]:
    """Every item's result, in order."""
    results = dict(map_indices(name, function, count))
    return [results[index] for index in range(count)]


def join(results: Sequence[Result], axis: int) -> Result:
    return {name: np.concatenate([one[name] for one in results], axis) for name in results[0]}
