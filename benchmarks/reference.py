"""Plain float64 NumPy and SciPy versions of the definitions. They share no code with the library."""

import itertools

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import pdist, squareform
from scipy.stats import rankdata


def center(x):
    x = np.asarray(x, np.float64).reshape(len(x), -1)
    return x - x.mean(axis=0)


def gram(x):
    x = center(x)
    return x @ x.T


def cosine(k, l):
    return np.vdot(k, l) / np.sqrt(np.vdot(k, k) * np.vdot(l, l))


def cka(x, y):
    x, y = center(x), center(y)
    if len(x) < max(x.shape[1], y.shape[1]):
        return cosine(x @ x.T, y @ y.T)
    return np.sum((x.T @ y) ** 2) / (np.linalg.norm(x.T @ x) * np.linalg.norm(y.T @ y))


def sketched_cka(x, y, width=256, seed=0):
    """What it estimates."""
    return cka(x, y)


def u_center(k):
    n, k = len(k), np.array(k, np.float64)
    np.fill_diagonal(k, 0)
    columns, rows, total = k.sum(0), k.sum(1), k.sum()
    k -= columns[None] / (n - 2)
    k -= rows[:, None] / (n - 2) - total / ((n - 1) * (n - 2))
    np.fill_diagonal(k, 0)
    return k


def hsic(x, y):
    return np.sum(u_center(gram(x)) * u_center(gram(y))) / (len(x) * (len(x) - 3))


def hsic_by_quadruples(x, y):
    k, l = x @ x.T, y @ y.T
    quadruples = itertools.permutations(range(len(x)), 4)
    return np.mean([k[i, j] * (l[i, j] + l[q, r] - 2 * l[i, q]) for i, j, q, r in quadruples])


def center_between_groups(k, groups):
    """Keep the entries between different groups, less their least-squares fit by a term for each row and column."""
    groups = np.asarray(groups)
    is_between = groups[:, None] != groups[None]
    fit = np.linalg.solve(np.diag(is_between.sum(axis=1)) + is_between, np.sum(k * is_between, axis=1))
    return (k - fit[:, None] - fit[None]) * is_between


def debiased_cka(x, y, groups=None):
    if groups is None:
        return cosine(u_center(gram(x)), u_center(gram(y)))
    return cosine(center_between_groups(gram(x), groups), center_between_groups(gram(y), groups))


def rbf(x, bandwidth=1.0):
    k = gram(x)
    distances = np.diag(k)[:, None] + np.diag(k)[None] - 2 * k
    k = np.exp(-distances / (2 * bandwidth**2 * np.median(distances)))
    return k - k.mean(0)[None] - k.mean(1)[:, None] + k.mean()


def rbf_cka(x, y, bandwidth=1.0):
    return cosine(rbf(x, bandwidth), rbf(y, bandwidth))


def sqrt_cka(x, y):
    (u, s, _), (v, t, _) = (np.linalg.svd(center(z), full_matrices=False) for z in (x, y))
    return s @ (u.T @ v) ** 2 @ t / (np.linalg.norm(s) * np.linalg.norm(t))


def cka_chance(x, y):
    k, l = gram(x), gram(y)
    return np.trace(k) * np.trace(l) / ((len(k) - 1) * np.linalg.norm(k) * np.linalg.norm(l))


def fidelity(x, y):
    x, y = (np.linalg.qr(z.T, mode="r").T if z.shape[1] > len(z) else z for z in (center(x), center(y)))
    return np.linalg.svd(x.T @ y, compute_uv=False).sum()


def nbs(x, y):
    return fidelity(x, y) / (np.linalg.norm(center(x)) * np.linalg.norm(center(y)))


def shape_distance(x, y):
    return np.arccos(min(nbs(x, y), 1))


def procrustes_distance(x, y):
    return np.sqrt(max(np.sum(center(x) ** 2) + np.sum(center(y) ** 2) - 2 * fidelity(x, y), 0))


def unit_columns(x):
    x = np.asarray(x, np.float64).reshape(len(x), -1)
    return unit_rows(center(x - x[0]).T).T


def basis(x):
    u, s, _ = np.linalg.svd(unit_columns(x), full_matrices=False)
    return u[:, s > 1e-6 * s[0]]


def cca(x, y, power=1):
    return np.mean(np.linalg.svd(basis(x).T @ basis(y), compute_uv=False) ** power)


def svcca(x, y, variance=0.99):
    def leading(z):
        u, s, _ = np.linalg.svd(center(z), full_matrices=False)
        last = np.searchsorted(np.cumsum(s**2) / np.sum(s**2), variance)
        return u[:, s > (1 - 1e-5) * s[last]]

    return cca(leading(x), leading(y))


def pwcca(x, y):
    u = basis(x)
    p, rho, _ = np.linalg.svd(u.T @ basis(y), full_matrices=False)
    return np.average(rho, weights=np.abs((u @ p).T @ center(x)).sum(axis=1))


