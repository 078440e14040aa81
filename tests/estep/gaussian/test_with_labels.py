"""Labels and Gaussian latents together, against a sum of dense normal densities."""

import itertools

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal, norm

import pymc_em
from pymc_em.estep.gaussian.step import gaussian_marginal

N, H = pm.Normal, pm.HalfNormal
rng = np.random.default_rng(0)
GROUPS, SIZE = 60, 5
KIND = np.arange(GROUPS) % 3 == 0
PANEL = (5 * KIND + rng.normal(0, 0.8, GROUPS))[:, None] + rng.normal(size=(GROUPS, SIZE))
POINT = {"w": np.array([0.6, 0.4]), "mu": np.array([0.5, 4]), "tau": 1.1, "sigma": 0.9}


def mixed_effects(way):
    with pm.Model() as model:
        w, mu, tau = pm.Dirichlet("w", np.ones(2)), N("mu", 0, 10, shape=2), H("tau")
        if way == "mixture":
            mean = pm.NormalMixture("b", w, mu, tau, shape=GROUPS)
        elif way == "centred":
            mean = N("b", mu[pm.Categorical("b_component", w, shape=GROUPS)], tau)
        else:
            mean = mu[pm.Categorical("b_component", w, shape=GROUPS)] + N("b", 0, tau, shape=GROUPS)
        N("y", mean[:, None], H("sigma"), observed=PANEL)
    return model


def by_component(w, mu, tau, sigma):
    covariance = tau**2 + sigma**2 * np.eye(SIZE)
    return np.log(w) + np.stack(
        [multivariate_normal.logpdf(PANEL - m, cov=covariance) for m in mu], 1
    )


def estimate(idata, names):
    return {name: idata.posterior[name].values[0, 0] for name in names}


def assert_score(em, point, height):
    analysis, rng = em._estimator.analysis, np.random.default_rng(1)
    move = {n: 1e-6 * rng.normal(size=np.shape(v)) * (n not in "wP") for n, v in point.items()}
    up, down = (height(**{n: v + s * move[n] for n, v in point.items()}) for s in (1, -1))
    x = analysis.read_point(point)[None]
    with em._estimator.working():
        score = analysis.marginal.evaluate(x).q(x)[1][0]
    assert_allclose(score @ analysis.layout.pack(move), (up - down) / 2, rtol=1e-5)


@pytest.mark.parametrize("way", ["mixture", "centred", "apart"])
@pytest.mark.slow
def test_a_mixture_of_random_effects(way):
    em, joint = pymc_em.EM(mixed_effects(way), objective="mle"), by_component(**POINT)
    e, shares = em.e_step(POINT), softmax(joint, 1)
    assert_allclose(e.log_likelihood, logsumexp(joint, 1).sum())
    assert_allclose(e.latents.b_component_probs, shares, atol=1e-10)
    variance = 1 / (POINT["tau"] ** -2 + SIZE * POINT["sigma"] ** -2)
    means = variance * SIZE * POINT["sigma"] ** -2 * (PANEL.mean(1)[:, None] - POINT["mu"])
    means += POINT["mu"] * (way != "apart")
    mean = (shares * means).sum(1)
    assert_allclose(e.latents.b_mean, mean)
    assert_allclose(e.latents.b_sd**2, variance + (shares * means**2).sum(1) - mean**2)
    assert_score(em, POINT, lambda **point: logsumexp(by_component(**point), 1).sum())

    idata = em.fit(n_starts=3, random_seed=0, progressbar=False)
    found = estimate(idata, POINT)
    assert idata.optimizer_result.success
    assert_allclose(
        idata.optimizer_result.log_likelihood, logsumexp(by_component(**found), 1).sum()
    )
    assert_allclose(found["mu"], [PANEL[~KIND].mean(), PANEL[KIND].mean()], atol=0.05)


def test_hard_assignment_keeps_the_effects_integrated():
    em = pymc_em.EM(mixed_effects("centred"), objective="mle")
    idata = em.fit(initvals=POINT, assignment="hard", progressbar=False)
    best = by_component(**estimate(idata, POINT)).max(1).sum()
    assert_allclose(idata.optimizer_result.objective, best)


