"""Dense clusters on a line, thin bands in a regression, and flat clumps in space."""

import numpy as np
import pytest
from scipy import stats

from pymc_em.optimize.starts.dense_clusters import dense_clusters
from pymc_em.optimize.starts.features import ClusteringFeatures
from pymc_em.optimize.starts.partial_em import PartialEM


def test_a_tight_cluster_on_a_line_is_found_with_its_own_sites():
    rng = np.random.default_rng(0)
    line = rng.permutation(np.r_[rng.normal(size=300), rng.normal(0.7, 0.002, 14)])[:, None]
    weights, neg_logp = rng.uniform(0.5, 1.5, len(line)), line[:, 0] ** 2 / 2
    ((_, found),) = dense_clusters(ClusteringFeatures(line, line, line, weights), neg_logp)
    nearest = np.argsort(np.abs(line[:, 0] - 0.7))[: len(found)]
    assert len(found) == 14 and len(set(found) ^ set(nearest)) <= 2


def best_candidate(rng, features, correlated):
    n_sites = len(features.weights)
    partial_em = PartialEM(features, np.tile([1.0, 0], (n_sites, 1)), 1, correlated)
    gains, shares = partial_em.search(rng, known=np.empty((0, n_sites)))
    return gains[0], shares[0]


@pytest.mark.parametrize("correlated", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_the_best_clump_in_space_is_the_planted_one_with_the_gain_that_scipy_gives(
    seed, correlated
):
    rng = np.random.default_rng(seed)
    turn = stats.special_ortho_group.rvs(3, random_state=rng) if correlated else np.eye(3)
    y = np.r_[rng.normal(size=(400, 3)), 0.5 + rng.normal(0, [0.15, 0.3, 0.2], (40, 3)) @ turn]
    gain, shares = best_candidate(rng, ClusteringFeatures(y, y, y, np.ones(440)), correlated)

    def density(weights):
        kept = np.ones((3, 3)) if correlated else np.eye(3)
        covariance = np.cov(y.T, aweights=weights, ddof=0) * kept
        return stats.multivariate_normal(np.average(y, 0, weights), covariance).pdf(y)

    ratios = 1 - shares.mean() + shares.mean() * density(shares) / density(np.ones(440))
    assert gain == pytest.approx(np.log(ratios).sum(), abs=0.2)
    assert shares[400:].mean() > 10 * shares[:400].mean()


@pytest.mark.parametrize("seed", range(3))
def test_the_best_band_across_a_regression_gains_at_least_what_a_planted_one_does(seed):
    rng = np.random.default_rng(seed)
    design = np.c_[np.ones(450), rng.normal(size=(450, 2))]
    planted = design @ [1.5, 0.5, 0.6]
    y = np.r_[rng.normal(design[:400, 1]), rng.normal(planted[400:], 0.08)]
    features = ClusteringFeatures(y[:, None], np.c_[y, design[:, 1:]], y[:, None], np.ones(450))
    gain, shares = best_candidate(rng, features, correlated=False)
    residuals = y - design @ np.linalg.lstsq(design, y)[0]
    rest = stats.norm.pdf(residuals, 0, residuals.std())

    def gain_of(mean, spread, share):
        return np.log(1 - share + share * stats.norm.pdf(y, mean, spread) / rest).sum()

    found = design @ np.linalg.solve(design.T * shares @ design, design.T * shares @ y)
    spread = np.sqrt(np.average((y - found) ** 2, weights=shares))
    assert gain_of(found, spread, shares.mean()) == pytest.approx(gain, abs=0.2)
    assert gain > gain_of(planted, 0.08, 0.1)


@pytest.mark.parametrize("seed", range(3))
def test_a_very_tight_line_is_found_inside_a_looser_one(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=400)
    y = np.r_[rng.normal(size=380), rng.normal(0.5 + 0.4 * x[380:], 0.008)]
    features = ClusteringFeatures(y[:, None], np.c_[y, x], y[:, None], np.ones(400))
    rest = stats.norm.pdf(y, np.polyval(np.polyfit(x, y, 1), x), y.std())
    planted = np.log(0.95 + 0.05 * stats.norm.pdf(y, 0.5 + 0.4 * x, 0.008) / rest).sum()
    loose = np.abs(y - 0.5 - 0.4 * x) < 0.08
    partial_em = PartialEM(features, 1.0 * np.c_[~loose, loose], 1, correlated=False)
    assert partial_em.search(rng, known=np.empty((0, 400))).gains[0] > planted - 0.5
