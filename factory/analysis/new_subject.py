"""Fit maps for the subjects of another workspace on a trained adapter, from their first minutes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from factory.analysis.bootstrap import Interval
from factory.analysis.elsewhere import Caveats, Elsewhere
from factory.analysis.few_minutes import (
    GROUP,
    AfterMinutes,
    FewMinutes,
    by_minutes,
    usable_minutes,
)
from factory.analysis.probed import Probed
from factory.analysis.scorer import Scorer
from factory.analysis.stored import by_subject_and_parcel, store_table
from factory.ensemble.export import by_recording
from factory.executors import Executor
from factory.outputs import Archive
from factory.pool.plan import check_trainable
from factory.study.model import VALIDATION
from factory.workspace import Workspace

_ARCHIVE = Archive("analyze new-subject")


@dataclass(frozen=True)
class NewSubjects:
    member: str
    subjects: int
    group_r: Interval
    by_minutes: list[AfterMinutes]
    caveats: Caveats
    resampled: str
    out: str | None
    table: str
    simulated: bool


def new_subjects(
    workspace: Workspace,
    other: Workspace,
    member: str | None,
    minutes: Sequence[float],
    out: Path | None = None,
    executor: Executor | None = None,
) -> NewSubjects:
    """`out` gets predictions of every split but train, by the shrunk maps of the most minutes."""
    probed = Probed.find(workspace, member, with_twin=False)
    there = Elsewhere.of(probed, other)
    study = there.study
    check_trainable(study)
    validation = study.splits[VALIDATION]
    caveats = there.check(validation)
    if out:
        _ARCHIVE.require_free(workspace, out)
        _ARCHIVE.require_free(other, out)
    scorer = Scorer.of(other, study, validation)
    few = FewMinutes(other, study, there.windows, usable_minutes(study, minutes))
    splits = study.predicted_splits if out else [validation]
    windows = few.training_windows() + [own for one in splits for own in there.windows[one.name]]
    with probed.workers(executor) as map_indices:
        kept = there.run(map_indices, windows, with_features=True)

    readers = kept.reader("features/0"), kept.reader("group/0")
    predictions = few.predict(validation, study.subjects, *readers)
    scores = {name: scorer.score(own) for name, own in predictions.items()}
    if out:
        arrays: dict[str, np.ndarray] = {}
        for split in splits:
            own = (
                predictions if split is validation else few.predict(split, study.subjects, *readers)
            )
            for key, values in by_recording(split, [*own.values()][-1]).items():
                arrays[key] = np.fmax(values, arrays.get(key, np.nan))
        _ARCHIVE.write_arrays(out, arrays)

    columns = by_subject_and_parcel(study, {f"{name}_r": own.r for name, own in scores.items()})
    name = f"new-subject-{probed.name}-in-{other.study_id}"
    return NewSubjects(
        member=probed.name,
        subjects=len(study.subjects),
        group_r=scorer.interval(scores[GROUP]),
        by_minutes=by_minutes(scorer, few.minutes, scores),
        caveats=caveats,
        resampled=scorer.resampled,
        out=str(out) if out else None,
        table=store_table(workspace, study, name, columns),
        simulated=study.simulated,
    )
