"""Turns what a run recorded into the layers that the user asked for, and reports all that is missing."""

from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from jaxsim._capture.choice import LayerChoice, ModuleTree, without_numbers
from jaxsim._capture.parts import check_parts
from jaxsim._capture.recorder import Output, Recorder, call_name
from jaxsim._inputs.names import listed, select
from jaxsim._warn import warn

_UNCALLED_CAUSE = "the model did not call it as module(...), or it returned no array."


def chosen_layers(
    recorder: Recorder,
    choice: LayerChoice,
    *,
    hidden_advice: str,
    alias_calls: Mapping[str, Sequence[str]],
    is_whole_model: bool = True,
) -> OrderedDict[str, Any]:
    """Return the chosen activations by name, in the order of execution. Raise or warn about those that are missing.

    Args:
        recorder: A finished run.
        choice: What `layers=` asks for.
        hidden_advice: A sentence for messages, on how to get at a hidden module in this framework.
        alias_calls: For each further name of a shared module, the calls that it stands for.
        is_whole_model: False for one method of a model, which is not expected to call every chosen module.
    """
    outputs, tree = recorder.outputs()
    filtered = choice.filtered_names(tree)
    # For each chosen call, the names under which it is returned.
    layer_names = {
        call: [call] for call, output in outputs.items() if choice.everything or output.module_name in filtered
    }
    chosen_hidden = [name for name in tree.hidden if choice.everything or name in filtered]

    for pattern in choice.patterns:
        hidden_matches = _matching_hidden(pattern, outputs, tree)
        matches = _matching_calls(pattern, outputs, alias_calls)
        if not matches:
            if hidden_matches:
                raise ValueError(
                    f"Layer {hidden_matches[0]!r} runs under a transformation inside the model. {hidden_advice}"
                )
            _raise_for_unmatched(pattern, outputs, tree)
        for call, name in matches:
            layer_names.setdefault(call, []).append(name)
        chosen_hidden += hidden_matches

    uncalled = _uncalled_modules(choice, filtered, outputs, tree)
    if not layer_names:
        if chosen_hidden:
            raise ValueError(
                f"No output of {listed(chosen_hidden)} was seen: it runs under a transformation inside the model. "
                f"{hidden_advice}"
            )
        subject = listed(uncalled) if uncalled else "any submodule"
        raise ValueError(f"No output of {subject} was seen: {_UNCALLED_CAUSE}")
    if chosen_hidden:
        names = listed(tree.outermost(dict.fromkeys(chosen_hidden)))
        warn(f"Left out, because they run under a transformation inside the model: {names}. {hidden_advice}")
    if uncalled and is_whole_model:
        warn(f"Left out: {listed(uncalled)}. For each, {_UNCALLED_CAUSE}")
    check_parts({call: output.part for call, output in outputs.items() if call in layer_names}, recorder.output_part)

    layers = OrderedDict()
    for call, output in outputs.items():
        for name in layer_names.get(call, ()):
            layers[name] = output.array
    return layers


def _matching_hidden(pattern: str, outputs: Mapping[str, Output], tree: ModuleTree) -> list[str]:
    """Return the hidden modules that a pattern asks for. It may name the steps of a scanned one, as "blocks/*" does."""
    if pattern in outputs:
        return [name for name in tree.hidden if name == pattern]
    return [
        name
        for name in tree.hidden
        if name == pattern or fnmatchcase(name, pattern) or fnmatchcase(f"{name}/0", pattern)
    ]


def _matching_calls(
    pattern: str, outputs: Mapping[str, Output], alias_calls: Mapping[str, Sequence[str]]
) -> list[tuple[str, str]]:
    """Return the calls that a pattern asks for, each with the name under which to return it."""
    if pattern in outputs:
        return [(pattern, pattern)]
    direct_calls = [call for call in outputs if fnmatchcase(call, pattern)]
    if not direct_calls:  # The name of a scanned module stands for all its steps.
        direct_calls = [call for call, output in outputs.items() if fnmatchcase(output.unscanned_name, pattern)]
    matches = [(call, call) for call in direct_calls]

    call_by_alias = {}
    for alias, calls in alias_calls.items():
        for count, call in enumerate(calls, 1):
            call_by_alias[call_name(alias, count)] = call
    already_matched = set(direct_calls)
    for alias, call in call_by_alias.items():
        if fnmatchcase(alias, pattern) and call not in already_matched:
            matches.append((call, alias))
    return matches


def _uncalled_modules(
    choice: LayerChoice, filtered: Collection[str], outputs: Mapping[str, Output], tree: ModuleTree
) -> list[str]:
    """Return the modules that were expected to give an output, but are neither recorded nor hidden."""
    called = {*tree.hidden, *(output.module_name for output in outputs.values())}
    if choice.everything:
        # A module whose submodules ran was used, even if not through its own call.
        used = tree.all_ancestors(called) & tree.modules.keys()
        expected = {name for name in used if not tree.is_container(name)}
    else:
        expected = {*filtered, *(name for name in tree.modules if _is_missed_by_pattern(name, choice, called))}
    return [name for name in tree.modules if name in expected and name not in called]


def _is_missed_by_pattern(name: str, choice: LayerChoice, called: Collection[str]) -> bool:
    """Return whether a pattern matches this module, and one that ran and differs from it only by numbers."""
    if name in called or not any(fnmatchcase(name, pattern) for pattern in choice.patterns):
        return False
    return without_numbers(name) in map(without_numbers, called)


def _raise_for_unmatched(pattern: str, outputs: Mapping[str, Output], tree: ModuleTree) -> None:
    """Raise the error that says why a pattern matches neither an output nor a hidden module."""
    if pattern in tree.modules or not outputs:
        message = f"No output of {pattern!r} was seen: {_UNCALLED_CAUSE}"
        if any(name.startswith(pattern + tree.separator) for name in tree.modules):
            message += " For the blocks in it, use layers=capture.blocks."
        raise ValueError(message)
    select([*outputs, *tree.hidden], [pattern])  # This raises an error that lists the nearest names.
