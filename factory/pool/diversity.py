"""Order members so that every beginning of the list is as varied as it can be."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import zip_longest

from factory.training.member import Member

# From what makes members' errors differ most to what makes them differ least. Seeds come last.
_TRAITS: list[Callable[[Member], Hashable]] = [
    lambda member: member.backbone.id,
    lambda member: member.recipe.fit_readout or member.recipe.readout,
    lambda member: (member.recipe.tap_depth, member.recipe.tap_layer, member.recipe.fit_tap_share),
    lambda member: (member.recipe.adapter, member.recipe.rank),
]


def by_diversity(members: Sequence[Member]) -> list[Member]:
    repeats = grouped(members, lambda member: tuple(trait(member) for trait in _TRAITS))
    rounds = ([one for one in row if one] for row in zip_longest(*repeats))
    return [member for own in rounds for member in _spread(own, _TRAITS, 0)]


def _spread(
    members: list[Member], traits: Sequence[Callable[[Member], Hashable]], turn: int
) -> list[Member]:
    """Values of the first trait take turns, and each starts at another value of the next."""
    if not traits:
        return members
    groups = grouped(members, traits[0])
    groups = groups[turn % len(groups) :] + groups[: turn % len(groups)]
    return in_turn([_spread(own, traits[1:], turn + index) for index, own in enumerate(groups)])


def grouped[T](items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def in_turn[T](groups: Sequence[Sequence[T]]) -> list[T]:
    """The first of each group, then the second of each, and so on."""
    return [item for row in zip_longest(*groups) for item in row if item is not None]
