"""Ordinary data in a form or under a convention that could give a plausible wrong number."""

import stat
from dataclasses import dataclass

import jax
import numpy as np
import pytest
from data import close, normal, related
from scipy.spatial.distance import cdist, pdist
from sklearn.linear_model import Ridge

import jaxsim
from benchmarks import reference
from jaxsim import JaxsimWarning, gram, io, objectives, stats

KEY = jax.random.key(0)


def test_repeats_in_the_order_of_their_runs_are_noticed():
    ids = np.tile(np.arange(100), 4)
    layer = normal(100, 200)[ids] * (1 + 1e-7 * normal(400, 200, seed=3))
    noise = normal(400, 30, seed=2)
    recording = normal(100, 30, seed=1)[ids] + noise / 2
    for call in (
        lambda **options: jaxsim.heldout_r2(layer, recording, **options),
        lambda **options: stats.interval(recording, layer, **options).value,
        lambda **options: jaxsim.probe_accuracy(layer, ids % 2, **options) - 0.5,
    ):
        with pytest.warns(JaxsimWarning, match="300 of 400 rows are copies"):
            assert call() > 0.2
        assert call(groups=ids) < 0.1
    with pytest.warns(JaxsimWarning, match="rows are copies .* groups="):
        assert jaxsim.debiased_cka(layer, recording) > 0.2
    assert jaxsim.debiased_cka(layer, recording, groups=ids) < 0.1
    jaxsim.heldout_r2(layer, noise)  # Independent rows on one side need no groups, and nor do labels.
    jaxsim.heldout_r2(np.eye(100, dtype=np.float32)[ids], recording)


