"""Users' own measures give their values and gradients on every route."""

import pickle
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from collectives import races
from data import close, compilations, normal, related, relative, shapes
from own_measures import (
    OF_COVARIANCES,
    OF_ROWS,
    FixedWidthKernel,
    LinearCKA,
    Matching,
    MeanGap,
    MeanSingularValue,
    PowerIteration,
    QuarticCKA,
    UncentredCKA,
    Whitened,
)

import jaxsim
from benchmarks import reference
from jaxsim import objectives, stats, streaming
from jaxsim._engine.shuffles import shuffled
from jaxsim.measures import CovarianceMeasure, KernelAlignment, Measure, RowMeasure

LAYERS = [x + 1 for x in related(48, (5, 7, 5, 6))]
A = LAYERS[:3]
B = LAYERS[3:]
X, Y = LAYERS[:2]
MASK = (np.arange(48) >= 12) & (np.arange(48) % 5 > 0)  # the first of four devices holds only padding
four_devices = pytest.mark.skipif(jax.device_count() != 4, reason="needs four devices: set JAX_PLATFORMS=cpu")


def each(measures, quick=()):
    marks = [[] if type(measure) in quick else [pytest.mark.slow] for measure in measures]
    parameters = [pytest.param(m, id=m.name, marks=mark) for m, mark in zip(measures, marks, strict=True)]
    return pytest.mark.parametrize("measure", parameters)


def by_rows(arrays, kind="Auto"):
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType[kind],))
    return jax.device_put(arrays, jax.NamedSharding(mesh, jax.P("data")))


def padded(layers):
    return [np.where(MASK[:, None], x, np.nan) for x in layers]


def counted(layers):
    return [np.float64(x)[MASK] for x in layers]


def check_slope(gradients, f, layers):
    """`f` is the float64 reference, as a function of the list of layers."""
    steps = [1e-5 * normal(*x.shape, seed=seed).astype(float) for seed, x in enumerate(layers)]
    ahead, behind = (f([x + sign * step for x, step in zip(layers, steps, strict=True)]) for sign in (1, -1))
    size = np.sqrt(sum(np.vdot(g, g) for g in gradients)) * 1e-5
    close(sum(map(np.vdot, gradients, steps)), (ahead - behind) / 2, 2e-5 * size, 0)


def check_sets(measure, place=lambda arrays: arrays):
    def total(layers, mask):
        matrix = jaxsim.pairwise(layers[:3], layers[3:], measure=measure, mask=mask).values
        return matrix.sum(), matrix

    def expected(layers):
        return reference.matrix(measure.reference, counted(layers[:3]), counted(layers[3:]))

    gradients, matrix = jax.jit(jax.grad(total, has_aux=True))(*place((padded(LAYERS), MASK)))
    close(matrix, expected(LAYERS), 2e-6, 2e-6)
    check_slope([np.asarray(g) for g in gradients], lambda layers: expected(layers).sum(), LAYERS)


def loss_of(measure, x, y):
    return measure.reference(x, y) if measure.is_distance else 1 - measure.reference(x, y)


@each(OF_COVARIANCES + OF_ROWS, quick=[Whitened, FixedWidthKernel])
def test_masked_beside_other_widths(measure):
    check_sets(measure)


@four_devices
@each(OF_COVARIANCES + OF_ROWS, quick=[PowerIteration, MeanGap])
def test_on_four_devices(measure):
    check_sets(measure, partial(by_rows, kind="Explicit"))
    matrix = jaxsim.pairwise(*by_rows((A, B)), measure=measure)
    close(matrix, reference.matrix(measure.reference, map(np.float64, A), [np.float64(B[0])]), 2e-6, 2e-6)


@each(OF_COVARIANCES + OF_ROWS, quick=[MeanSingularValue, QuarticCKA])
def test_a_set_of_wide_layers_against_itself(measure):
    layers = related(12, (20, 30, 4))
    doubles = [np.float64(x) for x in layers]
    close(jaxsim.pairwise(layers, measure=measure), reference.matrix(measure.reference, doubles, doubles), 1e-5, 1e-5)


@pytest.mark.slow
@four_devices
@pytest.mark.parametrize("measure", [QuarticCKA(), PowerIteration()], ids=lambda measure: measure.name)
def test_wide_layers_on_four_devices(measure):
    layers = related(16, (40, 20, 5))

    def total(layers):
        return jaxsim.pairwise(layers[:2], layers[2:], measure=measure).values.sum()

    def expected(layers):
        return reference.matrix(measure.reference, map(np.float64, layers[:2]), [np.float64(layers[2])]).sum()

    value, gradients = jax.jit(jax.value_and_grad(total))(by_rows(layers))
    close(value, expected(layers), 1e-5, 1e-5)
    check_slope([np.asarray(g) for g in gradients], expected, layers)


