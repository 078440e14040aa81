"""A model written with `pymc.dims` is the model written with plain tensors."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp, softmax

import pymc_em
from tests import plain
from tests.model.oracle import sample

D = sample(40)
COORDS = {"row": range(40), "k": ["low", "high"], "column": ["a", "b"]}


def mixture():
    with pm.Model(coords=COORDS) as model:
        y = pmd.Data("data", D.pairs, dims=("row", "column"))
        w = pmd.Dirichlet("w", pmd.as_xtensor(np.ones(2), dims="k"), core_dims="k")
        mu = pmd.Normal("mu", 0, pmd.as_xtensor([5, 9], dims="k"), dims=("k", "column"))
        pmd.Deterministic("centre", (w * mu).sum("k"))
        z = pmd.Categorical("z", w, core_dims="k", dims="row")
        pmd.Normal("y", mu.isel(k=z), pmd.HalfNormal("sigma", 3, dims="column"), observed=y)
    return model


@pytest.mark.slow
def test_likelihood_and_prior_follow_the_names_of_the_axes():
    model = mixture()
    point = {"w": [0.3, 0.7], "mu": np.array([[-2, 1.5], [3, -2.5]]), "sigma": np.array([1, 2])}
    em = pymc_em.EM(model)
    for y in (D.pairs, D.pairs + 1):
        pm.set_data({"data": y}, model=model)
        joint = stats.norm(point["mu"], point["sigma"]).logpdf(y[:, None]).sum(2) + np.log(
            point["w"]
        )
        prior = stats.norm(0, [[5], [9]]).logpdf(point["mu"]).sum()
        prior += stats.halfnorm(0, 3).logpdf(point["sigma"]).sum()
        e = em.e_step(point)
        assert_allclose(em.lower_bound(e, point), logsumexp(joint, 1).sum() + prior)
        assert_allclose(e.latents["z_probs"], softmax(joint, 1))


def test_the_fit_is_labelled():
    posterior = plain.fit(mixture()).posterior
    assert_allclose(posterior["centre"].sel(column="b").item(), D.pairs[:, 1].mean(), 1e-4)
    assert posterior["mu"].dims == ("chain", "draw", "k", "column")


def test_a_transposed_draw_is_refused():
    with pm.Model(coords=COORDS) as model:
        ones = pmd.as_xtensor(np.ones(2), dims="k")
        w = pmd.Dirichlet("w", ones, core_dims="k", dims=("k", "column"))
        pmd.Categorical("y", w, core_dims="k", observed=xr.DataArray([0, 1], dims="column"))
    with pytest.raises(pymc_em.UnsupportedModelError, match="'w'.*dims of one draw last"):
        pymc_em.EM(model)
