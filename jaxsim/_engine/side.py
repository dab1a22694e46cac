"""One set of layers, sorted into banks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsim._engine.bank import Bank, Counted, Part, held_bank, lazy_bank
from jaxsim._engine.plan import Buckets, Plan
from jaxsim._measures.base import Summary


@dataclass(frozen=True)
class Side:
    banks: tuple[Bank, ...]
    members: Buckets
    """The layers in each bank, by their place in the user's order."""

    @staticmethod
    def of(parts: Sequence[Part], buckets: Buckets, counted: Counted, dtype: Any, plan: Plan) -> "Side":
        groups = [parts_in(parts, bucket) for bucket in buckets]
        if plan.held:
            return Side(tuple(held_bank(group, counted, dtype) for group in groups), buckets)
        return Side(tuple(lazy_bank(group, counted, dtype, plan) for group in groups), buckets)

    @property
    def counted(self) -> Counted:
        return self.banks[0].counted

    @property
    def size(self) -> int:
        return sum(map(len, self.members))

    def ordered(self, per_bank: Sequence[Any]) -> Any:
        """Join arrays with an entry for each of a bank's layers, in the user's order."""
        return in_order(per_bank, [i for bucket in self.members for i in bucket])

    def collect(self, f: Callable[[Bank], Any]) -> Any:
        return self.ordered([f(bank) for bank in self.banks])

    def each(self, f: Callable[..., Any], *per_layer: Array | None) -> Any:
        """`f(layer, *its entries of per_layer)` for every layer."""
        found = []
        for bank, members in zip(self.banks, self.members, strict=True):
            found.append(bank.each(f, *jax.tree.map(itemgetter(np.asarray(members)), per_layer)))
        return self.ordered(found)

    def norms(self) -> Float[Array, "layers samples"]:
        """The diagonals of the Gram matrices."""
        return self.each(lambda layer: layer.norms())

    def summary(self, trace: Array, square: Array) -> Summary:
        return Summary(self.collect(lambda bank: bank.scale), self.collect(lambda bank: bank.finite), trace, square)


def parts_in(parts: Sequence[Part], bucket: tuple[int, ...]) -> Sequence[Part]:
    """A side is either one stack of layers, or one part a layer."""
    return parts if len(parts) == 1 else [parts[i] for i in bucket]


def in_order(pieces: Sequence[Any], places: Sequence[int] | np.ndarray) -> Any:
    """Concatenate `pieces`, whose entries belong at `places`."""
    joined = jax.tree.map(lambda *x: jnp.concatenate(x), *pieces)
    order = np.argsort(places)
    return joined if np.array_equal(order, np.arange(len(order))) else jax.tree.map(lambda x: x[order], joined)


def by_buckets(
    f: Callable[[int, int, Array, np.ndarray], Array], a: Buckets, b: Buckets, pairs: np.ndarray
) -> Float[Array, " pairs"]:
    """A value for each pair, from one call for each two buckets that meet.

    `f` gets the two buckets' numbers, their pairs as indices into them, and those pairs' places in `pairs`.
    """
    (bucket_a, i), (bucket_b, j) = _locate(a, pairs[:, 0]), _locate(b, pairs[:, 1])
    values, places = [], []
    for p, q in sorted(set(zip(bucket_a.tolist(), bucket_b.tolist(), strict=True))):
        places.append(np.flatnonzero((bucket_a == p) & (bucket_b == q)))
        indices = jnp.asarray(np.stack([i[places[-1]], j[places[-1]]], axis=1))
        if values:
            # Adding 0 makes this call wait for the last. That bounds the memory, and two batched LAPACK calls
            # at once can deadlock JAX 0.10 on a CPU with few cores.
            first, last = (jnp.abs(values[-1][at].astype(jnp.float32)) for at in (0, -1))
            indices += first < -last
        values.append(f(p, q, indices, places[-1]))
    return in_order(values, np.concatenate(places))


def _locate(buckets: Buckets, layers: np.ndarray) -> np.ndarray:
    places = {layer: (b, i) for b, bucket in enumerate(buckets) for i, layer in enumerate(bucket)}
    return np.array([places[layer] for layer in layers], np.int32).T
