"""Debiased CKA with groups, which leaves out the pairs of rows within a group."""

import jax
import numpy as np
import pytest
from data import close, hard_layers, ignore_huge_rows, normal, related, relative, shapes, slow
from lowering import check_lowering

import jaxsim
from benchmarks import reference
from jaxsim import JaxsimWarning, stats
from jaxsim._engine import Shuffles
from jaxsim._inputs.groups import Groups

ROWS = 300  # These fill two blocks and a part of a third.
UNEQUAL = np.random.default_rng(0).integers(40, size=ROWS)


def with_topics(groups, widths, strength=1.0):
    """Related layers, in each of which the rows of a group also share a vector of that layer's own."""
    layers = related(len(groups), widths)
    return [x + strength * normal(groups.max() + 1, x.shape[1], seed=i)[groups] for i, x in enumerate(layers)]


def expected(a, b, groups):
    return np.array([[reference.debiased_cka(x, y, groups) for y in b] for x in a])


def test_all_pairs_leave_out_what_the_interval_leaves_out():
    *a, y = with_topics(UNEQUAL, (5, 9, 6))
    result = jaxsim.pairwise(a, [y], measure="debiased_cka", groups=[f"text {i}" for i in UNEQUAL])
    close(result, expected(a, [y], UNEQUAL))
    assert result.measure == "debiased_cka" and result.measure_options == {}
    close(stats.interval(a[0], y, groups=UNEQUAL).value, result[0, 0])


@pytest.mark.slow
def test_one_set_partners_and_neighbours():
    layers = with_topics(UNEQUAL, (6, 6, 6))
    right = expected(layers, layers, UNEQUAL)
    options = dict(measure=jaxsim.debiased_cka, groups=UNEQUAL)
    close(jaxsim.pairwise(layers, **options), right)
    close(jaxsim.paired(layers[:2], layers[:0:-1], **options), [right[0, 2], 1])
    close(jaxsim.adjacent(layers, **options), np.diag(right, 1))


@pytest.mark.parametrize(
    "sizes",
    [(150, 50, 50, 50), slow((280, 10, 5, 5)), slow((149, 149, 1, 1)), slow((2, *[1] * 298))],
    ids=["half of the rows", "nearly all", "two halves", "one pair"],
)
def test_groups_of_any_size(sizes):
    groups = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    x, y = with_topics(groups, (5, 6))
    close(jaxsim.debiased_cka(x, y, groups=groups), reference.debiased_cka(x, y, groups), 2e-6)


@ignore_huge_rows
@pytest.mark.parametrize("case", ["strong topics", slow("a huge row"), slow("a huge group")])
def test_where_most_of_a_gram_matrix_lies_within_groups(case):
    x, y = with_topics(UNEQUAL, (400, 300), strength=30 if case == "strong topics" else 1)
    x[7] *= 3000 if case == "a huge row" else 1
    x[UNEQUAL == 3] *= 1000 if case == "a huge group" else 1
    close(jaxsim.debiased_cka(x, y, groups=UNEQUAL), reference.debiased_cka(x, y, UNEQUAL), 2e-6)


@pytest.mark.slow
def test_few_valued_layers_with_many_rows():
    layers = list(hard_layers(3000).values())
    groups = np.arange(3000) // 7
    kernels = [reference.center_between_groups(reference.gram(x), groups) for x in layers]
    right = [[reference.cosine(k, l) for l in kernels] for k in kernels]
    close(jaxsim.pairwise(layers, measure="debiased_cka", groups=groups), right, 2e-6)


def test_repeats_of_unrelated_stimuli_score_nothing():
    stimuli = np.tile(np.arange(100), 4)
    x = normal(100, 40)[stimuli]
    y = normal(100, 30, seed=1)[stimuli]
    with pytest.warns(JaxsimWarning, match="Pass each row's stimulus as groups="):
        inflated = jaxsim.debiased_cka(x, y)
    assert inflated > 0.15 and abs(jaxsim.debiased_cka(x, y, groups=stimuli)) < 0.03
    assert jaxsim.debiased_cka(x, y, groups=np.arange(400)) == inflated


