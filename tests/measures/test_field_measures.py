"""What is particular to CCA, RSA and the neighbour measures. tests/contract holds what all measures share."""

import itertools
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from data import close, normal, related, relative, rotation, shapes, slow
from differences import check_first_derivatives
from scipy.spatial.distance import pdist
from scipy.stats import spearmanr

import jaxsim
from benchmarks import reference
from jaxsim import JaxsimWarning
from jaxsim._linalg.ranks import centred_ranks

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 8)) * 0.7 ** np.arange(8)
Y = np.tanh(X @ rng.normal(size=(8, 6))) + 0.1 * rng.normal(size=(60, 6))

# As sim_metric, scikit-learn with Google's CCA, netrep, GULP, ReSi, rsatoolbox, platonic-rep and dcor give them.
KNOWN = [
    ("cca", {}, 0.79761000),
    ("cca", {"power": 2}, 0.68263811),
    ("svcca", {}, 0.82610792),
    ("pwcca", {}, 0.82102859, 0.89352258),
    ("ridge_cca", {}, 0.70179211),
    ("ridge_cca", {"ridge": 0}, np.cos(0.80826985)),
    ("gulp", {}, 1.63535829),
    ("linear_r2", {}, 0.91099523, 0.78079514),
    ("rsa", {}, 0.82205360),
    ("rsa", {"compare": "pearson"}, 0.82306727),
    ("rsa", {"distance": "sqeuclidean", "compare": "cosine"}, 0.91405706),
    ("mutual_knn", {}, 0.62),
    ("jaccard_knn", {}, 0.47382874),
    ("cknna", {}, 0.66029221, 0.65595580),
    ("distance_correlation", {}, 0.91352792),
]


@pytest.mark.parametrize("known", KNOWN, ids=lambda known: f"{known[0]}{known[1] or ''}")
def test_other_libraries_values(known):
    name, options, *values = known
    for pair, value in zip(((X, Y), (Y, X)), values, strict=False):
        close(getattr(reference, name)(*pair, **options), value, 1e-8, 0)
        close(getattr(jaxsim, name)(*pair, **options), value, 1e-6, 0)


@pytest.mark.parametrize("distance", ["correlation", slow("cosine"), "euclidean", slow("sqeuclidean")])
def test_rsa_ties_repeated_rows_and_equal_distances(distance):
    labels = np.arange(70) % 7
    repeated, y = normal(7, 12)[labels], normal(70, 12, seed=1) + np.eye(12)[labels] * 3
    counts = np.float32(np.random.default_rng(0).integers(1, 5, (70, 12)))
    for x in (repeated, np.eye(12)[labels], 0.37 * np.eye(12)[labels], *[counts] * ("euclid" in distance)):
        close(jaxsim.rsa(x, y, distance=distance), reference.rsa(x, y, distance), 2e-6)


def test_rsa_puts_rows_without_a_direction_at_distance_1():
    x, y = normal(70, 12), normal(70, 12, seed=1)
    x[:8], x[8:12] = 0, 3
    with np.errstate(invalid="ignore"):
        expected = spearmanr(np.nan_to_num(pdist(x, "correlation"), nan=1), pdist(y, "correlation"))[0]
    for order in (np.s_[:], np.s_[::-1]):
        close(jaxsim.rsa(x[order], y[order]), expected, 2e-6)


