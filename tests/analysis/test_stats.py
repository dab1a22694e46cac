import jax
import numpy as np
import pytest
from data import close, ignore_huge_rows, normal, related

from benchmarks import calibration, reference
from benchmarks.activations import synthetic
from jaxsim import JaxsimWarning, cka, stats
from jaxsim._engine.shuffles import shuffled

KEY = jax.random.key(0)
X, Y = related(30, (5, 40))
TOKENS = [z.reshape(20, 4, -1) for z in related(80, (5, 6))]
MASK = np.arange(4) < (np.arange(20) % 5)[:, None]


def orders(keep, count):
    return np.asarray(jax.vmap(shuffled, (0, None))(jax.random.split(KEY, count), keep))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:With permutations=3")
def test_many_rows_under_a_tight_limit_with_a_mask():
    (x, y), mask = related(3000, (8, 8)), np.arange(3000) % 3 > 0
    null = [reference.debiased_cka(x[mask], y[mask][order]) for order in orders(np.ones((2000, 1), bool), 3)]
    options = dict(key=KEY, measure="debiased_cka", permutations=3, memory_limit=300_000)
    close(
        stats.permutation_test(x, np.where(mask[:, None], y, np.nan), mask=mask, **options).null_mean,
        np.mean(null),
        1e-6,
    )


@pytest.mark.slow
def test_sequences_move_whole_and_keep_their_mask():
    found = orders(MASK, 5).reshape(5, 20, 4)
    assert np.all(found % 4 == np.arange(4)) and np.all(MASK.ravel()[found] == MASK)
    assert len(np.unique(found, axis=0)) == 5
    assert stats.permutation_test(*TOKENS, key=KEY, mask=MASK, reduce="tokens").p_value < 0.01
    with pytest.warns(JaxsimWarning, match="little power"):
        assert (
            stats.permutation_test(*TOKENS, key=KEY, mask=MASK * (np.arange(20) < 5)[:, None], reduce="tokens").p_value
            == 1
        )


@pytest.mark.slow
def test_pairwise_shares_its_permutations():
    test = stats.pairwise_permutation_test({"x": X, "dead": X * 0}, [Y, normal(30, 3, seed=5)], key=KEY)
    single = stats.permutation_test(X, Y, key=KEY)
    close([getattr(test, field)[0, 0] for field in single._fields], np.array(single))
    assert np.all(test.adjusted_p_value[0] >= test.p_value[0]) and np.isnan(test.adjusted_p_value[1]).all()
    assert test.adjusted_p_value[0, 0] < 0.01 < test.adjusted_p_value[0, 1] and test.rows == ("x", "dead")


@pytest.mark.slow
@pytest.mark.parametrize("design", ["rows", "tokens", "padded tokens", "family-wise"])
def test_false_positives(design):
    assert abs(calibration.false_positives(design, 400) - 0.05) < 3 * np.sqrt(0.05 * 0.95 / 400)


@pytest.mark.slow
@pytest.mark.parametrize("similarity", [0, 0.5, 0.9])
@pytest.mark.parametrize("design", ["rows", "tokens"])
def test_coverage(similarity, design):
    assert 0.92 <= calibration.coverage(similarity, 1000, design=design) <= 0.98


def changes(f, x, y, units):
    return np.array([f(x, y) - f(x[units != unit], y[units != unit]) for unit in np.unique(units)])


@pytest.mark.parametrize("pair", [(X, Y), (X, Y[:, :6]), synthetic(100, [50, 50])])
def test_influence_is_leave_one_out(pair):
    close(stats.influence(*pair), changes(reference.cka, *pair, np.arange(len(pair[0]))))


@pytest.mark.slow
def test_sequences_are_left_out_whole():
    x, y, units = TOKENS[0][MASK], TOKENS[1][MASK], np.nonzero(MASK)[0]
    found = stats.influence(*TOKENS, mask=MASK, reduce="tokens")
    close(found[MASK.any(axis=1)], changes(reference.cka, x, y, units))
    assert np.isnan(found[::5]).all()


def test_an_interval_for_tokens_leaves_out_the_pairs_within_a_sequence():
    units = np.nonzero(MASK)[0]
    i, j = np.nonzero(units[:, None] != units[None])
    sums = np.eye(len(units))[i] + np.eye(len(units))[j]
    k, l = (reference.gram(z[MASK])[i, j] for z in TOKENS)
    k, l = (z - sums @ np.linalg.lstsq(sums, z)[0] for z in (k, l))
    close(stats.interval(*TOKENS, mask=MASK, reduce="tokens").value, reference.cosine(k, l))


