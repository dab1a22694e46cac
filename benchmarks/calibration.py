"""False-positive rates and interval coverage by seeded simulation: `python -m benchmarks.calibration`."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxsim import stats


def over_trials(trial, trials):
    return np.asarray(jax.jit(lambda keys: jax.lax.map(trial, keys))(jax.random.split(jax.random.key(0), trials)))


def sequences(key, count, length, width):
    """Tokens that share their sequence's topic."""
    topic, noise = jax.random.split(key)
    return jax.random.normal(topic, (count, 1, width)) + 0.5 * jax.random.normal(noise, (count, length, width))


def false_positives(design, trials, measure="cka"):
    """The share of tests on unrelated data that give p ≤ 0.05."""

    def trial(key):
        kx, ky, km, key = jax.random.split(key, 4)
        options = dict(key=key, permutations=99, measure=measure)
        if design == "family-wise":
            a, b = (list(jax.random.normal(k, (4, 32, 8)).cumsum(axis=0)) for k in (kx, ky))
            return stats.pairwise_permutation_test(a, b, **options).adjusted_p_value.min()
        if design == "rows":
            return stats.permutation_test(*(jax.random.normal(k, (32, 16)) for k in (kx, ky)), **options).p_value
        mask = jnp.arange(8)[None] < jax.random.randint(km, (24, 1), 2, 9) if design == "padded tokens" else None
        x, y = (sequences(k, 24, 8, 8) for k in (kx, ky))
        return stats.permutation_test(x, y, reduce="tokens", mask=mask, **options).p_value

    return np.mean(over_trials(trial, trials) <= 0.0501)


def coverage(similarity, trials, samples=128, width=16, design="rows"):
    """The share of 95% intervals that hold the population CKA, which is the squared correlation here."""

    def trial(key):
        if design == "tokens":
            x, noise = (sequences(k, samples, 8, width) for k in jax.random.split(key))
        else:
            x, noise = jax.random.normal(key, (2, samples, width))
        if design == "dominant samples":
            size = jnp.where(jax.random.uniform(jax.random.fold_in(key, 1), (samples, 1)) < 0.02, 10, 1)
            x, noise = size * x, size * noise
        found = stats.interval(x, similarity**0.5 * x + (1 - similarity) ** 0.5 * noise, reduce="tokens")
        return (found.low <= similarity) & (similarity <= found.high)

    return np.mean(over_trials(trial, trials))


if __name__ == "__main__":
    for design in ("rows", "tokens", "padded tokens", "family-wise"):
        rates = {measure: false_positives(design, 2000, measure) for measure in ("cka", "debiased_cka", "nbs")}
        print(f"false positives, {design}:", ", ".join(f"{name} {rate:.1%}" for name, rate in rates.items()))
    for case in [
        (128, 16, "rows"),
        (128, 256, "rows"),
        (2048, 16, "rows"),
        (32, 16, "rows"),
        (128, 16, "dominant samples"),
        (128, 16, "tokens"),
    ]:
        print(f"coverage, {case}:", ", ".join(f"{coverage(s, 1000, *case):.1%} at {s}" for s in (0, 0.5, 0.9)))
