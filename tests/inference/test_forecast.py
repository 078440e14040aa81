"""`forecast` against powers of the transition matrix, and against statsmodels."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats
from statsmodels.tsa.statespace.structural import UnobservedComponents

import pymc_em
from pymc_em import MarkovChain
from tests.inference.predicting import assert_normal, estimate, fit_at, forward

P, INIT, MU = np.array([[0.8, 0.2], [0.3, 0.7]]), np.array([0.5, 0.5]), np.array([-1.0, 2.0])
Y = np.array([-1.2, 0.3, 2.2, 1.4, -0.4, 0.6, 2.5, np.nan, 1.0, -2.0, 0.1, 0.9])


def ahead_of(y, sigma, steps, mu=MU):
    last = forward(np.nan_to_num(stats.norm.pdf(y[:, None], mu, sigma), nan=1), P, INIT)[1]
    return np.array([last @ np.linalg.matrix_power(P, h) for h in range(1, steps + 1)])


def own_chain(**shape):
    return MarkovChain("z", P, INIT, **shape)


def extras_chain(**shape):
    from pymc_extras.distributions import DiscreteMarkovChain

    return DiscreteMarkovChain("z", P, init_dist=pm.Categorical.dist(INIT), **shape)


@pytest.mark.parametrize(
    ("chain", "shape", "dims"),
    [
        (own_chain, {"shape": 12}, ("step",)),
        (own_chain, {"dims": "time"}, ("step",)),
        (own_chain, {"lengths": [5, 7]}, ("sequence", "step")),
        (own_chain, {"shape": (2, 6)}, ("y_dim_0", "step")),
        (extras_chain, {"shape": (12,)}, ("step",)),
    ],
)
def test_chains(chain, shape, dims):
    with pm.Model(coords={"time": range(2000, 2012)}) as model:
        z, batch = chain(**shape), shape.get("shape") == (2, 6)
        mean = pm.Deterministic("mean", pt.as_tensor(MU)[z])
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=Y.reshape(2, 6) if batch else Y)
    idata = fit_at(model, sigma=1)
    found, sigma = pymc_em.forecast(idata, 3, model=model), estimate(idata, "sigma")
    sequences = np.split(Y, [6] if batch else shape.get("lengths", [])[:-1])
    probs = np.array([ahead_of(y, sigma, 3) for y in sequences]).squeeze()
    assert found["y_mean"].dims == dims and list(found["step"]) == [1, 2, 3]
    np.testing.assert_allclose(found["z_probs"], probs)
    np.testing.assert_allclose(found["mean_mean"], probs @ MU)
    np.testing.assert_allclose(found["y_sd"] ** 2, probs @ MU**2 - (probs @ MU) ** 2 + sigma**2)
    levels = (probs * stats.norm.cdf(found["y_ub"].values[..., None], MU, sigma)).sum(-1)
    np.testing.assert_allclose(levels, 0.975)


def test_future_covariates_drive_moves_and_means():
    x, y = np.linspace(-1, 1, 7), Y[:7]

    def moves(x, stack=np.stack, sigmoid=special.expit):
        second = sigmoid(np.array([-1, 1]) + x[:, None])
        return stack([1 - second, second], -1)

    with pm.Model() as model:
        t = pm.Data("x", x)
        z = MarkovChain("z", moves(t, pt.stack, pt.sigmoid), INIT)
        pm.Normal("y", pt.as_tensor(MU)[z] + t, pm.HalfNormal("sigma"), observed=y)
    idata, new = fit_at(model, sigma=1), np.array([3.0, -2.0])
    state = idata["latent_posterior"]["z_probs"].values[-1]
    probs = np.array([state := state @ move for move in moves(new)])
    found = pymc_em.forecast(idata, 2, {"x": new}, model=model)
    np.testing.assert_allclose(found["y_mean"], probs @ MU + new)
    with pytest.raises(ValueError, match="data has no 'x'"):
        pymc_em.forecast(idata, 2, model=model)
    with pytest.raises(ValueError, match=r"data\['x'\] has shape \(3,\), but 2 more steps"):
        pymc_em.forecast(idata, 2, {"x": [1, 2, 3]}, model=model)


def test_a_sequence_keeps_its_class():
    shifts, sequence = np.array([0.0, 1.0]), np.repeat([0, 1], [3, 4])
    with pm.Model() as model:
        kind, z = pm.Bernoulli("kind", 0.3, shape=2), own_chain(lengths=[3, 4])
        mean = pt.as_tensor(MU)[z] + kind[sequence]
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=Y[:7])
    idata = fit_at(model, sigma=1)
    sigma, kinds = estimate(idata, "sigma"), idata["latent_posterior"]["kind_probs"].values
    expected = [
        own @ [ahead_of(y, sigma, 2, MU + shift) @ (MU + shift) for shift in shifts]
        for y, own in zip(np.split(Y[:7], [3]), kinds)
    ]
    np.testing.assert_allclose(pymc_em.forecast(idata, 2, model=model)["y_mean"], expected)


@pytest.mark.parametrize("series", ["walk", "autoregression"])
def test_latent_series_against_statsmodels(series):
    x, new = np.cos(np.arange(12)), np.array([1.0, 0.0, -2.0, 5.0])
    with pm.Model() as model:
        first = pm.Normal.dist(0, 3)
        if series == "walk":
            level = pm.GaussianRandomWalk("level", sigma=0.5, init_dist=first, steps=11)
        else:
            level = pm.AR("level", [0.7], 0.5, init_dist=first, shape=12)
        pm.Normal("y", level + 2 * pm.Data("x", x), pm.HalfNormal("sigma"), observed=Y)
    idata = fit_at(model, ["level"], sigma=1)
    noise = estimate(idata, "sigma") ** 2
    if series == "walk":
        peer, parameters = UnobservedComponents(Y, "llevel", exog=x), [noise, 0.25, 2]
    else:
        peer = UnobservedComponents(Y, irregular=True, autoregressive=1, exog=x)
        parameters = [noise, 0.25, 0.7, 2]
    peer.ssm.initialize_known(np.zeros(1), np.array([[9.0]]))
    filtered = peer.filter(parameters)
    expected = filtered.get_forecast(4, exog=new)
    found = pymc_em.forecast(idata, 4, {"x": new}, model=model)
    assert_normal(found, "y", expected.predicted_mean, expected.se_mean)
    assert_normal(
        found, "level", expected.predicted_mean - 2 * new, (expected.se_mean**2 - noise) ** 0.5
    )
    errors = np.where(np.isnan(Y), np.nan, filtered.standardized_forecasts_error[0])
    np.testing.assert_allclose(pymc_em.residuals(idata, model=model)["y"], errors, rtol=1e-6)


def test_what_cannot_be_forecast_is_explained():
    with pm.Model() as model:
        pm.Normal("y", own_chain(shape=7) + np.arange(7), pm.HalfNormal("sigma"), observed=Y[:7])
    with pytest.raises(ValueError, match="'y'.* must be a pm.Data"):
        pymc_em.forecast(fit_at(model, sigma=1), 2, model=model)
    with pm.Model() as model:
        pm.Normal("y", 0, pm.HalfNormal("sigma"), observed=Y[:7])
    with pytest.raises(ValueError, match="no Markov chain or series"):
        pymc_em.forecast(fit_at(model, sigma=1), 2, model=model)


@pytest.mark.parametrize("spelling", ["walks", "sums"])
@pytest.mark.slow
def test_a_local_linear_trend_against_statsmodels(spelling):
    with pm.Model() as model:
        first = pm.Normal.dist(0, 0.5)
        if spelling == "walks":
            slope = pm.GaussianRandomWalk(
                "slope", 0, 0.2, init_dist=pm.Normal.dist(0, 0.2), shape=11
            )
            level = pm.GaussianRandomWalk("level", slope, 0.5, init_dist=first, shape=12)
        else:
            drift = pm.Normal("slope", 0, 0.2, shape=11).cumsum().cumsum()
            level = pt.concatenate([[0], drift]) + pm.Normal("level", 0, 0.5, shape=12).cumsum()
        pm.Normal("y", level, pm.HalfNormal("sigma"), observed=Y)
    idata, peer = fit_at(model, ["slope", "level"], sigma=1), UnobservedComponents(Y, "lltrend")
    peer.ssm.initialize_known(np.zeros(2), np.diag([0.25, 0.04]))
    expected = peer.filter([estimate(idata, "sigma") ** 2, 0.25, 0.04]).get_forecast(3)
    found = pymc_em.forecast(idata, 3, var_names=["y"], model=model)
    assert_normal(found, "y", expected.predicted_mean, expected.se_mean)
