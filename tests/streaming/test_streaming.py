import dataclasses
from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from data import close, ignore_huge_rows, normal, related, slow

import jaxsim
from benchmarks import reference
from benchmarks.activations import synthetic
from jaxsim import streaming

LAYERS = related(66, (5, 9, 40, 7, 5))
A, B = LAYERS[:3], LAYERS[3:]


def stream(a, b=None, cuts=(32, 64), **options):
    edges = [0, *cuts, len(a[0])]
    parts = [slice(*edge) for edge in zip(edges, edges[1:], strict=False)]
    return streaming.accumulate((dict(a=[x[p] for x in a], b=b and [y[p] for y in b]) for p in parts), **options)


def test_exact_equals_one_batch_however_it_is_cut():
    state = stream(A, B, cuts=(1, 2, 32, 64))
    assert state.count == 66
    close(streaming.compute(state, measure="nbs"), reference.matrix(reference.nbs, A, B))


@pytest.mark.slow
@pytest.mark.parametrize("b", [B, None])
def test_minibatch_weights_batches_and_counts_those_left_out(b):
    def hsic(x, y):
        return 20 * reference.hsic(x[:20], y[:20]) + 44 * reference.hsic(x[20:64] * 1.0, y[20:64])

    state = stream(A, b, cuts=(20, 64), estimator="minibatch")
    assert (state.count, state.skipped) == (64, 2)
    close(
        streaming.compute(state),
        reference.matrix(lambda x, y: hsic(x, y) / np.sqrt(hsic(x, x) * hsic(y, y)), A, b or A),
    )
    with pytest.raises(ValueError, match="estimator='minibatch', measure must be one of debiased_cka"):
        streaming.compute(state, measure="nbs")


def test_scales_offsets_and_undefined_layers():
    expected = reference.matrix(reference.cka, A, B)
    close(streaming.compute(stream([x * 1e25 for x in A], [y * 1e-25 for y in B])), expected)
    close(streaming.compute(stream([x.astype(float) + 1e9 for x in A], B)), expected)
    broken = [np.full_like(A[0], 0.1), np.where(np.eye(66, 9, -50), np.nan, A[1]), A[2]]
    close(streaming.compute(stream(broken, B)), expected * [[np.nan], [np.nan], [1]], nan=True)
    assert np.isnan(streaming.compute(streaming.init(A, B))).all()


def test_merge_laws():
    empty = streaming.init(A, B)
    p, q, r = (streaming.update(empty, [x[i::3] + i for x in A], [y[i::3] * (i + 1) for y in B]) for i in range(3))
    chex.assert_trees_all_equal(streaming.merge(empty, p), p, streaming.merge(p, empty))
    left, right = streaming.merge(streaming.merge(p, q), r), streaming.merge(p, streaming.merge(r, q))
    close(streaming.compute(left), np.asarray(streaming.compute(right)))
    padding = streaming.update(p, [x[:9] * np.nan for x in A], [y[:9] for y in B], mask=np.zeros(9))
    chex.assert_trees_all_equal(padding, p)
    nearly_full = replace(p, counts=jnp.array([[1, 2**32 - 1], [0, 0]], jnp.uint32))
    assert streaming.merge(nearly_full, q).count == 2**33 - 1 + 22
    with pytest.raises(ValueError, match="differ in names"):
        streaming.merge(p, streaming.init(A))