@pytest.mark.parametrize("rows, width", [(300, 20), (60, 50)])
def test_a_huge_useless_feature_does_not_smother_the_others(rows, width):
    x = normal(rows, width)
    y = x[:, 1:] @ normal(width - 1, 3, seed=1) + normal(rows, 3, seed=2)
    x[:, 0] *= 1e4
    squares = np.linalg.svd(reference.center(x), compute_uv=False) ** 2
    lowest = 0.03 * np.sort(squares)[::-1][width // 2] / squares.sum()
    expected = reference.heldout_r2(x, y, ridge=lowest)
    assert expected > 0.8
    close(jaxsim.heldout_r2(x, y), expected, 1e-3)
    residuals = y - jaxsim.fit_map(x, y, kind="ridge")(x)
    assert residuals.var() < 0.2 * y.var()


def test_a_few_large_folds_are_fitted_one_by_one():
    x, y = related(3000, (6, 3))
    folds = np.random.default_rng(0).choice(5, 3000, p=[0.4, 0.3, 0.1, 0.1, 0.1])
    mask = np.arange(3000) % 7 > 0
    penalty = 0.1 * np.sum(reference.center(x[mask]) ** 2)
    errors = 0
    for fold in range(5):
        fit = Ridge(penalty).fit(np.float64(x[mask & (folds != fold)]), y[mask & (folds != fold)])
        errors += np.sum((y - fit.predict(x))[mask & (folds == fold)] ** 2)
    close(
        jaxsim.heldout_r2(x, y, groups=folds, mask=mask, ridge=0.1), 1 - errors / np.sum(reference.center(y[mask]) ** 2)
    )

    large = jax.ShapeDtypeStruct((100_000, 16), np.float32)
    score = jax.jit(lambda x, y: jaxsim.heldout_r2(x, y, groups=np.arange(100_000) % 5))
    assert score.lower(large, large).compile().memory_analysis().temp_size_in_bytes < 256 << 20


def test_the_label_minus_100_is_no_class():
    rng = np.random.default_rng(0)
    tags = rng.integers(3, size=(20, 12))
    is_piece = rng.random((20, 12)) < 0.3
    x = normal(240, 6).reshape(20, 12, 6) + 3 * is_piece[..., None]
    mask = np.arange(12) < rng.integers(6, 13, (20, 1))
    for function in (jaxsim.probe_accuracy, jaxsim.fisher_ratio):
        found = function(x, np.where(is_piece, -100, tags), mask=mask, reduce="tokens")
        close(found, function(x, tags, mask=mask & ~is_piece, reduce="tokens"))
    angles = 100 * (tags - 2)  # These are -200, -100 and 0.
    close(*(jaxsim.fisher_ratio(x, labels, mask=mask, reduce="tokens") for labels in (angles, tags)))


@pytest.mark.parametrize("measure", [gram.rsa, lambda k, l: gram.rsa(k, l, compare="pearson")], ids=["gram", "own"])
def test_matrices_are_shuffled_in_their_rows_and_columns(measure):
    k, l = (cdist(x, x) for x in related(40, (5, 6)))
    test = stats.permutation_test(k, l, measure=measure, key=KEY, permutations=200)
    close(test.value, measure(k, l))
    assert abs(test.null_mean) < 3 * test.null_std / 200**0.5 and test.p_value < 0.01
    with pytest.raises(ValueError, match="shuffled together"):
        stats.pairwise_permutation_test([k], [l], measure=measure, key=KEY)


def test_a_vector_of_distances_gets_its_remedy():
    with pytest.raises(ValueError, match="squareform"):
        gram.rsa(*map(pdist, related(10, (5, 6))))


def test_feature_maps_with_their_channels_first():
    maps = np.ones((4, 16, 3, 3), np.float32)
    with pytest.warns(JaxsimWarning, match="channels first"):
        jaxsim.pool(maps, reduce="mean")
    assert jaxsim.pool(maps, reduce="mean", feature_axis=3).shape == (4, 3)
    assert jaxsim.pool(maps.swapaxes(1, 3), reduce="mean").shape == (4, 16)


def test_a_float_mask_under_jit_draws_no_warning():
    x, y = related(40, (5, 6))
    found = jax.jit(objectives.cka_loss)(x, y, mask=np.float32(np.arange(40) < 30))
    close(found, 1 - reference.cka(x[:30], y[:30]))


def test_files_that_are_chunks_of_one_layer_are_joined(tmp_path):
    x = normal(25, 3)
    for start, end in ((0, 5), (5, 15), (15, 25)):
        np.save(tmp_path / f"features_{start}-{end}.npy", x[start:end])
    for name in ("blocks_0-2", "blocks_2-4"):
        np.save(tmp_path / f"{name}.npy", x)
    layers = io.load(tmp_path)
    assert list(layers) == ["blocks_0-2", "blocks_2-4", "features"] and np.array_equal(layers["features"], x)


def test_a_saved_result_keeps_its_measure_and_the_file_its_mode(tmp_path):
    @dataclass(frozen=True)
    class Trace(jaxsim.measures.CovarianceMeasure):
        range = (-np.inf, 7)

        def compare(self, cross, x, y):
            return cross.trace()

    def reloaded(result):
        io.save_result(path, result)
        return io.load_result(path)

    path = tmp_path / "result.json"
    path.touch(0o600)
    x, y = related(100, (5, 6))
    assert reloaded(jaxsim.pairwise([x], [y], measure=Trace())).measure.range == (-np.inf, 7)
    interval = reloaded(stats.interval(x, y, level=0.9))
    assert (interval.measure, interval.level, len(interval)) == ("debiased_cka", 0.9, 4)
    difference = reloaded(stats.difference(x, x**2, y, key=KEY, repeats=8))
    assert (difference.measure, difference.level) == ("cka", 0.95)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_what_cannot_fit_is_refused_before_it_is_made():
    wide = np.broadcast_to(normal(50, 1), (50, 200_000))
    with pytest.raises(ValueError, match="fit_map of 200,000 and 200,000 features needs about 149"):
        jaxsim.fit_map(wide, wide, kind="ridge")
    with pytest.raises(ValueError, match="A probe for 40,000 classes of 400,000 samples"):
        jaxsim.probe_accuracy(np.broadcast_to(np.float32(1), (400_000, 4)), np.arange(400_000) % 40_000)


def test_some_pairs_of_a_stack_whose_layers_are_sharded():
    stack = np.stack(related(40, (5,) * 4))
    mesh = jax.make_mesh((4,), ("layers",), (jax.sharding.AxisType.Explicit,))
    sharded = jax.device_put(stack, jax.NamedSharding(mesh, jax.P("layers")))

    def loss(stack):
        return objectives.alignment_loss(stack, stack, pairs=[(0, 1), (0, 3)], layer_axis=0)

    expected = 1 - (reference.cka(stack[0], stack[1]) + reference.cka(stack[0], stack[3])) / 2
    with jax.set_mesh(mesh):
        close(jax.jit(loss)(sharded), expected)
    close(loss(sharded), expected)
