"""Every rule's formula in plain float64 NumPy, with loops and deleted rows in place of masks."""

import itertools

import numpy as np
from scipy import stats
from scipy.sparse.csgraph import connected_components

norm = np.linalg.norm


def squared_distances(x):
    return np.square(x[:, None] - x).sum(-1)


def clip(x, radius):
    return np.array([row if norm(row) <= radius else row * radius / norm(row) for row in x])


def cosine(a, b):
    return a @ b / (norm(a) * norm(b)) if a.any() and b.any() else 0.0


def trimmed_mean(x, f):
    return np.sort(x, axis=0)[f : len(x) - f].mean(0)


def near_median(x, count):
    x = np.sort(x, axis=0)
    order = np.argsort(np.abs(x - np.median(x, axis=0)), axis=0, kind="stable")
    return np.take_along_axis(x, order[:count], axis=0).mean(0)


def krum_scores(x, f):
    count = max(1, len(x) - f - 2)
    return [np.sort(np.delete(row, i))[:count].sum() for i, row in enumerate(squared_distances(x))]


def krum_picks(x, f, count):
    left = list(range(len(x)))
    return [left.pop(np.argmin(krum_scores(x[left], f))) for _ in range(count)]


def multi_krum_picks(x, f):
    return np.argsort(krum_scores(x, f), kind="stable")[: len(x) - f]


def bulyan_of_trimmed_means(x, f):
    left, means = list(range(len(x))), []
    for _ in range(len(x) - 2 * f):
        means.append(trimmed_mean(x[left], min(f, (len(left) - 1) // 2)))
        left.pop(np.argmin(norm(x[left] - means[-1], axis=1)))
    return near_median(np.array(means), len(x) - 4 * f)


def rfa(x, weights, iters=10):
    point = np.zeros(x.shape[1])
    for _ in range(iters):
        point = np.average(x, axis=0, weights=weights / np.maximum(1e-5, norm(x - point, axis=1)))
    return point


def robust_lr(x, weights, theta):
    agreed = np.abs(np.sign(x).sum(0)) >= min(theta, len(x))
    return np.where(agreed, 1, -1) * np.average(x, axis=0, weights=weights)


def centered_clip(x, center, tau, iters):
    for _ in range(iters):
        center = center + clip(x - center, tau).mean(0)
    return center


def best_subset(x, f, spread):
    subsets = [x[list(rows)] for rows in itertools.combinations(range(len(x)), len(x) - f)]
    return min(subsets, key=spread).mean(0)


def top_direction(x, weights):
    values, vectors = np.linalg.eigh(np.cov(x.T, aweights=weights, bias=True))
    return values[-1], np.square((x - np.average(x, axis=0, weights=weights)) @ vectors[:, -1])


def dnc(x, dropped):
    return x[np.argsort(top_direction(x, None)[1])[: len(x) - dropped]].mean(0)


def caf(x, f):
    weights, seen = np.ones(len(x)), []
    while weights.sum() > len(x) - 2 * f:
        variance, scores = top_direction(x, weights)
        seen.append((variance, np.average(x, axis=0, weights=weights)))
        weights = weights * (1 - scores / scores.max())
    return min(seen, key=lambda pair: pair[0])[1]


def fltrust(x, root):
    trust = np.array([max(0, cosine(row, root)) for row in x])
    return trust @ (x * norm(root) / norm(x, axis=1, keepdims=True)) / trust.sum()


def foolsgold_rates(histories):
    cosines = np.array([[cosine(a, b) for b in histories] for a in histories])
    np.fill_diagonal(cosines, 0)
    closest = cosines.max(1)
    for i, j in np.argwhere(closest[:, None] < closest):
        cosines[i, j] *= closest[i] / closest[j]
    rates = np.clip(1 - cosines.max(1), 0, 1)
    rates = np.clip(rates / rates.max(), 1e-6, 0.99)
    return np.clip(np.log(rates / (1 - rates)) + 0.5, 0, 1)


def afa_good(x, weights, xi=2.0):
    good = np.arange(len(x))
    while True:
        mean = np.average(x[good], axis=0, weights=weights[good])
        cosines = np.array([cosine(row, mean) for row in x[good]])
        side = -1 if cosines.mean() < np.median(cosines) else 1
        bad = side * (cosines - np.median(cosines)) > xi * cosines.std(ddof=1) + 1e-6
        if not bad.any():
            return good
        good, xi = good[~bad], xi + 0.5


def flame(x, model):
    distances = np.array([[1 - cosine(a, b) for b in model + x] for a in model + x])
    for reach in np.unique(distances):
        groups = connected_components(distances <= reach, directed=False)[1]
        if (largest := stats.mode(groups)).count > len(x) / 2:
            return clip(x[groups == largest.mode], np.median(norm(x, axis=1))).mean(0)


def nnm(x, f):
    return x[np.argsort(squared_distances(x), axis=1)[:, : len(x) - f]].mean(1)


def arc(x, f):
    return clip(x, np.sort(norm(x, axis=1))[::-1][2 * f * (len(x) - f) // len(x)])
