"""A loss over the rows of all ranks of a process group. Importing this file needs PyTorch."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import torch
import torch.distributed as distributed

from jaxsim._inputs.leaves import common_device, to_jax
from jaxsim._moments.moments import Moments
from jaxsim._torch.autograd import Bridge, to_torch
from jaxsim._torch.step import Step, is_jitted
from jaxsim._training.ranks import first_pass, second_pass, term_of_rank


class GroupBridge:
    """Calls a loss with the tensors of all ranks of a group.

    It runs the loss in the passes that `_training/ranks.py` describes, and makes the exchanges between them.
    """

    def __init__(self, loss: Callable[..., Any], has_aux: bool, is_pure: bool, group: Any) -> None:
        if not isinstance(group, distributed.ProcessGroup):
            raise TypeError(
                "group must be a process group that this rank is in, such as torch.distributed.group.WORLD after "
                f"init_process_group, but is {group!r}."
            )
        # PyTorch cannot copy or save a group, and takes None for that of all ranks.
        self.group = None if group is distributed.group.WORLD else group
        self.size = distributed.get_world_size(group)
        if is_jitted(loss):
            loss = loss.__wrapped__  # pyright: ignore[reportFunctionMemberAccess]  # Each pass is compiled in its place.
        self.first_pass = Bridge(Step(partial(first_pass, loss, self.size), has_aux=True, is_pure=is_pure))
        self.second_pass = Bridge(Step(partial(second_pass, loss, self.size), has_aux=has_aux, is_pure=is_pure))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return the loss of all ranks' rows as a tensor, and with `has_aux` its other results too."""
        with torch.no_grad():
            _, records = self.first_pass(None, *args, **kwargs)
            self._require_agreement(records.checksum)
            censuses = [self._summed_over_ranks(census) for census in records.censuses]
            if censuses:
                _, records = self.first_pass(censuses, *args, **kwargs)
            pooled = [self._pool_over_ranks(local) for local in records.moments]
        return self.second_pass(censuses, pooled, *args, **kwargs)

    def _require_agreement(self, checksum: torch.Tensor) -> None:
        """Raise on every rank unless all pool the same. Otherwise they would hang, or add up unrelated moments."""
        bounds = torch.stack([checksum, -checksum])
        distributed.all_reduce(bounds, distributed.ReduceOp.MAX, self.group)
        if bounds.sum() != 0:
            raise ValueError(
                "The ranks disagree about this loss. All must give it layers of the same names and widths, with the "
                "same pairs, measure and reduce, and a running loss must have them in the same order."
            )

    def _summed_over_ranks(self, tree: Any) -> Any:
        """Return the sum of a pytree of tensors over all ranks, in one exchange."""
        flat = _flatten(tree)
        distributed.all_reduce(flat, group=self.group)
        return _unflatten(flat, like=tree)

    def _pool_over_ranks(self, local: Moments) -> Moments:
        """Return the moments of all ranks' rows, given the `local` ones of this rank.

        It takes two exchanges. The totals, which hold the means, go round first, so that every rank can give its second
        moments about the common means. Those are then summed.
        """
        flat_totals = _flatten(local.totals)
        torch_device = flat_totals.device
        gathered = [torch.empty_like(flat_totals) for _ in range(self.size)]
        distributed.all_gather(gathered, flat_totals, self.group)
        totals_by_rank = _unflatten(torch.stack(gathered), like=local.totals)

        as_jax_array = partial(to_jax, device=common_device([flat_totals]))
        jax_local = jax.tree.map(as_jax_array, local)
        jax_totals_by_rank = jax.tree.map(as_jax_array, totals_by_rank)
        jax_term = term_of_rank(jax_local, jax_totals_by_rank)
        term = jax.tree.map(partial(to_torch, device=torch_device), jax.block_until_ready(jax_term))
        return replace(term, products=self._summed_over_ranks(term.products))


def _flatten(tree: Any) -> torch.Tensor:
    """Join all the tensors of a pytree in a new vector, for a single exchange. Booleans become numbers."""
    return torch.cat([leaf.reshape(-1) for leaf in jax.tree.leaves(tree)])


def _unflatten(flat: torch.Tensor, like: Any) -> Any:
    """Undo `_flatten(like)` along the last axis of `flat`. Any other axes become leading axes of every leaf."""
    leaves, structure = jax.tree.flatten(like)
    pieces = flat.split([leaf.numel() for leaf in leaves], dim=-1)
    leading_shape = flat.shape[:-1]
    restored = []
    for piece, leaf in zip(pieces, leaves, strict=True):
        restored.append(piece.reshape(leading_shape + leaf.shape).to(leaf.dtype))
    return structure.unflatten(restored)
