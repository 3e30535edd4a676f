"""Progress on standard error. A bar appears only if its step lasts, and its clock never stands."""

import sys
import threading
from collections.abc import Iterable, Iterator, Sized
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")
_DELAY_S = 1


class Bar(tqdm):
    """Use it in a `with` block. Without a total it shows only the time so far."""

    def __init__(self, label: str = "", total: float | None = None, **options: Any) -> None:
        self._closed = threading.Event()
        looks = {"bar_format": None if total else "{desc}, {elapsed} so far", "leave": False}
        pace = {"delay": _DELAY_S, "mininterval": 1, "miniters": 0, "smoothing": 0}
        super().__init__(desc=label, total=total, **looks | pace | options)
        threading.Thread(target=self._tick, daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        super().close()

    def _tick(self) -> None:
        while not self._closed.wait(0.5):
            if not sys.stderr.isatty():  # A log keeps every line.
                elapsed_s = self.format_dict["elapsed"]
                self.mininterval = max(min(elapsed_s / 2, 2), elapsed_s / 100)
            self.update(0)


def with_progress(label: str, items: Iterable[T], count: int | None = None) -> Iterator[T]:
    with Bar(label, len(items) if isinstance(items, Sized) else count) as bar:
        for item in items:
            yield item
            bar.update()
