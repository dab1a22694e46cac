"""The worst float32 error against float64. For two files, both must hold the same tokens."""

import jax
import numpy as np

import jaxsim
from benchmarks import reference


def accuracy(bench):
    for samples in (300, 1024, 5000):
        (a, source), (b, _) = (bench.layers(side, count, bench.size(samples)) for side, count in ((0, 5), (1, 3)))
        n = len(a[0])
        names = ("cka", "debiased_cka", "sqrt_cka", "nbs")
        expected = {name: reference.matrix(getattr(reference, name), a, b) for name in names}

        def add(work, error, n=n, source=source):
            bench.add(work=f"{work}, n = {n:,}", error=float(np.max(error)), data=source)

        for name, options in [
            *((name, {}) for name in names),
            *(("nbs", {"method": m}) for m in ("eigh", "svd", "polar")),
        ]:
            found = jaxsim.pairwise(a, b, measure=name, **options)
            add(" ".join([name, *options.values()]), np.abs(np.asarray(found) - expected[name]))
        batches = [dict(a=[x[i : i + 512] for x in a], b=[y[i : i + 512] for y in b]) for i in range(0, n, 512)]
        state = jaxsim.streaming.accumulate(batches, progress=False)
        for name in ("cka", "sqrt_cka", "nbs"):
            add(f"streamed {name}", np.abs(np.asarray(jaxsim.streaming.compute(state, measure=name)) - expected[name]))
        e = jaxsim.discrepancy(a, b).envelope
        add(
            "bounds, largest violation",
            [0, *-np.diff([e.lower, e.tight_lower, e.nbs, e.tight_upper, e.upper], axis=0).ravel()],
        )
        pairs = [(a[1], b[1]), (a[2], b[2]), (a[3], a[1])]
        gradients = [(jax.grad(jaxsim.nbs)(x, y), reference.nbs_gradient(x, y)) for x, y in pairs]
        add(
            "nbs gradient, relative",
            [np.linalg.norm(found - wanted) / np.linalg.norm(wanted) for found, wanted in gradients],
        )
        if n < 2000:
            k, l = (jaxsim.gram.linear(np.stack(layers)) for layers in (a, b))
            add("gram.nbs", np.abs(np.asarray(jaxsim.gram.nbs(k[:, None], l)) - expected["nbs"]))


def sketch_errors(bench):
    """The worst over 5 x 3 layers and three seeds. The flat layers are white noise, with a CKA from 0.1 to 0.9."""
    (a, source), (b, _) = (bench.layers(side, count, bench.size(8192)) for side, count in ((0, 5), (1, 3)))
    noise = np.random.default_rng(0).standard_normal((9, *a[0].shape), np.float32)
    flat = [noise[0] + size * own for size, own in zip((0.2, 0.5, 1, 2, 4, 0.2, 1, 4), noise[1:], strict=True)]
    for data, (x, y) in {source: (a, b), "flat": (flat[:5], flat[5:])}.items():
        exact = reference.matrix(reference.cka, x, y)
        for width in [16] if bench.quick else (64, 128, 256, 512):
            seeds = range(1 if bench.quick else 3)
            found = [jaxsim.pairwise(x, y, measure="sketched_cka", width=width, seed=seed) for seed in seeds]
            bench.add(work=f"sketched_cka, width {width}, {data}", error=float(np.abs(np.array(found) - exact).max()))
