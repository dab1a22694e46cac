"""`sketched_cka` on layers that are wider than its sketch. The contract covers the others."""

import json

import jax
import numpy as np
import pytest
from data import close, ignore_huge_rows, normal

import jaxsim
from benchmarks import reference
from benchmarks.activations import synthetic
from jaxsim import streaming
from jaxsim._cli.main import main

pytestmark = ignore_huge_rows
A, B = synthetic(2500, [200, 150, 60]), synthetic(2500, [180, 64], seed=1)
EXACT = reference.matrix(reference.cka, A, B)
OPTIONS = {"measure": "sketched_cka", "width": 64}


def test_it_is_near_cka_and_exact_for_narrow_layers_in_the_same_call():
    result = np.asarray(jaxsim.pairwise(A, B, **OPTIONS))
    close(result, EXACT, 5e-3)
    close(result[2, 1], EXACT[2, 1])
    close(result[0, 0], jaxsim.sketched_cka(A[0], B[0], width=64), 5e-6)


def test_copies_of_a_flat_layer_do_not_share_their_frame():
    """With one frame for both, the core would be over twice too large."""
    x = normal(3000, 200)
    y = x + normal(3000, 200, seed=1)
    result = np.asarray(jaxsim.pairwise([x, y], **OPTIONS))
    close(result, reference.matrix(reference.cka, [x, y], [x, y]), 3e-2)


@pytest.mark.slow
def test_one_huge_row_and_padding_do_not_mislead_it():
    x, y = (np.tile(z, (8, 1)) for z in (A[0], B[0]))
    x[7777] *= 100
    mask = np.arange(len(x)) % 7 == 0
    found = jaxsim.sketched_cka(np.where(mask[:, None], x, np.nan), y, width=64, mask=mask)
    close(found, reference.cka(x[mask], y[mask]), 1e-3)


@pytest.mark.slow
def test_streamed_and_sharded():
    state = streaming.accumulate({"a": [x[at::2] for x in A], "b": [y[at::2] for y in B]} for at in (0, 1))
    close(streaming.compute(state, **OPTIONS), EXACT, 5e-3)
    rows = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("data",)), jax.P("data"))
    close(jaxsim.pairwise(*jax.device_put((A, B), rows), **OPTIONS), EXACT, 5e-3)


@pytest.mark.slow
def test_the_command_takes_the_width_and_the_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("a.npz", h0=A[0], h1=B[0])
    assert (
        main(["compare", "a.npz", "--measure", "sketched_cka", "--width", "64", "--seed", "3", "--json", "r.json"]) == 0
    )
    record = json.loads((tmp_path / "r.json").read_text())
    assert record["measure_options"] == {"width": 64, "seed": 3}
    close(record["values"][0][1], jaxsim.sketched_cka(A[0], B[0], width=64, seed=3), 5e-6)
    assert abs(record["values"][0][1] - jaxsim.sketched_cka(A[0], B[0], width=64)) > 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("limit, streamed", [("2MiB", True), ("1GiB", False)])
@pytest.mark.filterwarnings("always:The files hold")
def test_the_command_says_when_a_stream_undoes_the_gain(limit, streamed, tmp_path, capsys):
    np.save(tmp_path / "a.npy", np.tile(B[1], (4, 1)))
    flags = ["--measure", "sketched_cka", "--width", "16", "--memory-limit", limit]
    assert main(["compare", str(tmp_path / "a.npy"), *flags]) == 0
    assert ("sketched_cka saves no time" in capsys.readouterr().err) == streamed


@pytest.mark.slow
@pytest.mark.parametrize("mebibytes", [1024, 1320, 1500])
def test_it_keeps_to_the_memory_limit(mebibytes):
    layers, limit = [jax.ShapeDtypeStruct((32_768, 768), np.float32)] * 13, mebibytes * 2**20
    f = jax.jit(lambda a, b: jaxsim.pairwise(a, b, measure="sketched_cka", memory_limit=limit))
    assert f.lower(layers, layers).compile().memory_analysis().temp_size_in_bytes <= limit


@pytest.mark.parametrize("options", [{"width": 3}, {"width": 64.0}, {"seed": None}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be an integer"):
        jaxsim.sketched_cka(A[0], B[0], **options)
