"""The stored search: one small entry for each trial, written by whoever last had the trial."""

from dataclasses import asdict, dataclass, field
from typing import Literal

from factory.entries import Shelf
from factory.screen.space import Point

# The shares of its steps after which a trial is scored, and may be pruned.
RUNGS = (0.25, 0.5)


@dataclass(frozen=True)
class Trial:
    member_id: str
    number: int
    pack: int  # the number of the trial that it was packed with first
    point: Point
    state: Literal["open", "complete", "pruned", "failed"] = "open"
    rung_r: list[float] = field(default_factory=list)  # with the maps as they were at each rung
    holdout_r: float | None = None  # after the re-fit
    steps: int = 0  # that it took
    planned_steps: int = 0
    cause: str | None = None  # of a failure


@dataclass(frozen=True)
class Trials:
    shelf: Shelf

    def __getitem__(self, member_id: str) -> Trial:
        return Trial(**self.shelf[member_id].record())

    def all(self) -> list[Trial]:
        return sorted(map(self.__getitem__, self.shelf.ids()), key=lambda trial: trial.number)

    def write(self, trial: Trial) -> None:
        self.shelf[trial.member_id].write(asdict(trial), {})
