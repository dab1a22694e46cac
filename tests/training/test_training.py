"""What a training batch brings: weights, examples, scores to log, and the slips that would train on something else."""

import re
from collections import OrderedDict
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from data import close, normal, related, relative, rotation, shapes, slow
from differences import check_first_derivatives, check_second_derivatives

import jaxsim
from benchmarks import by_hand, reference
from benchmarks.activations import synthetic
from jaxsim import JaxsimWarning, objectives, streaming

pytestmark = pytest.mark.filterwarnings("ignore:.* too wide for")


def expected_loss(name, x, y):
    score = getattr(reference, name)(x, y)
    if name == "procrustes_distance":
        return score**2 / len(x)
    return score if name in ("gram_mse", "gulp") else 1 - score


def loss_of(name, **fixed):
    return lambda x, y, **options: objectives.alignment_loss([x], [y], measure=name, **fixed, **options)


@pytest.mark.parametrize(
    "name, n, d",
    [
        ("cka", 60, 6),
        ("procrustes_distance", 12, 20),
        ("gram_mse", 60, 6),
        ("row_cosine", 60, 6),
        slow("gram_mse", 2100, 6),
        *(slow(name, 12, 20) for name in ("cka", "nbs", "ridge_cca")),
        *(slow(name, 60, 6) for name in ("nbs", "procrustes_distance", "linear_r2")),
    ],
)
def test_whole_weights_are_repeated_rows(name, n, d):
    x, y = related(n, (d, d))
    x += 10 * (name not in ("gram_mse", "row_cosine"))
    weights = np.float32(np.arange(n) % 4)
    repeated = np.repeat(np.arange(n), weights.astype(int))
    f = jax.jit(jax.value_and_grad(lambda x, weights: loss_of(name)(x, y, sample_weight=weights)))
    value, gradient = f(np.where(weights[:, None] > 0, x, np.nan), weights)
    close(value, expected_loss(name, x[repeated], y[repeated]), 1e-6, 1e-5)
    # Several directions, since the slope along one alone may be near 0 by chance.
    steps = 1e-5 * normal(8 if n < 100 else 2, n, d, seed=3).astype(float)
    up, down = ([expected_loss(name, z[repeated], y[repeated]) for z in x[None] + sign * steps] for sign in (1, -1))
    assert relative(np.tensordot(steps, gradient, 2), np.subtract(up, down) / 2) < 2e-4
    assert not gradient[weights == 0].any()
    for scale in (1e-30, 1e37):
        close(f(x, scale * weights)[0], value, 1e-6, 1e-5)
    assert np.isnan(f(x, weights - 1)[0])
    assert f(x, 0 * weights)[0] == (name not in ("gram_mse", "procrustes_distance"))


def test_weights_for_samples_or_positions_beside_a_mask():
    x, y = (z.reshape(6, 10, -1) for z in related(60, (3, 4)))
    mask = np.arange(10) < np.arange(4, 10)[:, None]
    for weights in (np.arange(6), np.arange(60).reshape(6, 10) % 3):
        repeated = np.repeat(np.arange(60), (weights.reshape(6, -1) * mask).ravel())
        found = objectives.cka_loss(x, y, mask=mask, sample_weight=weights, reduce="tokens")
        close(found, expected_loss("cka", x.reshape(60, 3)[repeated], y.reshape(60, 4)[repeated]))
    pooled = [np.repeat(z.mean(axis=1), np.arange(6), axis=0) for z in (x, y)]
    close(objectives.cka_loss(x, y, sample_weight=np.arange(6), reduce="mean"), expected_loss("cka", *pooled))


@pytest.mark.slow
@pytest.mark.parametrize("n", [6, 30])
def test_the_weights_have_a_gradient_too(n, x64):
    (y,) = related(n, [8], seed=5, dtype=float)
    check_first_derivatives(lambda x, w: objectives.cka_loss(x, y, sample_weight=jnp.exp(w[:, 0] / 4)), n, (4, 1))


