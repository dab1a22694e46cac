"""The forward hooks, which `torch.compile` can trace into its graphs.

The compiler specialises a graph on all that a hook reads. So that one graph serves every block of a model and every
step, a hook reads neither a counter nor a list. It only adds a link to a chain of calls.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch._dynamo import config as compiler_config
from torch.nn.utils.rnn import PackedSequence

from jaxsim._capture.parts import OutputPart, Part, arrays_in_dict_arguments, choose_part, first_array
from jaxsim._capture.pytorch.modules import uncompiled

_hooked_modules: list[torch.nn.Module] = []


class Tap(NamedTuple):
    """A submodule to hook.

    Attributes:
        is_chosen: Whether its output is copied. Any other submodule only helps to interpret the chosen ones.
        keeps_ends: Whether the very tensors that go in and come out are kept, to follow a stream through the blocks.
    """

    name: str
    module: torch.nn.Module
    is_chosen: bool
    keeps_ends: bool


class Call:
    """One finished call of a submodule.

    Attributes:
        previous: The call that finished before it, or None at the start of the chain.
        module: The submodule, or its counterpart in a copy of the model, which has the same hooks.
        part: Its output.
        ends: Its first input and its output, not copied; or None.
        is_compiled: Whether the hook ran as part of a compiled graph.
    """

    def __init__(self, previous: "Call | None", module: Any, part: Part, ends: tuple[Any, Any] | None) -> None:
        self.previous = previous
        self.module = module
        self.part = part
        self.ends = ends
        self.is_compiled = torch.compiler.is_compiling()


class Log:
    """The calls of the hooked submodules between `start` and `stop`.

    Any other call goes to the method `on_stray_call`. Its owner is held weakly, since it holds the layers, whose
    gradient hooks may hold this log.
    """

    def __init__(self, on_stray_call: Callable[[Call], None]) -> None:
        self._on_stray_call = weakref.WeakMethod(on_stray_call)
        self.is_running = False
        self.last = _start_of_chain()

    def start(self) -> None:
        self.is_running = True
        self.last = _start_of_chain()

    def stop(self) -> list[Call]:
        """Return the calls in the order in which they ended."""
        calls = []
        while self.last.previous is not None:
            calls.append(self.last)
            self.last = self.last.previous
        self.is_running = False
        return calls[::-1]

    @uncompiled
    def pass_on(self, call: Call) -> None:
        on_stray_call = self._on_stray_call()
        if on_stray_call is not None:
            on_stray_call(call)


def _start_of_chain() -> Call:
    return Call(previous=None, module=None, part=Part(None), ends=None)


class _Pending:
    """What a submodule's first hook leaves for its second: the arrays in the dicts that the submodule was given."""

    passed_in: Sequence[Any] = ()


@contextmanager
def attached(taps: Sequence[Tap], output_part: OutputPart, log: Log) -> Iterator[None]:
    """Hook these submodules until the context ends."""
    with ExitStack() as cleanup:
        # Without this, a hook inside a checkpoint would silently make the whole model run uncompiled.
        cleanup.enter_context(compiler_config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True))
        for tap in taps:
            _attach(tap, output_part, log, cleanup)
        yield


def _attach(tap: Tap, output_part: OutputPart, log: Log, cleanup: ExitStack) -> None:
    name, submodule, is_chosen, keeps_ends = tap
    pending = _Pending()

    # The hooks are plain functions, since a deep copy of the model would copy the owner of a bound method too.
    def before(module: Any, args: tuple, kwargs: dict) -> None:
        pending.passed_in = arrays_in_dict_arguments(args, kwargs)

    def after(module: Any, args: tuple, kwargs: dict, output: Any) -> None:
        part = choose_part(name, output, output_part, pending.passed_in)
        ends = (first_array((args, kwargs)), part.array) if keeps_ends else None
        if is_chosen:
            part = Part(copy_of(part.array), part.alternative, part.error)
        if log.is_running:
            log.last = Call(log.last, module, part, ends)
        else:
            log.pass_on(Call(None, module, part, ends))

    cleanup.enter_context(submodule.register_forward_pre_hook(before, with_kwargs=True))
    cleanup.enter_context(submodule.register_forward_hook(after, with_kwargs=True))
    _hooked_modules.append(submodule)
    cleanup.callback(_hooked_modules.remove, submodule)
    # A model that has run compiled does not notice new hooks. It does notice an instance with a `forward` of its own,
    # even if that is the same method, and then compiles again.
    attributes = vars(submodule)
    if "forward" not in attributes:
        attributes["forward"] = submodule.forward
        cleanup.callback(attributes.pop, "forward")


def copy_of(x: Any) -> Any:
    """Return a copy of a tensor or a packed sequence, and anything else as it is."""
    if isinstance(x, PackedSequence):
        return x._replace(data=x.data.clone())
    if isinstance(x, torch.Tensor):
        return x.clone()
    return x


def attach_in_backward(taps: Sequence[Tap], output_part: OutputPart, log: Log, results: Sequence[torch.Tensor]) -> None:
    """Have the same hooks in place throughout any backward pass that reaches one of these `results` of a model.

    Checkpointing runs a compiled block again in that pass. Without the hooks it would be another graph, which saves
    other tensors than the backward pass expects.
    """

    def start(gradient: Any) -> None:
        log.start()
        cleanup = ExitStack()
        cleanup.callback(log.stop)
        unhooked = [tap for tap in taps if tap.module not in _hooked_modules]
        cleanup.enter_context(attached(unhooked, output_part, log))
        finish = partial(cleanup.close)
        torch.autograd.Variable._execution_engine.queue_callback(finish)  # pyright: ignore[reportAttributeAccessIssue]
        weakref.finalize(finish, cleanup.close)  # A backward pass that fails drops its callbacks.

    torch.autograd.graph.register_multi_grad_hook(results, start, mode="any")