@each([Whitened(), Matching(), FixedWidthKernel()])
def test_under_an_accelerators_plan(measure, plan):
    plan("gpu")
    check_sets(measure)


@each(OF_COVARIANCES + OF_ROWS, quick=[Whitened, MeanGap])
def test_as_a_loss(measure):
    def loss(layers):
        return objectives.alignment_loss(layers[:1], layers[1:], measure=measure, mask=MASK)

    value, gradients = jax.jit(jax.value_and_grad(loss))(padded([X, Y]))
    close(value, loss_of(measure, *counted([X, Y])), 2e-6, 2e-6)
    check_slope(gradients, lambda layers: loss_of(measure, *counted(layers)), [X, Y])


@four_devices
@each([PowerIteration(), UncentredCKA()])
def test_a_loss_under_shard_map_and_on_a_mesh(measure):
    def loss(x, y, axis_name=None):
        return objectives.alignment_loss([x], [y], measure=measure, axis_name=axis_name)

    x, y = by_rows((X, Y))
    mapped = jax.shard_map(
        partial(loss, axis_name="data"), mesh=x.sharding.mesh, in_specs=jax.P("data"), out_specs=jax.P()
    )
    for f in (loss, mapped):
        value, gradients = jax.jit(jax.value_and_grad(f, (0, 1)))(x, y)
        close(value, loss_of(measure, np.float64(X), np.float64(Y)), 2e-6, 2e-6)
        check_slope([np.asarray(g) for g in gradients], lambda layers: loss_of(measure, *layers), [X, Y])


@each([Matching(), MeanGap()])
def test_per_example_and_redundancy(measure):
    x, y = (np.float64(z).reshape(3, 16, -1) for z in (X, Y))
    loss = objectives.alignment_loss([x], [y], measure=measure, per_example=True, sample_weight=[1, 0, 3])
    close(loss, np.average([loss_of(measure, *pair) for pair in zip(x, y, strict=True)], weights=[1, 0, 3]), 2e-6, 2e-6)
    both_ways = np.mean([measure.reference(*map(np.float64, pair)) for pair in ((X, Y), (Y, X))])
    close(abs(objectives.redundancy_loss([X, Y], measure=measure)), both_ways, 2e-6, 2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"memory_limit": 2**20}], ids=["moments", "planned"])
def test_weights_act_as_repeated_rows(options):
    repeats = np.arange(48) % 3
    loss = objectives.alignment_loss([X], [Y], measure=Whitened(), sample_weight=repeats, **options)
    close(loss, loss_of(Whitened(), *(np.float64(z).repeat(repeats, axis=0) for z in (X, Y))), 2e-6, 2e-6)
    with pytest.raises(ValueError, match="MeanGap cannot weigh its rows"):
        objectives.alignment_loss([X], [Y], measure=MeanGap(), sample_weight=repeats)


@each([LinearCKA(), FixedWidthKernel()], quick=[LinearCKA])
def test_a_constant_student_and_an_empty_batch_get_the_worst_loss_and_no_gradient(measure):
    f = jax.jit(
        jax.value_and_grad(lambda x, y, mask: objectives.alignment_loss([x], [y], measure=measure, mask=mask), (0, 1))
    )
    for x, mask in ((np.ones_like(X), MASK), (X, np.zeros(48, bool))):
        value, gradients = f(x, Y, mask)
        assert value == 1 and not any(np.asarray(gradient).any() for gradient in gradients)
    assert np.isnan(f(X * np.nan, Y, MASK)[0])


def test_an_empty_batch_does_not_poison_a_row_measure():
    value, gradient = jax.value_and_grad(
        lambda x: objectives.alignment_loss([x], [Y], measure=MeanGap(), mask=MASK & False)
    )(X)
    assert value == 0 and not np.asarray(gradient).any()


def in_two_batches(*sets):
    parts = np.s_[:20], np.s_[20:]
    return [{name: [x[part] for x in layers] for name, layers in zip("ab", sets, strict=False)} for part in parts]


