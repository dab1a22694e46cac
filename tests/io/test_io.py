import json
import pickle
import subprocess
import sys
from subprocess import PIPE

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from data import normal
from safetensors.numpy import save_file

import jaxsim
from jaxsim import JaxsimWarning
from jaxsim.io import load, load_result, save_result

LAYERS = {f"layer{i}": normal(10, 3, seed=i) for i in (1, 2, 10)}


def saved(folder, kind, layers=LAYERS):
    path = folder / f"run{kind}"
    if kind == ".npz":
        np.savez_compressed(path, **layers)
    elif kind == ".safetensors":
        save_file(layers, path)
    elif kind == ".h5":
        with pytest.importorskip("h5py").File(path, "w") as file:
            file.update(layers)
    elif kind == " shards":
        path.mkdir()
        for i, names in enumerate((list(layers)[:1], list(layers)[1:])):
            save_file({name: layers[name] for name in names}, path / f"model-{i}.safetensors")
    else:
        path.mkdir()
        for name, x in layers.items():
            np.save(path / name, x)
    return path


@pytest.mark.parametrize("kind", [".npz", ".safetensors", ".h5", " shards", ""])
def test_formats(tmp_path, kind):
    path = saved(tmp_path, kind)
    assert list(load(path)) == list(LAYERS)
    np.testing.assert_equal(dict(load(path)), LAYERS)
    assert list(load(path, layers=["layer10", "layer?"])) == ["layer10", "layer1", "layer2"]
    with pytest.raises(ValueError, match="nearest names are: 'layer2'"):
        load(path, layers="layr2")


def test_memory_maps_and_bfloat16(tmp_path):
    assert isinstance(load(saved(tmp_path, "") / "layer2.npy")["layer2"], np.memmap)
    assert load(saved(tmp_path, ".safetensors", {"x": np.ones((3, 2), jnp.bfloat16)}))["x"].dtype == jnp.bfloat16


def test_a_lost_order_warns_where_it_matters(tmp_path):
    path = saved(tmp_path, "", dict(zip(["embed", "block1", "head"], LAYERS.values(), strict=True)))
    with pytest.warns(JaxsimWarning, match="block1, embed, head"):
        jaxsim.adjacent(load(path))
    with pytest.warns(JaxsimWarning, match="block1, embed, head"):
        jaxsim.plot.heatmap(jaxsim.pairwise(load(path)))
    assert jaxsim.adjacent(load(path, layers=["embed", "block1", "head"])).names == ("block1", "head")


@pytest.mark.parametrize("kind", [".npz", ".safetensors", ".h5", ".npy"])
def test_damaged_files(tmp_path, kind):
    path = saved(tmp_path, "") / "layer1.npy" if kind == ".npy" else saved(tmp_path, kind)
    whole = path.read_bytes()
    for content in (b"", whole[:20], whole[:-30], pickle.dumps(LAYERS)):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"Cannot read .*{path.name}"):
            load(path)


@pytest.mark.parametrize("kind", [".npz", ""])
def test_object_arrays_are_never_unpickled(tmp_path, kind):
    with pytest.raises(ValueError, match="Cannot read .*[Oo]bject"):
        load(saved(tmp_path, kind, {"x": np.array([{}, {}])}))


def test_types_that_numpy_does_not_know(tmp_path):
    x = LAYERS["layer1"]
    jnp.save(tmp_path / "half.npy", jnp.bfloat16(x))
    for path in (tmp_path / "half.npy", saved(tmp_path, ".npz", {"half": x.astype(jnp.bfloat16)})):
        assert np.array_equal(load(path)["half"], x.astype(jnp.bfloat16))
    small = {str(kind): x.astype(kind) for kind in (jnp.float8_e4m3fn, jnp.float8_e5m2)}
    for name, found in load(saved(tmp_path, ".safetensors", small)).items():
        assert found.dtype == small[name].dtype and jaxsim.cka(found, small[name].astype(np.float32)) == 1
    np.save(tmp_path / "small.npy", x.astype(jnp.float8_e4m3fn))
    with pytest.raises(ValueError, match="small.npy: NumPy stored its 8-bit floats without their kind"):
        load(tmp_path / "small.npy")


def test_hdf5_groups_text_and_stored_order(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "run.hdf5", "w", track_order=True) as file:
        file.update({"stem": np.ones(2), "h/10": np.ones(2), "h/9": np.ones(2), "labels": ["é", "b"], "step": 3})
    found = load(tmp_path / "run.hdf5")
    assert list(found) == ["stem", "h/9", "h/10", "labels"] and found["labels"].tolist() == ["é", "b"]


def test_shards_that_repeat_a_name(tmp_path):
    for name, x in LAYERS.items():
        save_file({"activations": x}, tmp_path / f"{name}.safetensors")
    np.testing.assert_equal(list(load(tmp_path).items()), list(LAYERS.items()))
    save_file({"activations": x, "more": x}, tmp_path / "batch.safetensors")
    with pytest.raises(ValueError, match="several of its files hold 'activations'.*collect"):
        load(tmp_path)


def test_another_format_says_how_to_convert_it(tmp_path):
    (tmp_path / "run.mat").touch()
    with pytest.raises(ValueError, match="run.mat must be .*numpy.savez"):
        load(tmp_path / "run.mat")


