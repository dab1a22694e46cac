"""Turns the calls of a model's submodules into the layers that the user chose."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from jaxsim._capture.choice import LayerChoice, LayerSelector
from jaxsim._capture.outcome import chosen_layers
from jaxsim._capture.parts import OutputPart
from jaxsim._capture.pytorch import modules, taps
from jaxsim._capture.pytorch.skipped import NamedCalls, chains_around, with_skipped_blocks
from jaxsim._capture.recorder import Recorder
from jaxsim._capture.shared import calls_by_alias
from jaxsim._capture.suspects import warn_if_samples_are_not_first
from jaxsim._inputs.names import listed, select
from jaxsim._inputs.tensors import dense, is_in_backward

_HIDDEN_ADVICE = "TorchScript runs no hooks. Capture the model from before torch.jit.script or torch.jit.trace."


class Listener:
    """Records the outputs of a model's submodules, one call of the model at a time, from `start` to `finish`.

    Attributes:
        tree: The submodules that can be called.
        chosen: The first names of the submodules whose outputs are wanted.
        chains: The lists of blocks that the model might skip some of.
        taps: The submodules that are hooked.
        layers: The chosen layers of the last call.
        ran_compiled: Whether a hook ran inside a compiled graph in the last call.
    """

    def __init__(self, model: torch.nn.Module, layers: LayerSelector, output_part: OutputPart) -> None:
        self.model = model
        self.output_part = output_part
        self.choice = LayerChoice.of(layers)
        self.tree = modules.tree_of(model, self.choice)

        first_names = self.tree.first_names
        patterns = [_without_call_number(pattern) for pattern in self.choice.patterns]
        self.chosen = {first_names[name] for name in select(list(first_names), patterns)}
        self.chosen |= self.choice.filtered_names(self.tree)
        self.chains = chains_around(self.chosen, self.tree)
        if self.choice.everything:
            self.chosen = set(self.tree.modules)

        self.taps = self._taps()
        self._names_by_id = {id(tap.module): tap.name for tap in self.taps}
        self.log = taps.Log(self._take_stray_call)
        self.layers: OrderedDict[str, Any] = OrderedDict()
        self.ran_compiled = False

    def _taps(self) -> list[taps.Tap]:
        """Return the chosen submodules, and those that tell how to read them. Any more would slow the model down."""
        first_names = self.tree.first_names
        shared = {first_name for name, first_name in first_names.items() if name != first_name} & self.chosen
        # The module around a shared one tells under which of its names it was called.
        callers = self.tree.all_ancestors(name for name, first_name in first_names.items() if first_name in shared)
        blocks = {name for chain in self.chains for name in chain}
        wanted = self.chosen | blocks | {first_names[name] for name in callers}
        return [
            taps.Tap(name, module, is_chosen=name in self.chosen, keeps_ends=name in blocks)
            for name, module in self.tree.modules.items()
            if (name in wanted or modules.is_time_first(module)) and not modules.is_script(module)
        ]

    @contextmanager
    def attached(self) -> Iterator[None]:
        with taps.attached(self.taps, self.output_part, self.log), modules.on_one_device(self.model):
            yield

    def start(self, args: tuple, kwargs: dict) -> None:
        """Begin to record a call of the model, and forget the last one."""
        self.recorder = Recorder(separator=".", inputs=(args, kwargs), output_part=self.output_part)
        self.recorder.tree = self.tree
        self.recorder.hidden = {name: None for name, module in self.tree.modules.items() if modules.is_script(module)}
        self.layers.clear()
        self.log.start()

    def finish(self, output: Any, is_whole_model: bool = True) -> None:
        """End a call of the model, and put its chosen layers in `layers`."""
        recorder = self.recorder
        del self.recorder  # It would keep the model's output alive.
        recorder.model_output = output
        calls = [(self._names_by_id[id(call.module)], call) for call in self.log.stop() if self._counts(call)]
        self.ran_compiled = any(call.is_compiled for _, call in calls)
        if is_whole_model:
            for chain in self.chains:
                if not any(name in chain for name, _ in calls) and self._is_under_layer_drop(chain[0]):
                    raise ValueError(
                        f"None of {listed(chain, 3)} ran in this call, so their layers are not known. If LayerDrop "
                        "skipped them all, set its rate to 0. Otherwise choose layers that run."
                    )
                calls = with_skipped_blocks(calls, chain, self.chosen, self.tree)

        for name, call in calls:
            if name in self.chosen:
                recorder.record_part(name, call.part._replace(array=_dense(call.part.array, recorder.model_input)))
        layers = chosen_layers(
            recorder,
            self.choice,
            hidden_advice=_HIDDEN_ADVICE,
            alias_calls=calls_by_alias([name for name, _ in calls], self.tree, self.choice.patterns),
            is_whole_model=is_whole_model,
        )
        warn_if_samples_are_not_first(layers, recorder, self._time_first(layers, calls))
        self.layers.update(self._in_one_layout(layers))

    def module_of(self, layer_name: str) -> torch.nn.Module:
        return self.tree.modules[self.tree.first_names[_without_call_number(layer_name)]]

    def _counts(self, call: taps.Call) -> bool:
        """Return whether a call gave an array, and is not from a copy of the model."""
        return call.part.array is not None and id(call.module) in self._names_by_id

    def _take_stray_call(self, call: taps.Call) -> None:
        """Keep the output of a call that comes from one of the model's methods, and not from checkpointing."""
        if not self._counts(call) or is_in_backward():
            return
        name = self._names_by_id[id(call.module)]
        if call.ends is not None and self._is_under_layer_drop(name):
            raise ValueError(
                f"{name!r} is under LayerDrop, and skipped blocks show only in a call of the hooked module itself. "
                "Give capture.hooks the module that you call, and call it as module(...)."
            )
        if name in self.chosen:
            self.layers[name] = _dense(call.part.array, model_input=None)

    def _is_under_layer_drop(self, block: str) -> bool:
        """Return whether the innermost module that can call this block skips blocks at random."""
        callers = [self.tree.modules[name] for name in self.tree.ancestors(block) if name in self.tree.modules]
        return modules.has_layer_drop(callers[-1] if callers else self.model)

    def _time_first(self, layers: OrderedDict[str, Any], calls: NamedCalls) -> list[str]:
        """Return the layers that begin with the positions and samples of a module that has `batch_first=False`.

        With as many positions as samples the shape tells nothing, so only that module and those around it count.
        """
        found = set()
        for module_name, call in calls:
            output = call.part.array
            if not modules.is_time_first(call.module) or isinstance(output, PackedSequence) or output.ndim != 3:
                continue
            around = {module_name, *self.tree.ancestors(module_name)}
            for name, x in layers.items():
                if x.ndim > 2 and x.shape[:2] == output.shape[:2] and (x.shape[0] != x.shape[1] or name in around):
                    found.add(name)
        return [name for name in layers if name in found]

    def _in_one_layout(self, layers: OrderedDict[str, Any]) -> OrderedDict[str, Any]:
        """Put the channels last in convolutional blocks that come beside a transformer's, as in models of speech.

        One `feature_axis` could not serve both (batch, channels, time) and (batch, time, width).
        """
        blocks = [name for name, x in layers.items() if x.ndim == 3 and name in self.tree.blocks]
        if not any(modules.has_features_last(self.module_of(name)) for name in blocks):
            return layers
        for name in blocks:
            if modules.has_channels_first(self.module_of(name), layers[name].shape):
                layers[name] = layers[name].transpose(1, 2)
        return layers


