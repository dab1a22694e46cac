"""Set-up for the tests and the docstring examples: four CPU devices, float32 and strict broadcasting."""

import gc
import os
import sys

os.environ["MPLBACKEND"] = "Agg"
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"  # process groups stay on loopback
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the workers share one GPU

import jax  # noqa: E402
import numpy as np  # noqa: E402
import pytest  # noqa: E402

from jaxsim._inputs import mistakes  # noqa: E402

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")

# These have no examples, and need PyTorch, Pillow or h5py.
collect_ignore = [
    "jaxsim/_capture/pytorch",
    "jaxsim/_pretrained/images.py",
    "jaxsim/_pretrained/models.py",
    "jaxsim/_pretrained/reader.py",
    "jaxsim/_pretrained/run.py",
    "jaxsim/_torch",
    "jaxsim/torch.py",
    "jaxsim/_io/hdf5.py",
    "tests/torch_bridge/two_ranks.py",
    "tests/capture/hooked_ranks.py",
]


def pytest_addoption(parser):
    parser.addoption("--fast-compile", action="store_true", help="with JAX 0.10, leave XLA's machine code unoptimised")


def compiles_fast(config):
    """Most of the gain comes from XLA's older emitters, which later releases of JAX have dropped."""
    return config.getoption("--fast-compile") and jax.__version_info__ < (0, 11)


def pytest_configure(config):
    """The flags go into the environment, where the processes that the tests start find them too."""
    if compiles_fast(config):
        flags = [
            "--xla_backend_optimization_level=0",
            "--xla_llvm_disable_expensive_passes=true",
            "--xla_cpu_parallel_codegen_split_count=1",
            "--xla_cpu_use_fusion_emitters=false",
        ]
        os.environ["XLA_FLAGS"] = " ".join([*os.environ.get("XLA_FLAGS", "").split(), *flags])


def pytest_runtest_setup(item):
    if item.get_closest_marker("optimised") and compiles_fast(item.config):
        pytest.skip("its bound is for the rounding of optimised machine code")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if isinstance(item, pytest.DoctestItem):  # each compiles programs of its own
            item.add_marker("slow")


def pytest_collection_finish():
    """Tracing makes many small objects, and each full collection would walk through all imported modules again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _example_names(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        import jaxsim

        doctest_namespace.update(np=np, jax=jax, jaxsim=jaxsim, tmp_path=request.getfixturevalue("tmp_path"))


@pytest.fixture(scope="module", autouse=True)
def _release_programs():
    """Thousands of live compiled programs would exhaust the process's memory maps."""
    yield
    jax.clear_caches()
    mistakes._lengths_seen.clear()


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def plan(monkeypatch):
    """`plan("gpu")` runs that hardware's plans and solvers on whichever device is here."""
    return lambda hardware: monkeypatch.setenv("JAXSIM_HARDWARE", hardware)


@pytest.fixture
def nnx():
    from data import import_nnx

    return import_nnx()
