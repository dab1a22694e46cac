import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from data import normal
from safetensors.numpy import save_file

import jaxsim
from jaxsim.io import load

LAYERS = {f"layer{i}": normal(10, 3, seed=i) for i in (1, 2, 10)}


def saved(folder, kind, layers=LAYERS):
    path = folder / f"run{kind}"
    if kind == ".npz":
        np.savez_compressed(path, **layers)
    elif kind == ".safetensors":
        save_file(layers, path)
    else:
        path.mkdir()
        for name, x in layers.items():
            np.save(path / name, x)
    return path


@pytest.mark.parametrize("kind", [".npz", ".safetensors", ""])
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
    with pytest.warns(UserWarning, match="block1, embed, head"):
        jaxsim.adjacent(load(path))
    assert jaxsim.adjacent(load(path, layers=["embed", "block1", "head"])).names == ("block1", "head")


@pytest.mark.parametrize("kind", [".npz", ".safetensors", ".npy"])
def test_damaged_files(tmp_path, kind):
    path = saved(tmp_path, "") / "layer1.npy" if kind == ".npy" else saved(tmp_path, kind)
    whole = path.read_bytes()
    for content in (b"", whole[:20], whole[:-30], pickle.dumps(LAYERS)):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"Cannot read .*{path.name}"):
            load(path)


@pytest.mark.parametrize("kind", [".npz", ""])
def test_object_arrays_are_never_unpickled(tmp_path, kind):
    with pytest.raises(ValueError, match="pickled objects"):
        load(saved(tmp_path, kind, {"x": np.array([{}, {}])}))
