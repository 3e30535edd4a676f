"""Read the next window's inputs on a thread, while the device works on this one."""

from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from factory.study.media import Media


class Prefetch:
    """Results wait until they are taken, or until two more rounds have begun."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(max_workers=2)
        self._rounds: list[dict[Hashable, Future[Any]]] = [{}, {}]

    def begin_round(self) -> None:
        for future in self._rounds[0].values():
            future.cancel()
        self._rounds = [self._rounds[1], {}]

    def start(self, key: Hashable, read: Callable[[], Any]) -> None:
        if key not in self._rounds[1]:
            self._rounds[1][key] = self._pool.submit(read)

    def take[T](self, key: Hashable, read: Callable[[], T]) -> T:
        for futures in self._rounds:
            if key in futures:
                return futures.pop(key).result()
        return read()


class PrefetchedMedia(Media):
    """Unpacking frames is the slow part of reading a stimulus."""

    def __init__(self, path: Path, prefetch: Prefetch) -> None:
        super().__init__(path)
        self._path, self._prefetch = path, prefetch

    def start_frames(self, start_s: int, stop_s: int) -> None:
        self._prefetch.start(
            (self._path, start_s, stop_s), partial(super().frames, start_s, stop_s)
        )

    def frames(self, start_s: int, stop_s: int) -> np.ndarray:
        read = partial(super().frames, start_s, stop_s)
        return self._prefetch.take((self._path, start_s, stop_s), read)
