from collections import OrderedDict

import jax
import numpy as np
import pytest
from data import close, related

from benchmarks import reference
from jaxsim import objectives, streaming

LAYERS = related(20, [5] * 18)
X, Y = LAYERS[:2]
LOSSES = {
    "cka": lambda x, y: 1 - reference.cka(x, y),
    "debiased_cka": lambda x, y: 1 - reference.debiased_cka(x, y),
    "nbs": lambda x, y: 1 - reference.nbs(x, y),
    "procrustes_distance": lambda x, y: reference.procrustes_distance(x, y) ** 2 / len(x),
}


def test_single_losses():
    close(objectives.cka_loss(X, Y), LOSSES["cka"](X, Y))
    close(objectives.cka_loss(X, Y, debiased=True), LOSSES["debiased_cka"](X, Y))
    close(objectives.nbs_loss(X, Y), LOSSES["nbs"](X, Y))
    close(objectives.procrustes_loss(X, Y), LOSSES["procrustes_distance"](X, Y))


@pytest.mark.parametrize(
    "students, teachers, pairs",
    [
        (4, 12, [(0, 0), (1, 4), (2, 7), (3, 11)]),
        (5, 13, [(0, 0), (1, 3), (2, 6), (3, 9), (4, 12)]),
        (1, 3, [(0, 2)]),
        (3, 1, [(2, 0)]),
    ],
)
def test_default_pairs(students, teachers, pairs):
    a, b = LAYERS[:students], LAYERS[-teachers:]
    close(objectives.alignment_loss(a, b), np.mean([LOSSES["cka"](a[i], b[j]) for i, j in pairs]))


@pytest.mark.parametrize("measure", LOSSES)
def test_named_pairs_and_weights(measure):
    students, teachers = {"s": X, "r": Y}, {"unused": X * np.nan, "t": LAYERS[2], "u": LAYERS[3]}
    loss = objectives.alignment_loss(students, teachers, measure=measure, pairs=[("r", "t"), (0, -1)], weights=[1, 3])
    close(loss, (LOSSES[measure](Y, LAYERS[2]) + 3 * LOSSES[measure](X, LAYERS[3])) / 4)


def test_redundancy_counts_a_collapsed_layer_as_one():
    value, gradient = jax.value_and_grad(objectives.redundancy_loss)([X, Y, np.ones_like(X)])
    close(value, (reference.cka(X, Y) + 2) / 3)
    assert not gradient[2].any() and gradient[0].any()


@pytest.mark.parametrize(
    "options, message",
    [
        (dict(pairs=[("blok1", 0)]), "No layer of students is named 'blok1'. The nearest names are: 'block1'"),
        (dict(pairs=[(0, 5)]), "no layer 5 of teachers"),
        (dict(pairs=[0, 1]), "pairs must list"),
        (dict(weights=[1, 2]), "one entry for each of the 1 pairs"),
        (dict(weights=[-1]), "not negative"),
        (dict(measure="kca"), "measure must be one of"),
    ],
)
def test_errors(options, message):
    with pytest.raises(ValueError, match=message):
        objectives.alignment_loss({"head": X, "block1": Y}, [X], **options)


def test_the_same_names_in_another_order_meet_by_name():
    students, teachers = OrderedDict(p=X, q=Y), OrderedDict(q=Y, p=X)
    close(objectives.alignment_loss(students, teachers), 0)
    state = objectives.running_init(students, teachers, measure="cka")
    close(objectives.running_loss(state, students, teachers)[0], 0)
    close(objectives.whole_batch(streaming.accumulate([dict(a=students, b=teachers)])).value, 0)
