"""The errors of an accelerator's plan: on the device, or on a CPU with the device's rounding simulated."""

from contextlib import nullcontext
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import DotAlgorithmPreset

import jaxsim
from benchmarks import reference, rounding
from benchmarks.harness import ON_CPU

# A third of what is promised, since a real card may round a little differently.
BOUNDS = {"cka": 1e-5 / 3, "debiased_cka": 1e-5 / 3, "nbs": 3e-5 / 3, "nbs gradient": 5e-4 / 3, "nbs subgradient": 1e-4}
PRESETS = {
    "gpu": ("F32_F32_F32", "BF16_BF16_F32_X6", "TF32_TF32_F32_X3", "BF16_BF16_F32_X3", "TF32_TF32_F32"),
    "tpu": ("BF16_BF16_F32_X6", "BF16_BF16_F32_X3"),
}


def degenerate(x):
    """A layer of rank 8 made from `x`, and one that holds a quarter of its units four times."""
    return [x[:, :8] @ x[:8], np.tile(x[:, : x.shape[1] // 4], 4)]


class Errors:
    """The worst errors between two sets of layers, each joined by the `degenerate` forms of its first layer."""

    def __init__(self, a, b):
        (low, copies), (other, _) = degenerate(a[0]), degenerate(b[0])
        self.a, self.b = [*a, low, copies], [*b, other, copies]
        self.values = {
            f.__name__: reference.matrix(f, self.a, self.b)
            for f in (reference.cka, reference.debiased_cka, reference.nbs)
        }
        self.gradients = [(x, y, reference.nbs_gradient(x, y)) for x, y in zip(a, b, strict=False)]
        self.kinks = [(low, b[0]), (copies, b[0]), (a[0], other), (low, copies)]

    def __call__(self):
        found = {
            name: np.abs(np.asarray(jaxsim.pairwise(self.a, self.b, measure=name)) - expected).max()
            for name, expected in self.values.items()
        }
        gradient = jax.jit(jax.grad(jaxsim.nbs))
        found["nbs gradient"] = np.max(
            [np.linalg.norm(gradient(x, y) - g) / np.linalg.norm(g) for x, y, g in self.gradients]
        )
        found["nbs subgradient"] = np.max([reference.subgradient_excess(gradient(x, y), x, y) for x, y in self.kinks])
        return found


def precision(bench):
    for name in PRESETS.get(jax.default_backend(), ()):
        _preset(bench, DotAlgorithmPreset[name])
    if ON_CPU:
        modes = {f"simulated, {mode}": partial(rounding.simulated, mode) for mode in rounding.MODES}
    else:
        modes = {"default": nullcontext, "highest": partial(jax.default_matmul_precision, "highest")}
    for samples in (256, 2048)[bench.quick :]:
        (a, source), (b, _) = (bench.layers(side, 2, bench.size(samples)) for side in (0, 1))
        errors = Errors(a, b)
        for mode, context in modes.items():
            with context():
                for quantity, error in errors().items():
                    bench.add(work=f"{quantity}, n = {len(a[0]):,}, {mode}", error=float(error), data=source)


def _preset(bench, preset):
    """Positive entries, so that any bias adds up."""
    x = np.random.default_rng(0).random((bench.size(4096),) * 2, np.float32)
    exact = x[:64].astype(np.float64) @ x
    work = f"a product of {len(x):,} x {len(x):,} in {preset.name}"
    try:
        notes = dict(error=lambda found: np.abs(found[:64] / exact - 1).max(), operations=2 * len(x) ** 3)
        bench.run(work, partial(jnp.matmul, precision=preset), x, x, **notes)
    except jax.errors.JaxRuntimeError as error:  # a card before Ampere
        bench.add(work=f"{work}: not on this device", reason=str(error))
