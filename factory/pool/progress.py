"""Follow a launch: a bar with the time left, and records for `factory status`."""

import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol, Self

from factory.bars import Bar
from factory.errors import InputError
from factory.pool.forecast import Forecast, Spent
from factory.pool.plan import Job
from factory.pool.status import Launch, Live, MemberStatus, record_launch, record_progress
from factory.pool.timings import Stopwatch
from factory.training.member import Member
from factory.workspace import Workspace

_BAR = "{percentage:3.0f}%|{bar:24}| {desc}, {elapsed} so far{postfix}"


@dataclass(frozen=True)
class Update:
    """What a worker tells of its job."""

    share: float
    first_share: float  # from which this try resumed
    members: Mapping[str, Live]
    failures: Mapping[str, str]  # causes, by member id
    stopped: bool = False
    cause: str | None = None  # of a failure of the whole job
    log: str = ""
    is_unwritable: bool = False  # the cause is that the workspace takes no more
    spent: Spent = field(default_factory=Spent)


class Follower(Protocol):
    """What is told of the jobs as they run."""

    def not_failed(self, members: Sequence[Member]) -> tuple[Member, ...]: ...
    def say(self, message: str) -> None: ...
    def progressed(self, job: int, update: Update) -> None: ...
    def paused(self, job: int) -> None: ...
    def ended(self, job: int, cause: str | None = None, log: str = "") -> None: ...
    def publish(self, workers: int, is_stalled: bool) -> None: ...


class Progress:
    def __init__(
        self,
        workspace: Workspace,
        jobs: Sequence[Job],
        costs: Sequence[float],
        dashboard: str | None = None,
        tower_costs: Sequence[float] = (),
    ) -> None:
        """`costs` are in proportion to the jobs' times, and `tower_costs` are part of them."""
        self._workspace, self._jobs, self._dashboard = workspace, jobs, dashboard
        self._forecast = Forecast(jobs, costs, tower_costs or [0.0] * len(jobs))
        self._running: dict[int, tuple[float, Update]] = {}  # when each was last heard, and what
        self._members = {one.id: MemberStatus.pending(one) for job in jobs for one in job.members}
        self._stopwatch = Stopwatch(workspace, jobs)
        record_launch(workspace, self._members)
        self._bar = Bar(self._count(), 1.0, bar_format=_BAR, delay=0, leave=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stopwatch.store()
        self._bar.set_postfix_str("", refresh=False)
        self._advance_bar()
        self._bar.close()

    @property
    def failures(self) -> list[MemberStatus]:
        return [status for status in self._members.values() if status.state == "failed"]

    def not_failed(self, members: Sequence[Member]) -> tuple[Member, ...]:
        return tuple(one for one in members if self._members[one.id].state != "failed")

    def say(self, message: str) -> None:
        self._bar.write(message, file=sys.stderr)

    def progressed(self, job: int, update: Update) -> None:
        now_s = time.monotonic()
        then_s, before = self._running.get(job, (now_s, None))
        self._running[job] = now_s, update
        self._stopwatch.add(job, now_s - then_s)
        self._forecast.progressed(job, update.share, update.first_share, update.spent)
        if before is None:
            self._set_state(job, "running")
        for key, cause in update.failures.items():
            if self._members[key].state != "failed":
                self._fail(key, cause, cause)
                self._record()

    def paused(self, job: int) -> None:
        self._running.pop(job, None)
        self._forecast.paused(job)
        self._set_state(job, "pending")

    def ended(self, job: int, cause: str | None = None, log: str = "") -> None:
        self._running.pop(job, None)
        self._forecast.ended(job)
        if self._jobs[job].is_pack:
            stored = set(self._workspace.members.ids())
            for member in self.not_failed(self._jobs[job].members):
                if member.id not in stored:
                    self._fail(member.id, cause, log)
        elif cause:
            self.say(f"{self._jobs[job].name} failed, and is left to its packs: {cause}")
        self._set_state(job, "done")

    def publish(self, workers: int, is_stalled: bool) -> None:
        self._advance_bar()
        time_left_s = None if is_stalled else self._forecast.time_left_s(workers)
        launch = Launch(self._bar.n, time_left_s, workers, is_stalled, self._dashboard)
        live = {key: one for _, own in self._running.values() for key, one in own.members.items()}
        with suppress(InputError):  # Workers tell of a full disk, and keep their checkpoints.
            record_progress(self._workspace, launch, live)
        self._bar.set_postfix_str(launch.outlook, refresh=False)

    def _fail(self, key: str, cause: str | None, log: str) -> None:
        path = None
        with suppress(InputError):
            path = self._workspace.write_log(key, log)
        self._members[key] = replace(self._members[key], state="failed", cause=cause, log=path)

    def _set_state(self, job: int, state: Literal["pending", "running", "done"]) -> None:
        if self._jobs[job].is_pack:
            for member in self.not_failed(self._jobs[job].members):
                self._members[member.id] = replace(self._members[member.id], state=state)
            self._record()

    def _record(self) -> None:
        with suppress(InputError):
            record_launch(self._workspace, self._members)

    def _advance_bar(self) -> None:
        self._bar.set_description_str(self._count(), refresh=False)
        # A new pace can lower the share, but the bar never goes back.
        self._bar.n = max(self._bar.n, self._forecast.share())

    def _count(self) -> str:
        done = sum(status.state == "done" for status in self._members.values())
        failed = f" ({len(self.failures)} failed)" if self.failures else ""
        return f"{done}/{len(self._members)} members{failed}"