@each(OF_COVARIANCES, quick=[Whitened])
def test_streamed(measure):
    def total(layers):
        state = streaming.init(layers)
        for batch, mask in zip(in_two_batches(layers), (MASK[:20], MASK[20:]), strict=True):
            state = streaming.update(state, **batch, mask=mask)
        matrix = streaming.compute(state, measure=measure).values
        return matrix.sum(), matrix

    def expected(layers):
        return reference.matrix(measure.reference, counted(layers), counted(layers))

    gradients, matrix = jax.jit(jax.grad(total, has_aux=True))(A[:2])
    close(matrix, expected(A[:2]), 2e-6, 2e-6)
    check_slope(gradients, lambda layers: expected(layers).sum(), A[:2])


@pytest.mark.parametrize("measure", [UncentredCKA(), lambda x, y: x.sum()])
def test_a_measure_of_rows_is_not_pooled(measure):
    state = streaming.accumulate(in_two_batches([X], [Y]))
    with pytest.raises(ValueError, match="your own CovarianceMeasure. .* needs all samples at once"):
        streaming.compute(state, measure=measure)
    for call in (partial(objectives.whole_batch, state), partial(objectives.running_init, [X], [Y])):
        with pytest.raises(ValueError, match="needs their rows"):
            call(measure=measure)


@each([Whitened(jnp.float32(0.3)), MeanSingularValue()], quick=[Whitened])
def test_whole_batch_and_the_running_loss(measure):
    """Two equal batches, so that a decay of 1/2 weighs their rows alike."""
    first, second = ([z[part] for z in (X, Y)] for part in (np.s_[:24], np.s_[24:]))

    def expected(layers):
        return loss_of(measure, *(np.vstack([a, b]).astype(float) for a, b in zip(first, layers, strict=True)))

    whole = objectives.whole_batch(
        streaming.accumulate(dict(a=[x], b=[y]) for x, y in (first, second)), measure=measure
    )
    close(whole.value, expected(second), 2e-6, 2e-6)
    check_slope(jax.grad(lambda layers: whole(layers[:1], layers[1:]))(second), expected, second)

    step = jax.jit(jax.value_and_grad(lambda z, state: objectives.running_loss(state, z[:1], z[1:]), has_aux=True))
    state = objectives.running_init([X], [Y], measure=measure, decay=0.5)
    for batch in (first, second):
        (value, state), gradients = step(batch, state)
    close(value, expected(second), 2e-6, 2e-6)
    check_slope([gradient / 2 for gradient in gradients], expected, second)


@each([Matching(), FixedWidthKernel(), MeanGap()], quick=[Matching])
def test_in_the_statistics(measure):
    key = jax.random.key(0)
    x = np.float64(X)
    y = np.float64(Y)
    orders = jax.vmap(shuffled, (0, None))(jax.random.split(key, 19), np.ones((48, 1), bool))
    null = [measure.reference(x, y[order]) for order in np.asarray(orders)]
    test = stats.permutation_test(X, Y, key=key, measure=measure, permutations=19)
    close(test[:3], [measure.reference(x, y), np.mean(null), np.std(null)], 2e-6, 2e-6)


@pytest.mark.slow
def test_a_standard_error_is_that_of_the_built_in_measure():
    errors = [stats.pairwise_standard_error(A, B, key=jax.random.key(0), measure=m) for m in (LinearCKA(), "cka")]
    close(errors[0], np.asarray(errors[1]), 1e-6)


@pytest.mark.parametrize("kind", [CovarianceMeasure, RowMeasure])
@pytest.mark.parametrize("hardware", ["cpu", pytest.param("gpu", marks=pytest.mark.slow)])
def test_prepare_runs_once_a_layer(kind, hardware, plan):
    plan(hardware)
    widths = []

    class Counting(kind):
        def prepare(self, x, mask=None):
            jax.debug.callback(lambda x: widths.append(x.shape[1]), x)
            return x.sum()

        def compare(self, *arguments):
            return arguments[1] - 2 * arguments[0].sum()

    jax.block_until_ready(jaxsim.pairwise(LAYERS, measure=Counting()))
    jax.effects_barrier()
    assert sorted(widths) == [5, 5, 6, 7]


def test_an_array_field_is_traced_and_has_a_gradient():
    def score(measure):
        return jaxsim.paired([X], [Y], measure=measure)[0]

    def expected(ridge):
        return Whitened(ridge).reference(np.float64(X), np.float64(Y))

    score(Whitened(np.array(0.5, np.float32)))
    with compilations() as events:
        close(jaxsim.paired([X], [Y], measure=Whitened(np.array(0.25, np.float32))), [expected(0.25)], 2e-6)
    assert not events
    slope = jax.jit(jax.grad(score))(Whitened(jnp.float32(0.5))).ridge
    close(slope, (expected(0.5001) - expected(0.4999)) / 2e-4, 0, 1e-5)


