"""How work that falls into independent items is run. `factory.cluster.on_ray` is the other way."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from factory.bars import with_progress

Result = dict[str, np.ndarray]
# From a name, a function of an item's number and the count, to (number, result) in any order.
MapIndices = Callable[[str, Callable[[int], Result], int], Iterable[tuple[int, Result]]]
Executor = Callable[[], AbstractContextManager[MapIndices]]

WORTH_A_CLUSTER_S = 30  # of one core: starting Ray and its workers takes about half of that


def in_this_process() -> AbstractContextManager[MapIndices]:
    def map_indices(
        name: str, function: Callable[[int], Result], count: int
    ) -> Iterable[tuple[int, Result]]:
        return followed(name, enumerate(map(function, range(count))), count)

    return nullcontext(map_indices)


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
