"""Every finished member, in one table."""

from collections import Counter, defaultdict
from typing import Any

from factory.adapters import ADAPTERS
from factory.ensemble.gaps import find_gaps
from factory.pool.status import read_status
from factory.recipe import Recipe
from factory.report.parts import Cell, Note, Part, Section, Table, number
from factory.report.sources import Sources, backbone_of
from factory.scoring import mean_score

_ALWAYS = ("adapter", "readout")


def members(sources: Sources) -> Section:
    recipes = {one.id: _in_use(Recipe(**one.recipe)) for one in sources.members if one.recipe}
    values = {key: {own[key] for own in recipes.values() if key in own} for key in vars(Recipe(""))}
    del values["backbone"]
    keys = [key for key in _ALWAYS if recipes]
    keys += [key for key in values if len(values[key]) > 1 and key not in _ALWAYS]
    weights = {}
    if sources.ensemble:
        ids = [member.id for member in sources.ensemble.members]
        weights = dict(zip(ids, mean_score(sources.weight_shares), strict=True))
    gaps = defaultdict(set)
    for gap in find_gaps(sources.study, sources.members):
        gaps[gap.member].add(gap.split)
    rows = [
        (
            member.name,
            number(member.validation_r, ".4f"),
            number(weights.get(member.id) or None, ".1%"),
            backbone_of(member),
            ", ".join(sorted(gaps[member.name])),
            *(_setting(recipes.get(member.id, {}).get(key)) for key in keys),
        )
        for member in sorted(sources.members, key=lambda one: -one.validation_r)
    ]
    header = "member", "r", "weight", "backbone", "gaps in", *(k.replace("_", " ") for k in keys)
    parts: list[Part] = [
        "Each finished member, with its own r on validation"
        + " and its mean share of the ensemble's absolute weight" * bool(weights)
        + "."
        + " The top of the list is partly luck. Press a heading to sort by it." * (len(rows) > 1),
        Table(header, rows),
    ]
    states = Counter(one.state for one in read_status(sources.workspace).members)
    del states["done"]
    if states:
        unfinished = ", ".join(f"{count:,} {state}" for state, count in states.items())
        parts.append(Note(f"Members that are not on this page: {unfinished}.", "status"))
    return Section("Members", parts)


def _in_use(recipe: Recipe) -> dict[str, Any]:
    """Without the keys of other adapters, such as a frozen member's rank."""
    idle = {key for kind in ADAPTERS.values() for key in kind.keys}
    idle -= set(ADAPTERS[recipe.adapter].keys)
    return {key: value for key, value in vars(recipe).items() if key not in idle}


def _setting(value: Any) -> str | Cell:
    if isinstance(value, str | bool):
        return str(value)
    return number(value, "d" if isinstance(value, int) else ".4g")
