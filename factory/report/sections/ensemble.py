"""What combining members is worth, which members were kept, and where each counts."""

import numpy as np

from factory.analysis.sums import known_mean
from factory.errors import count
from factory.report.parts import Heading, Note, Part, Section, Table, number
from factory.report.sections.pool import diversity, scaling
from factory.report.sources import Sources, backbone_of, by_backbone
from factory.scoring import mean_score

_LEAST_SHOWN = 1e-4  # A smaller difference in r is not seen in the table.


def ensemble(sources: Sources) -> Section:
    if not sources.ensemble or len(sources.ensemble.members) < 2:
        return Section("Ensemble", [])
    summary = sources.summary
    best = summary["best_member_out_of_fold_r"]
    ways = {
        "the best single member, picked without each fold": best,
        f"the plain mean of all {summary['members']:,}": summary["uniform_r"],
        f"all {summary['members']:,}, weighted": summary["out_of_fold_r"],
    }
    if selected := summary["selected"]:
        ways[f"the {len(selected):,} selected, weighted"] = summary["selected_out_of_fold_r"]
    loses = [*ways.values()][-1] < best - _LEAST_SHOWN
    folds = "episodes" if summary["folds_by_episode"] else "time blocks"
    parts: list[Part] = [
        "The ensemble is a weighted sum of members, with its own weights for each subject and "
        f"parcel. Each score here is out of fold, over {summary['folds']} folds of {folds}: "
        "whatever is picked or weighted is scored on rows that had no say in it."
        + " Here the ensemble scores below the best single member."
        * loses,
        Table(
            ("prediction from", "validation r"),
            [(way, number(r, ".4f")) for way, r in ways.items()],
            sortable=False,
        ),
        *_selected(sources),
        *_weights(sources),
    ]
    if "diversity" not in summary:
        lack = "An earlier version built this ensemble. Build it again for scaling and diversity."
        return Section("Ensemble", [*parts, Note(lack, sources.rebuild)])
    return Section("Ensemble", [*parts, *scaling(sources), *diversity(sources)])


def _selected(sources: Sources) -> list[Part]:
    assert sources.ensemble
    members, names = sources.ensemble.members, sources.summary["selected"]
    if not names:
        return []
    place = {member.name: index for index, member in enumerate(members)}
    shares = mean_score(sources.weight_shares)
    rows = [
        (
            number(order, "d"),
            name,
            backbone_of(members[place[name]]),
            number(members[place[name]].validation_r, ".4f"),
            number(shares[place[name]], ".1%"),
        )
        for order, name in enumerate(names, 1)
    ]
    return [
        Heading("Selected members"),
        f"The ensemble keeps {count(len(names), 'member')}. Each was picked for bringing those "
        "before it closest to the whole ensemble, so they need not be the best on their own. For "
        "the validation scores, the pick was made again without each fold.",
        Table(("pick", "member", "backbone", "r alone", "weight"), rows),
    ]


def _weights(sources: Sources) -> list[Part]:
    """By backbone or, if one backbone has all the weight, by member."""
    assert sources.ensemble
    members, shares = sources.ensemble.members, known_mean(sources.weight_shares, axis=0)
    by_member = {member.name: [index] for index, member in enumerate(members)}
    for noun, groups in [("backbone", by_backbone(members)), ("member", by_member)]:
        maps = {name: shares[:, places].sum(axis=1) for name, places in groups.items()}
        used = sorted(
            (name for name in maps if np.nansum(maps[name]) > 0), key=lambda n: -np.nansum(maps[n])
        )
        if len(used) > 1:
            chart = sources.mapper.chart(
                f"weight-by-{noun}",
                f"Weight by {noun}",
                f"Each {noun}'s share of the absolute weight in a parcel, as a mean over subjects. "
                "Members that are alike can trade weight, so read the pattern and not one parcel.",
                {name: maps[name] for name in used},
                "share of the weight",
                "viridis",
            )
            return [Heading("Where the weight goes"), chart]
    return []