@pytest.mark.slow
def test_a_mixture_of_factor_analysers():
    rng, n = np.random.default_rng(2), 300
    true = {
        "w": np.array([0.4, 0.6]),
        "mu": np.array([[0.0] * 6, [4.0] * 6]),
        "W": rng.normal(size=(2, 6, 2)),
        "sigma": 0.5,
    }
    kind = (np.arange(n) >= 120) * 1
    y = true["mu"][kind] + np.einsum("nij,nj->ni", true["W"][kind], rng.normal(size=(n, 2)))
    y += 0.5 * rng.normal(size=y.shape)
    with pm.Model():
        z = pm.Categorical("z", pm.Dirichlet("w", np.ones(2)), shape=n)
        mu, loadings, f = N("mu", shape=(2, 6)), N("W", shape=(2, 6, 2)), N("f", shape=(n, 2))
        N("y", mu[z] + (loadings[z] * f[:, None]).sum(-1), H("sigma"), observed=y)
        em = pymc_em.EM(objective="mle")

    def height(w, mu, W, sigma):
        parts = [multivariate_normal(m, L @ L.T + sigma**2 * np.eye(6)) for m, L in zip(mu, W)]
        return logsumexp(np.log(w) + np.stack([part.logpdf(y) for part in parts], 1), 1).sum()

    assert_allclose(em.log_likelihood(true), height(**true))
    assert_score(em, true, height)
    result = em.fit(random_seed=0, progressbar=False).optimizer_result
    from_truth = em.fit(initvals=true, progressbar=False).optimizer_result
    assert result.success
    assert_allclose(result.log_likelihood, from_truth.log_likelihood, atol=1e-4)
    assert result.n_params == 1 + 2 * (6 + 12 - 1) + 1


def outliers(y):
    with pm.Model() as model:
        b = N("b", N("mu"), H("tau"), shape=len(y))
        z = pm.Bernoulli("z", 0.2, shape=y.shape)
        N("y", b[:, None], H("sigma", shape=2)[z], observed=y)
    return model


def test_a_label_for_each_row_of_a_small_group():
    y, point = PANEL[:, :3], {"mu": 1.0, "tau": 2.0, "sigma": np.array([0.8, 2.0])}

    def height(mu, tau, sigma):
        parts = [
            multivariate_normal.logpdf(y - mu, cov=tau**2 + np.diag(sigma[list(z)] ** 2))
            + np.log([0.8, 0.2])[list(z)].sum()
            for z in itertools.product([0, 1], repeat=3)
        ]
        return logsumexp(parts, 0).sum()

    em = pymc_em.EM(outliers(y), objective="mle", latent=["b"])
    assert em._estimator.analysis.marginal.description.startswith("exact")
    assert_allclose(em.log_likelihood(point), height(**point))
    assert_score(em, point, height)


def test_too_many_labels_in_a_group_are_left_to_another_route():
    em = pymc_em.EM(outliers(PANEL.reshape(-1, 20)), objective="mle", latent=["b"])
    assert gaussian_marginal(em._estimator.analysis.problem) is None


def test_a_chain_of_labels_over_noisy_values():
    y, moves = PANEL[:8, 0], np.array([[0.7, 0.3], [0.4, 0.6]])
    with pm.Model():
        z = pymc_em.MarkovChain("z", moves, [0.5, 0.5], shape=8)
        N("y", N("b", N("mu", shape=2)[z], H("tau")), 1, observed=y)
        e = pymc_em.EM(objective="mle").e_step({"mu": [0, 4], "tau": 2})
    paths = np.array(list(itertools.product([0, 1], repeat=8)))
    joint = np.log(moves[paths[:, :-1], paths[:, 1:]]).sum(1) + np.log(0.5)
    joint += norm.logpdf(y, 4 * paths, np.sqrt(5)).sum(1)
    assert_allclose(e.log_likelihood, logsumexp(joint))
    assert (e.latents.z_mode == paths[joint.argmax()]).all()
