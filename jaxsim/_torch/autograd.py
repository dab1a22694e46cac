"""A JAX loss as an operation of PyTorch's autograd. Importing this file needs PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import torch
from torch.autograd import forward_ad

from jaxsim._inputs.leaves import common_device, is_jaxsim_pytree, is_tensor, map_leaves, to_jax
from jaxsim._torch.step import Arguments, Slot, Step
from jaxsim._warn import warn


@dataclass(frozen=True)
class Bridge:
    """Calls a step with tensors in place of its arrays."""

    step: Step

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return the value of the loss as a tensor, and with `has_aux` its other results too."""
        arguments, arrays = _extract_arrays(args, kwargs, keep_classes=not self.step.is_pure)
        if not any(is_tensor(x) for x in arrays):
            raise TypeError(
                "This loss is for PyTorch tensors, and got none. To train on tensors, give them to it before any other "
                "function of jaxsim makes arrays of them. On other arrays, call the loss itself."
            )

        call = _Call(self.step, arguments, torch.is_grad_enabled())
        value, _, aux_tensors = call.run(arrays, wanted_argnums=())
        if torch.is_grad_enabled() and not call.is_differentiated:
            warn(
                "No tensor given to this loss requires grad, so it trains nothing. capture.torch and pool give copies "
                "without gradients: take the student's activations from its outputs, or from capture.hooks. To "
                "evaluate only, use torch.no_grad()."
            )
        if self.step.has_aux:
            return value, call.rebuild_aux(aux_tensors)
        return value


def _extract_arrays(args: tuple, kwargs: dict[str, Any], keep_classes: bool) -> tuple[Arguments, list[Any]]:
    """Return the arguments with a `Slot` in place of each tensor or JAX array, and the list of those arrays.

    NumPy's arrays stay in the arguments, because they are checked and shifted on the host.
    """
    arrays = []

    def to_slot(x: Any) -> Any:
        if not (is_tensor(x) or isinstance(x, jax.Array)):
            return x
        arrays.append(x)
        return Slot(len(arrays) - 1)

    arguments = map_leaves(to_slot, (args, kwargs), keep_classes)
    return arguments, arrays


@dataclass
class _Call:
    """One call of a loss. Only tensors pass through autograd, so all else is kept here."""

    step: Step
    arguments: Arguments
    is_grad_enabled: bool
    """The caller's mode, in which the loss runs too, so that it refuses a tensor that it reads from outside."""
    aux_leaves: Sequence[Any] = ()
    """The leaves of the loss's other results as JAX returned them. `_Loss.forward` sets them, and their structure."""
    aux_structure: Any = None
    is_differentiated: bool = False
    """Whether any run of this call has computed a gradient."""

    @cached_property
    def state_indices(self) -> set[int]:
        """The places among the arrays of those that belong to a state."""
        args, kwargs = self.arguments
        states = [x for x in (*args, *kwargs.values()) if is_jaxsim_pytree(x)]
        return {leaf.index for leaf in jax.tree.leaves(states) if isinstance(leaf, Slot)}

    def run(
        self, arrays: Sequence[Any], wanted_argnums: Sequence[int]
    ) -> tuple[torch.Tensor, list[torch.Tensor], Sequence[torch.Tensor]]:
        """Return the value, the gradients of the arrays at `wanted_argnums`, and the tensors of the other results.

        The loss is also differentiated in every tensor that autograd tracks.
        """
        argnums = []
        inputs = []
        for index, x in enumerate(arrays):
            if index in wanted_argnums or (is_tensor(x) and _is_differentiated(x)):
                argnums.append(index)
                # A gradient would underflow in float16 before a GradScaler's factor reached it in the backward pass.
                if x.dtype == torch.float16:
                    x = x.float()
            inputs.append(x)
        if argnums:
            self.is_differentiated = True

        value, _, *outputs = _Loss.apply(self, tuple(argnums), *inputs)  # pyright: ignore[reportGeneralTypeIssues]
        gradients = outputs[: len(argnums)]
        aux_tensors = outputs[len(argnums) :]
        wanted_gradients = [gradients[argnums.index(index)] for index in wanted_argnums]
        return value, wanted_gradients, aux_tensors

    def rebuild_aux(self, tensors: Sequence[torch.Tensor]) -> Any:
        """Return the loss's other results, with `tensors` in place of their JAX arrays."""
        remaining = iter(tensors)
        leaves = [next(remaining) if isinstance(leaf, jax.Array) else leaf for leaf in self.aux_leaves]
        return self.aux_structure.unflatten(leaves)


def _is_differentiated(x: torch.Tensor) -> bool:
    """Return whether autograd tracks `x`, in reverse mode or in forward mode."""
    return (x.requires_grad and torch.is_grad_enabled()) or forward_ad.unpack_dual(x).tangent is not None


