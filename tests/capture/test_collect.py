import subprocess
import sys
import tracemalloc
from collections import OrderedDict

import jax.numpy as jnp
import numpy as np
import pytest
from data import normal

from jaxsim import JaxsimWarning
from jaxsim.capture import collect
from jaxsim.io import load

X, WORDS = normal(10, 3, 2), ["a", "bb"] * 4 + ["chèvre", "a"]
PARTS = [np.s_[:4], np.s_[4:8], np.s_[8:]]
NAMES = "stem/Dense_0", "../block#2", "A:b", "a:b", "x" * 300


@pytest.fixture(params=["memory", "disk"])
def where(request, tmp_path):
    return {"directory": tmp_path / "run" if request.param == "disk" else None}


def test_every_form_of_result(where):
    readers = [lambda p: dict.fromkeys(NAMES, X[p]), lambda p: (jnp.bfloat16(X[p]), X[p].T.copy().T)]
    named, (half, turned), words = collect(iter(PARTS), *readers, lambda p: WORDS[p], **where)
    assert isinstance(named, OrderedDict) and tuple(named) == NAMES and words.tolist() == WORDS
    np.testing.assert_equal([*named.values(), turned], [X] * 6)
    assert half.dtype == "bfloat16" and np.array_equal(half, jnp.bfloat16(X))
    if folder := where["directory"]:
        assert isinstance(turned, np.memmap) and tuple(load(folder / "0")) == NAMES
        assert sorted(path.name for path in folder.parent.glob("*/*")) == ["0", "1", "2", "jaxsim.json"]
        with pytest.raises(ValueError, match="results of 3 readers"):
            load(folder)


def test_keep_marks_samples_or_positions(where):
    lengths = np.array([0, 0, 0, 0, 1, 2, 1, 2, 3, 1])
    mask = np.arange(3) < lengths[:, None]
    np.testing.assert_equal(collect(PARTS, lambda p: X[p], keep=lambda p: lengths[p] > 0, **where), X[4:])
    with pytest.raises(ValueError, match="Batch 1, keep: mask holds integers that look like lengths"):
        collect(PARTS, lambda p: X[p], keep=lambda p: lengths[p], **where)
    batches = [(p, lengths[p].max() or 1) for p in PARTS]
    readers = lambda b: X[b[0], : b[1]], lambda b: X[b[0], : b[1]].reshape(-1, 2), lambda b: WORDS[b[0]]
    found = collect(batches, *readers, keep=lambda b: mask[b[0], : b[1]], **where)
    np.testing.assert_equal(found, (X[mask], X[mask], np.repeat(WORDS, lengths)))


def test_a_reused_buffer(where):
    def batches(buffer=np.empty((5, 3, 2), np.float32)):  # noqa: B008
        for part in (X[:5], X[5:]):
            buffer[:] = part
            yield buffer

    np.testing.assert_equal(collect(batches(), lambda x: x, **where), X)


@pytest.mark.parametrize(
    "bad, message",
    [
        ({"x": X[:, :2]}, r"Batch 1, reader 1: a sample of layer 'x' has shape \(2, 2\), but had \(3, 2\).*keep="),
        ({"x": X[:1]}, "Batch 1, reader 1: layer 'x' has shape .* 10 samples"),
        ({"x": X, "y": X}, "Batch 1, reader 1: .* the layers 'y'"),
        ({"x": X.astype(float)}, "layer 'x' has dtype float64"),
        ({"x": None}, "layer 'x' must be an array"),
    ],
)
def test_an_error_names_the_batch_and_keeps_the_earlier_result(bad, message, tmp_path):
    collect([X], lambda x: {"good": x}, directory=tmp_path)
    before = sorted(tmp_path.iterdir())
    with pytest.raises((ValueError, TypeError), match=message):
        collect([{"x": X}, bad], lambda _: X, lambda batch: batch, directory=tmp_path)
    assert sorted(tmp_path.iterdir()) == before
    np.testing.assert_equal(dict(load(tmp_path)), {"good": X})


