"""Find where one more small normal component would gain most, with the others held.

With a component to spare each such place is an optimum, and random starts would find one or
another. The others are taken for the normal mixture that has the responsibilities `r` (site,
state). Each function returns gains, the greatest first, with the component's share of each site.
"""

import numpy as np
from scipy.spatial.distance import cdist

from pymc_em.compute.segments import distinct_rows
from pymc_em.optimize.coreset.units import draw
from pymc_em.optimize.starts.features import ClusteringFeatures
from pymc_em.optimize.thresholds import NARROW

MOST_BUMPS, MOST_CENTRES = 10, 400
WIDTHS = NARROW * np.array([1.2, 2, 3.5, 6])
"""Of a bump, as a share of the spread within components."""
MOST_COVARIATES = 5
MOST_ENTRIES = 1_000_000
"""Planes times sites."""
STAGES = (1, 2, 4, 8)
"""So many steps of EM, after each of which the better quarter of the planes goes on."""

type Found = list[tuple[float, np.ndarray]]


def bumps(features: ClusteringFeatures, r: np.ndarray) -> Found:
    """In one or two features, from a grid of centres."""
    points, weights = features.response, features.weights
    weighted = (r * weights[:, None])[:, r.sum(0) > 0]
    mass, n = weighted.sum(0), weights.sum()
    squares = (points[:, None] - weighted.T @ points / mass[:, None]) ** 2
    variances = np.einsum("ik,ikd->kd", weighted, squares) / mass[:, None] + 1e-12
    density = np.exp(-(squares / variances).sum(-1) / 2) @ (mass / n / variances.prod(1) ** 0.5)
    found = []
    for spread in np.outer(WIDTHS, np.sqrt(mass @ variances / n)):
        scaled = points / spread
        centres = scaled[distinct_rows([scaled.round().T], len(scaled))[0]]
        centres = centres[:: len(centres) // MOST_CENTRES + 1]
        kernels = np.exp(-cdist(centres, scaled, "sqeuclidean") / 2) / spread.prod()
        excess = kernels / (density + 1e-100) - 1
        # The weight of each: Newton's step from zero, but at least that of two sites.
        share = np.clip(excess @ weights / (excess**2 @ weights), 2 / len(points), 0.5)[:, None]
        own = share * (excess + 1) / (1 + share * excess)
        gains = np.where(own.sum(1) > 1.5, np.log1p(share * excess) @ weights, -np.inf)
        for _ in range(MOST_BUMPS // 2):
            found.append((gains[best := gains.argmax()], own[best]))
            gains[np.linalg.norm(centres - centres[best], axis=1) < 2.5] = -np.inf
    return sorted(found, key=lambda pair: -pair[0])[:MOST_BUMPS]


def bands(rng: np.random.Generator, features: ClusteringFeatures, r: np.ndarray) -> Found:
    """In a regression, from planes through random sites, each refined by EM on it alone."""
    y, weights = features.response[:, 0], features.weights
    design = np.c_[np.ones(len(y)), features.with_covariates[:, 1:]]
    weighted, size = (r * weights[:, None]).T[r.sum(0) > 0], design.shape[1]
    products = (design[:, :, None] * design[:, None]).reshape(len(y), -1)

    def fitted(weighted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each row of weights, the squared residuals and their mean."""
        moments = (weighted @ products).reshape(-1, size, size) + 1e-9 * np.eye(size)
        slopes = np.linalg.solve(moments, (weighted @ (design * y[:, None]))[..., None])[..., 0]
        squares = (y - slopes @ design.T) ** 2
        return squares, np.vecdot(weighted, squares) / (weighted.sum(1) + 1e-300) + 1e-12

    def normal(squares: np.ndarray, variances: np.ndarray, shares: np.ndarray) -> np.ndarray:
        return np.exp(squares / (-2 * variances[:, None])) * (shares / variances**0.5)[:, None]

    squares, variances = fitted(weighted)
    shares = weighted.sum(1) / weights.sum()
    rest, usual = normal(squares, variances, shares).sum(0) + 1e-100, shares @ np.log(variances)
    least = (1.1 * NARROW) ** 2 * np.exp(usual)

    count = max(min(100 * 2**size, MOST_ENTRIES // len(y)), 64)
    sources = [*weighted, weights]  # A plane may lie along one component, or cross several.
    sites = np.concatenate([draw(rng, own, (count // len(sources) + 1) * size) for own in sources])
    through = np.zeros((len(sites) // size, len(y)))
    np.put_along_axis(through, sites.reshape(-1, size), 1, 1)
    squares, shares = fitted(through)[0], np.full(len(through), (2 * size + 4) / len(y))
    variances = rng.choice(WIDTHS[:3], len(through)) ** 2 * np.exp(usual)
    own = normal(squares, variances, shares)
    for n_steps in STAGES:
        for _ in range(n_steps):
            own *= weights / (own + np.outer(1 - shares, rest))
            (squares, variances), shares = fitted(own), own.sum(1) / weights.sum()
            own = normal(squares, np.maximum(variances, least), shares)
        gains = np.log(own / rest + (1 - shares[:, None])) @ weights
        # One that would narrow further is a chance peak, or else is found as a slab.
        gains[~(variances > least) & (n_steps > STAGES[1])] = -np.inf
        kept = np.argsort(-gains)[: max(len(gains) // 4, 4 * MOST_BUMPS)]
        own, shares, gains = own[kept], shares[kept], gains[kept]
    return list(zip(gains, own / (own + np.outer(1 - shares, rest))))
