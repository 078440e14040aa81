"""Find where sites crowd more closely than a fit expects.

A tight cluster inside a broad one fits no worse than its neighbours and is too small for k-means,
so only the distances between sites give it away.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from pymc_em.model.problem import Problem
from pymc_em.optimize.starts.features import ClusteringFeatures
from pymc_em.optimize.thresholds import DENSER

SIZES = np.array([5, 7, 10, 14, 20, 28, 40, 64])
MOST_DIMENSIONS = 6
MOST_CLUSTERS = 4
BLOCK = 2000
"""The neighbourhoods that are held at once."""


def may_have_dense_clusters(problem: Problem, most_cells: int = MOST_DIMENSIONS) -> bool:
    """Whether to look. The ties of counts say nothing of a component's width."""
    data = [term for term in problem.terms if term.kind == "data"]
    n_cells = sum(term.response[..., 0].size for term in data if term.response is not None)
    return (
        all(term.continuous and not term.effects for term in data)
        and 0 < n_cells <= most_cells
        and bool(problem.labels)
        and all(8 * (n_cells + 1) < label.size for label in problem.labels)
    )


def dense_clusters(
    features: ClusteringFeatures, neg_logp: np.ndarray
) -> list[tuple[float, np.ndarray]]:
    """The gain and the sites of each cluster that a fit with this `neg_logp` overlooks.

    The likeliest come first. One that fills the largest neighbourhood may gain any amount.
    """
    n_sites, n_features = features.response.shape
    large = SIZES[2 * min(n_features, MOST_DIMENSIONS) + 2 < SIZES]
    sizes, candidates = np.unique(np.minimum(large, n_sites // 2)), []
    around = _on_a_line if n_features == 1 else _in_a_tree
    for block, radii, mass, least, sites_of in around(features, neg_logp, sizes):
        density = np.log(mass / np.where(radii > 0, radii, np.inf) ** n_features)
        excess = density + least - np.median(density[:, -1] + neg_logp[block])
        # Neither the centre nor the farthest site falls at random.
        gains = np.where(excess > np.log(DENSER), (sizes - 2) * (excess + np.expm1(-excess)), 0)
        for row in np.flatnonzero(gains.max(1) > np.log(n_sites) + 2):
            candidates.append((gains[row].max(), *sites_of(int(row), int(gains[row].argmax()))))
    found: list[tuple[float, np.ndarray]] = []
    taken = np.zeros(n_sites, bool)
    for gain, nearest, sites in sorted(candidates, key=lambda found: -found[0]):
        if len(found) < MOST_CLUSTERS and not taken[nearest].any():
            found.append(
                (gain * features.weights[sites].mean() if len(sites) < sizes[-1] else np.inf, sites)
            )
            taken[sites] = True
    return found


class _Neighbourhoods(NamedTuple):
    """The nearest sites to some centres. Arrays are (centre, size)."""

    centres: np.ndarray
    radii: np.ndarray
    mass: np.ndarray
    least: np.ndarray
    """The fit's least `neg_logp` there: in a tail, that at the centre is too high."""
    sites_of: Callable[[int, int], tuple[np.ndarray, np.ndarray]]
    """From a centre and a size, to the sites of its smallest neighbourhood and of that one."""


def _blocks(order: np.ndarray) -> Iterator[np.ndarray]:
    """`order` keeps neighbours together, so even steps through it meet every cluster."""
    centres = order[:: min(1 + len(order) // BLOCK, SIZES[0])]
    n_blocks = 1 + len(centres) // BLOCK
    return (centres[first::n_blocks] for first in range(n_blocks))


def _in_a_tree(
    features: ClusteringFeatures, neg_logp: np.ndarray, sizes: np.ndarray
) -> Iterator[_Neighbourhoods]:
    tree = KDTree(features.response)
    for block in _blocks(tree.indices):
        distances, near = tree.query(features.response[block], sizes[-1])
        mass = np.cumsum(features.weights[near], 1)
        least = np.minimum.accumulate(neg_logp[near], 1)
        yield _Neighbourhoods(
            block,
            distances[:, sizes - 1],
            mass[:, sizes - 1],
            least[:, sizes - 1],
            lambda row, size, near=near: (
                near[row, : sizes[0]].copy(),
                near[row, : sizes[size]].copy(),
            ),  # type: ignore[misc]
        )


def _on_a_line(
    features: ClusteringFeatures, neg_logp: np.ndarray, sizes: np.ndarray
) -> Iterator[_Neighbourhoods]:
    """The same for one feature, where a neighbourhood is a run of the sorted sites."""
    order = np.argsort(features.response[:, 0], kind="stable")
    line, totals = features.response[order, 0], np.append(0, features.weights[order].cumsum())
    middles, heights = [(line[:-n] + line[n:]) / 2 for n in sizes], np.append(neg_logp[order], 0)
    for block in _blocks(np.arange(len(line))):
        first = np.array([own.searchsorted(line[block]) for own in middles]).T
        stop, centre = first + sizes, line[block, None]
        runs = np.stack([first.T, stop.T], -1).ravel()
        yield _Neighbourhoods(
            order[block],
            np.maximum(centre - line[first], line[stop - 1] - centre),
            totals[stop] - totals[first],
            np.minimum.reduceat(heights, runs)[::2].reshape(len(sizes), -1).T,
            lambda row, size, a=first, b=stop: (
                order[a[row, 0] : b[row, 0]],
                order[a[row, size] : b[row, size]],
            ),  # type: ignore[misc]
        )