@pytest.mark.slow
def test_a_traced_mask_and_a_gradient():
    sequences = np.arange(ROWS) // 10
    x, y = with_topics(sequences, (5, 6))
    kept = normal(ROWS) > -0.5
    x[~kept] = np.nan

    @jax.jit
    @jax.value_and_grad
    def score(x, mask):
        tokens = x.reshape(30, 10, 5), y.reshape(30, 10, 6)
        return jaxsim.debiased_cka(*tokens, groups=np.arange(30), mask=mask.reshape(30, 10), reduce="tokens")

    value, gradient = score(x, kept)
    k, l = (reference.center_between_groups(reference.gram(z[kept]), sequences[kept]) for z in (x, y))
    slopes = (l / np.linalg.norm(l) - reference.cosine(k, l) * k / np.linalg.norm(k)) / np.linalg.norm(k)
    close(value, reference.cosine(k, l))
    assert relative(gradient[kept], 2 * slopes @ reference.center(x[kept])) < 5e-6 and not gradient[~kept].any()
    assert np.isnan(score(x, kept & (sequences < 3))[0])


@pytest.mark.slow
@pytest.mark.parametrize("widths, strength", [((5, 6), 1), ((400, 300), 30)], ids=["subtracted", "entry by entry"])
def test_a_permutation_test_shuffles_the_same_score(widths, strength):
    x, y = with_topics(UNEQUAL, widths, strength)
    key = jax.random.key(0)
    shuffles = Shuffles(jax.random.split(key, 19), ROWS, Groups(np.int32(UNEQUAL), 40))
    orders = np.asarray(jax.jit(jax.vmap(shuffles.order, (0, None)))(np.arange(20), np.ones(ROWS, bool)))
    value, *null = (reference.debiased_cka(x, y[order], UNEQUAL) for order in orders)
    test = stats.permutation_test(x, y, key=key, groups=UNEQUAL, permutations=19, measure="debiased_cka")
    close(test[:3], [value, np.mean(null), np.std(null)], 2e-6)


@pytest.mark.slow
def test_on_a_mesh_and_under_a_limit():
    a = with_topics(UNEQUAL, (40, 40, 24))
    right = expected(a[:2], a[2:], UNEQUAL)
    mesh = jax.make_mesh((4,), ("data",))
    sharded = jax.device_put(a, jax.NamedSharding(mesh, jax.P("data")))
    close(jaxsim.pairwise(sharded[:2], sharded[2:], measure="debiased_cka", groups=UNEQUAL), right)

    def limited(a, b):
        return jaxsim.pairwise(a, b, measure="debiased_cka", groups=np.arange(40_000) // 9, memory_limit=2**25).values

    large = shapes(40_000, (256, 256))
    assert jax.jit(limited).lower(large, large).compile().memory_analysis().temp_size_in_bytes < 2**25


@pytest.mark.slow
def test_no_product_is_left_at_a_low_precision(plan):
    plan("gpu")
    check_lowering(lambda x, y: jaxsim.debiased_cka(x, y, groups=np.arange(80) // 8), "gpu")


def test_what_is_refused():
    x, y = related(12, (3, 4))
    with pytest.raises(ValueError, match="at least 4 groups, but the counted rows are in 3"):
        jaxsim.debiased_cka(x, y, groups=np.arange(12) // 4)
    with pytest.raises(TypeError, match="nbs counts all pairs of rows.*measure='debiased_cka'"):
        jaxsim.pairwise([x], [y], measure="nbs", groups=np.arange(12))
    with pytest.raises(TypeError, match="debiased_cka has no option 'groups'"):
        jaxsim.objectives.alignment_loss([x], [y], measure="debiased_cka", groups=np.arange(12) // 2)
