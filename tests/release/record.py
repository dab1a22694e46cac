"""What a release promises, and the command that writes it down: `python tests/release/record.py FOLDER`.

Run it with that release's jaxsim on the path. `test_release.py` holds every later release to each folder here.
"""

import argparse
import contextlib
import dataclasses
import inspect
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp

import jaxsim
from jaxsim import capture, gram, io, objectives, stats, streaming
from jaxsim._cli.main import main


def layer(width, seed):
    """From a formula, since NumPy does not promise to keep its random streams."""
    i, j = np.ogrid[1:25, 1 : width + 1]
    return np.float32(np.sin(i * j * (0.7 + seed) + i * i * j * j / 3) + np.cos(i + j) + seed)


X, Y, Z = layer(5, 0), layer(40, 1), layer(7, 2)
A, B = {"x": X, "y": Y}, {"z": Z}
MASK, LABELS = np.arange(24) % 5 > 0, np.arange(24) % 3
STREAMS = {
    "exact": dict(estimator="exact"),
    "minibatch": dict(estimator="minibatch"),
    "exact_pairs": dict(estimator="exact", pairs=[("y", "z"), ("x", "z")]),
    "minibatch_pairs": dict(estimator="minibatch", pairs=[("y", "z"), ("x", "z")]),
}
WEIGHTS = np.arange(24) % 4
WEIGHTED_STREAMS = {"weighted": STREAMS["exact"], "weighted_pairs": STREAMS["exact_pairs"]}
RUNNING = {f"running_{measure}": measure for measure in ("nbs", "cka", "ridge_cca")}
STORED_STEPS, LATER_STEPS = range(6), range(6, 9)  # The later ones use the stored solution, and then find a new one.
COMMANDS = {
    "compare": "compare a.npz b.npz --mask mask.npy --permutations 20",
    "compare_streamed": "compare a.npz --measure nbs --method svd --batch-size 16",
    "profile": "profile a.npz --labels labels.npy --k 2 4",
}


def with_gradient(f, *others, **options):
    return lambda: jax.jit(jax.value_and_grad(lambda x: f(x, *others, **options)))(X)