@pytest.mark.slow
@pytest.mark.parametrize("reduce", ["tokens", "mean", "last"])
def test_a_ragged_stream_compiles_a_few_times(reduce, caplog):
    x, y, lengths = normal(105, 9, 4), normal(105, 9, 3, seed=1), 1 + np.arange(105) // 12
    mask, state = np.arange(9) < lengths[:, None], streaming.init([x], [y], reduce=reduce)
    with jax.log_compiles():
        for size in range(1, 15):
            at = np.s_[size * (size - 1) // 2 : size * (size + 1) // 2, : lengths[size * (size + 1) // 2 - 1]]
            state = streaming.update(state, [jax.device_put(x[at])], [y[at]], mask=mask[at])
    assert sum("Compiling" in record.message for record in caplog.records) <= 3
    close(streaming.compute(state).values[0, 0], jaxsim.cka(x, y, mask=mask, reduce=reduce))


@pytest.mark.slow
def test_a_million_sorted_rows_inside_jit():
    x, y = related(1_000_000, (4, 3))
    x, y = (z[np.argsort(x[:, 0])] + 1000 for z in (x, y))

    def step(state, batch):
        return streaming.update(state, {"z": batch[0], "y": batch[1]}), None

    state, _ = jax.lax.scan(step, streaming.init({"y": y, "z": x}), (x.reshape(-1, 32, 4), y.reshape(-1, 32, 3)))
    assert state.count == 1_000_000
    for name in ("cka", "nbs"):
        close(streaming.compute(state, measure=name).values[0, 1], getattr(reference, name)(x, y), 5e-7, 0)


@pytest.mark.slow
@ignore_huge_rows
def test_a_hard_spectrum():
    a, b = synthetic(1024, [128] * 3), synthetic(1024, [128] * 2, seed=1)
    state = stream(a, b, cuts=range(128, 1024, 128))
    for name in ("cka", "nbs", "sqrt_cka"):
        close(streaming.compute(state, measure=name), reference.matrix(getattr(reference, name), a, b), 5e-5, 0)


@pytest.mark.slow
def test_a_state_restored_by_orbax_goes_on(tmp_path):
    state = stream([x[:32] for x in A], [y[:32] for y in B], cuts=())
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", streaming.init(A, B))
    rest = [x[32:] for x in A], [y[32:] for y in B]
    chex.assert_trees_all_equal(streaming.update(restored, *rest), streaming.update(state, *rest))


def test_the_stored_fields():
    """docs/formats.md describes these. A change needs a new version and a migration."""
    x = np.float32([[0, 1], [2, 1], [4, 4]])
    state = streaming.update(streaming.init([x], [x[:, 0]]), [x], [x[:, 0]])
    fields = {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}
    sides = [f".sides[{i}].{name}" for i in (0, 1) for name in ("scale", "finite", "mean", "own[0]")]
    assert list(fields) == [".version", ".counts", *sides, ".cross[0]"]
    assert state.version == 1 and state.counts.tolist() == [[0, 3], [0, 0]] and state.sides[0].scale == 2
    close(state.sides[0].mean.sum(0), [2, 2])
    close(state.sides[0].own[0].sum(0) * 4, [[8, 6], [6, 6]])
    close(state.cross[0].sum(0) * 4, [[8], [6]])


def test_errors_name_the_layer_and_keep_the_work():
    for batch, message in [
        (dict(a=[A[0], A[0], A[2]], b=B), "Batch 1: layer '1' of a .* made for 9"),
        (dict(a=A[:2], b=B), "layer '2' of a is missing"),
        (dict(a=A, b=[*B, A[0]]), "layer '2' of b is not in the state"),
        (dict(a=A), "made with b"),
    ]:
        with pytest.raises(ValueError, match=message) as caught:
            streaming.accumulate([dict(a=A, b=B), batch])
        assert caught.value.state.count == 66
    with pytest.raises(ValueError, match="needs about 298.0 GiB.*minibatch"):
        streaming.init([normal(2, 200_000)])


def test_progress_shows_only_when_wanted(capsys):
    stream(A, B)
    assert capsys.readouterr().err == ""
    stream(A, B, progress=True)
    assert "3batch" in capsys.readouterr().err


@pytest.mark.slow
def test_a_state_from_a_later_release_is_refused():
    state = streaming.update(streaming.init(A, B), A, B)
    later = dataclasses.replace(state, version=np.int32(2))
    for use in (streaming.compute, lambda x: streaming.merge(state, x), lambda x: streaming.update(x, A, B)):
        with pytest.raises(ValueError, match="format version 2"):
            use(later)
    merged = jax.jit(streaming.merge)(state, later)
    assert merged.version == 2 and np.isnan(jax.jit(streaming.compute)(merged)).all()


@pytest.mark.parametrize(
    "b, pairs, measure",
    [
        (B, [("2", 0), (0, "1"), (2, -1)], "nbs"),
        slow(None, [(1, 0), (0, 1), (1, 1)], "linear_r2"),
        slow(None, [(2, 0), (2, 2)], "cka_chance"),
        slow(B, [(2, 1), (0, 0)], "debiased_cka"),
        slow(None, [(2, 1), (1, 1), (0, 2)], "debiased_cka"),
    ],
)
def test_chosen_pairs_equal_those_of_all_pairs(b, pairs, measure):
    estimator = "minibatch" if measure == "debiased_cka" else "exact"
    chosen, every = (stream(A, b, estimator=estimator, pairs=own) for own in (pairs, None))
    rows, columns = np.array(pairs, int).T
    found = streaming.compute(streaming.merge(chosen, chosen), measure=measure)
    close(found, np.asarray(streaming.compute(streaming.merge(every, every), measure=measure))[rows, columns])
    assert found.names[0] == ("2" if len(set(rows)) == len(rows) else f"{rows[0]} vs {columns[0]}")


def test_matched_layers_keep_one_product_each(tmp_path):
    a, b = {"y": A[0], "x": A[1]}, {"x": B[0], "y": B[1]}
    state = streaming.update(streaming.init(a, b, pairs="matched"), a, b)
    assert state.version == 2 and [x.shape for x in state.cross] == [(2, 5, 5), (2, 9, 7)]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        found = streaming.compute(checkpointer.restore(tmp_path / "state", streaming.init(a, b, pairs="matched")))
    assert isinstance(found, jaxsim.LayerSeries) and found.names == ("y", "x")
    close(found, [reference.cka(a[name], b[name]) for name in a])
    with pytest.raises(ValueError, match="format version 4"):
        streaming.compute(replace(state, version=np.int32(4)))
    with pytest.raises(ValueError, match="as many layers in one set as in the other"):
        streaming.init(A, B, pairs="matched")


@pytest.mark.slow
def test_many_layers_of_one_width():
    a = related(66, [3] * 18 + [4])
    close(streaming.compute(stream(a, B, cuts=(32,))), reference.matrix(reference.cka, a, B))
