"""Huge rows: how they are found, which losses leave them out, and which functions warn of them."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from collectives import races
from data import close, normal, related, relative, slow
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxsim
from benchmarks import reference, spikes
from benchmarks.programs import collectives
from jaxsim import JaxsimWarning, objectives, stats, streaming
from jaxsim._cli.main import main

four_devices = pytest.mark.skipif(jax.device_count() != 4, reason="needs four devices: set JAX_PLATFORMS=cpu")

# Every first token of X is huge, and two tokens of Y. The padding is huge too.
PLAIN_X, PLAIN_Y = (z.reshape(8, 12, -1) for z in related(96, (20, 24)))
X, Y = PLAIN_X.copy(), PLAIN_Y.copy()
X[:, 0, 3] = 3000
Y[[1, 6], [4, 2]] *= 40
MASK = np.arange(12) < np.array([12, 9, 5, 12, 0, 7, 3, 10])[:, None]
X[~MASK] *= 100
HUGE = reference.outliers(X, Y, mask=MASK)
ORDINARY = MASK & ~HUGE
SHORT_X = np.concatenate([X[:, :1], PLAIN_X[:, 1:3]], axis=1)  # from another tokeniser
TOKENS = dict(mask=MASK, reduce="tokens")


def check(name, value, gradient):
    close(value, 1 - getattr(reference, name)(X[ORDINARY], Y[ORDINARY]), 5e-6 if name == "nbs" else 5e-7)
    gradient = np.asarray(gradient)
    assert relative(gradient[ORDINARY], -getattr(reference, f"{name}_gradient")(X[ORDINARY], Y[ORDINARY])) < 1e-5
    assert not gradient[~ORDINARY].any()


def test_every_form_of_input():
    assert HUGE.sum() == 9
    for found in (
        jaxsim.outliers([X, Y], mask=MASK),
        jaxsim.outliers([(X, PLAIN_X), (Y,)], mask=MASK),
        jaxsim.outliers([{"x": X}, [np.where(MASK[..., None], Y, np.nan)]], mask=np.int8(MASK)),
        jax.jit(jaxsim.outliers)([X.astype(jnp.bfloat16), Y], mask=MASK),
        jaxsim.outliers(np.stack([X, Y[..., :20]], axis=1).swapaxes(2, 3), mask=MASK, layer_axis=1, feature_axis=1),
    ):
        assert found.dtype == bool and np.array_equal(found, HUGE)
    assert np.array_equal(jaxsim.outliers(X[MASK]), reference.outliers(X[MASK]))
    assert not jaxsim.outliers([X, Y], mask=MASK, factor=1000).any()
    with pytest.raises(ValueError, match="factor must be"):
        jaxsim.outliers(X, factor=1)


def test_the_median_is_within_its_bin_at_any_scale():
    """Most rows are zero, and the norms of the others span many bins."""
    x = normal(3000, 32) * np.exp(normal(3000, 1, seed=1)) * (np.arange(3000)[:, None] % 3 == 0)
    surely, possibly = (reference.outliers(x, factor=factor) for factor in (5.15, 4.85))
    assert surely.sum() > 30
    for scale in (1, 1e-25, 1e25):
        found = np.asarray(jaxsim.outliers(np.float32(scale) * x))
        assert np.all(surely <= found) and np.all(found <= possibly)


def test_a_row_that_is_not_finite_still_shows():
    loss = jax.jit(partial(objectives.alignment_loss, reduce="tokens"))
    for entry, is_finite in ((np.inf, False), (np.nan, False), (np.finfo(np.float32).max, True)):
        x = PLAIN_X.copy()
        x[2, 2] = entry
        assert jaxsim.outliers(x).sum() == is_finite and np.isfinite(loss([x], [PLAIN_Y])) == is_finite


def standardised(x):
    return np.float32((x - x.mean(axis=0)) / x.std(axis=0))


def rare_rows(n=2000):
    """Layers in which rare rows are over five times the median, and carry the signal."""
    rng = np.random.default_rng(0)
    classes = np.where(np.arange(n) % 10 > 0, 0, np.arange(n) // 10 % 20)
    return {
        "attribute": standardised(np.arange(n)[:, None] % 10 == 0),
        "attributes": standardised(rng.random((n, 40)) < 0.01),
        "narrow": np.float32(rng.lognormal(size=(n, 8))),
        "one-hot": standardised(np.eye(20)[classes]),
        "sparse": np.float32(rng.lognormal(size=(n, 64)) * (rng.random((n, 64)) < 0.03)),
        "sparse codes": np.float32(rng.lognormal(size=(n, 256)) * (rng.random((n, 256)) < 0.035)),
    }


@pytest.mark.parametrize("kind", rare_rows())
def test_rare_rows_stay_in_narrow_and_sparse_layers(kind):
    y = rare_rows()[kind]
    assert reference.outliers(y).any() and not jaxsim.outliers(y).any()
    x = normal(len(y), 32) + y[:, :1] / np.abs(y[:, :1]).max()
    close(objectives.redundancy_loss([x, y]), reference.cka(x, y))
    close(jaxsim.cka(x, y), reference.cka(x, y), 3e-6)  # and no warning


@pytest.mark.parametrize("kind", ["attribute", slow("attributes"), slow("one-hot")])
def test_a_layer_that_has_learned_rare_labels_keeps_them(kind):
    labels = rare_rows()[kind]
    learned = labels @ normal(labels.shape[1], 32) + normal(len(labels), 32, seed=1) / 20
    assert jaxsim.outliers(learned).any()
    expected = reference.cka(learned, labels)
    close(objectives.alignment_loss([learned], [labels]), 1 - expected, 3e-6)
    close(objectives.redundancy_loss([labels, learned]), expected, 3e-6)
    close(first_running_step(learned, labels, None), 1 - expected, 3e-6)


@pytest.mark.slow
def test_labels_do_not_shield_the_outliers_of_another_teacher():
    labels = np.float32(np.arange(96).reshape(8, 12, 1) % 5 == 0)
    _, scores = objectives.alignment_loss([PLAIN_X] * 2, [labels, Y], return_scores=True, **TOKENS)
    keep = MASK & ~reference.outliers(Y, mask=MASK)
    close(scores, [reference.cka(PLAIN_X[keep], teacher[keep]) for teacher in (labels, Y)])


@pytest.mark.parametrize("name", ["cka", slow("nbs"), slow("debiased_cka")])
def test_the_default_loss_is_that_of_the_ordinary_rows(name):
    check(name, *jax.jit(jax.value_and_grad(lambda x: objectives.alignment_loss([x], [Y], measure=name, **TOKENS)))(X))


@pytest.mark.slow
def test_redundancy_weights_and_examples():
    expected = reference.cka(X[ORDINARY], Y[ORDINARY])
    close(objectives.redundancy_loss([X, Y], **TOKENS), expected)
    close(objectives.redundancy_loss([X, Y], memory_limit=2**20, **TOKENS), expected)

    weights = np.arange(96).reshape(8, 12) % 3 * MASK
    counts = (weights * ~reference.outliers(X, Y, mask=weights > 0)).ravel()
    repeated = (np.repeat(z.reshape(96, -1), counts, axis=0) for z in (X, Y))
    close(objectives.alignment_loss([X], [Y], sample_weight=weights, reduce="tokens"), 1 - reference.cka(*repeated))

    scores = [reference.cka(x[keep], y[keep]) for x, y, keep in zip(X, Y, ORDINARY, strict=True) if keep.sum() > 1]
    close(objectives.alignment_loss([X], [Y], mask=MASK, per_example=True), 1 - np.mean(scores))


@pytest.mark.slow
def test_the_formula_stays_on_request_and_a_pair_of_weight_zero_has_no_say():
    with pytest.warns(JaxsimWarning, match="In layer '0' of students"):
        found = objectives.alignment_loss([X], [Y], drop_outliers=False, **TOKENS)
    close(found, 1 - reference.cka(X[MASK], Y[MASK]))
    found = objectives.alignment_loss([PLAIN_X, X], [PLAIN_Y, Y], weights=[1, 0], **TOKENS)
    close(found, 1 - reference.cka(PLAIN_X[MASK], PLAIN_Y[MASK]))


@pytest.mark.slow
def test_host_arrays_in_float64_are_searched_before_their_offset_is_removed():
    y = PLAIN_Y.astype(float)
    y[:, 0, 0] = 1e9
    keep = MASK & (np.arange(12) > 0)
    expected = 1 - reference.cka(PLAIN_X[keep], y[keep])
    close(objectives.alignment_loss([PLAIN_X], [y], **TOKENS), expected)
    state = objectives.running_init([PLAIN_X], [y], measure="cka", reduce="tokens")
    close(objectives.running_loss(state, [PLAIN_X], [y], mask=MASK)[0], expected)


def means(x, keep):
    return np.array([rows[kept].mean(axis=0, dtype=float) for rows, kept in zip(x, keep, strict=True) if kept.any()])


@pytest.mark.slow
def test_means_leave_out_positions():
    loss = partial(objectives.alignment_loss, reduce="mean")
    close(loss([X], [Y], mask=MASK), 1 - reference.cka(means(X, ORDINARY), means(Y, ORDINARY)))

    # With two tokenisers each side loses its own positions, and a pooled layer loses whole samples.
    x = SHORT_X
    x_means = means(x, ~reference.outliers(x))
    y_means = means(Y, ~reference.outliers(Y))
    close(loss([x], [Y]), 1 - reference.cka(x_means, y_means))
    state = objectives.running_init([x], [Y], measure="cka", reduce="mean")
    close(objectives.running_loss(state, [x], [Y])[0], 1 - reference.cka(x_means, y_means))
    close(loss([Y], [Y[:, 4]]), 1 - reference.cka(np.delete(y_means, 1, 0), np.delete(Y[:, 4], 1, 0)))


@pytest.mark.slow
@pytest.mark.parametrize("reduce", ["first", "last", "flatten"])
def test_other_reductions_leave_out_samples(reduce):
    x = PLAIN_X.copy()
    x[:, 0] *= 30
    x[5] *= 100
    mask = MASK.any(axis=1) if reduce == "flatten" else MASK
    last = MASK.sum(axis=1) - 1
    pick = {"first": lambda z: z[:, 0], "last": lambda z: z[np.arange(8), last], "flatten": lambda z: z.reshape(8, -1)}
    rows = (pick[reduce](z)[[0, 1, 2, 3, 6, 7]] for z in (x, PLAIN_Y))
    close(objectives.alignment_loss([x], [PLAIN_Y], mask=mask, reduce=reduce), 1 - reference.cka(*rows))


@pytest.mark.slow
def test_a_function_loses_its_outliers_if_it_takes_a_mask():
    x, y = X[MASK], Y[MASK]
    found = objectives.alignment_loss([x], [y], measure=lambda x, y, mask=None: jaxsim.cka(x, y, mask=mask))
    close(found, 1 - reference.cka(X[ORDINARY], Y[ORDINARY]))
    own_rows = np.arange(len(x)) < 30
    for function, rows in ((lambda x, y, **_: jaxsim.cka(x, y), ...), (partial(jaxsim.cka, mask=own_rows), own_rows)):
        with pytest.warns(JaxsimWarning, match="of the variance"):
            close(objectives.alignment_loss([x], [y], measure=function), 1 - reference.cka(x[rows], y[rows]))


def first_running_step(x, y, mask, **options):
    state = objectives.running_init([x], [y], measure="cka", reduce="tokens")
    return objectives.running_loss(state, [x], [y], mask=mask, **options)[0]


def default_loss(x, y, mask, **options):
    return objectives.alignment_loss([x], [y], mask=mask, reduce="tokens", **options)


def test_the_running_loss_leaves_them_out():
    check("cka", *jax.jit(jax.value_and_grad(first_running_step))(X, Y, MASK))


@four_devices
@pytest.mark.slow
@pytest.mark.parametrize(
    "loss, kind, spec",
    [
        (default_loss, "Explicit", P("data", "model")),
        (default_loss, "Auto", P(("data", "model"))),
        (first_running_step, "Explicit", P(("data", "model"))),
    ],
)
def test_a_mesh_gathers_nothing_for_the_search(loss, kind, spec):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType[kind],) * 2)
    x, y, mask = jax.device_put((X, Y, MASK), NamedSharding(mesh, spec))
    search = jax.jit(lambda x, y, mask: jaxsim.outliers([x, y], mask=mask)).lower(x, y, mask).compile()
    assert np.array_equal(search(x, y, mask), HUGE)
    assert [kind for kind, _ in collectives(search)] == ["all-reduce"] * len(spec)  # XLA sums one row axis at a time.

    step = jax.jit(jax.value_and_grad(loss)).lower(x, y, mask).compile()
    check("cka", *step(x, y, mask))
    assert {kind for kind, _ in collectives(step)} == {"all-reduce"} and not races(step)
    if loss is default_loss:
        without = jax.jit(jax.value_and_grad(partial(loss, drop_outliers=False))).lower(x, y, mask).compile()
        assert len(collectives(step)) <= len(collectives(without)) + len(spec)


@four_devices
@pytest.mark.slow
@pytest.mark.parametrize("loss", [default_loss, first_running_step])
def test_under_shard_map_the_median_is_that_of_all_devices(loss):
    """Each device holds three positions, and the first holds all the huge tokens of X."""
    spec = P(None, "data")
    step = jax.value_and_grad(partial(loss, axis_name="data"))
    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        mapped = jax.jit(jax.shard_map(step, in_specs=spec, out_specs=(P(), spec)))
        check("cka", *jax.device_get(mapped(*jax.device_put((X, Y, MASK), spec))))
        only_huge = MASK & ~np.isin(np.arange(12), (1, 2))
        value, _ = jax.device_get(mapped(*jax.device_put((X, Y, only_huge), spec)))
    close(value, 1 - reference.cka(X[only_huge & ORDINARY], Y[only_huge & ORDINARY]))


@four_devices
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_means_of_two_tokenisers_on_a_mesh(kind):
    x = SHORT_X
    mesh = jax.make_mesh((4,), ("data",), (AxisType[kind],))
    layers = jax.device_put(([x], [Y]), NamedSharding(mesh, P("data")))
    expected = 1 - reference.nbs(*(means(z, ~reference.outliers(z)) for z in (x, Y)))
    close(jax.jit(partial(objectives.alignment_loss, measure="nbs", reduce="mean"))(*layers), expected)


def share_of_variance(x, is_huge):
    squares = np.sum(reference.center(x) ** 2, axis=1)
    return squares[is_huge].sum() / squares.sum()


LAYERS = [PLAIN_X, X]
CALLS = {
    "cka": lambda: jaxsim.cka(PLAIN_X, X, **TOKENS),
    "nbs_loss": lambda: objectives.nbs_loss(PLAIN_X, X, **TOKENS),
    "a teacher beside a traced student": lambda: jax.grad(objectives.cka_loss)(PLAIN_X, X, **TOKENS),
    "pairwise": lambda: jaxsim.pairwise(LAYERS, **TOKENS),
    "a stack": lambda: jaxsim.adjacent(np.stack(LAYERS, 1).swapaxes(2, 3), layer_axis=1, feature_axis=1, **TOKENS),
    "means": lambda: jaxsim.paired(LAYERS, LAYERS, measure="row_cosine", mask=MASK, reduce="mean"),
    "pool": lambda: jaxsim.pool(LAYERS, mask=MASK, reduce="mean"),
    "discrepancy": lambda: jaxsim.discrepancy(LAYERS, **TOKENS),
    "align": lambda: jaxsim.align(PLAIN_X, X, **TOKENS),
    "fit_map": lambda: jaxsim.fit_map(PLAIN_X, X, **TOKENS),
    "effective_rank": lambda: jaxsim.effective_rank(LAYERS, **TOKENS),
    "profile": lambda: jaxsim.profile(LAYERS, np.arange(8) % 2, k=2, **TOKENS),
    "interval": lambda: stats.interval(PLAIN_X, X, **TOKENS),
    "update": lambda: streaming.update(streaming.init(LAYERS, reduce="tokens"), LAYERS, mask=MASK),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_formula_warns_with_the_layer_the_share_and_the_remedy(name):
    share = share_of_variance(X[MASK], reference.outliers(X[MASK]))
    message = rf"In (y|teacher|target|layer '1'( of [ax])?), .* hold {share:.0%} of the variance.* ~jaxsim.outliers\("
    with pytest.warns(JaxsimWarning, match=message) as caught:
        jax.eval_shape(CALLS[name])
    assert len(caught) == 1 and caught[0].filename == __file__


@pytest.mark.parametrize(
    "reduce, by_sample, axis",
    [("tokens", False, None), slow("mean", True, 0), slow("last", False, 1), slow("flatten", True, None)],
)
def test_the_remedy_ends_the_warning(reduce, by_sample, axis):
    layers = [np.where(np.arange(8)[:, None, None] == 3, 100 * PLAIN_X, PLAIN_X)]
    if axis is not None:
        layers = np.stack(layers, axis)
    mask = np.int64(MASK.any(axis=1) if by_sample else MASK)
    with pytest.warns(JaxsimWarning) as caught:
        jaxsim.pool(layers, mask=mask, reduce=reduce, layer_axis=axis)
    remedy = str(caught[0].message).partition("pass mask=")[2].removesuffix(".")
    with warnings.catch_warnings(action="ignore"):  # of the `pool` inside the remedy
        mask = eval(remedy, dict(np=np, jaxsim=jaxsim, layers=layers, mask=mask))
    assert not mask[3].any() and mask[0].all()
    jaxsim.pool(layers, mask=mask, reduce=reduce, layer_axis=axis)


@four_devices
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_layers_on_devices_draw_the_same_warning(kind):
    by_batch = NamedSharding(jax.make_mesh((4,), ("data",), (AxisType[kind],)), P("data"))
    layers, stack = jax.device_put((LAYERS, np.stack(LAYERS, axis=1)), by_batch)
    texts = []
    for given, options in ((LAYERS, {}), (layers, {}), (stack, dict(layer_axis=1))):
        with pytest.warns(JaxsimWarning) as caught:
            jax.eval_shape(partial(jaxsim.pool, given, mask=MASK, reduce="mean", **options))
        texts.append(str(caught[0].message).partition("To leave")[0])
    assert len(set(texts)) == 1


def test_no_warning_where_huge_rows_decide_nothing():
    mild = normal(4000, 32)
    mild[:10] *= 8
    for call in (
        lambda: jaxsim.cka(mild, mild),
        lambda: jaxsim.cka(X, Y, mask=ORDINARY, reduce="tokens"),
        lambda: jaxsim.cka(X, PLAIN_Y, mask=MASK, reduce="first"),
        lambda: objectives.gram_loss(X, Y, **TOKENS),
        lambda: stats.influence(X, Y, **TOKENS),
    ):
        jax.eval_shape(call)
    assert jaxsim.outliers(mild).sum() == 10


@pytest.mark.slow
def test_a_stream_warns_once_and_keeps_its_value():
    with pytest.warns(JaxsimWarning, match="layer '0' of a") as caught:
        state = streaming.accumulate((dict(a=[X[i::2]], b=[Y[i::2]], mask=MASK[i::2]) for i in (0, 1)), reduce="tokens")
    assert len(caught) == 1
    close(streaming.compute(state)[0, 0], reference.cka(X[MASK], Y[MASK]))


@pytest.mark.slow
@pytest.mark.filterwarnings("default::jaxsim.JaxsimWarning")
@pytest.mark.parametrize("flags", ["", "--batch-size 4"])
def test_the_command_warns(flags, tmp_path, capsys):
    np.savez(tmp_path / "a.npz", h0=PLAIN_X, h1=X, mask=MASK)
    assert main(["compare", str(tmp_path / "a.npz"), "--reduce", "tokens", "--mask", "mask", *flags.split()]) == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("jaxsim: warning: In layer 'h1' of a") and line.endswith("give its file to --mask.")


@pytest.mark.slow
@pytest.mark.parametrize("measure, width", [("nbs", 32), ("cka", 8), ("ridge_cca", 32)])
def test_a_running_loss_recovers(measure, width):
    """The narrow layers have no outliers, so there the whole batch with the huge entry is left out."""
    x, y = (layer + 0.5 for layer in related(2048, (width, width)))
    run = partial(spikes.recovery, spikes.SPIKES | spikes.LASTING, x, y, before=100, after=400, measure=measure)
    events = run()
    assert all(events[name] <= 10 for name in spikes.SPIKES) and all(steps <= 300 for steps in events.values())
    if measure == "nbs":
        assert min(run(drop_outliers=False).values()) > 200


@jax.jit
def running_step(state, x, y):
    (loss, state), gradient = jax.value_and_grad(lambda x: objectives.running_loss(state, [x], [y]), has_aux=True)(x)
    return loss, gradient, state


@pytest.mark.slow
def test_one_far_batch_is_left_out_and_two_start_afresh():
    state = objectives.running_init([PLAIN_X[0]], [PLAIN_Y[0]], measure="cka")
    for x, y in zip(PLAIN_X[:6], PLAIN_Y[:6], strict=True):
        loss, _, state = running_step(state, x, y)
    x, y = PLAIN_X[6], PLAIN_Y[6]
    for factor in (100, 1e30):
        value, gradient, after = running_step(state, factor * x, y)
        assert value == loss and not gradient.any() and after.steps == 6

    # A usual batch clears the memory of the far one, and a batch that is not finite does not.
    _, _, after = running_step(running_step(state, 100 * x, y)[2], x, y)
    assert all(map(np.array_equal, *map(jax.tree.leaves, (after, running_step(state, x, y)[2]))))
    _, _, after = running_step(running_step(state, 100 * x, y)[2], np.nan * x, y)
    value, gradient, after = running_step(after, 100 * x, y)
    close(value, 1 - reference.cka(x, y))
    assert after.steps == 1 and relative(100 * gradient, -reference.cka_gradient(x, y)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("kind", ["very rare", "narrow", "sparse"])
def test_a_running_loss_keeps_every_batch_of_rare_rows(kind, rows):
    """The student has rank 2, so its batches vary widely in size. It has learned the very rare attribute."""
    x = normal(2000, 2) @ normal(2, 32, seed=1)
    if kind == "very rare":
        y = np.float32(np.arange(2000)[:, None] % 500 == 499)
        x += 100 * y * normal(1, 32, seed=2)
    else:
        y = rare_rows()[kind]
    batches = [x.reshape(-1, rows, 32)], [y.reshape(2000 // rows, rows, -1)]
    state = objectives.running_init([x], [y], measure="cka")
    state, _ = jax.lax.scan(lambda state, batch: objectives.running_loss(state, *batch)[::-1], state, batches)
    assert state.steps == 2000 // rows