VALUES = {
    "cka": with_gradient(jaxsim.cka, Y, mask=MASK),
    "debiased_cka": with_gradient(jaxsim.debiased_cka, Z),
    "rbf_cka": with_gradient(jaxsim.rbf_cka, Y, bandwidth=0.5),
    "sqrt_cka": with_gradient(jaxsim.sqrt_cka, Z),
    "cka_chance": with_gradient(jaxsim.cka_chance, Z),
    "nbs": with_gradient(jaxsim.nbs, Y),
    "shape_distance": with_gradient(jaxsim.shape_distance, Z, method="polar"),
    "procrustes_distance": with_gradient(jaxsim.procrustes_distance, Z, mask=MASK),
    "cka_loss": with_gradient(objectives.cka_loss, Y, debiased=True),
    "nbs_loss": with_gradient(objectives.nbs_loss, Z),
    "procrustes_loss": with_gradient(objectives.procrustes_loss, Y),
    "alignment_loss": with_gradient(
        lambda x: objectives.alignment_loss([x, x**2], [Y, Z], measure="procrustes_distance", weights=[1, 3])
    ),
    "redundancy_loss": with_gradient(lambda x: objectives.redundancy_loss([x, Y, Z])),
    "pairwise": lambda: jaxsim.pairwise(A, measure="nbs", method="eigh"),
    "paired": lambda: jaxsim.paired([X, Y], [Z, X], measure=jaxsim.debiased_cka),
    "adjacent": lambda: jaxsim.adjacent([z.reshape(8, 3, -1) for z in (X, Y, Z)], reduce="mean"),
    "align": lambda: jaxsim.align(X, Z),
    "discrepancy": lambda: jaxsim.discrepancy(A, B),
    "gram.envelope": lambda: gram.envelope(gram.linear(Y), gram.rbf(X)),
    "gram.fidelity": with_gradient(lambda x: gram.fidelity(gram.linear(x), gram.center(Y @ Y.T))),
    "gram.bures_distance": lambda: gram.bures_distance(gram.linear(X), gram.linear(Y)),
    "permutation_test": lambda: stats.permutation_test(X, Z, key=jax.random.key(0), permutations=19),
    "interval": lambda: stats.interval(X, Y),
    "influence": lambda: stats.influence(X, Y),
    "cca": with_gradient(jaxsim.cca, Z, power=2),
    "svcca": lambda: jaxsim.svcca(X, Z, variance=0.9),
    "pwcca": lambda: jaxsim.pwcca(X, Z),
    "linear_r2": lambda: jaxsim.linear_r2(X, Y, mask=MASK),
    "ridge_cca": lambda: jaxsim.ridge_cca(X, Y, ridge=0.1),
    "gulp": lambda: jaxsim.gulp(X, Z),
    "rsa": lambda: jaxsim.rsa(X, Y, distance="euclidean", compare="pearson"),
    "distance_correlation": lambda: jaxsim.distance_correlation(X, Y),
    "neighbours": lambda: [f(X, Y, k=4) for f in (jaxsim.mutual_knn, jaxsim.jaccard_knn, jaxsim.cknna)],
    "sketched_cka": lambda: jaxsim.sketched_cka(X, Y),
    "tall cka_loss": with_gradient(objectives.cka_loss, Z, mask=MASK),
    "tall debiased loss": with_gradient(objectives.cka_loss, Z, debiased=True, mask=MASK),
    "ridge_cca as a loss": with_gradient(lambda x: objectives.alignment_loss([x], [Z], measure="ridge_cca")),
    "gulp as a loss": with_gradient(lambda x: objectives.redundancy_loss([x, Z], measure="gulp")),
    "gram_mse": with_gradient(jaxsim.gram_mse, Y),
    "row_cosine": with_gradient(jaxsim.row_cosine, Z[:, :5]),
    "unit_matching": with_gradient(jaxsim.unit_matching, Z),
    "effective_rank": with_gradient(jaxsim.effective_rank),
    "heldout_r2": lambda: jaxsim.heldout_r2(X, Z, groups=np.arange(24) // 2),
    "probe_accuracy": lambda: jaxsim.probe_accuracy(A, LABELS),
    "gram_loss": with_gradient(objectives.gram_loss, Z),
    "weighted nbs_loss": with_gradient(objectives.nbs_loss, Z, sample_weight=WEIGHTS),
    "wide weighted cka_loss": with_gradient(objectives.cka_loss, Y, sample_weight=WEIGHTS),
    "per_example": with_gradient(
        lambda x: objectives.alignment_loss([x.reshape(2, 12, 5)], [Y.reshape(2, 12, 40)], per_example=True)
    ),
    "whole_batch": lambda: whole_batch_share(),
}
RESULTS = {
    "LayerMatrix": lambda: jaxsim.pairwise(A | {"dead": 0 * X}, B),
    "LayerSeries": lambda: jaxsim.adjacent(A | B, measure="nbs"),
    "Profile": lambda: jaxsim.profile(A, LABELS, k=(2, 4)),
    "Discrepancy": lambda: jaxsim.discrepancy(A, B),
    "Envelope": lambda: jaxsim.envelope(X, Z),
    "Interval": lambda: stats.interval(X, Y),
    "PermutationTest": lambda: stats.permutation_test(X, Z, key=jax.random.key(0), permutations=19),
    "PairwisePermutationTest": lambda: stats.pairwise_permutation_test(A, B, key=jax.random.key(0), permutations=19),
    "Difference": lambda: stats.difference(X, Y, Z, key=jax.random.key(0)),
    "LinearMap": lambda: jaxsim.fit_map(X, Z, kind="ridge"),
}
# What two readers give. The names are out of alphabetical order, and one is no legal file name.
COLLECTED = {"head": X, "block/1: ü": Z.astype(jax.numpy.bfloat16)}, np.array(["cat", "dog", "horse"])[LABELS]


def value(name):
    return [np.asarray(leaf, float).tolist() for leaf in jax.tree.leaves(VALUES[name]())]


def parameters(f):
    if inspect.isclass(f) and issubclass(f, Warning):  # It has no signature of its own.
        return []
    found = inspect.signature(f).parameters.values()
    return [f"{p.kind.name} {p.name}" + f"={p.default!r}" * (p.default is not p.empty) for p in found]


def signatures():
    """The parameters of each public function and class, and the public attributes of each class."""
    found = {}
    for name in jaxsim.__all__:
        item = getattr(jaxsim, name)
        inner = {f"{name}.{own}": getattr(item, own) for own in item.__all__} if inspect.ismodule(item) else None
        for path, public in (inner or {name: item}).items():
            fields = [field.name for field in dataclasses.fields(public)] if dataclasses.is_dataclass(public) else []
            members = [own for own in dir(public) if own[0] != "_"] if inspect.isclass(public) else []
            found[path] = {"parameters": parameters(public), "attributes": sorted({*fields, *members})}
    return found


def flags():
    """The arguments of each command, read from the parser that `main` builds."""
    spy = mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit)
    with spy as parse, contextlib.suppress(SystemExit):
        main([])
    (commands,) = (action.choices for action in parse.call_args.args[0]._actions if isinstance(action.choices, dict))
    return {
        f"{name} {flag}": {
            "form": f"nargs={action.nargs} default={action.default} required={action.required and flag[0] == '-'}",
            "choices": list(action.choices or ()),
        }
        for name, command in commands.items()
        for action in command._actions
        for flag in action.option_strings or [action.dest]
    }


