"""Describe each site of a component set's labels by the data that it governs, for clustering."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from pymc_em.estep.contract import Posterior
from pymc_em.model.problem import Problem
from pymc_em.model.types.ranges import is_numbering
from pymc_em.model.types.term import Slot, Term
from pymc_em.model.types.variables import Latent
from pymc_em.optimize.labels.components import ComponentSet

MOST_FEATURES = 30


@dataclass(frozen=True)
class ClusteringFeatures:
    """Standardised (site, feature) arrays, with the sites of all the labels end to end."""

    response: np.ndarray
    with_covariates: np.ndarray
    neg_logp: np.ndarray
    """How badly the pooled fit explains the site, which separates components by their spread."""
    weights: np.ndarray

    @property
    def has_covariates(self) -> bool:
        return self.with_covariates.shape[1] > self.response.shape[1]

    def order_of(self, r: np.ndarray) -> np.ndarray:
        """The states of responsibilities (site, state), by their mean response."""
        return np.argsort(self.weights * self.response.sum(1) @ r / (self.weights @ r + 1e-300))


def clustering_features(
    problem: Problem, component_set: ComponentSet, pooled: Posterior
) -> ClusteringFeatures:
    """The features of the set's sites."""
    data = [term for term in problem.terms if term.kind == "data"]
    responses = [(term, term.response) for term in data if term.response is not None]
    columns = [(term, c.reshape(-1, term.n_rows)) for term in problem.terms for c in term.columns]
    response = standardised(_by_site(problem, component_set, responses))
    covariates = standardised(_by_site(problem, component_set, columns))
    others = np.abs(covariates.T @ response).max(1) <= (1 - 1e-9) * len(response)
    everything = response
    if others.any():
        everything = standardised(np.hstack([response, covariates[:, others]]))
    return ClusteringFeatures(
        response if response.any() else everything,
        everything,
        standardised(neg_logp(problem, component_set, pooled)[:, None]),
        np.concatenate([problem.site_weights(label) for label in component_set.labels]),
    )


def neg_logp(problem: Problem, component_set: ComponentSet, posterior: Posterior) -> np.ndarray:
    """Minus the expected log-density of each site's rows."""
    rows = []
    for fit in posterior.fits:
        table = fit.elements.reshape(-1, *fit.elements.shape[-2:]).sum(0)
        expected = np.where(fit.weights > 0, fit.weights * table, 0).sum(0)
        rows.append((fit.term, -np.broadcast_to(expected, (1, fit.term.n_rows))))
    return np.nansum(_by_site(problem, component_set, rows), 1)


def _by_site(
    problem: Problem, component_set: ComponentSet, rows: list[tuple[Term, np.ndarray]]
) -> np.ndarray:
    parts = [_site_means(problem, label, rows) for label in component_set.labels]
    if len(parts) == 1:
        return parts[0]
    width = max(part.shape[1] for part in parts)
    return np.vstack([np.pad(p, ((0, 0), (0, width - p.shape[1]))) for p in parts])


def _site_means(problem: Problem, label: Latent, rows: list[tuple[Term, np.ndarray]]) -> np.ndarray:
    """The mean of each cell over the rows that read the site, or else over those of its unit."""
    means = []
    for term, cells in rows:
        read = [slot for slot in term.labels if slot.latent is label]
        if read and is_numbering(read[0].sites) and len(read[0].sites) == label.size:
            means.append(cells)
        elif read:  # A site takes the rows of the first slot that has it.
            by_slot = (slot_means(slot, cells) for slot in read)
            means.append(reduce(lambda a, b: np.where(np.isnan(a), b, a), by_slot))
    if not means:
        units = dict(zip(problem.terms, problem.units.of_rows))
        sites = problem.units.of_sites[label.name]
        means = [group_means(units[t], len(problem.units), cells)[:, sites] for t, cells in rows]
    return np.concatenate([np.zeros((1, label.size)), *means]).T


def slot_means(slot: Slot, cells: np.ndarray) -> np.ndarray:
    """(cell, site): the means of `cells` (cell, row) over the rows that read each site."""
    return group_means(slot.sites + 1, slot.latent.size + 1, cells)[:, 1:]  # -1 reads none.


def group_means(groups: np.ndarray, n_groups: int, cells: np.ndarray) -> np.ndarray:
    """(cell, group): the means of the finite `cells` (cell, row)."""
    seen = np.isfinite(cells)
    index = (np.arange(len(cells))[:, None] * n_groups + groups)[seen]
    totals, counts = (np.bincount(index, w, len(cells) * n_groups) for w in (cells[seen], None))
    return (totals / counts).reshape(len(cells), n_groups)


def standardised(features: np.ndarray) -> np.ndarray:
    """Unit spread in each feature that varies, gaps at the mean, and few dimensions."""
    seen = np.isfinite(features)
    counts, filled = np.maximum(seen.sum(0), 1), np.where(seen, features, 0)
    centred = (filled - filled.sum(0) / counts) * seen
    spread = np.sqrt(np.vecdot(centred.T, centred.T) / counts)
    varies = spread > 1e-14 * np.abs(filled).max(0)
    scaled = centred[:, varies] / spread[varies]
    if scaled.shape[1] > MOST_FEATURES:
        sample = scaled[:: len(scaled) // 500 + 1]
        scaled = scaled @ np.linalg.svd(sample, full_matrices=False)[2][:MOST_FEATURES].T
    return scaled if varies.any() else np.zeros((len(features), 1))
