"""`Moments` of the parts of some rows, merged, against those of all the rows in float64."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from data import close, related, relative

from jaxsim._inputs.layers import layer_sets
from jaxsim._moments.batch import Batch, batch_moments
from jaxsim._moments.merging import joint_totals, merge, normalised, term
from jaxsim._moments.moments import Contents, Strip
from jaxsim._streaming.inputs import batch_inputs

# One layer is tiny and one is huge. The first meets both others in a single strip.
LAYERS = [
    np.float32(x * size + offset)
    for x, size, offset in zip(related(60, (3, 4, 5)), (1e-20, 1, 1e20), (0, 1000, 0), strict=True)
]
WEIGHTS = np.repeat([1e-3, 5.0, 1.0], 20) * (1 + np.arange(60) % 3)
CONTENTS = Contents(((3,), (4, 5)), (Strip(0, range(2)),), has_covariance=(True, False, True))
PARTS = np.s_[:1], np.s_[1:1], np.s_[1:25], np.s_[25:]


def moments_of(rows):
    x, *partners = (layer[rows] for layer in LAYERS)
    sets = layer_sets(None, allow_empty=True, a=[x], b=partners)
    batch = Batch.of(batch_inputs(sets, None, WEIGHTS[rows], "flatten", -1))
    return batch_moments(batch, CONTENTS, None, np.dtype("float32"), None)


def check(moments):
    totals, products = normalised(moments).totals, normalised(moments).products
    shares = WEIGHTS / WEIGHTS.sum()
    units = []
    for x, frame in zip(LAYERS, totals.frames, strict=True):
        centred = (x - (shares @ x)[None]) * np.sqrt(shares)[:, None]
        spread = np.linalg.norm(centred)
        close(np.float64(frame.mean).sum(axis=0), shares @ x, 2e-7 * spread, 0)
        close(frame.scale, spread, 0)
        units.append(centred / spread)
    close([totals.rows, totals.weight, *products.traces], [60, WEIGHTS.sum(), 1, 1, 1])
    assert relative(products.crosses[0], units[0].T @ np.hstack(units[1:])) < 1e-6
    assert relative(products.covariances[2], units[2].T @ units[2]) < 1e-6 and products.covariances[1] is None


@pytest.mark.parametrize("keeps_errors", [False, True])
def test_a_fold_of_merges_as_in_a_stream(keeps_errors):
    total, *others = map(moments_of, PARTS)
    if keeps_errors:
        total = replace(total, errors=jax.tree.map(jnp.zeros_like, total.products))
    for part in others:
        total = jax.jit(merge)(total, part)
    check(total)
    assert (total.errors is not None) == keeps_errors


def test_the_sum_of_the_terms_as_in_a_group():
    @jax.jit
    def pooled(parts):
        totals = joint_totals(jax.tree.map(lambda *x: jnp.stack(x), *(part.totals for part in parts)))
        products = jax.tree.map(lambda *terms: sum(terms), *(term(part, totals) for part in parts))
        return replace(parts[0], totals=totals, products=products)

    check(pooled([moments_of(rows) for rows in PARTS]))