@pytest.mark.parametrize(
    "options, message",
    [
        (dict(measure="debiased_cka", sample_weight=np.ones(6)), "debiased_cka cannot weigh its rows"),
        (dict(measure="cka_chance", sample_weight=np.ones(6)), "cka_chance cannot weigh its rows"),
        (dict(measure="rbf_cka", sample_weight=np.ones((6, 5)), per_example=True), "rbf_cka cannot weigh its rows"),
        (dict(sample_weight=np.ones(5)), r"It must be \(6,\), one entry a sample, or \(6, 5\)"),
        (dict(sample_weight=np.ones((6, 5)), reduce="mean"), "unless reduce='tokens'"),
        (dict(sample_weight=-np.ones(6)), "not negative, but holds -1"),
        (dict(per_example=True, reduce="mean"), "reduce='mean' removes them"),
        (dict(measure="row_cosine"), "layer '0' of students has 3 features and layer '0' of teachers has 4"),
        (dict(pairs="all"), "or 'matched'"),
    ],
)
def test_errors(options, message):
    with pytest.raises(ValueError, match=message):
        objectives.alignment_loss([normal(6, 5, 3)], [normal(6, 5, 4)], **{"reduce": "tokens"} | options)


def test_per_example_needs_positions():
    with pytest.raises(ValueError, match=r"but teacher has shape \(6, 4\)"):
        objectives.cka_loss(normal(6, 5, 3), normal(6, 4), per_example=True)


@pytest.mark.parametrize(
    "name, d, options",
    [
        ("cka", 3, {}),
        ("gram_mse", 20, {}),
        slow("cka", 20, {}),
        slow("cka", 3, dict(memory_limit=2**20)),
        *(slow(name, d, {}) for name, d in [("nbs", 3), ("nbs", 20), ("debiased_cka", 20), ("rbf_cka", 3)]),
    ],
)
def test_per_example(name, d, options):
    """The first example is all padding, and the second has too few rows for any measure but `gram_mse`."""
    x, y = (z.reshape(5, 12, -1) for z in related(60, (d, d + 1)))
    lengths, weights = np.array([0, 1, 12, 7, 9]), np.float32([1, 2, 3, 0, 5])
    mask = np.arange(12) < lengths[:, None]
    x[~mask] = np.nan
    scored = range(1 if name == "gram_mse" else 2, 5)
    losses = [expected_loss(name, x[i, : lengths[i]], y[i, : lengths[i]]) for i in scored]
    loss = loss_of(name, per_example=True, **options)
    f = jax.jit(jax.value_and_grad(lambda x, mask, weights: loss(x, y, mask=mask, sample_weight=weights)))
    value, gradient = f(x, mask, weights)
    close(value, np.average(losses, weights=weights[scored]))
    assert np.isfinite(gradient).all() and gradient[2].all() and not gradient[0].any() and not gradient[3].any()
    value, gradient = f(x, mask & False, weights)
    assert value == (name != "gram_mse") and not gradient.any()


def test_per_example_with_weighted_pixels_and_channels_first():
    x, y = (z.reshape(3, 4, 5, -1) for z in related(60, (3, 4)))
    weights = np.arange(60).reshape(3, 4, 5) % 3
    rows = ([np.repeat(z[i].reshape(20, -1), weights[i].ravel(), axis=0) for z in (x, y)] for i in range(3))
    expected = [expected_loss("cka", *pair) for pair in rows]
    x, y = (np.moveaxis(z, -1, 1) for z in (x, y))
    close(objectives.cka_loss(x, y, per_example=True, sample_weight=weights, feature_axis=1), np.mean(expected))


def test_scores_to_log_and_matched_pairs():
    x, y, z = related(30, (4, 4, 4))
    students, teachers = OrderedDict(late=x, early=0 * y), OrderedDict(early=y, late=z)

    def loss(students):
        return objectives.alignment_loss(students, teachers, pairs="matched", weights=[3, 1], return_scores=True)

    (value, scores), _ = jax.jit(jax.value_and_grad(loss, has_aux=True))(students)
    assert scores.names == ("late", "early") and scores.measure == "cka"
    close(scores, [reference.cka(x, z), 0])
    close(value, 1 - 0.75 * reference.cka(x, z))
    value, scores = objectives.redundancy_loss([x, y, z], return_scores=True)
    close(scores["0 vs 2"], reference.cka(x, z))
    close(value, np.mean(np.asarray(scores)))


