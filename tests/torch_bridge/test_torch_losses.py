"""The losses on PyTorch's tensors."""

import copy
import io
from collections import defaultdict
from functools import partial, wraps
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from data import close, related, relative

import jaxsim
from benchmarks import reference
from jaxsim import JaxsimWarning, objectives
from jaxsim._training import loss as training_loss

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.models

X, Y = related(40, (5, 6))
LOSS, GRADIENT = 1 - reference.cka(X, Y), -reference.cka_gradient(X, Y)
STRENGTH = 1.0


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_a_loss_for_torch_equals_jaxs(dtype):
    x, y, z = (layer.reshape(10, 4, -1) for layer in related(40, (5, 6, 7)))
    mask, kind = np.arange(4) <= np.arange(10)[:, None], jnp.bfloat16 if dtype == "bfloat16" else np.float32
    u, v, w = (torch.tensor(layer).to(getattr(torch, dtype)) for layer in (x, y, z))
    loss = partial(objectives.alignment_loss, measure="nbs", reduce="tokens", weights=[1, 3])
    value = objectives.for_torch(loss)(
        {"u": u.requires_grad_(), "a": v.requires_grad_()}, (w, u), mask=torch.tensor(mask).long()
    )
    (2 * value).backward()

    f = lambda x, y: loss([x, y], [z.astype(kind), x], mask=mask)  # noqa: E731
    expected, gradients = jax.value_and_grad(f, (0, 1))(x.astype(kind), y.astype(kind))
    assert value.item() == expected and value.shape == ()
    for tensor, gradient in zip((u, v), gradients, strict=True):
        assert tensor.grad.dtype == tensor.dtype and np.array_equal(tensor.grad.float(), 2 * gradient)


def test_a_scaled_float16_gradient_does_not_underflow():
    x, y = related(400, (64, 16))
    x = (300 * x).astype(np.float16)
    expected, scale = -reference.nbs_gradient(x, y), 2.0**16
    student = torch.tensor(x, requires_grad=True)
    (scale * objectives.for_torch(objectives.nbs_loss)(student, torch.tensor(y))).backward()
    in_jax = jax.grad(lambda x: scale * objectives.nbs_loss(x, y))(x)
    for gradient in (student.grad.numpy(), np.asarray(in_jax)):
        assert gradient.dtype == np.float16 and relative(gradient.astype(float) / scale, expected) < 2**-11


def test_a_loss_that_pools_each_side_in_a_compiled_step():
    x, y = (layer.reshape(20, 3, -1) for layer in related(60, (5, 6)))
    pooled = lambda x, y: objectives.cka_loss(jaxsim.pool(x, reduce="mean"), jaxsim.pool(y, reduce="last"))  # noqa: E731
    loss, student, teacher = objectives.for_torch(pooled), torch.tensor(x, requires_grad=True), torch.tensor(y)
    torch.compile(lambda x: loss(-x, teacher), backend="eager")(student).backward()
    close(student.grad, jax.grad(pooled)(x, y))


def test_a_loss_that_would_train_nothing_says_so():
    x, y = map(torch.tensor, related(40, (5, 6)))
    loss, student = objectives.for_torch(objectives.cka_loss), x.clone().requires_grad_()
    for plain in (partial(objectives.cka_loss, student, y), partial(objectives.redundancy_loss, [student, y])):
        with pytest.raises(TypeError, match="for_torch"):
            plain()
        with torch.no_grad():
            assert 0 < plain() < 1
    with pytest.raises(TypeError, match="no gradient would reach"):
        objectives.for_torch(lambda y: objectives.cka_loss(student, y))(y)
    with pytest.warns(JaxsimWarning, match="trains nothing"):
        loss(x, y)
    with pytest.warns(JaxsimWarning, match="pool got a PyTorch tensor that requires grad"):
        jaxsim.pool([student])
    with pytest.raises(ValueError, match="additive attention mask"):
        loss(student, y, mask=-1e9 * (torch.arange(40) > 30))
    with pytest.raises(ValueError, match="lengths or indices"):
        loss(student, y, mask=torch.arange(40))
    huge = torch.randn(40, 32, generator=torch.Generator().manual_seed(0)) * (1 + 99 * torch.eye(40, 1))
    with pytest.warns(JaxsimWarning, match="In teacher, rows that are over 5 times") as caught:
        objectives.for_torch(objectives.cka_loss)(student, huge, mask=torch.ones(40, dtype=int))
    assert caught[0].filename == __file__
    with torch.no_grad():
        close(loss(student.T.contiguous().T, y), 1 - reference.cka(x.numpy(), y.numpy()))


