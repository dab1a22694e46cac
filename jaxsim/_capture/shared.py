"""Modules that have several names."""

from collections.abc import Sequence
from fnmatch import filter as matching

from jaxsim._capture.choice import Tree, family
from jaxsim._inputs.names import listed
from jaxsim._warn import warn


def calls_by_name(finished: Sequence[str], tree: Tree, patterns: Sequence[str]) -> dict[str, list[str]]:
    """For each second name of a shared module, the calls that it stands for.

    `finished` lists the modules as their calls end. A call belongs to the names inside the module that made it;
    among several such names, the calls are dealt in order, with a warning if `patterns` rely on that guess.
    """
    names, ran, shared, found = tree.first_names, set(finished), {}, {}
    for name, first in names.items():
        shared.setdefault(first, []).append(name)
    for first, group in shared.items():
        if len(group) == 1 or first not in ran:
            continue
        caller = {name: ["", *(names[a] for a in tree.ancestors(name) if names.get(a) in ran)][-1] for name in group}
        places = [at for at, name in enumerate(finished) if name == first]
        calls = [first, *(f"{first}#{i + 1}" for i in range(1, len(places)))]
        made_by = [next((name for name in finished[at:] if name in caller.values()), "") for at in places]
        for name in group[1:]:
            own = [call for call, maker in zip(calls, made_by, strict=True) if maker == caller[name]] or calls
            rivals = [other for other in group if caller[other] == caller[name]]
            found[name] = own[rivals.index(name) :: len(rivals)] if len(own) % len(rivals) == 0 else own
            if rivals[1:2] == [name]:
                _warn_if_guessed(rivals, first, patterns)
    return found


def _warn_if_guessed(rivals: list[str], first: str, patterns: Sequence[str]) -> None:
    """Names that differ only by numbers are called in that order. A pattern for the first name too takes all calls."""
    by_name = any(p in rivals or (matching(rivals, p) and not matching([first], p)) for p in patterns)
    if by_name and len(set(map(family, rivals))) > 1:
        warn(
            f"{listed(rivals)} are one module, and a call does not show which name it was made under. They are taken "
            f"to be called in this order, which may be wrong. layers='{first}*' gives the calls as they ran."
        )
