"""Score the last ensemble or one member on a split, beside the baseline."""

from dataclasses import dataclass

import numpy as np

from factory.analysis.baseline import NoBaseline, predict_baseline
from factory.analysis.bootstrap import Interval
from factory.analysis.scorer import Scorer, Scores
from factory.analysis.shifts import FALSE_DISCOVERY_RATE, q_values, shift_p
from factory.analysis.stored import by_subject_and_parcel, store_table
from factory.analysis.sums import known_mean
from factory.cluster import on_ray
from factory.ensemble.export import predict
from factory.executors import Executor
from factory.study.model import VALIDATION, Study
from factory.workspace import Workspace


@dataclass(frozen=True)
class SubjectScore:
    subject: str
    r: Interval  # over blocks
    baseline_r: float | None


@dataclass(frozen=True)
class ParcelScore:
    parcel: int
    r: float
    baseline_r: float | None
    p: float  # from circular shifts
    q: float  # adjusted for false discoveries


@dataclass(frozen=True)
class Scored:
    split: str
    member: str | None  # None for the last ensemble
    r: Interval
    baseline_r: Interval | None
    above_baseline: Interval | None
    baseline_statistics: list[str]
    baseline_note: str | None  # why there is none
    resampled: str
    used_for_choices: bool
    significant_parcels: int
    by_subject: list[SubjectScore]
    by_parcel: list[ParcelScore]
    unscored_parcels: int
    table: str
    simulated: bool


def score(
    workspace: Workspace,
    split_name: str,
    member: str | None = None,
    by_parcels: bool = False,
    executor: Executor = on_ray,
) -> Scored:
    study = Study.load(workspace)
    split = study.predicted_split(split_name)
    scorer = Scorer.of(workspace, study, split, by_parcels)
    # What was not predicted scores zero.
    predictions = np.nan_to_num(predict(workspace, study, split, member))
    scores = scorer.score(predictions)
    p = shift_p(predictions, scorer.responses, scorer.timeline)
    q = q_values(p)

    baseline: Scores | None = None
    try:
        predictions, statistics = predict_baseline(workspace, study, split, executor)
        baseline, note = scorer.score(predictions), None
    except NoBaseline as why:
        statistics, note = [], str(why)

    columns = {"r": scores.r, "parcel_p": p, "parcel_q": q}
    columns["baseline_r"] = baseline.r if baseline else np.full(study.parcels, np.nan)
    name = f"score-{split.name}" + (f"-of-{member}" if member else "")
    subjects = np.flatnonzero(~np.isnan(scores.draws[0]))
    return Scored(
        split=split.name,
        member=member,
        r=scorer.interval(scores),
        baseline_r=scorer.interval(baseline) if baseline else None,
        above_baseline=scorer.interval(scores - baseline) if baseline else None,
        baseline_statistics=statistics,
        baseline_note=note,
        resampled=scorer.resampled,
        used_for_choices=split.name == VALIDATION,
        significant_parcels=int((q <= FALSE_DISCOVERY_RATE).sum()),
        by_subject=[
            SubjectScore(
                study.subjects[index],
                scorer.bootstrap.over_blocks(scores.draws[:, index]),
                float(baseline.draws[0, index]) if baseline else None,
            )
            for index in subjects
        ],
        by_parcel=[
            ParcelScore(
                int(index),
                float(known_mean(scores.r[:, index], axis=0)),
                float(known_mean(baseline.r[:, index], axis=0)) if baseline else None,
                float(p[index]),
                float(q[index]),
            )
            for index in np.flatnonzero(~np.isnan(p))
        ],
        unscored_parcels=int(np.isnan(scores.r[subjects]).sum()),
        table=store_table(workspace, study, name, by_subject_and_parcel(study, columns)),
        simulated=study.simulated,
    )
