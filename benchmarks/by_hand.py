"""The losses as a user would write them in JAX: the ten lines that the library's must beat."""

import jax.numpy as jnp


def _centred(x):
    x = x.astype(jnp.float32)
    return x - x.mean(axis=tuple(range(x.ndim - 1)), keepdims=True)


def _product(x, y):
    rows = tuple(range(x.ndim - 1))
    return jnp.tensordot(x, y, (rows, rows))


def _cosine(k, l):
    return jnp.sum(k * l) / (jnp.linalg.norm(k) * jnp.linalg.norm(l))


def debiased_cka_loss(student, teacher):
    def u_centred(x):
        n, off_diagonal = len(x), 1 - jnp.eye(len(x))
        k = x @ x.T * off_diagonal
        return (k - (k.sum(0)[None] + k.sum(1)[:, None] - k.sum() / (n - 1)) / (n - 2)) * off_diagonal

    return 1 - _cosine(u_centred(_centred(student)), u_centred(_centred(teacher)))


def cka_loss(student, teacher):
    x, y = _centred(student), _centred(teacher)
    if x.ndim == 2 and len(x) < x.shape[1]:  # the Gram matrices are then the smaller ones
        return 1 - _cosine(x @ x.T, y @ y.T)
    return 1 - jnp.sum(_product(x, y) ** 2) / (jnp.linalg.norm(_product(x, x)) * jnp.linalg.norm(_product(y, y)))


def cka_loss_in_bfloat16(student, teacher):
    """The layers are centred and rounded to bfloat16 again, so that each product takes one pass."""
    x, y = ((z - z.mean(axis=0, keepdims=True, dtype=jnp.float32)).astype(z.dtype) for z in (student, teacher))
    xx, yy, xy = (jnp.matmul(a.T, b, preferred_element_type=jnp.float32) for a, b in ((x, x), (y, y), (x, y)))
    return 1 - jnp.sum(xy**2) / (jnp.linalg.norm(xx) * jnp.linalg.norm(yy))


def nbs_loss(student, teacher):
    x, y = _centred(student), _centred(teacher)
    return 1 - jnp.linalg.svd(_product(x, y), compute_uv=False).sum() / jnp.sqrt(jnp.sum(x * x) * jnp.sum(y * y))