@pytest.mark.parametrize("mask", [None, slow(np.arange(70) % 9 > 0)])
def test_rsa_ties_the_equal_cosines_of_sparse_codes_and_smoothed_labels(mask):
    y, rows = normal(70, 64), np.s_[:] if mask is None else mask
    sparse, labels = np.where(y >= np.sort(y)[:, [-3]], y, 0), np.eye(64, dtype=np.float32)[np.arange(70) % 20]
    for x in (sparse, 0.9 * labels + 0.0017, 1.3 * labels - 0.2, y + 30):
        close(jaxsim.rsa(x, y, distance="cosine", mask=mask), reference.rsa(x[rows], y[rows], "cosine"), 2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("distance, compare", [("correlation", "pearson"), ("euclidean", "pearson"), ("cosine",) * 2])
def test_rsa_without_ranks_has_a_gradient(distance, compare, x64):
    f = partial(jaxsim.rsa, distance=distance, compare=compare)
    check_first_derivatives(f, 9, (4, 12))
    close(f(X + 1e3, Y), reference.rsa(X + 1e3, Y, distance, compare), 1e-8)
    repeated = np.concatenate([X[:30], X[:29], 0 * X[:1]])
    assert np.isfinite(jax.grad(f)(repeated, Y)).all()
    assert np.isnan(f(np.eye(60, dtype=float) * 1.3 + 0.1, Y)) == (compare == "pearson")


def test_ranks_by_counting():
    """More values than float32 can number: a narrow cluster, exact ties, and thirty decades."""
    rng, size = np.random.default_rng(0), 2**23
    values = np.float32([1 + 1e-5 * rng.normal(size=size // 8), 10 ** rng.uniform(-30, 0, size // 8)]).ravel()
    values = np.concatenate([np.tile(values, 8), np.zeros(size // 4, np.float32), np.float32([5])])
    _, places, counts = np.unique(values[:-1], return_inverse=True, return_counts=True)
    expected = (2 * counts.cumsum() - counts - counts.sum())[places]
    found = np.asarray(jax.jit(centred_ranks)(values, values < 5))
    assert found[-1] == 0 and np.abs(found[:-1] - expected).max() < 2e-5 * len(values)
    assert np.array_equal(found[:-1][values[:-1] > 0.999], expected[values[:-1] > 0.999])


@pytest.mark.parametrize("name", ["rsa", "distance_correlation"])
def test_what_cannot_fit_is_refused_at_once(name):
    with pytest.raises(ValueError, match=f"{name} with 100,000 samples .* needs about"):
        jax.eval_shape(getattr(jaxsim, name), *shapes(100_000, (8, 8)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mutual_knn", "jaccard_knn", "cknna"])
def test_neighbours_of_fifty_thousand_samples_fit_in_a_gibibyte(name):
    f = jax.jit(lambda *sets: jaxsim.pairwise(*sets, measure=name, memory_limit=2**30))
    compiled = f.lower(shapes(50_000, [768] * 13), shapes(50_000, [768] * 7)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**30


@pytest.mark.parametrize("name, options", [("svcca", {}), ("pwcca", {}), ("ridge_cca", {"ridge": 0})])
def test_a_score_that_would_be_one_for_any_data_warns(name, options):
    with pytest.warns(JaxsimWarning, match=f"x is 30 wide, too wide for 20 samples.*{name} is 1"):
        jax.eval_shape(partial(getattr(jaxsim, name), **options), *shapes(20, (30, 4)))


@pytest.mark.parametrize(
    "name, options",
    [
        ("mutual_knn", {"k": 3}),
        ("jaccard_knn", {"k": 3}),
        ("rsa", {}),
        slow("cca", {"power": 2}),
        slow("linear_r2", {}),
    ],
)
def test_the_chance_level_is_the_mean_over_all_orders(name, options):
    x, y = related(6, (3, 4))
    scores = [getattr(reference, name)(x, y[list(order)], **options) for order in itertools.permutations(range(6))]
    close(jaxsim.stats.pairwise_chance([x], [y], measure=name, **options)[0, 0], np.mean(scores))


def hard_students():
    x, basis = related(40, (10,))[0], np.linalg.qr(reference.center(normal(40, 10)))[0]
    yield "dead units", x * (np.arange(10) % 3 > 0)
    yield "low rank", x[:, :3] @ normal(3, 10)
    yield "repeated singular values", np.float32(basis * ([3] * 5 + [1] * 5) @ rotation(10))
    yield "n < d", related(40, (90,))[0]


@pytest.mark.slow
@pytest.mark.parametrize("case", list(hard_students()), ids=lambda case: case[0])
def test_ridge_cca_trains(case):
    """Along 1,000 steps, its gradient matches float64 differences in directions that keep the rank."""
    (_, x), y = case, related(40, (4, 12))[1]
    loss = lambda x: jaxsim.objectives.alignment_loss([x], [y], measure="ridge_cca")  # noqa: E731
    optimiser, start = optax.adam(1e-4), jnp.eye(40)

    def step(state, _):
        value, gradient = jax.value_and_grad(loss)(state[0] @ x)
        updates, moments = optimiser.update(gradient @ x.T, state[1])
        return (optax.apply_updates(state[0], updates), moments), (value, state[0] @ x, gradient)

    values, students, gradients = jax.lax.scan(step, (start, optimiser.init(start)), length=1000)[1]
    assert np.isfinite(gradients).all() and values[-1] < values[0] - 0.05
    for at in (0, 30, 300, 999):
        u, s, vt = np.linalg.svd(reference.center(students[at]), full_matrices=False)
        real, gradient = s > 1e-6 * s[0], np.float64(gradients[at])
        z = u * (s * real) @ vt
        directions = np.float64([gradient, *normal(3, *x.shape)]) @ vt[real].T @ vt[real]
        directions /= np.linalg.norm(directions, axis=(1, 2), keepdims=True)
        slopes = [
            (reference.ridge_cca(z - 1e-5 * d, y) - reference.ridge_cca(z + 1e-5 * d, y)) / 2e-5 for d in directions
        ]
        close(np.sum(directions * gradient, axis=(1, 2)), slopes, 1e-4 * np.linalg.norm(gradients[0]), 0)


@pytest.mark.slow
def test_the_gradient_of_svcca_where_components_are_dropped(x64):
    f = partial(jaxsim.svcca, variance=0.8)
    direction = np.float64(normal(60, 8))
    slope = (reference.svcca(X + 1e-6 * direction, Y, 0.8) - reference.svcca(X - 1e-6 * direction, Y, 0.8)) / 2e-6
    assert relative(np.sum(jax.grad(f)(X, Y) * direction), slope) < 1e-7


def test_the_neighbour_search_sorts_no_whole_row():
    text = jax.jit(jaxsim.mutual_knn).lower(*shapes(333, (8, 8))).compile().as_text()
    assert jax.default_backend() != "cpu" or not re.search(r"333\]\S* sort\(", text)