def test_a_float_mask_is_read_before_the_step():
    loss, student = objectives.for_torch(objectives.cka_loss), torch.tensor(X, requires_grad=True)
    close(loss(student, torch.tensor(Y), mask=1.0 * (torch.arange(40) < 30)).item(), 1 - reference.cka(X[:30], Y[:30]))
    with pytest.warns(JaxsimWarning, match="pass it as sample_weight"):
        loss(student, torch.tensor(Y), mask=torch.linspace(0, 1, 40))


def test_scores_come_back_as_tensors():
    student = torch.tensor(X, requires_grad=True)
    arguments = {"block": student}, [torch.tensor(Y)]
    value, scores = objectives.for_torch(objectives.alignment_loss, has_aux=True)(*arguments, return_scores=True)
    value.backward()
    close(student.grad, GRADIENT)
    close(scores.to_dict("cka/")["cka/block"].item(), 1 - LOSS)
    assert isinstance(scores.values, torch.Tensor) and not scores.values.requires_grad
    assert f"{1 - LOSS:.4f}" in repr(scores)
    with pytest.raises(TypeError, match="Pass has_aux=True"):
        objectives.for_torch(objectives.alignment_loss)(*arguments, return_scores=True)


def test_later_steps_are_not_traced(monkeypatch):
    traces, original = [], training_loss._batch_scores
    monkeypatch.setattr(training_loss, "_batch_scores", lambda *a, **k: traces.append(1) or original(*a, **k))
    own = jax.jit(lambda x, y: objectives.alignment_loss([jnp.tanh(x)], [y], weights=[STRENGTH]))
    for f in (objectives.cka_loss, own):
        loss = objectives.for_torch(f)
        for _ in range(3):
            loss(torch.tensor(X, requires_grad=True), torch.tensor(Y)).backward()
    assert len(traces) == 3  # Before it is compiled, the built-in loss gets one look at the values of its first batch.


def test_a_function_that_cannot_be_jitted():
    def loss(x, y, keep):
        return objectives.cka_loss(x[keep], y[keep]) if y.sum() < 1e9 else 0.0

    wrapped, student = objectives.for_torch(loss), torch.tensor(X, requires_grad=True)
    for rows in (30, 20, 30):
        (gradient,) = torch.autograd.grad(wrapped(student, torch.tensor(Y), torch.arange(40) < rows), student)
        close(gradient[:rows], -reference.cka_gradient(X[:rows], Y[:rows]))


def test_what_a_function_reads_may_change_between_steps(monkeypatch):
    strength, settings, table, array = 1.0, SimpleNamespace(strength=1.0), {"strength": 1.0}, np.ones(())
    readers = [lambda: strength, lambda: STRENGTH, lambda: settings.strength, lambda: table["strength"], lambda: array]
    schedule = optax.join_schedules([lambda step: table["strength"]], [])
    readers += [lambda: schedule(0), lambda: globals()["STRENGTH"]]
    losses = [objectives.for_torch(lambda x, y, read=read: read() * objectives.cka_loss(x, y)) for read in readers]
    losses.append(objectives.for_torch(wraps(objectives.cka_loss)(lambda x, y: strength * objectives.cka_loss(x, y))))
    tensors = torch.tensor(X, requires_grad=True), torch.tensor(Y)
    for strength in np.arange(1.0, 12).tolist():
        settings.strength = table["strength"] = array[()] = strength
        monkeypatch.setitem(globals(), "STRENGTH", strength)
        close([loss(*tensors).item() for loss in losses * 2], strength * LOSS, 0, 2e-6)


