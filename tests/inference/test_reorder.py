import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

import pymc_em
from tests import plain
from tests.mcmc.small_models import reloaded
from tests.plain import with_settings

rng = np.random.default_rng(0)
X = np.c_[np.ones(150), rng.normal(size=150)]
Y = rng.normal(5.0 * np.digitize(X[:, 1] + rng.logistic(size=150), [-1.5, 0]))


@pytest.fixture(scope="module")
def gated():
    with pm.Model() as model:
        logits = pm.math.concatenate(
            [np.zeros((150, 1)), X @ pm.Normal("b", 0, 5, shape=(2, 2))], 1
        )
        z, mu = pm.Categorical("z", logit_p=logits), pm.Normal("mu", 0, 10, shape=3)
        pm.Deterministic("falling", -mu)
        pm.Normal("y", mu[z], observed=Y)
    return pymc_em.EM(model, objective="mle")


@pytest.mark.parametrize("objective", ["mle", "map"])
def test_every_seed_gives_one_order_with_covariates(gated, objective):
    em = with_settings(gated, objective=objective)
    fits = [em.fit(n_starts=2, random_seed=seed, progressbar=False) for seed in range(4)]
    for other in fits[1:]:
        for name in ("mu", "b"):
            assert_allclose(other.posterior[name], fits[0].posterior[name], atol=1e-2)
    assert (np.diff(plain.estimate(fits[0])["mu"][objective == "map" :]) > 0).all()


@pytest.mark.slow
def test_coefficients_follow_the_baseline(gated, tmp_path):
    start = {"mu": [0, 5, 10], "b": np.zeros((2, 2))}
    idata = reloaded(gated.fit(initvals=start, progressbar=False), tmp_path)
    moved, before = pymc_em.reorder(idata, order := [2, 0, 1], gated), plain.estimate(idata)
    after = plain.estimate(moved)
    assert (after["mu"] == before["mu"][order]).all() and (after["falling"] == -after["mu"]).all()
    old, new = (softmax(np.c_[np.zeros(150), X @ own["b"]], 1) for own in (before, after))
    assert_allclose(new, old[:, order])
    latents = moved.latent_posterior
    assert_allclose(latents.z_probs, idata.latent_posterior.z_probs.values[:, order], atol=1e-12)
    assert (np.take(order, latents.z_mode) == idata.latent_posterior.z_mode).all()
    assert_allclose(moved.history.b[-1], after["b"])
    errors = [pymc_em.standard_errors(own, gated).mu.values for own in (idata, moved)]
    assert_allclose(errors[1], errors[0][order], 1e-4)
    for key in ("falling", gated.model["falling"], idata.posterior.falling):
        assert (
            plain.estimate(pymc_em.reorder(idata, key, gated))["mu"] == before["mu"][::-1]
        ).all()
    with pytest.raises(ValueError, match="each component's position once"):
        pymc_em.reorder(idata, [0, 0, 1], gated)


def test_a_chain_moves_rows_and_columns():
    with pm.Model() as model:
        P, mu = pm.Dirichlet("P", np.ones((3, 3))), pm.Normal("mu", 0, 10, shape=3)
        pm.Normal("y", mu[pymc_em.MarkovChain("z", P, np.ones(3) / 3, shape=150)], observed=Y)
    idata = plain.fit(model, initvals={"mu": [5, 10, 0], "P": np.full((3, 3), 1 / 3)})
    moved = pymc_em.reorder(idata, "mu", model)
    assert (
        plain.estimate(moved)["P"] == plain.estimate(idata)["P"][np.ix_([2, 0, 1], [2, 0, 1])]
    ).all()


@pytest.mark.parametrize("objective", ["mle", "map"])
@pytest.mark.slow
def test_held_values_move_with_their_components(objective, tmp_path):
    model, options = plain.normal_mixture(Y, 3), {"objective": objective}
    start = {"w": np.ones(3) / 3, "mu": [10, 5, 0], "sigma": np.ones(3)}
    idata = plain.fit(model, fixed={"mu": [10, np.nan, np.nan]}, initvals=start, **options)
    moved = reloaded(pymc_em.reorder(idata, "mu", model), tmp_path)
    start["mu"] = [0, 5, 10]
    direct = plain.fit(model, fixed={"mu": [np.nan, np.nan, 10]}, initvals=start, **options)
    assert_allclose(pymc_em.summary(moved, model), pymc_em.summary(direct, model), atol=1e-3)
    assert_allclose(*(plain.scalar(own, "objective") for own in (moved, direct)))
    assert_allclose(*(own.latent_posterior.X_component_probs for own in (moved, direct)), atol=1e-3)


@pytest.mark.slow
def test_a_held_coefficient_stays_against_its_baseline(gated):
    em = with_settings(gated, fixed={"b": [[np.nan, np.nan], [0, np.nan]]})
    idata = em.fit(initvals={"mu": [0, 5, 10], "b": np.zeros((2, 2))}, progressbar=False)
    errors = pymc_em.standard_errors(pymc_em.reorder(idata, [0, 2, 1], em), em).b
    assert (errors == 0).values.tolist() == [[False, False], [False, True]]
    with pytest.raises(ValueError, match="against the baseline"):
        pymc_em.reorder(idata, [2, 1, 0], em)


def test_states_that_the_model_tells_apart_stay():
    with pm.Model() as model:
        mu = pm.Deterministic("mu", pm.math.concatenate([[10.0], pm.Flat("free", shape=2)]))
        pm.NormalMixture("y", pm.Dirichlet("w", np.ones(3)), mu, 1, observed=Y)
    idata = plain.fit(model, initvals={"w": np.ones(3) / 3, "free": [5, 0]})
    assert plain.estimate(pymc_em.reorder(idata, "free", model))["mu"].argmin() == 1
    for order in ("mu", [1, 0, 2]):
        with pytest.raises(ValueError, match="cannot trade places"):
            pymc_em.reorder(idata, order, model)