@pytest.mark.slow
@ignore_huge_rows
def test_an_interval_warns_of_dominant_samples():
    x, y = synthetic(300, [20, 20])
    with pytest.warns(JaxsimWarning, match="A few samples dominate x and y"):
        close(stats.interval(x, y).value, reference.debiased_cka(x, y))
    stats.interval(x, y, mask=np.arange(300) % 128 > 0)


def standard_error(x, y, units):
    k, l = (z / np.linalg.norm(z) for z in (reference.u_center(reference.gram(z)) for z in (x, y)))
    member, count = np.unique(units)[:, None] == units, len(np.unique(units))
    h = member @ (k * l - np.sum(k * l) / 2 * (k * k + l * l)) @ member.T
    pairs = 2 * (np.sum(h**2) - np.sum(np.diag(h) ** 2)) * (count - 3) / (count - 1)
    return np.sqrt(max((count - 1) * changes(reference.debiased_cka, x, y, units).var() - pairs, pairs))


@pytest.mark.slow
def test_interval_is_the_corrected_jackknife():
    for y in (Y, normal(30, 40, seed=3)):
        value, error = reference.debiased_cka(X, y), standard_error(X, y, np.arange(30))
        close(stats.interval(X, y, level=0.9), [value, value - 1.644854 * error, value + 1.644854 * error, error])


@pytest.mark.slow
@pytest.mark.parametrize("f", [stats.interval, stats.influence])
def test_no_square_array_at_large_n(f):
    x = jax.ShapeDtypeStruct((100_000, 32), np.float32)
    assert jax.jit(f).lower(x, x).compile().memory_analysis().temp_size_in_bytes < 200 << 20


def test_errors():
    with pytest.raises(ValueError, match="permutations must be a positive integer"):
        stats.permutation_test(X, Y, key=KEY, permutations=0)
    with pytest.raises(TypeError, match="jax.random.key"):
        stats.permutation_test(X, Y, key=0)
    with pytest.raises(ValueError, match="level"):
        stats.interval(X, Y, level=95)


def own_cka(x, y, mask=None):
    return cka(x, y, mask=mask)


@pytest.mark.filterwarnings("ignore:.* 2 sequences are too few")
def test_a_standard_error_is_that_of_halves_of_whole_counted_sequences():
    """With two sequences that count there is only one way to deal them."""
    x, y = (z.reshape(5, 12, -1) for z in related(60, (5, 7)))
    mask = np.arange(12) < np.array([0, 9, 0, 0, 12])[:, None]
    halves = [reference.cka(x[i][mask[i]], y[i][mask[i]]) for i in (1, 4)]
    for measure in ("cka", own_cka):
        options = dict(key=jax.random.key(0), measure=measure, repeats=3, mask=mask, reduce="tokens")
        error = stats.pairwise_standard_error({"x": np.where(mask[..., None], x, np.nan)}, {"y": y}, **options)
        close(error, [[abs(halves[0] - halves[1]) / 2]])
    assert (error.rows, error.columns, error.measure) == (("x",), ("y",), "own_cka")


@pytest.mark.slow
@pytest.mark.parametrize("measure", ["cka", "mutual_knn"])
def test_a_standard_error_is_near_the_spread_over_fresh_draws(measure):
    assert 1 / 1.5 < calibration.error_over_spread(measure, 0.5, 200) < 1.5


def test_too_few_permutations_warn():
    with pytest.warns(JaxsimWarning, match="no p-value can be below 0.091"):
        jax.eval_shape(lambda: stats.permutation_test(X, Y, key=KEY, permutations=10))


def test_a_half_that_would_saturate_warns():
    with pytest.warns(JaxsimWarning, match="too wide for 20 samples.*scores halves"):
        jax.eval_shape(
            lambda: stats.pairwise_standard_error(related(40, (25, 3)), key=jax.random.key(0), measure="cca")
        )


def test_a_users_function_in_a_permutation_test():
    (x, y), options = related(30, (5, 7)), dict(key=jax.random.key(0), permutations=19, mask=np.arange(30) > 3)
    close(stats.permutation_test(x, y, measure=own_cka, **options), stats.permutation_test(x, y, **options), 2e-6)
    for untraceable in (reference.cka, lambda x, y: x.sum() if x.sum() > 0 else y.sum(), lambda x, y: x[x > 0].sum()):
        with pytest.raises(TypeError, match="JAX cannot trace the measure .* jax.numpy"):
            stats.permutation_test(x, y, key=jax.random.key(0), measure=untraceable)