def partly_white(x, ridge):
    if ridge == 0:
        return basis(x)
    u, s, _ = np.linalg.svd(center(x), full_matrices=False)
    e = s**2 / np.sum(s**2)
    return u * np.sqrt(e / (e + ridge))


def ridge_cca(x, y, ridge=1e-3):
    return nbs(partly_white(x, ridge), partly_white(y, ridge))


def gulp(x, y, ridge=1e-2):
    return np.linalg.norm(gram(partly_white(x, ridge)) - gram(partly_white(y, ridge)))


def rsa(x, y, distance="correlation", compare="spearman"):
    u, v = (pdist(np.asarray(z, np.float64), distance) for z in (x, y))
    if compare == "spearman":  # without the last digits, so that equal distances tie
        u, v = (rankdata(np.round(z / z.max(), 12)) for z in (u, v))
    return cosine(u, v) if compare == "cosine" else cosine(u - u.mean(), v - v.mean())


def distance_correlation(x, y):
    return np.sqrt(cosine(*(center(center(squareform(pdist(center(z)))).T) for z in (x, y))))


def linear_r2(x, y):
    x, y = unit_columns(x), center(y)
    return 1 - np.sum((y - x @ np.linalg.lstsq(x, y, rcond=1e-6)[0]) ** 2) / np.sum(y**2)


def neighbours(z, k):
    """For narrow layers by the differences of the unit rows, which keep the smallest angles too."""
    unit = unit_rows(z)
    squares = np.sum(unit**2, axis=1)
    distances = squareform(pdist(unit, "sqeuclidean")) if unit.shape[1] <= 64 else 2 * cosine_distances(z)
    distances[squares == 0] = distances[:, squares == 0] = 2
    np.fill_diagonal(distances, np.inf)
    last = np.sort(distances, axis=1)[:, [min(k, len(z)) - 1]]
    distances = np.where(np.isclose(distances, last, rtol=2e-6, atol=0), last, distances)  # these count as ties
    return np.argsort(distances, axis=1, kind="stable")[:, :k]


def mutual_knn(x, y, k=10):
    return np.mean([len(set(p) & set(q)) for p, q in zip(neighbours(x, k), neighbours(y, k), strict=True)]) / k


def jaccard_knn(x, y, k=10):
    both = zip(map(set, neighbours(x, k)), map(set, neighbours(y, k)), strict=True)
    return np.mean([len(p & q) / len(p | q) for p, q in both])


def cknna(x, y, k=10):
    def h(a, b):
        return np.sum(a * b.T) + a.sum() * b.sum() / ((n - 1) * (n - 2)) - 2 * a.sum(0) @ b.sum(1) / (n - 2)

    n, p, q = len(x), 1 - cosine_distances(x), 1 - cosine_distances(y)
    near_x, near_y = np.zeros((2, n, n))
    near_x[np.arange(n)[:, None], neighbours(x, k)] = near_y[np.arange(n)[:, None], neighbours(y, k)] = 1
    both = near_x * near_y
    return h(both * p, both * q) / np.sqrt(h(near_x * p, near_x * p) * h(near_y * q, near_y * q))


def unit_rows(z):
    z = np.asarray(z, np.float64)
    return z / np.maximum(np.linalg.norm(z, axis=1, keepdims=True), 1e-300)


def gram_mse(x, y):
    return np.mean((cosine_distances(x) - cosine_distances(y)) ** 2)


def row_cosine(x, y):
    return np.mean(np.sum(unit_rows(x) * unit_rows(y), axis=1))


def ridge_predictions(x, y, new, penalties):
    """For each penalty, what a ridge fit of y on x, with an intercept, predicts for the new rows."""
    new, mean, x, y = new - x.mean(axis=0), y.mean(axis=0), center(x), center(y)
    if len(x) < x.shape[1]:
        own, left, right = x @ x.T, new @ x.T, y
    else:
        own, left, right = x.T @ x, new, x.T @ y
    values, vectors = np.linalg.eigh(own)
    left, right = left @ vectors, vectors.T @ right
    return np.array([mean + left / (values + penalty) @ right for penalty in penalties])


