"""Ways to share sites among states. Each gives (site, state) weights, which need not sum to one."""

import math

import numpy as np

from pymc_em.optimize.coreset.units import draw

LLOYD_STEPS = 8
N_SLABS = 40


def _distances(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Squared, as (centre, site)."""
    if points.shape[1] == 1:
        return (points.T - centres) ** 2
    squares = np.vecdot(points, points) + np.vecdot(centres, centres)[:, None]
    return np.maximum(squares - 2 * centres @ points.T, 0)


def _one_hot(states: np.ndarray, k: int) -> np.ndarray:
    return 1.0 * (states == np.arange(k)[:, None]).T


def k_means(
    rng: np.random.Generator, points: np.ndarray, weights: np.ndarray, k: int
) -> np.ndarray:
    """Greedy k-means++ centres, and a few of Lloyd's steps."""
    sites = [draw(rng, weights)]
    (nearest,) = _distances(points, points[sites])
    for _ in range(k - 1):
        candidates = draw(rng, weights * nearest, 2 + int(math.log(k)))
        options = np.minimum(nearest, _distances(points, points[candidates]))
        sites.append(candidates[best := (options @ weights).argmin()])
        nearest = options[best]
    centres, states, weighted = points[sites], np.arange(k)[:, None], points * weights[:, None]
    for _ in range(min(k + 1, LLOYD_STEPS)):
        shares = 1.0 * (_distances(centres, points).argmin(1) == states)
        mass, before = (shares @ weights)[:, None], centres.tobytes()
        if np.divide(shares @ weighted, mass, centres, where=mass > 0).tobytes() == before:
            break
    return shares.T


def random_centres(
    rng: np.random.Generator, points: np.ndarray, weights: np.ndarray, k: int
) -> np.ndarray:
    """Each site goes to the nearest of k sites, drawn as k-means++ draws them but more evenly."""
    odds, nearest, states = weights, np.full(len(points), np.inf), np.zeros(len(points), int)
    for state in range(k):
        (distances,) = _distances(points, points[draw(rng, odds, 1)])
        states[distances < nearest], nearest = state, np.minimum(nearest, distances)
        odds = weights * np.sqrt(np.sqrt(nearest))
    return _one_hot(states, k)


def slices(rng: np.random.Generator, points: np.ndarray, weights: np.ndarray, k: int) -> np.ndarray:
    """Slices of equal weight across a direction in which the sites spread widely."""
    direction = rng.normal(size=points.shape[1]) @ (points.T * weights @ points)
    order = np.argsort(points @ direction, kind="stable")
    ranks = np.empty(len(points))
    ranks[order] = (np.cumsum(weights[order]) - weights[order] / 2) / weights.sum()
    return _one_hot(rng.permutation(k)[np.minimum((ranks * k).astype(int), k - 1)], k)


def most_correlated(points: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(site, 1): the first principal component of the correlations, which mixing creates."""
    if points.shape[1] == 1:
        return points
    centred = points - weights @ points / weights.sum()
    scaled = centred / np.sqrt(weights @ centred**2 + 1e-9 * weights.sum())
    return scaled @ np.linalg.eigh(scaled.T * weights @ scaled)[1][:, -1:]


def _plane_distances(
    rng: np.random.Generator, points: np.ndarray, weights: np.ndarray, k: int
) -> np.ndarray:
    """(site, plane), for k planes through random sites."""
    if points.shape[1] == 1:  # A plane is a point.
        return np.abs(points - points[draw(rng, weights, k), 0])
    axes, sizes, _ = np.linalg.svd(points, full_matrices=False)
    points = axes[:, sizes >= 1e-6 * sizes[0]]
    anchors = points[draw(rng, weights, k * points.shape[1])].reshape(k, points.shape[1], -1)
    centres = anchors.mean(1)
    normals = np.linalg.svd(anchors - centres[:, None])[2][:, -1]
    return np.abs(points @ normals.T - np.vecdot(centres, normals))


def planes(rng: np.random.Generator, points: np.ndarray, weights: np.ndarray, k: int) -> np.ndarray:
    """Each site goes to the nearest of k planes through random sites, as suits regressions."""
    return _one_hot(_plane_distances(rng, points, weights, k).argmin(1), k)


def slab(rng: np.random.Generator, points: np.ndarray, weights: np.ndarray, k: int) -> np.ndarray:
    """Whether each site is in the thinnest of some slabs, each with enough for one of k states."""
    distances, share = _plane_distances(rng, points, weights, N_SLABS), rng.uniform(0.3, 0.8) / k
    widths = np.quantile(distances, share, 0, weights=weights, method="inverted_cdf")
    return distances[:, widths.argmin()] <= widths.min()


def slab_and_planes(
    rng: np.random.Generator, points: np.ndarray, weights: np.ndarray, k: int
) -> np.ndarray:
    """One state takes a thin slab, as a regression with little noise would."""
    rest = _plane_distances(rng, points, weights, max(k - 1, 1)).argmin(1)
    return _one_hot(np.where(slab(rng, points, weights, k), k - 1, rest), k)


def neighbourhood(points: np.ndarray, weights: np.ndarray, site: int, mass: float) -> np.ndarray:
    """Whether each site is among the nearest to `site` that together have this weight."""
    order = np.argsort(_distances(points, points[[site]])[0], kind="stable")
    inside = np.zeros(len(points), bool)
    inside[order[: 1 + np.searchsorted(np.cumsum(weights[order]), mass)]] = True
    return inside
