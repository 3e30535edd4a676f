"""The pool file that a search writes. A checksum tells it from a file that is the user's."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from factory.atomic import atomically
from factory.entries import digest
from factory.errors import InputError
from factory.screen.space import Space
from factory.screen.trials import Trial


@dataclass(frozen=True)
class PoolFile:
    path: Path
    search_id: str
    replace: bool

    def require_free(self) -> None:
        if self.path.exists() and not self.replace:
            first, _, rest = self.path.read_text("utf-8", "replace").partition("\n")
            if first != self._heading(rest):
                raise InputError(
                    f"{self.path} exists, and is not as this search left it. "
                    "Name another --out, or pass --replace."
                )

    def write(self, space: Space, best: Sequence[Trial]) -> None:
        document = {
            "recipe": space.recipe,
            "grids": [space.values(trial.point) for trial in best],
        }
        body = yaml.safe_dump(
            document, sort_keys=False, default_flow_style=None, allow_unicode=True, width=100
        )
        self.require_free()  # The search may have taken hours.
        with atomically(self.path) as partial:
            partial.write_text(f"{self._heading(body)}\n{body}", encoding="utf-8")

    def _heading(self, body: str) -> str:
        return f"# The best trials of `factory screen`, best first. {digest(self.search_id, body)}"
