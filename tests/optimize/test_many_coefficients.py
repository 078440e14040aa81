"""Models with many linked coefficients and no latents, in which every start should arrive."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import statsmodels.api as sm
from sklearn.decomposition import FactorAnalysis

from pymc_em.mstep.inverses import curvatures, inverse_root
from tests.plain import estimate, fit, scalar


def factor_model(y, k):
    with pm.Model() as model:
        loadings, noise = pm.Flat("W", shape=(y.shape[1], k)), pm.HalfFlat("psi", shape=y.shape[1])
        covariance = loadings @ loadings.T + pt.diag(noise**2)
        pm.MvNormal("y", pm.Flat("mu", shape=y.shape[1]), covariance, observed=y)
    return model


@pytest.mark.parametrize("largest_unit", [1, 1000])
def test_a_factor_model_climbs_straight_to_its_optimum_in_any_units(largest_unit):
    rng = np.random.default_rng(0)
    y = rng.normal(size=(500, 3)) @ rng.normal(size=(3, 20)) + rng.normal(size=(500, 20))
    units = float(largest_unit) ** rng.uniform(-1, 1, 20)
    peer = FactorAnalysis(3, tol=1e-8, svd_method="lapack").fit(y)
    idata = fit(factor_model(y * units, 3), objective="mle")
    expected = len(y) * (peer.score(y) - np.log(units).sum())
    assert scalar(idata, "log_likelihood") == pytest.approx(expected, abs=1e-4)
    assert scalar(idata, "n_params") == 20 * 5 - 3  # Less the rotations.
    assert (idata.optimizer_result["start_fate"] == "best").all()
    assert idata.optimizer_result["start_n_passes"].mean() < 60


def test_random_starts_do_not_saturate_the_link_of_a_wide_regression():
    rng = np.random.default_rng(0)
    standard = rng.normal(size=(600, 60))
    design = sm.add_constant((standard + 2) * 10 ** rng.uniform(-1, 2, 60))
    y = rng.poisson(np.exp(1 + standard @ rng.normal(0, 0.05, 60)))
    with pm.Model() as model:
        pm.Poisson("y", pt.exp(design @ pm.Normal("beta", shape=61)), observed=y)
    idata, peer = fit(model, n_starts=6), sm.GLM(y, design, sm.families.Poisson()).fit()
    assert np.abs((estimate(idata)["beta"] - peer.params) / peer.bse).max() < 1e-3
    assert (idata.optimizer_result["start_fate"] == "best").all()
    assert idata.optimizer_result["start_n_passes"].max() < 30


def test_curvatures_at_a_saddle_follow_the_units():
    rng = np.random.default_rng(0)
    links, units = np.triu(rng.normal(size=(6, 6)), 1), 10 ** rng.uniform(-4, 4, 6)
    hessian = (links + links.T)[None]
    rescaled = curvatures(hessian * units * units[:, None])
    np.testing.assert_allclose(rescaled, curvatures(hessian) * units**2, rtol=0.01)


def test_a_concave_hessian_is_inverted_exactly():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(100, 60)) * 10 ** rng.uniform(-4, 4, 60)
    (root,) = inverse_root((design.T @ design)[None])
    np.testing.assert_allclose(root.T @ design.T @ design @ root, np.eye(60), atol=1e-8)