def test_a_pooled_loss_refuses_the_gradient_that_it_would_lose():
    state = streaming.accumulate(in_two_batches([X], [Y]))
    with pytest.raises(NotImplementedError, match="whole_batch gives no gradient to the arrays of Whitened"):
        jax.grad(lambda ridge: objectives.whole_batch(state, measure=Whitened(ridge)).value)(0.5)


@pytest.mark.slow
def test_a_learned_array_that_the_code_reads_from_outside_gets_its_gradient():
    def by_function(w):
        return objectives.alignment_loss([X], [Y], measure=lambda x, y: jnp.mean((x @ w) * y))

    def by_class(w):
        class Projected(CovarianceMeasure):
            def compare(self, cross, x, y):
                return jnp.vdot(w, cross)

        return objectives.alignment_loss([X], [Y], measure=Projected())

    assert relative(jax.grad(by_function)(normal(5, 7)), -np.float64(X).T @ Y / Y.size) < 1e-6
    assert relative(jax.grad(by_class)(normal(5, 7)), -np.cov(X.T, Y.T, bias=True)[:5, 5:]) < 1e-6


def test_a_value_that_a_method_reads_is_not_stale():
    factor = 1

    class Scaled(CovarianceMeasure):
        def compare(self, cross, x, y):
            return factor * x.trace()

    state = streaming.accumulate(in_two_batches([X], [Y]))
    for factor in (1, 3):
        for result in (jaxsim.pairwise([X], [Y], measure=Scaled()), streaming.compute(state, measure=Scaled())):
            close(result, [[factor * np.float64(X).var(axis=0).sum()]])


def test_a_function_keeps_its_masked_rows_and_its_nan():
    def f(x, y, mask):
        return jnp.nansum(jnp.where(mask[:, None], 0, x))

    x = np.where(np.eye(48, 5), np.nan, X)
    close(jaxsim.pairwise([x], measure=f, mask=MASK), [[np.nansum(np.float64(x)[~MASK])]], 0, 2e-6)


def test_a_function_is_a_similarity_in_a_loss_unless_it_wraps_a_distance():
    close(objectives.alignment_loss([X], [Y], measure=lambda x, y: jaxsim.cka(x, y)), 1 - reference.cka(X, Y))
    close(objectives.alignment_loss([X], [Y], measure=partial(jaxsim.gram_mse)), reference.gram_mse(X, Y))


def test_users_products_have_full_precision():
    program = str(jax.make_jaxpr(lambda a: jaxsim.pairwise(a, measure=UncentredCKA()))([X]))
    assert program.count("dot_general") == program.count("precision=(Precision.HIGHEST") > 0


def test_a_result_has_the_name_and_its_heatmap_the_range():
    result = pickle.loads(pickle.dumps(jaxsim.pairwise(A, B, measure=LinearCKA())))
    assert result.measure == "LinearCKA" and jaxsim.plot.heatmap(result).images[0].get_clim() == (0, 1)


def test_a_dataclass_with_slots_and_a_name():
    @dataclass(frozen=True, slots=True)
    class Scaled(CovarianceMeasure):
        factor: jax.Array
        name: str = "scaled"

        def compare(self, cross, x, y):
            return self.factor * x.trace()

    result = jaxsim.pairwise([X], measure=replace(Scaled(jnp.float32(2)), name="doubled"))
    assert result.measure == "doubled"
    close(result, [[2 * np.float64(X).var(axis=0).sum()]])


def kind_with(base, **attributes):
    return type("Mine", (base,), attributes)


@pytest.mark.parametrize(
    "measure, error, message",
    [
        (LinearCKA, TypeError, r"Pass measure=LinearCKA\(\)"),
        (kind_with(Measure)(), TypeError, "must derive from CovarianceMeasure or RowMeasure"),
        (kind_with(RowMeasure)(), NotImplementedError, "Mine must define compare"),
        (kind_with(LinearCKA, invariances={"rotations"})(), ValueError, "invariances of Mine must be a set among"),
        (kind_with(LinearCKA, range=1)(), ValueError, "range of Mine must be a pair"),
        (kind_with(LinearCKA, prepare=lambda self, c: None)(), TypeError, "prepare of Mine .* returned None"),
        (kind_with(LinearCKA, compare=lambda self, c, x, y: c)(), ValueError, r"Mine must .* shape \(5, 7\)"),
        (kind_with(LinearCKA, compare=lambda self, c, x, y: float(x))(), TypeError, "cannot trace the measure Mine"),
        (Whitened([1, 2]), TypeError, "field 'ridge' of Whitened is a list"),
        (KernelAlignment(lambda x: x), ValueError, "kernel must return an n x n matrix"),
    ],
)
def test_a_mistake_is_named(measure, error, message):
    with pytest.raises(error, match=message):
        jaxsim.pairwise([X], [Y], measure=measure)