def results():
    names, v = ("é\n", "$b"), jnp.array([[0.1, np.nan], [np.inf, -np.inf]])
    envelope = jaxsim.Envelope(v, v, v, *[jnp.eye(2, dtype=int)] * 2, v, v, v, v)
    yield jaxsim.LayerMatrix(v[None], names, names[::-1], "nbs")
    yield jaxsim.LayerSeries(np.float64([0.1, 1e-300]), names, "own")
    yield jaxsim.Profile(names, (4, 8), v[0, :1], v[0, 1:], v[0], v[1], v[0], v, v, v[0])
    yield jaxsim.Discrepancy(envelope, names, names, v[0, 0], v[0, 1], True)
    yield jaxsim.stats.PairwisePermutationTest(*[v] * 6, names, names, "cka")
    yield jaxsim.stats.Interval(*v.ravel())


def test_results_come_back_whole(tmp_path):
    for result in results():
        save_result(tmp_path / "result.json", result)
        json.loads((tmp_path / "result.json").read_text(), parse_constant=pytest.fail)
        found = load_result(tmp_path / "result.json")
        jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), found, result)


@pytest.mark.parametrize(
    "old, new, message",
    [
        ('"format_version": 1', '"format_version": 2', "format version 2, so it needs a later release"),
        ('"format_version"', '"version"', "not a result of jaxsim"),
        ('"rows"', '"row"', "'rows' is missing"),
        ('"$b",', "", "values do not match its names"),
        ("}", "", "cut off"),
    ],
)
def test_a_result_that_cannot_be_read(tmp_path, old, new, message):
    path = tmp_path / "result.json"
    save_result(path, next(results()))
    text = path.read_text()
    path.write_text(text, encoding="utf-16", newline="\r\n")
    assert load_result(path).measure == "nbs"
    path.write_text(text.replace(old, new))
    with pytest.raises(ValueError, match=message):
        load_result(path)


def test_a_file_keeps_the_measures_options(tmp_path):
    def shifted(x, y, by, unused):
        return (x * y).sum() + by

    layers = [np.random.default_rng(0).normal(size=(9, 3))] * 2
    ranks = [jaxsim.pairwise(layers, measure="mutual_knn", k=np.int64(k)) for k in (3, 4)]
    own = jaxsim.paired(layers, layers, measure=shifted, by=np.inf, unused=np.ones(2))
    stacked = jax.tree.map(lambda *values: np.stack(values), *ranks)
    for result, options in ((ranks[0], {"k": 3}), (ranks[1][:, 0], {"k": 4}), (own, {"by": np.inf}), (stacked, None)):
        save_result(tmp_path / "result.json", result)
        assert load_result(tmp_path / "result.json").measure_options == options


def test_a_failed_save_keeps_the_file(tmp_path):
    (tmp_path / "result.json").write_text("earlier")
    with pytest.raises(TypeError, match="must be one of LayerMatrix"):
        save_result(tmp_path / "result.json", np.ones(3))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.fixture
def h5py():
    return pytest.importorskip("h5py")


def test_hdf5_data_that_lies_in_a_missing_file(h5py, tmp_path):
    x = LAYERS["layer1"]
    with h5py.File(tmp_path / "source.h5", "w") as file:
        file["x"] = x
    layout = h5py.VirtualLayout(x.shape, x.dtype)
    layout[:] = h5py.VirtualSource("source.h5", "x", x.shape)
    with h5py.File(tmp_path / "run.h5", "w") as file:
        file.create_virtual_dataset("virtual", layout)
        file.update(linked=h5py.ExternalLink("source.h5", "x"), own=x)
    np.testing.assert_equal(list(load(tmp_path / "run.h5").values()), [x] * 3)

    h5py.File(tmp_path / "source.h5", "w").close()
    with pytest.raises(ValueError, match="'virtual' in .* its source x is missing from"):
        load(tmp_path / "run.h5", layers="virtual")
    (tmp_path / "source.h5").unlink()
    with pytest.raises(ValueError, match="'virtual' in .* its source source.h5 is missing"):
        load(tmp_path / "run.h5", layers="virtual")
    with pytest.raises(ValueError, match="'linked' in .* a link to x in source.h5, which is missing"):
        load(tmp_path / "run.h5")
    assert list(load(tmp_path / "run.h5", layers="own")) == ["own"]


def test_hdf5_rows_that_were_never_written(h5py, tmp_path):
    with h5py.File(tmp_path / "run.h5", "w") as file:
        file.create_dataset("x", (10, 3), "f4", chunks=(4, 3), compression="gzip")[:8] = 1
    with pytest.warns(JaxsimWarning, match="Parts of /x in .* were never written"):
        load(tmp_path / "run.h5")


def test_hdf5_with_a_filter_that_is_not_installed(h5py, tmp_path):
    with h5py.File(tmp_path / "run.h5", "w") as file:
        data = file.create_dataset("x", (4, 3), "f4", chunks=(4, 3), compression=32015, allow_unknown_filter=True)
        data.id.write_direct_chunk((0, 0), b"compressed by Zstd")
    with pytest.raises(ValueError, match="filter 32015.*hdf5plugin"):
        load(tmp_path / "run.h5")


def test_hdf5_that_another_process_is_writing(h5py, tmp_path):
    code = "import sys, h5py; file = h5py.File(sys.argv[1], 'w'); file['x'] = [1, 2]; print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code, tmp_path / "run.h5"], stdin=PIPE, stdout=PIPE) as writer:
        writer.stdout.readline()
        with pytest.raises(ValueError, match="another program has it open for writing"):
            load(tmp_path / "run.h5")
        writer.communicate(b"\n")


def test_a_sparse_matrix_is_not_read_as_its_parts(tmp_path):
    scipy.sparse.save_npz(tmp_path / "run.npz", scipy.sparse.csr_array(LAYERS["layer1"]))
    with pytest.raises(ValueError, match="sparse matrix of SciPy's"):
        load(tmp_path / "run.npz")
