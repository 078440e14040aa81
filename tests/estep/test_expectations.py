"""Deterministics of latents, against closed forms and sums over every state."""

import itertools

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_em

GROUP = np.repeat(np.arange(6), 4)
X, Y = np.random.default_rng(0).normal(size=(2, 24))
GRID = np.linspace(-8, 8, 3201)


def latents_at(model, point, **settings):
    return pymc_em.EM(model, objective="mle", **settings).e_step(point).latents


def check(latents, name, mean, sd, within=1e-7):
    """`within` is in standard deviations."""
    for moment, expected in (("mean", mean), ("sd", sd)):
        found = latents[f"{name}_{moment}"].values
        assert found.shape == np.shape(expected)
        assert (np.abs(found - expected) <= within * np.asarray(sd) + 1e-9).all(), (name, found)


def check_weighted(latents, name, values, weights, within=1e-7):
    """The first axis of `values` and `weights` runs over the cases."""
    weights = weights.reshape(weights.shape + (1,) * (values.ndim - weights.ndim))
    weights = weights / weights.sum(0)
    mean = (weights * values).sum(0)
    check(latents, name, mean, np.sqrt((weights * (values - mean) ** 2).sum(0)), within)


def test_gaussian_effects():
    root = np.array([[1.0, 0.0], [0.5, 0.7]])
    with pm.Model(coords={"group": list("abcdef"), "term": ["level", "slope"]}) as model:
        z, tau = pm.Normal("z", shape=(6, 2)), pm.HalfNormal("tau")
        b = pm.Deterministic("b", tau * z @ root.T, dims=("group", "term"))
        mu = pm.Deterministic("mu", 1 + b[GROUP, 0] + b[GROUP, 1] * X)
        pm.Deterministic("scaled", (tau * z).T)
        pm.Deterministic("rate", pt.exp(mu))
        pm.Deterministic("running", b[:, 1].cumsum())
        pm.Deterministic("ahead", b[0, 0] > b[1, 0])
        pm.Normal("y", mu, 1, observed=Y)
    latents = latents_at(model, {"tau": 0.8}, latent=["z"])

    to_b, members = np.kron(np.eye(6), 0.8 * root), np.eye(6)[GROUP]
    design = np.stack([members, members * X[:, None]], -1).reshape(24, 12) @ to_b
    covariance = np.linalg.inv(np.eye(12) + design.T @ design)

    def moments(matrix):
        return matrix @ covariance @ design.T @ (Y - 1), np.diag(
            matrix @ covariance @ matrix.T
        ) ** 0.5

    check(latents, "b", *(m.reshape(6, 2) for m in moments(to_b)))
    check(latents, "scaled", *(m.reshape(6, 2).T for m in moments(0.8 * np.eye(12))))
    check(latents, "running", *moments(to_b[1::2].cumsum(0)))
    mean, sd = moments(design)
    check(latents, "mu", 1 + mean, sd)
    rate = stats.lognorm(sd, scale=np.exp(1 + mean))
    check(latents, "rate", rate.mean(), rate.std())
    chance = special.ndtr(np.divide(*moments(to_b[[0]] - to_b[[2]])))[0]
    check(latents, "ahead", chance, np.sqrt(chance * (1 - chance)), 0.08)
    assert list(latents["b_mean"]["term"]) == ["level", "slope"]


@pytest.mark.slow
def test_a_sum_along_a_sparse_series():
    y = np.random.default_rng(1).normal(size=500).cumsum()
    with pm.Model() as model:
        level = pm.GaussianRandomWalk(
            "level", 0, pm.HalfNormal("s"), init_dist=pm.Normal.dist(), shape=500
        )
        pm.Deterministic("change", level[-1] - level[0])
        pm.Deterministic("total", level.sum())
        pm.Normal("y", level, 1, observed=y)
    latents = latents_at(model, {"s": 1.0}, latent=["level"])
    steps = np.eye(500) - np.eye(500, k=-1)
    covariance = np.linalg.inv(steps.T @ steps + np.eye(500))
    for name, row in {"change": np.eye(500)[-1] - np.eye(500)[0], "total": np.ones(500)}.items():
        check(latents, name, row @ covariance @ y, np.sqrt(row @ covariance @ row))


@pytest.mark.parametrize(
    ("e_step", "within"), [(None, 1e-3), pytest.param("sampled", 0.12, marks=pytest.mark.slow)]
)
def test_effects_of_counts(e_step, within):
    counts = np.random.default_rng(2).poisson(np.exp(0.5 * X))
    with pm.Model() as model:
        b = pm.Deterministic("b", pm.HalfNormal("tau") * pm.Normal("z", shape=6))
        pm.Deterministic("positive", b > 0)
        pm.Deterministic("total", b.sum())
        pm.Poisson("y", pm.Deterministic("rate", pt.exp(b[GROUP] + 0.5 * X)), observed=counts)
    latents = latents_at(model, {"tau": 0.7}, e_step=e_step)
    b = 0.7 * GRID[:, None] + np.zeros(6)
    rate = np.exp(b[:, GROUP] + 0.5 * X)
    weights = stats.poisson.pmf(counts, rate).reshape(-1, 6, 4).prod(-1) * stats.norm.pdf(b / 0.7)
    check_weighted(latents, "b", b, weights, within)
    check_weighted(latents, "rate", rate, weights[:, GROUP], within)
    check_weighted(latents, "positive", b > 0, weights, 0.12)
    check(latents, "total", latents["b_mean"].sum().item(), np.linalg.norm(latents["b_sd"]), 0.1)
    np.testing.assert_allclose(latents["b_mean"], 0.7 * latents["z_mean"])