def result_of(command):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        np.savez("a.npz", **A, dead=0 * X)
        np.savez("b.npz", **B)
        np.save("mask.npy", MASK)
        np.save("labels.npy", LABELS)
        assert main([*COMMANDS[command].split(), "--json", "out.json"]) == 0
        return Path("out.json").read_text()


def batch(rows):
    return [{name: x[rows] for name, x in layers.items()} for layers in (A, B)]


def whole_batch_share():
    state = streaming.accumulate(dict(a=[X[rows]], b=[Z[rows]]) for rows in (np.s_[:14], np.s_[14:]))
    whole = objectives.whole_batch(state, measure="nbs")
    return jax.value_and_grad(lambda x: whole([x], [Z[:14]]))(X[:14])


def running_init(name):
    options = dict(measure=RUNNING[name], decay=0.75, refresh=4, pairs=[("y", "z"), ("x", "z")], weights=[1, 3])
    return objectives.running_init(A, B, **options)


@jax.jit
def running_step(state, students, teachers):
    return jax.value_and_grad(lambda x: objectives.running_loss(state, x, teachers), has_aux=True)(students)


def running_steps(state, steps):
    """The state after these steps, and each one's loss and gradients."""
    results = []
    for step in steps:
        (loss, state), gradients = running_step(state, *batch((5 * step + np.arange(12)) % 24))
        results += [loss, gradients["x"], gradients["y"]]
    return state, [np.asarray(result, float).tolist() for result in results]


def checkpoint(path, state):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, state)
    (path / "commit_success.txt").write_text("")  # it holds the absolute path


def collect(directory):
    layers, labels = COLLECTED
    readers = (lambda rows: {name: x[rows] for name, x in layers.items()}, lambda rows: labels[rows])
    return capture.collect([np.s_[:14], np.s_[14:]], *readers, directory=directory)


def write(folder):
    folder.mkdir()
    for name, facts in dict(signatures=signatures(), flags=flags(), values={v: value(v) for v in VALUES}).items():
        lines = (f"{json.dumps(key)}: {json.dumps(fact)}" for key, fact in facts.items())
        (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for command in COMMANDS:
        (folder / f"{command}.json").write_text(result_of(command))
    (folder / "results").mkdir()
    for kind, make in RESULTS.items():
        io.save_result(folder / "results" / f"{kind}.json", make())
    collect(folder / "collected")
    for name, options in STREAMS.items():
        checkpoint(folder / name, streaming.update(streaming.init(A, B, **options), *batch(np.s_[:14])))
    for name, options in WEIGHTED_STREAMS.items():
        state = streaming.update(streaming.init(A, B, **options), *batch(np.s_[:14]), sample_weight=WEIGHTS[:14])
        checkpoint(folder / name, state)
    for name in RUNNING:
        state, _ = running_steps(running_init(name), STORED_STEPS)
        checkpoint(folder / name, state)
        np.savez(folder / f"{name}.npz", *jax.tree.leaves(state))
        (folder / f"{name}.json").write_text(json.dumps(running_steps(state, LATER_STEPS)[1]) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]).absolute())
