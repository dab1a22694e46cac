"""Modules that have several names."""

from collections.abc import Sequence

from jaxsim._capture.choice import Tree


def calls_by_name(finished: Sequence[str], tree: Tree) -> dict[str, list[str]]:
    """For each second name of a shared module, the calls that it stands for.

    `finished` lists the modules as their calls end. A call belongs to the names inside the module that made it;
    among several such names, the calls are dealt in order.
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
    return found