def auto_ridges(x):
    """The powers of ten, and 3% of the median direction's share of the variance if that is less."""
    s = np.linalg.svd(center(x), compute_uv=False)
    squares = s[s > 1e-6 * s[0]] ** 2
    lowest = 0.03 * squares[len(squares) // 2] / squares.sum() if len(squares) else 1
    return np.append(10.0 ** np.arange(-6, 1), min(lowest, 1e-6))


def heldout_predictions(x, y, ridge="auto", groups=None):
    """By fitting again without each group."""
    x, y = center(x), np.asarray(y, np.float64)
    groups = np.arange(len(x)) if groups is None else np.asarray(groups)
    penalties = np.sum(x**2) * (auto_ridges(x) if ridge == "auto" else np.array([ridge]))
    predictions = np.zeros((len(penalties), *y.shape))
    for group in np.unique(groups):
        out = groups == group
        predictions[:, out] = ridge_predictions(x[~out], y[~out], x[out], penalties)
    return predictions


def heldout_r2(x, y, ridge="auto", groups=None):
    y = center(y)
    return 1 - np.sum((heldout_predictions(x, y, ridge, groups) - y) ** 2, axis=(1, 2)).min() / np.sum(y**2)


def probe_accuracy(x, labels, ridge="auto", groups=None):
    classes, codes = np.unique(labels, return_inverse=True)
    predictions = heldout_predictions(x, np.eye(len(classes))[codes], ridge, groups)
    return np.mean(predictions.argmax(axis=2) == codes, axis=1).max()


def unit_matching(x, y):
    correlations = unit_rows(center(x).T) @ unit_rows(center(y).T).T
    return correlations[linear_sum_assignment(correlations, maximize=True)].mean()


def effective_rank(x, power=1, centred=True):
    s = np.linalg.svd(center(x) if centred else np.asarray(x, np.float64), compute_uv=False)
    shares = s[s > 1e-6 * s[0]] ** power
    shares /= shares.sum()
    return np.exp(-np.sum(shares * np.log(shares)))


def cka_gradient(x, y):
    x, y = center(x), center(y)
    own, cross = x.T @ x, x.T @ y
    norms = np.linalg.norm(own) * np.linalg.norm(y.T @ y)
    return 2 * (y @ cross.T - np.sum(cross**2) / np.sum(own**2) * x @ own) / norms


def debiased_cka_gradient(x, y):
    k, l = (u_center(gram(z)) for z in (x, y))
    return 2 * (l / np.linalg.norm(l) - cosine(k, l) * k / np.linalg.norm(k)) @ center(x) / np.linalg.norm(k)


def nbs_gradient(x, y):
    """In x. Directions that hold only the rounding error of float32 inputs are left out."""
    x, y = center(x), center(y)
    (u, s, vt), (p, t, _) = (np.linalg.svd(z, full_matrices=False) for z in (x, y))
    (i,), (j,) = np.nonzero(s > 1e-7 * s[0]), np.nonzero(t > 1e-7 * t[0])
    a, b = u[:, i] * s[i], p[:, j] * t[j]
    left, values, right = np.linalg.svd(b.T @ a, full_matrices=False)
    norms = np.linalg.norm(x) * np.linalg.norm(y)
    return (b @ left @ right @ vt[i] - values.sum() * x / np.sum(x * x)) / norms


def subgradient_excess(gradient, x, y):
    """How far a gradient of NBS in x is from being valid, where NBS has a kink.

    The fidelity's subgradients are the G = YQ with ‖Q‖₂ ≤ 1 and ⟨G, X⟩ = ‖XᵀY‖*. Q is read through a ridge of
    1e-3 of Y's largest singular value, so the rounding error of G may not exceed that in any direction.
    """
    x, y, value = center(x), center(y), fidelity(x, y)
    g = np.asarray(gradient, np.float64) * np.linalg.norm(x) * np.linalg.norm(y) + value * x / np.sum(x * x)
    u, s, _ = np.linalg.svd(y, full_matrices=False)
    q = np.vstack([u.T @ g / np.hypot(s, 1e-3 * s[0])[:, None], (g - u @ (u.T @ g)) / (1e-3 * s[0])])
    return max(np.linalg.norm(q, 2) - 1, abs(np.sum(g * x) / value - 1))


def matrix(f, a, b):
    return np.array([[f(x, y) for y in b] for x in a])


def fisher_ratio(z, labels):
    groups = [np.asarray(z, np.float64)[labels == c] for c in np.unique(labels)]
    pairs = list(itertools.combinations(groups, 2))
    between = np.mean([np.sum((p.mean(0) - q.mean(0)) ** 2) for p, q in pairs])
    return between / np.mean([p.var(0).sum() + q.var(0).sum() for p, q in pairs])


def cosine_distances(z):
    return 1 - unit_rows(z) @ unit_rows(z).T


def cosine_separation(z, labels):
    distances, same = cosine_distances(z), labels[:, None] == labels[None]
    return distances[~same].mean() / distances[same & ~np.eye(len(z), dtype=bool)].mean()


def label_entropies(z, labels, k):
    shares = [np.unique(row, return_counts=True)[1] / k for row in labels[neighbours(z, k)]]
    return np.array([-np.sum(p * np.log2(p)) for p in shares])


def participation_ratio(z):
    return np.trace(gram(z)) ** 2 / np.sum(gram(z) ** 2)


def outliers(*layers, mask=True, factor=5):
    """The counted rows above `factor` times the median norm of any layer's counted, non-zero rows."""
    norms = [np.linalg.norm(np.asarray(x, np.float64), axis=-1) for x in layers]
    return mask & np.any([norm > factor * np.median(norm[mask & (norm > 0)]) for norm in norms], axis=0)