def test_pairs_of_several_widths_in_a_stack_and_in_a_list():
    x, y, z, narrow = related(40, (6, 6, 6, 3))
    pairs = [(0, 1), (1, 0), (1, 1), (0, 0)]
    _, scores = objectives.alignment_loss(
        np.stack([x, y], axis=1), [z, narrow], pairs=pairs, layer_axis=1, measure="nbs", return_scores=True
    )
    close(scores, [reference.nbs((x, y)[i], (z, narrow)[j]) for i, j in pairs])
    assert scores.names == ("0 vs 1", "1 vs 0", "1 vs 1", "0 vs 0")


@pytest.mark.parametrize("n, d", [pytest.param(40, 16, marks=pytest.mark.optimised), slow(3000, 16)])
def test_the_gram_loss_keeps_its_digits_near_zero(n, d):
    x = normal(n, d) + 2
    y = x + 1e-3 * normal(n, d, seed=1)
    assert reference.gram_mse(x, y) < 1e-8
    close(objectives.gram_loss(x, y), reference.gram_mse(x, y), 0, 2e-4)


def test_the_reference_values_of_the_cosine_measures():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 8)) * 0.7 ** np.arange(8)
    y = np.tanh(x @ rng.normal(size=(8, 6))) + 0.1 * rng.normal(size=(60, 6))
    close([jaxsim.gram_mse(x, y), jaxsim.row_cosine(x[:, :6], y)], [0.09154133, 0.21177481])
    close(jaxsim.paired([x, y], [x**2, -y], measure="row_cosine"), [reference.row_cosine(x, x**2), -1])


@pytest.mark.parametrize("name, n", [("cka", 200), slow("nbs", 200), slow("debiased_cka", 200), ("debiased_cka", 40)])
def test_offsets_scales_and_degenerate_layers(name, n):
    x, y = related(n, (8, 8))
    f = jax.jit(jax.value_and_grad(loss_of(name)))
    for pair in ((x + 1e5, y - 30), (x * 1e-25, y * 1e25), (np.float32(x > 0), y), (x[:, :1] @ y[:1], y)):
        close(f(*pair)[0], expected_loss(name, *pair), 1e-6)
    value, gradient = f(np.broadcast_to(x[0] + 0.1, x.shape), y)
    assert value == 1 and not gradient.any()
    for bad in (np.nan, np.inf, -np.inf):
        assert np.isnan(f(np.where(np.eye(n, 8, 7), np.float32(bad), x), y)[0])


@pytest.mark.parametrize("n", [slow(8), 100, slow(600)])
def test_the_debiased_loss_where_single_rows_dominate(n):
    x, y = related(n, (12, 12))
    f = jax.jit(jax.value_and_grad(partial(objectives.cka_loss, debiased=True)))
    x[0, 0], x[3, 1], y[0, 2] = 1e6, 2e3, 1e4
    value, gradient = f(x, y)
    close(value, 1 - reference.debiased_cka(x, y), 2e-6)
    assert relative(gradient, -reference.debiased_cka_gradient(x, y)) < 1e-4
    assert f(np.float32(np.arange(n)[:, None] == 2) * y[:1] + 0.3, y)[0] == 1  # equal rows but for one


def test_the_debiased_loss_of_one_hot_rows_is_undefined():
    (y,) = related(30, [30])
    for x in (np.eye(30), rotation(30)):
        assert objectives.cka_loss(np.float32(x), y, debiased=True) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cka", "nbs", "ridge_cca", "cca"])
def test_a_steep_spectrum_in_dense_directions(name):
    """Moments alone would lose these layers' small directions."""
    x, y = (np.float32(z @ rotation(128)) for z in synthetic(2000, [128, 128]))
    value, gradient = jax.jit(jax.value_and_grad(loss_of(name, drop_outliers=False)))(x, y)
    close(value, expected_loss(name, x, y), 2e-6)
    if name == "cka":
        assert relative(gradient, -reference.cka_gradient(x, y)) < 1e-4
    if name == "nbs":
        # The plain XᵀY has lost them, which is the limit that docs/accuracy.md states. The score itself has not.
        exact = reference.nbs_gradient(x, y)
        assert relative(gradient, -exact) < min(3e-2, relative(jax.grad(by_hand.nbs_loss)(x, y), -exact))
        assert relative(jax.jit(jax.grad(jaxsim.nbs))(x, y), exact) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss, n",
    [
        (objectives.cka_loss, 30),
        (objectives.nbs_loss, 30),
        (loss_of("debiased_cka"), 140),
        (objectives.gram_loss, 2050),
    ],
)
def test_second_derivatives_of_tall_losses(loss, n, x64):
    check_second_derivatives(loss, n, (3, 3))


