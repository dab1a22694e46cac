"""From what a run recorded to the layers that the user asked for, with a word on all that is missing or suspect."""

from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from fnmatch import filter as matching
from typing import Any

import numpy as np

from jaxsim._capture.choice import Choice, Tree
from jaxsim._capture.recorder import Output, Recorder
from jaxsim._inputs.names import listed, select
from jaxsim._warn import warn

_UNCALLED = "the model did not call it as module(...), or it returned no array."


def chosen_layers(
    recorder: Recorder, choice: Choice, recipe: str, second_names: Mapping[str, Sequence[str]]
) -> OrderedDict[str, Any]:
    """`recipe` says how to get at a hidden module. `second_names` gives the calls that each other name stands for."""
    outputs, tree = recorder.outputs()
    tested = choice.tested(tree)
    shown = {name: [name] for name, x in outputs.items() if choice.everything or x.module in tested}
    missing = [name for name in tree.hidden if choice.everything or name in tested]
    for pattern in choice.patterns:
        hidden = [name for name in tree.hidden if name == pattern or pattern not in outputs and _meets(name, pattern)]
        found = _matches(pattern, outputs, second_names)
        if not found and hidden:
            raise ValueError(f"Layer {hidden[0]!r} runs under a transformation inside the model. {recipe}")
        if not found:
            _explain(pattern, outputs, tree)
        for call, name in found:
            shown.setdefault(call, []).append(name)
        missing += hidden
    seen = {*tree.hidden, *(x.module for x in outputs.values())}
    if choice.everything:  # a module whose parts ran was used, though not through its call
        around = {above for name in seen for above in tree.ancestors(name)} & tree.modules.keys()
        tested = {name for name in around if not tree.is_container(name)}
    idle = [name for name in tree.modules if name in tested and name not in seen]
    if not shown:
        cause = f"it runs under a transformation inside the model. {recipe}" if missing else _UNCALLED
        raise ValueError(f"No output of {listed(missing or idle) or 'any submodule'} was seen: {cause}")
    if missing:
        names = listed(tree.outermost(dict.fromkeys(missing)))
        warn(f"Left out, because they run under a transformation inside the model: {names}. {recipe}")
    if idle:
        warn(f"Left out: {listed(idle)}. For each, {_UNCALLED}")
    return OrderedDict((name, x.array) for call, x in outputs.items() for name in shown.get(call, ()))


def _meets(hidden: str, pattern: str) -> bool:
    return bool(matching([hidden, f"{hidden}/0"], pattern))


def _matches(
    pattern: str, outputs: Mapping[str, Output], second_names: Mapping[str, Sequence[str]]
) -> list[tuple[str, str]]:
    """The calls that a pattern asks for, each with the name to give it."""
    if pattern in outputs:
        return [(pattern, pattern)]
    found = [(name, name) for name in matching(outputs, pattern)]
    found = found or [(name, name) for name, x in outputs.items() if matching([x.unscanned], pattern)]
    others = {
        name if i == 1 else f"{name}#{i}": call
        for name, calls in second_names.items()
        for i, call in enumerate(calls, 1)
    }
    taken = {call for call, _ in found}
    return found + [(others[name], name) for name in matching(others, pattern) if others[name] not in taken]


def _explain(pattern: str, outputs: Mapping[str, Output], tree: Tree) -> None:
    if pattern in tree.modules or not outputs:
        inside = f"{pattern}{tree.separator}"
        remedy = " For the blocks in it, use layers=capture.blocks." * any(n.startswith(inside) for n in tree.modules)
        raise ValueError(f"No output of {pattern!r} was seen: {_UNCALLED}{remedy}")
    select([*outputs, *tree.hidden], [pattern])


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


def warn_if_samples_are_not_first(layers: Mapping[str, Any], recorder: Recorder, known: Collection[str] = ()) -> None:
    """The batch is the first axis of the model's first input. `known` layers have their samples second."""
    samples, returned = np.shape(recorder.input)[:1], np.shape(recorder.returned)[:2]
    # A model that takes one example, as under vmap, does not return its input's first axis.
    batched = samples and (not returned or samples[0] in returned)
    odd = [name for name, x in layers.items() if batched and x.shape[:1] != samples and name not in known]
    swapped = [name for name in odd if layers[name].shape[1:2] == samples and len(layers[name]) > 1]
    if second := [*known, *swapped]:
        warn(
            f"The samples seem to be on the second axis of {listed(second)}, and jaxsim reads them from the first. "
            "Swap the axes of such a layer x with x.swapaxes(0, 1)."
        )
    if others := [name for name in odd if name not in second]:
        warn(
            f"The first axis is not the batch in {listed(others, 20)}, so they cannot be compared sample by sample. "
            "Choose the layers, for example with layers=capture.blocks."
        )


def warn_of_training(names: Sequence[str]) -> None:
    if names:
        warn(
            f"The model is in train mode, where dropout or batch statistics change its activations from call to call "
            f"({listed(names, 3)}). Call model.eval() first."
        )