@pytest.mark.parametrize("assignment", ["soft", "hard"])
def test_chains_within_classes(assignment):
    moves, y = np.array([[0.8, 0.2], [0.3, 0.7]]), Y[:8].reshape(2, 4) + 1
    with pm.Model() as model:
        kind = pm.Bernoulli("kind", 0.4, shape=2)
        state = pymc_em.MarkovChain("state", moves, [0.5, 0.5], shape=(2, 4))
        mean = pm.Deterministic("mean", pm.Normal("gap") * state + kind[:, None])
        pm.Deterministic("level", pt.as_tensor([3.0, 7.0])[state])
        switch = pm.Deterministic("switch", pt.neq(state[:, 1:], state[:, :-1]))
        pm.Deterministic("busy", switch.sum() + (state * kind[:, None]).sum())
        pm.Deterministic("masked", pt.as_tensor(y)[state > 0].sum())
        pm.Deterministic("ragged", pt.as_tensor(y)[state > 0])
        pm.Normal("y", mean, 1, observed=y)
    latents = pymc_em.EM(model).e_step({"gap": 1.5}, assignment).latents
    cases = np.array(list(itertools.product([0, 1], repeat=10)))
    kind, state = cases[:, :2, None], cases[:, 2:].reshape(-1, 2, 4)
    weights = stats.norm.pdf(y, 1.5 * state + kind).prod((1, 2))
    weights *= moves[state[..., :-1], state[..., 1:]].prod((1, 2))
    weights *= np.where(kind, 0.4, 0.6).prod((1, 2))
    weights = weights if assignment == "soft" else 1.0 * (weights == weights.max())
    switch = np.diff(state) != 0
    check_weighted(latents, "mean", 1.5 * state + kind, weights)
    check_weighted(latents, "level", 3.0 + 4 * state, weights)
    check_weighted(latents, "masked", (y * state).sum((1, 2)), weights, 0.06)
    check_weighted(latents, "switch", switch, weights)
    check_weighted(latents, "busy", switch.sum((1, 2)) + (state * kind).sum((1, 2)), weights, 0.06)


@pytest.mark.parametrize("family", ["normal", "logistic"])
def test_labels_beside_effects(family):
    y = Y[:6].reshape(2, 3) + 1
    with pm.Model() as model:
        kind, b = pm.Bernoulli("kind", 0.4, shape=2), pm.Normal("b", 0, pm.HalfNormal("s"), shape=2)
        mean = pm.Deterministic("mean", 2 * kind + b)
        pm.Deterministic("total", mean.sum())
        (pm.Normal if family == "normal" else pm.Logistic)("y", mean[:, None], 1, observed=y)
    latents = latents_at(model, {"s": 1.0})
    mean = np.r_[GRID, GRID + 2][:, None] + np.zeros(2)
    density = (stats.norm if family == "normal" else stats.logistic).pdf(y, mean[..., None])
    weights = density.prod(-1) * np.outer([0.6, 0.4], stats.norm.pdf(GRID)).reshape(-1, 1)
    check_weighted(latents, "mean", mean, weights, 1e-3)
    moments = latents["mean_mean"].sum().item(), np.linalg.norm(latents["mean_sd"])
    check(latents, "total", *moments, 0.08)


def test_a_fit_reports_them_and_summary_lists_them():
    y = Y + 2 * X + 3 * np.sin(GROUP)
    with pm.Model(coords={"term": ["level", "slope"]}) as model:
        beta = pm.Flat("beta", dims="term")
        b = pm.Deterministic("b", pm.HalfNormal("tau", 5) * pm.Normal("z", shape=6))
        pm.Deterministic("ratio", pt.exp(b))
        mu = pm.Deterministic("mu", beta[0] + beta[1] * X + b[GROUP])
        pm.Normal("y", mu, pm.HalfNormal("sigma", 5), observed=y)
    em = pymc_em.EM(model, objective="mle", latent=["beta", "z"])
    idata = em.fit(
        initvals={"tau": 2, "sigma": 1}, var_names=["beta", "b", "ratio"], progressbar=False
    )
    assert "mu_mean" not in idata["latent_posterior"]
    assert list(pymc_em.summary(idata).index) == ["beta[level]", "beta[slope]", "tau", "sigma"]

    tau, sigma = (idata["posterior"][name].item() for name in ("tau", "sigma"))
    design = np.c_[np.ones(24), X]
    precision = np.linalg.inv(sigma**2 * np.eye(24) + tau**2 * (GROUP[:, None] == GROUP))
    covariance = np.linalg.inv(design.T @ precision @ design)
    estimate, se = covariance @ design.T @ precision @ y, np.diag(covariance) ** 0.5
    table = pymc_em.summary(idata, em, var_names=["beta", "b", "ratio"]).to_numpy()
    np.testing.assert_allclose(
        table[:2].T, [estimate, se, *stats.norm.interval(0.95, estimate, se)]
    )
    np.testing.assert_allclose(np.log(table[8:, 2:]), table[2:8, 2:], atol=0.2 * table[2, 1])

    draws = pymc_em.laplace(idata, 3, em, random_seed=0)
    averaged = pymc_em.compute_latents(draws, em)
    by_row = averaged["beta_mean"].values @ design.T + averaged["b_mean"].values[GROUP]
    np.testing.assert_allclose(averaged["mu_mean"], by_row)
