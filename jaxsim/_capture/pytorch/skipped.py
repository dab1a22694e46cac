"""The blocks that a model skips at random in training, as LayerDrop does.

Were they left out, the later layers would move up and meet the wrong partners. A skipped block passes its input on, so
that input is its layer.
"""

from collections.abc import Collection
from itertools import pairwise

import torch

from jaxsim._capture.choice import ModuleTree, without_numbers
from jaxsim._capture.parts import Part
from jaxsim._capture.pytorch.taps import Call, copy_of

NamedCalls = list[tuple[str, Call]]


def chains_around(chosen: Collection[str], tree: ModuleTree) -> list[list[str]]:
    """Return each list of repeated blocks in train mode that a chosen module is one of, or is inside."""
    chains: dict[str, list[str]] = {}
    for name, module in tree.modules.items():
        if module.training and name in tree.blocks:
            chains.setdefault(without_numbers(name), []).append(name)
    concerned = {*chosen, *tree.all_ancestors(chosen)}
    return [chain for chain in chains.values() if not concerned.isdisjoint(chain)]


def with_skipped_blocks(calls: NamedCalls, chain: list[str], chosen: Collection[str], tree: ModuleTree) -> NamedCalls:
    """Return the calls with one more for each chosen block of `chain` that was skipped.

    Raises:
        ValueError: If a chosen module did not run, and nothing can stand for it.
    """
    ran = [(name, call) for name, call in calls if name in chain]
    skipped = set(chain).difference(name for name, _ in ran)
    if not ran or not skipped:
        return calls
    for name in tree.modules:
        is_inside = not skipped.isdisjoint(tree.ancestors(name))
        if name in chosen and (is_inside or (name in skipped and not _is_one_stream(ran))):
            raise ValueError(
                f"The model skipped {name!r} in this call, so the later layers would take its place. Choose layers "
                "that always run. Under LayerDrop, whole blocks will do, since a skipped block gives its input."
            )

    # Each skipped block follows the last one before it that ran. Those at the start precede the first that ran.
    calls = list(calls)
    positions = {name: position for position, (name, _) in enumerate(calls)}
    for name in reversed(chain):
        if name not in skipped or name not in chosen:
            continue
        earlier = [other for other in chain[: chain.index(name)] if other not in skipped]
        if earlier:
            position = positions[earlier[-1]] + 1
            _, stream = _ends(dict(ran)[earlier[-1]])
        else:
            first_name, first_call = ran[0]
            position = positions[first_name]
            stream, _ = _ends(first_call)
        calls.insert(position, (name, Call(None, tree.modules[name], Part(copy_of(stream)), None)))
    return calls


def _ends(call: Call) -> tuple[torch.Tensor, torch.Tensor]:
    assert call.ends is not None
    return call.ends


def _is_one_stream(ran: NamedCalls) -> bool:
    """Return whether each block took the output of the one before, and kept its shape. A list of heads does not."""
    ends = [_ends(call) for _, call in ran]
    if not all(isinstance(x, torch.Tensor) for pair in ends for x in pair):
        return False
    keep_shapes = all(x.shape == y.shape for x, y in ends)
    return keep_shapes and all(y.data_ptr() == x.data_ptr() for (_, y), (x, _) in pairwise(ends))
