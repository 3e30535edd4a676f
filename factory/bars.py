"""Progress on standard error. A bar appears only if its step lasts, and its clock never stands."""

import sys
import threading
from collections.abc import Iterable, Iterator, Sized
from typing import Any, ClassVar

from tqdm import tqdm

_DELAY_S = 1


class Bar(tqdm):
    """Use it in a `with` block. Without a total it shows only the time so far.

    Bars within bars share one line, which goes to the innermost that has lasted.
    """

    _open: ClassVar[list["Bar"]] = []

    def __init__(self, label: str = "", total: float | None = None, **options: Any) -> None:
        self._closed, self._is_drawn = threading.Event(), False
        looks = {"bar_format": None if total else "{desc}, {elapsed} so far", "leave": False}
        pace = {"delay": _DELAY_S, "mininterval": 1, "miniters": 0, "smoothing": 0}
        super().__init__(desc=label, total=total, position=0, **looks | pace | options)
        self._open.append(self)
        threading.Thread(target=self._tick, daemon=True).start()

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        bars = self._open.copy()
        at = next((at for at, bar in enumerate(bars) if bar is self), len(bars))
        if any(bar._is_drawn for bar in bars[at + 1 :]):
            return False
        for outer in (bar for bar in bars[:at] if bar._is_drawn and msg is None):
            outer.display("")
        self._is_drawn = msg is None
        return super().display(msg, pos)

    def close(self) -> None:
        self._closed.set()
        super().close()
        self._open[:] = [bar for bar in self._open if bar is not self]  # tqdm's == is by position.

    def _tick(self) -> None:
        while not self._closed.wait(0.5):
            if not sys.stderr.isatty():  # A log keeps every line.
                elapsed_s = self.format_dict["elapsed"]
                self.mininterval = max(min(elapsed_s / 2, 2), elapsed_s / 100)
            self.update(0)


def with_progress[T](label: str, items: Iterable[T], count: int | None = None) -> Iterator[T]:
    with Bar(label, len(items) if isinstance(items, Sized) else count) as bar:
        for item in items:
            yield item
            bar.update()