def _without_call_number(name: str) -> str:
    """Return "name" for "name#2"."""
    return name.partition("#")[0]


def _dense(x: Any, model_input: Any) -> Any:
    """Return any tensor or a packed sequence as an ordinary tensor, and anything else as it is."""
    if isinstance(x, PackedSequence):
        padded, _ = pad_packed_sequence(x, batch_first=True)
        return _pad_to_input_length(padded, model_input)
    if not isinstance(x, torch.Tensor):
        return x
    if x.is_nested:
        return _pad_to_input_length(x.to_padded_tensor(0), model_input)
    return dense(x)


def _pad_to_input_length(x: Any, model_input: Any) -> Any:
    """Pad sequences that were ragged to the length of the model's input, so that the input's mask fits them."""
    if not isinstance(model_input, torch.Tensor) or model_input.is_nested or model_input.ndim < 2 or x.ndim < 2:
        return x
    # The input's first two axes are the samples and the positions, in either order.
    if model_input.shape[0] == len(x):
        input_length = model_input.shape[1]
    elif model_input.shape[1] == len(x):
        input_length = model_input.shape[0]
    else:
        return x
    missing_positions = input_length - x.shape[1]
    if missing_positions <= 0:
        return x
    # `pad` takes the amounts before and after each axis, from the last axis backwards.
    padding = [0, 0] * (x.ndim - 2) + [0, missing_positions]
    return torch.nn.functional.pad(x, padding)