class _Loss(torch.autograd.Function):
    """The loss as an operation of autograd.

    Its inputs are `(call, argnums, *arrays)`, and its outputs are `(value, sentinel, *gradients, *aux_tensors)`. JAX
    computes the gradients of the arrays at `argnums` in the forward pass, so `backward` and `jvp` only multiply.

    Autograd takes those gradients for constants, and would give a wrong second derivative. The sentinel prevents that.
    It is a zero that depends on the arrays, and enters each first derivative through `_NotDifferentiable`, where a
    second derivative raises an error.
    """

    @staticmethod
    def forward(call: _Call, argnums: tuple[int, ...], *arrays: Any) -> tuple[torch.Tensor, ...]:
        # The first tensor decides where JAX computes and where the results go. That is a differentiated one, or else a
        # layer. It is never part of a state, which may have been loaded on any device.
        order = [*argnums, *sorted(range(len(arrays)), key=lambda index: index in call.state_indices)]
        tensors = [arrays[index] for index in order if is_tensor(arrays[index])]
        jax_device = common_device(tensors)
        output_device = tensors[0].device

        jax_arrays = [to_jax(x, jax_device) if is_tensor(x) else x for x in arrays]
        # A fresh state comes back as tensors. Unless it is placed as those will be, the second step compiles again.
        placement = next(y.sharding for x, y in zip(arrays, jax_arrays, strict=True) if is_tensor(x))
        jax_arrays = [x if x.committed else jax.device_put(x, placement) for x in jax_arrays]
        with torch.set_grad_enabled(call.is_grad_enabled):
            results = call.step(call.arguments, jax_arrays, argnums)
        # PyTorch may overwrite the tensors once this returns, and JAX reads them in place, so JAX must finish first.
        (jax_value, jax_aux), jax_gradients = jax.block_until_ready(results)
        call.aux_leaves, call.aux_structure = jax.tree.flatten(jax_aux)

        # The user may change the value and the other results in place, so those get memory of their own.
        value = to_torch(jax_value, output_device, copy=True)
        sentinel = value.new_zeros(())
        aux_tensors = [to_torch(x, output_device, copy=True) for x in call.aux_leaves if isinstance(x, jax.Array)]
        gradients = [to_torch(x, arrays[index].device) for index, x in zip(argnums, jax_gradients, strict=True)]
        return value, sentinel, *gradients, *aux_tensors

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple[torch.Tensor, ...]) -> None:
        _, argnums, *arrays = inputs
        _, sentinel, *constant_outputs = output
        gradients = constant_outputs[: len(argnums)]

        ctx.argnums = argnums
        ctx.array_count = len(arrays)
        ctx.constant_output_count = len(constant_outputs)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*constant_outputs)
        ctx.save_for_backward(sentinel, *gradients)
        ctx.save_for_forward(sentinel, *gradients)

    @staticmethod
    def backward(ctx: Any, value_cotangent: Any, *_: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        sentinel, *gradients = ctx.saved_tensors
        array_cotangents = [None] * ctx.array_count
        if value_cotangent is not None:
            if _is_differentiated(sentinel):
                value_cotangent = value_cotangent + _NotDifferentiable.apply(sentinel)
            for index, gradient in zip(ctx.argnums, gradients, strict=True):
                array_cotangents[index] = value_cotangent.to(gradient.device) * gradient
        return None, None, *array_cotangents  # `call` and `argnums` have no cotangents.

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        _, _, *array_tangents = tangents
        sentinel, *gradients = ctx.saved_tensors
        value_tangent = _NotDifferentiable.apply(sentinel)
        for index, gradient in zip(ctx.argnums, gradients, strict=True):
            if array_tangents[index] is not None:
                term = (gradient * array_tangents[index]).sum(dtype=sentinel.dtype)
                value_tangent = value_tangent + term.to(sentinel.device)
        constant_tangents = [None] * ctx.constant_output_count
        return value_tangent, torch.zeros_like(value_tangent), *constant_tangents

    @staticmethod
    def vmap(info: Any, in_dims: tuple, call: _Call, argnums: tuple[int, ...], *arrays: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Run the loss on one entry of the batch at a time, and stack the outputs.

        Whether a mapped tensor is differentiated shows only here, where it is unwrapped. So each entry goes through
        `_Call.run` again.
        """
        _, _, *array_axes = in_dims
        outputs_by_entry = []
        for entry in range(info.batch_size):
            slices = [x if axis is None else x.select(axis, entry) for x, axis in zip(arrays, array_axes, strict=True)]
            value, gradients, aux_tensors = call.run(slices, argnums)
            sentinel = 0 * value.nan_to_num()
            outputs_by_entry.append((value, sentinel, *gradients, *aux_tensors))

        entries_by_output = zip(*outputs_by_entry, strict=True)
        outputs = tuple(torch.stack(entries) for entries in entries_by_output)
        out_dims = (0,) * len(outputs_by_entry[0])
        return outputs, out_dims


def to_torch(x: jax.Array, device: torch.device, copy: bool = False) -> torch.Tensor:
    """Return a finished array as a tensor on `device`. On a CPU, the two share their memory unless `copy` is set.

    On a GPU it is always copied, and the copy is waited for. JAX may use a buffer again as soon as it is released,
    while PyTorch's work on it could still be queued.
    """
    view = torch.from_dlpack(x)
    tensor = view.to(device, copy=copy or view.is_cuda)
    if view.is_cuda:
        torch.cuda.current_stream(view.device).synchronize()
    return tensor


class _NotDifferentiable(torch.autograd.Function):
    """The identity, which refuses to be differentiated. It lies between a first derivative and the loss's inputs."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: torch.Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise NotImplementedError("A loss from for_torch has first derivatives only.")

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> Any:
        raise NotImplementedError("A loss from for_torch has first derivatives only.")
