"""What `factory ensemble` reports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from factory.ensemble.blocks import Blocks
from factory.ensemble.diversity import Diversity, describe_diversity, regress_subsets
from factory.ensemble.fit import Fit
from factory.ensemble.gaps import Gap, count_unpredicted, find_gaps
from factory.ensemble.narrowing import Narrowed
from factory.ensemble.scaling import Scaling, fit_scaling
from factory.ensemble.subsets import Subsets
from factory.pool.status import read_status
from factory.predictions import StoredMember
from factory.scoring import mean_score
from factory.study.model import VALIDATION


@dataclass(frozen=True)
class Summary:
    members: int
    with_added: bool  # False if members that were made elsewhere were not to be used
    out_of_fold_r: float
    uniform_r: float
    best_member: str
    best_member_r: float  # picked on the rows that score it, so it flatters the single member
    best_member_out_of_fold_r: float
    selected: list[str]
    selected_out_of_fold_r: float | None
    scaling: Scaling | None
    diversity: Diversity | None
    unfinished: dict[str, str]  # the state of each member that is left out, by its name
    gaps: list[Gap]
    unpredicted_parcels: dict[str, int]  # by split, those that all of the ensemble lacks
    split_out_of_fold_r: dict[str, float]  # on validation, of those that predict a split with gaps
    folds: int
    folds_by_episode: bool
    unscored_parcels: int
    simulated: bool


def summarize(
    blocks: Blocks,
    fit: Fit,
    used: Sequence[StoredMember],
    selection: Narrowed | None,
    by_split: Mapping[str, Narrowed],
    with_added: bool,
) -> Summary:
    study, members = blocks.study, blocks.members
    best = max(members, key=lambda member: member.validation_r)
    validated = [rows.stop > 0 for rows in study.subject_rows(study.splits[VALIDATION])]
    status = read_status(blocks.workspace)
    states = {one.name: one.state for one in status.members if one.state != "done"}
    names = {member.name for member in members}
    return Summary(
        members=len(members),
        with_added=with_added,
        out_of_fold_r=_score(fit.r[..., -1]),
        uniform_r=_score(fit.uniform_r),
        best_member=best.name,
        best_member_r=best.validation_r,
        best_member_out_of_fold_r=_score(fit.best_member_r),
        selected=[member.name for member in used] if selection else [],
        selected_out_of_fold_r=_score(selection.r) if selection else None,
        scaling=_scaling(fit, len(members)),
        diversity=_diversity(fit, members),
        unfinished={name: state for name, state in states.items() if name not in names},
        gaps=find_gaps(study, members),
        unpredicted_parcels=count_unpredicted(blocks.workspace, study, used),
        split_out_of_fold_r={split: _score(own.r) for split, own in by_split.items()},
        folds=blocks.folds.count,
        folds_by_episode=blocks.folds.by_episode,
        unscored_parcels=int(np.isnan(fit.r[validated, :, -1]).sum()),
        simulated=study.simulated,
    )


def _score(r: np.ndarray) -> float:
    return float(mean_score(r))


def _scaling(fit: Fit, members: int) -> Scaling | None:
    subsets = Subsets.draw(members)
    if not (sizes := [group.shape[1] for group in subsets.for_curve]):
        return None
    scores = subsets.split(fit.subset_r)[: len(sizes)]
    return fit_scaling([*sizes, members], [*scores, mean_score(fit.r)[None]])


def _diversity(fit: Fit, members: Sequence[StoredMember]) -> Diversity | None:
    if len(members) < 2:
        return None
    subsets, regression = Subsets.draw(len(members)), None
    if subsets.for_regression:
        scores = subsets.split(fit.subset_r)[-1][:, -1]
        regression = regress_subsets(subsets.groups[-1], scores, fit.quality, fit.diversity)
    return describe_diversity(members, fit.diversity, regression)