def test_an_error_in_the_users_code_names_the_layers():
    with pytest.raises(TypeError) as raised:
        jaxsim.pairwise({"wide": Y, "narrow": X}, {"other": Y}, measure=lambda x, y: jnp.sum(x - y))
    assert "layers of 5 and 7 features" in raised.value.__notes__[0]
    with pytest.raises(TypeError, match="takes its options as fields"):
        jaxsim.pairwise([X], measure=Whitened(), ridge=1)


def test_a_measure_without_a_gradient_is_refused_one():
    measure = kind_with(LinearCKA, differentiable=False)()
    with pytest.raises(ValueError, match="Mine has no gradient, so it cannot be a loss"):
        objectives.alignment_loss([X], [Y], measure=measure)
    with pytest.raises(NotImplementedError, match="Mine has no gradient"):
        jax.grad(lambda x: jaxsim.paired([x], [Y], measure=measure)[0])(X)


def test_what_cannot_fit_is_refused_with_the_remedy():
    with pytest.raises(ValueError, match="invariances 'rotation' and 'padding'"):
        jax.eval_shape(lambda a: objectives.redundancy_loss(a, measure=Whitened()), shapes(64, [200_000] * 2))
    with pytest.raises(ValueError, match="KernelAlignment with 200,000 samples"):
        jax.eval_shape(lambda a: jaxsim.pairwise(a, measure=KernelAlignment(lambda x: x @ x.T)), shapes(200_000, [2]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "measure, n, mebibytes", [(Whitened(), 50_000, 16), (KernelAlignment(lambda x: x @ x.T), 1024, 24)], ids=["d", "n"]
)
def test_memory_stays_under_the_limit(measure, n, mebibytes):
    f = jax.jit(lambda a, b: jaxsim.pairwise(a, b, measure=measure, memory_limit=mebibytes << 20))
    compiled = f.lower(shapes(n, [256] * 6), shapes(n, [256] * 6)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= mebibytes << 20


@pytest.mark.slow
def test_kernels_that_do_not_fit_are_made_again_for_each_pair():
    layers = related(200, [4] * 8)
    result = jaxsim.pairwise(layers, measure=KernelAlignment(lambda x: x @ x.T), memory_limit=2**20)
    close(result, reference.matrix(reference.cka, layers, layers), 2e-6)


@pytest.mark.slow
@four_devices
def test_no_collective_can_overtake_another():
    rows = jax.NamedSharding(jax.make_mesh((4,), ("data",)), jax.P("data"))
    layers = [jax.ShapeDtypeStruct((3000, d), np.float32, sharding=rows) for d in (768, 768, 16)]

    def total(layers):
        return jaxsim.pairwise(layers, measure=LinearCKA()).values.sum()

    for f in (total, jax.grad(total)):
        assert not races(jax.jit(f).lower(layers).compile())


@pytest.mark.models
def test_in_pytorch():
    import torch

    loss = objectives.for_torch(objectives.alignment_loss)
    bandwidth = 1
    kernel = KernelAlignment(lambda x: jnp.tanh(x @ x.T / bandwidth))
    for measure, bandwidth in ((Whitened(), 1), (kernel, 10), (kernel, 100)):  # noqa: B007
        student = torch.tensor(X, requires_grad=True)
        loss([student], [torch.tensor(Y)], measure=measure).backward()
        expected = jax.grad(partial(objectives.alignment_loss, measure=measure))([X], [Y])[0]
        assert relative(student.grad.numpy(), np.asarray(expected)) < 1e-5


def test_a_function_is_read_as_it_is_now():
    x, y = related(30, (5, 6))
    settings = {"power": 1, "weights": np.ones(5, np.float32)}

    def f(x, y):
        weighted = jax.jit(lambda x: x @ settings["weights"])(x)
        return jnp.abs(weighted - y[:, 0]).mean() ** settings["power"]

    for power, weight in ((1, 1), (2, 1), (2, 3)):
        settings["power"] = power
        settings["weights"][:] = weight
        close(jaxsim.pairwise([x], [y], measure=f)[0, 0], np.abs(weight * x.sum(axis=1) - y[:, 0]).mean() ** power)
    with compilations() as compiled:
        jaxsim.pairwise([x], [y], measure=f)
    assert not compiled
