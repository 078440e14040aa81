"""Dense clusters on a line, and thin bands in a regression."""

import numpy as np
from numpy.testing import assert_allclose

from pymc_em.optimize.starts.bumps import bands
from pymc_em.optimize.starts.dense_clusters import dense_clusters
from pymc_em.optimize.starts.features import ClusteringFeatures


def test_a_tight_cluster_on_a_line_is_found_with_its_own_sites():
    rng = np.random.default_rng(0)
    line = rng.permutation(np.r_[rng.normal(size=300), rng.normal(0.7, 0.002, 14)])[:, None]
    weights, neg_logp = rng.uniform(0.5, 1.5, len(line)), line[:, 0] ** 2 / 2
    (found,) = dense_clusters(ClusteringFeatures(line, line, line, weights), neg_logp)
    nearest = np.argsort(np.abs(line[:, 0] - 0.7))[: len(found)]
    assert len(found) == 14 and len(set(found) ^ set(nearest)) <= 2


def test_a_thin_band_across_a_regression_is_the_best_place_for_a_spare_component():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(450, 2))
    y = np.r_[rng.normal(x[:400, 0]), rng.normal(1.5 + x[400:] @ [0.5, 0.6], 0.2)][:, None]
    features = ClusteringFeatures(y, np.c_[y, x], y, np.ones(450))
    (gain, shares), *_ = bands(rng, features, np.ones((450, 1)))
    design = np.c_[np.ones(450), x]
    plane = np.linalg.solve(design.T * shares @ design, design.T * shares @ y[:, 0])
    assert gain > 5
    assert_allclose(plane, [1.5, 0.5, 0.6], atol=0.15)
