"""Follow a search: a bar of trials, and new work whenever a job ends."""

import sys
from collections.abc import Sequence
from contextlib import suppress

from factory.bars import Bar
from factory.errors import InputError
from factory.pool.progress import Update
from factory.pool.status import Launch, record_progress
from factory.screen.search import Screen, Search
from factory.training.member import Member
from factory.workspace import Workspace


class SearchProgress:
    """A `Follower`. After a job has failed, those that were planned end and no more are added."""

    def __init__(
        self, workspace: Workspace, screen: Screen, search: Search, dashboard: str | None
    ) -> None:
        self._workspace, self._screen, self._search = workspace, screen, search
        self._dashboard = dashboard
        self.error: str | None = None
        self.bar = Bar(
            total=max(screen.options.trials, len(screen.trials.all())),
            initial=self._ended_trials(),
            bar_format="{percentage:3.0f}%|{bar:24}| {n}/{total} trials, {elapsed} so far{postfix}",
            leave=True,
        )

    def not_failed(self, members: Sequence[Member]) -> tuple[Member, ...]:
        return tuple(members)  # A worker skips those whose trials have ended.

    def say(self, message: str) -> None:
        self.bar.write(message, file=sys.stderr)

    def progressed(self, job: int, update: Update) -> None:
        pass

    def paused(self, job: int) -> None:
        pass

    def ended(self, job: int, cause: str | None = None, log: str = "") -> None:
        try:
            # After a frozen pass that failed, each pack tries its own.
            if cause and self._search.jobs[job].is_pack and not self.error:
                self.error = cause
                path = self._workspace.write_log("screen", log)
                self.error += f"\nLog, inside the workspace: {path}"
            if not self.error:
                self._search.supply()
            self.bar.n = self._ended_trials()
        except InputError as error:  # Tune would bury it in a traceback.
            self.error = self.error or str(error)

    def publish(self, workers: int, is_stalled: bool) -> None:
        launch = Launch(self.bar.n / self.bar.total, None, workers, is_stalled, self._dashboard)
        with suppress(InputError):
            record_progress(self._workspace, launch, {})
        self.bar.set_postfix_str(launch.outlook if is_stalled else "", refresh=False)

    def _ended_trials(self) -> int:
        return sum(trial.state != "open" for trial in self._screen.trials.all())