def test_a_covariance_loss_refuses_nothing_without_a_limit(plan):
    """The planner refuses the same job as a score."""
    plan("gpu")
    layers = shapes(100_000, [100_000, 100_000])
    assert jax.eval_shape(jax.grad(loss_of("nbs")), *layers).shape == layers[0].shape
    for refused in (jaxsim.nbs, loss_of("nbs", memory_limit=2**30)):
        with pytest.raises(ValueError, match="memory_limit allows"):
            jax.eval_shape(jax.grad(refused), *layers)


@pytest.mark.parametrize("f", [objectives.cka_loss, jaxsim.cka])
def test_a_constant_teacher_is_not_folded(f):
    """At real sizes, XLA's constant folding would take minutes over the teacher's own product."""
    x, y = related(64, (3, 7))
    program = jax.jit(lambda x: f(x, y)).lower(x).compile().as_text()
    assert re.search(r"f32\[(1,)?7,7\]\S* dot\(", program)


def test_weights_given_as_a_mask_draw_a_warning():
    x, y = related(20, (3, 3))
    with pytest.warns(JaxsimWarning, match="several values above 0.*sample_weight"):
        objectives.cka_loss(x, y, mask=np.linspace(0, 1, 20))
    objectives.cka_loss(x, y, mask=np.float32(np.arange(20) > 3))
    jax.eval_shape(lambda mask: objectives.cka_loss(x, y, mask=mask), np.ones(20, int))


def test_tokens_that_are_flattened_or_do_not_match():
    x, y = normal(8, 64, 4), normal(8, 101, 4)
    for loss in (objectives.cka_loss, objectives.gram_loss, loss_of("row_cosine")):
        with pytest.raises(ValueError, match="reduce='tokens'.*per_example.*'mean'.* 8 samples of 256 features"):
            loss(x, x)
    close(objectives.cka_loss(x, y, reduce="flatten"), expected_loss("cka", x, y))
    with pytest.raises(ValueError, match="drop any class token and resample one grid"):
        objectives.cka_loss(x, y, reduce="tokens")
    jax.eval_shape(objectives.cka_loss, x.reshape(8, -1), y.reshape(8, -1))
    jax.eval_shape(objectives.cka_loss, x[:, :2], y[:, :2])  # There are as many samples as features.


@pytest.mark.parametrize("name", ["cka", "gram_mse", slow("debiased_cka"), slow("procrustes_distance")])
def test_a_pair_of_weight_zero_may_hold_anything(name):
    x, y = related(150, (3, 3))

    def loss(students, weights):
        return objectives.alignment_loss(students, [y, y], measure=name, weights=weights)

    value, gradients = jax.jit(jax.value_and_grad(loss))([x, x + np.inf], np.float32([2, 0]))
    close(value, expected_loss(name, x, y))
    assert np.isfinite(gradients[0]).all() and not gradients[1].any()


def test_a_constant_student_gets_the_worst_gulp_without_a_ridge():
    x, y = normal(2, 200, 4)
    loss = jax.jit(loss_of("gulp", ridge=0))
    close(loss(np.ones_like(x), y), 8**0.5)
    assert loss(x, y) < 8**0.5


def test_a_stream_of_single_rows_has_the_gradient_of_one_batch():
    x, y = related(12, (3, 4))
    x[0] = 0

    def streamed(x):
        def step(state, rows):
            return streaming.update(state, [rows[0][None]], [rows[1][None]]), None

        return streaming.compute(jax.lax.scan(step, streaming.init([x], [y]), (x, y))[0])[0, 0]

    assert relative(jax.jit(jax.grad(streamed))(x), reference.cka_gradient(x, y)) < 2e-6