def test_a_function_gets_its_own_kind_of_dict():
    class Attributes(dict):
        def __getattr__(self, name):
            if name not in self:
                raise AttributeError(name)
            return self[name]

    loss = objectives.for_torch(lambda batch, weights: weights["cka"] * objectives.cka_loss(batch.x, batch.y))
    batch = Attributes(x=torch.tensor(X, requires_grad=True), y=torch.tensor(Y))
    loss(batch, defaultdict(lambda: 2.0)).backward()
    close(batch.x.grad, 2 * GRADIENT)


def test_a_measure_that_is_changed_does_not_change_its_equals():
    class Scaled(jaxsim.measures.CovarianceMeasure):
        is_distance = True

        def __init__(self, factor):
            self.factor = factor

        def compare(self, cross, x, y):
            return self.factor + 0 * cross.sum()

    loss, tensors = objectives.for_torch(objectives.alignment_loss), ([torch.tensor(X)], [torch.tensor(Y)])
    measure = Scaled(1)
    with torch.no_grad():
        values = [loss(*tensors, measure=measure).item()]
        measure.factor = 5
        values += [loss(*tensors, measure=other).item() for other in (measure, Scaled(1))]
    assert values == [1, 5, 1]


def test_a_function_that_keeps_a_log():
    log = []
    loss = objectives.for_torch(lambda x, y: log.append(objectives.cka_loss(x, y)) or log[-1])
    for _ in range(3):
        with torch.no_grad():
            loss(torch.tensor(X), torch.tensor(Y))
        close(log.pop(), LOSS)


def test_numpy_arguments_are_still_checked_and_shifted():
    loss, student = objectives.for_torch(objectives.alignment_loss), torch.tensor(X, requires_grad=True)
    close(loss([student], [Y.astype(float) + 1e9]).item(), LOSS)
    with pytest.raises(ValueError, match="not negative"):
        loss([student], [torch.tensor(Y)], weights=-np.ones(1))


def test_a_module_can_hold_copy_and_save_it():
    model = torch.nn.ModuleDict({"loss": objectives.for_torch(partial(objectives.cka_loss, reduce="tokens"))})
    tensors = torch.tensor(X, requires_grad=True), torch.tensor(Y)
    model["loss"](*tensors)
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    for held in (copy.deepcopy(model), torch.load(file, weights_only=False), model.train().to("cpu")):
        close(held["loss"](*tensors).item(), LOSS)
    assert not model.state_dict()


def test_the_value_and_the_student_may_be_changed_in_place():
    leaf = torch.tensor(X, requires_grad=True)
    student = leaf + 0
    value = objectives.for_torch(objectives.cka_loss)(student, torch.tensor(Y))
    value /= 2
    student.zero_()
    value.backward()
    close(leaf.grad, GRADIENT / 2)


def test_the_transformations_of_torch_func():
    loss, func = objectives.for_torch(objectives.cka_loss), torch.func
    x, y = torch.tensor(X), torch.tensor(Y)
    stack, gradients = torch.stack([x, 2 * x]), np.stack([GRADIENT, GRADIENT / 2])
    close(func.grad(loss)(x, y), GRADIENT)
    close(func.jvp(lambda x: loss(x, y), (x,), (x**2,))[1], np.vdot(GRADIENT, X**2), 2e-6)
    close(func.vmap(func.grad(loss), (0, None))(stack, y), gradients)
    close(func.grad(lambda stack: func.vmap(loss, (0, None))(stack, y).sum())(stack), gradients)
    func.vmap(loss, (0, None))(stack.requires_grad_(), y).sum().backward()
    close(stack.grad, gradients)


def test_a_second_derivative_is_refused_only_when_it_is_taken():
    loss, func, y = objectives.for_torch(objectives.cka_loss), torch.func, torch.tensor(Y)
    student = torch.tensor(X, requires_grad=True)
    (gradient,) = torch.autograd.grad(loss(student, y), student, create_graph=True)
    close(gradient.detach(), GRADIENT)
    x = student.detach()
    for second in (
        lambda: gradient.square().sum().backward(),
        lambda: func.jvp(lambda x: func.grad(loss)(x, y), (x,), (x,)),
        lambda: func.grad(lambda x: func.jvp(lambda x: loss(x, y), (x,), (x**2,))[1])(x),
    ):
        with pytest.raises(NotImplementedError, match="first derivatives only"):
            second()