def test_a_readers_own_error_and_no_batches():
    with pytest.raises(KeyError) as caught:
        collect([{"x": X}, {}], lambda batch: batch["x"])
    assert caught.value.args == ("x",) and "Batch 1" in caught.value.__notes__[0]
    with pytest.raises(ValueError, match="no batches"):
        collect([], np.array)


def test_only_an_earlier_collection_is_replaced(tmp_path):
    np.save(tmp_path / "own.npy", X)
    with pytest.raises(ValueError, match="own.npy, which collect did not write"):
        collect([X], np.array, directory=tmp_path)
    first = collect([X], lambda x: {"z": x, "old": x}, directory=tmp_path / "run")
    np.save(tmp_path / "run/labels.npy", np.arange(10))
    collect([X], lambda x: {"z": -x}, directory=tmp_path / "run")
    np.testing.assert_equal(dict(load(tmp_path / "run")), {"z": -first["z"], "labels": np.arange(10)})


def test_memory_on_disk_does_not_grow_with_the_batches(tmp_path):
    def peak(batches):
        tracemalloc.start()
        collect(range(batches), lambda _: [np.ones((256, 256), np.float32)] * 2, directory=tmp_path)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(100) < 1.2 * peak(10) < 2**20


def test_progress_shows_only_when_wanted(capsys):
    collect([X], np.array)
    assert capsys.readouterr().err == ""
    collect([X], np.array, progress=True)
    assert "1/1" in capsys.readouterr().err


def test_a_users_file_in_a_subfolder_stays(tmp_path):
    collect([X], np.array, np.array, directory=tmp_path)
    (tmp_path / "0/notes.txt").write_text("mine")
    _, named = collect([X], np.negative, lambda x: {"x": x, "words": WORDS}, directory=tmp_path)
    assert (tmp_path / "0/notes.txt").read_text() == "mine" and named["words"].tolist() == WORDS
    assert list(load(tmp_path / "1")) == ["x", "words"]


def test_a_cache_that_only_acts_as_a_mapping():
    class Cache:
        def __init__(self, layers):
            self.keys = layers.keys
            self.items = layers.items
            self.layers = layers

        def __getitem__(self, key):
            return list(self.layers)[key] if isinstance(key, int) else self.layers[key]

        def __len__(self):
            return len(self.layers)

    found = collect(PARTS, lambda p: Cache({"hook_embed": X[p], "blocks.0": -X[p]}))
    np.testing.assert_equal(list(found.items()), [("hook_embed", X), ("blocks.0", -X)])


@pytest.mark.parametrize("sizes", [(4, 1), (1, 4)])
@pytest.mark.filterwarnings("ignore:The first batch holds one sample")
def test_a_reader_that_squeezes_a_batch_of_one(sizes):
    with pytest.raises(ValueError, match="Batch 1: .* lost its axis of samples. squeeze"):
        collect([X[:size, 0] for size in sizes], np.squeeze)
    with pytest.raises(TypeError, match="no axis of samples. squeeze"):
        collect([X[:size, 0, :1] for size in sizes], np.squeeze)


def test_it_may_squeeze_every_batch():
    with pytest.warns(JaxsimWarning, match=r"holds one sample, but its result has shape \(2,\)"):
        collect([{"x": X[:1, 0]}] * 3, lambda batch: batch["x"].squeeze())


@pytest.mark.slow
def test_the_next_run_removes_the_draft_of_one_that_was_killed(tmp_path):
    code = (
        "import signal, sys, numpy, jaxsim;"
        "read = lambda last: signal.raise_signal(signal.SIGTERM) if last else numpy.ones((2, 3));"
        "jaxsim.capture.collect([False, True], read, directory=sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path]).returncode and list(tmp_path.glob(".*/new/*.npy"))
    collect([X], np.array, directory=tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["000-values.npy", "jaxsim.json"]
