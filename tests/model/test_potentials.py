"""What each Potential is, and the optimum within those that limit the parameters."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import pymc_em
from tests import plain

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 3)) + RNG.normal(size=(40, 1))
Y = X @ [1.0, -0.6, 0.8] + RNG.normal(0, 0.5, 40)
INF = np.inf


def regression(potential):
    with pm.Model() as model:
        b = pm.Normal("b", 0, 5, shape=3)
        pm.Normal("y", X @ b, pm.HalfNormal("sigma", 2), observed=Y)
        pm.Potential("p", potential(b))
    return model


def role(model, **options):
    return pymc_em.EM(model, **options)._estimator.analysis.model_graph.potentials["p"].role


ROLES = {
    "support": [
        lambda b: pt.switch(b > 0, 0, -INF).sum(),
        lambda b: pt.log(pt.all(b > 0)),
        lambda b: pt.switch(X @ b < Y + 9, 0.0, -INF),
        lambda b: pm.logp(pm.HalfFlat.dist(), b[0] - b[1]),
    ],
    "likelihood": [
        lambda b: -(pt.exp(b[0]) * Y**2).sum(),
        lambda b: -pt.dot(Y**2, pt.exp(X @ b)),
        lambda b: pm.logcdf(pm.Normal.dist(X @ b), Y).sum(),
        lambda b: b * pm.Data("totals", np.ones(3)),
        lambda b: b[0] * pm.modelcontext(None)["y"].sum(),
    ],
    "undecided": [
        lambda b: -12 * pt.exp(b[0]),
        lambda b: -((X @ b) ** 2).sum(),
        lambda b: -((b - np.arange(3)) ** 2),
        lambda b: pt.switch(b > 0, 0, -1e6),
    ],
}


@pytest.mark.parametrize(("wanted", "potential"), [(r, p) for r in ROLES for p in ROLES[r]])
def test_the_graph_decides_the_role(wanted, potential):
    assert role(regression(potential), latent=[]) == wanted


@pytest.mark.parametrize(
    ("prior", "direct", "wanted"),
    [(pm.HalfFlat, 0, "prior"), (pm.HalfFlat, 1, "undecided"), (pm.HalfNormal, 0, "undecided")],
)
def test_a_prior_on_flat_hyperparameters(prior, direct, wanted):
    with pm.Model() as model:
        tau = prior("tau")
        pm.Potential("p", -pt.log(tau))
        b = pm.Normal("b", 0, tau, shape=4)
        pm.Normal("y", b[np.arange(40) % 4], tau if direct else 1, observed=Y)
    assert role(model) == wanted


def test_the_only_data_are_likelihood():
    with pm.Model() as model:
        p = pm.Beta("share", 9, 9)
        pm.Potential("p", 7 * pt.log(p) + 3 * pt.log1p(-p))
    assert_allclose(plain.fit(model, objective="mle").posterior["share"], 0.7, 1e-4)


def test_a_declared_role_wins():
    point = {"b": [1.0, -1, 1], "sigma": 1}
    base = stats.norm(X @ point["b"]).logpdf(Y).sum()
    for potential, declared, added in [
        (lambda b: -12 * b[0], "likelihood", -12),
        (lambda b: -12 * b[0], "prior", 0),
        (lambda b: b[0] * Y, "prior", 0),
        (lambda b: pt.log(b > 0), "prior", 0),
    ]:
        em = pymc_em.EM(regression(potential), objective="mle", potentials={"p": declared})
        assert_allclose(em.lower_bound(em.e_step(point), point), base + added)
    with pytest.raises(ValueError, match="'y', which is not a Potential"):
        pymc_em.EM(em.model, potentials={"y": "prior"})


def test_what_needs_the_likelihood_refuses_an_undecided_potential():
    model = regression(lambda b: -12 * pt.exp(b[0]))
    for call in (
        lambda: pymc_em.EM(model, objective="mle"),
        lambda: pymc_em.select(lambda _: model, [1], progressbar=False),
        lambda: pymc_em.lr_test(model, model, objective="map", progressbar=False),
    ):
        with pytest.raises(pymc_em.UnsupportedModelError, match=r"'p'.*potentials="):
            call()


LIMITS = {
    "signs": (lambda b: pt.switch(b < 0, -INF, 0), lambda b: b),
    "sum": (lambda b: pm.math.log(b.sum() <= 0.5), lambda b: 0.5 - b.sum()),
    "order": (lambda b: pt.log(pt.all(pt.diff(b) > 0)), np.diff),
    "corner": (
        lambda b: pt.switch((b[0] > 0.5) | ~(b[1] > 0), -INF, 0.0),
        lambda b: [0.5 - b[0], b[1]],
    ),
    "ball": (lambda b: pt.log(pt.switch(b @ b < 1, 1.0, 0.0)), lambda b: 1 - b @ b),
    "far": (
        lambda b: pt.log(pt.stack([b[0] > 50, b[2] < -7]).all()),
        lambda b: b[::2] * [1, -1] - [50, 7],
    ),
    "any": (lambda b: pt.switch(pt.any(b > 0.7), -INF, 0), lambda b: 0.7 - b),
    "either": (lambda b: pt.log((b[0] < -20) | (b[0] > 1.5)), lambda b: b[0] - 1.5),
    "idle": (lambda b: pt.log(b[0] > 0), lambda b: b[0]),
}


@pytest.mark.parametrize("name", LIMITS)
def test_the_optimum_within_a_support_is_constrained_least_squares(name):
    potential, margins = LIMITS[name]
    idata = plain.fit(regression(potential), objective="mle")
    inside = {"type": "ineq", "fun": margins}
    wanted = optimize.minimize(
        lambda b: np.log(np.mean((Y - X @ b) ** 2)), np.zeros(3), constraints=inside, tol=1e-13
    )
    assert plain.scalar(idata, "success") and plain.scalar(idata, "n_params") == 4
    assert_allclose(idata.posterior["b"].values.ravel(), wanted.x, atol=1e-3)
    assert_allclose(plain.scalar(idata), -20 * (np.log(2 * np.pi) + 1 + wanted.fun), atol=1e-5)


@pytest.mark.slow
def test_a_floor_under_the_scales_and_an_order_hold_in_a_mixture():
    y = np.concatenate([RNG.normal([0, 6], 0.6, (40, 2)).ravel(), np.full(15, 14.0)])
    with pm.Model() as model:
        mu, sigma = pm.Normal("mu", 0, 10, shape=3), pm.HalfNormal("sigma", 5, shape=3)
        pm.Potential("falling", pt.switch(mu[1:] < mu[:-1], 0, -INF))
        pm.Potential("floor", pt.log(sigma > 0.3))
        pm.NormalMixture("y", pm.Dirichlet("w", np.ones(3)), mu, sigma, observed=y)
    idata = plain.fit(model, objective="mle")
    assert plain.scalar(idata, "success")
    assert_allclose(
        idata.posterior["mu"].values.ravel(), [14, y[1:80:2].mean(), y[:80:2].mean()], atol=1e-3
    )
    assert_allclose(idata.posterior["sigma"].values.ravel()[0], 0.3, 1e-6)


@pytest.mark.parametrize("e_step", [None, pytest.param("sampled", marks=pytest.mark.slow)])
def test_an_edge_with_random_effects_equals_the_fit_held_there(e_step):
    group = np.arange(40) % 8
    with pm.Model() as model:
        slope, b = pm.Normal("slope"), pm.Normal("b", 0, pm.HalfNormal("tau"), shape=8)
        y = Y + 1.5 * np.cos(group)
        pm.Normal("y", b[group] + slope * X[:, 0], pm.HalfNormal("sigma"), observed=y)
        held = plain.fit(model, objective="mle", fixed={"slope": -0.5})
        pm.Potential("p", pt.log(slope < -0.5))
    idata = plain.fit(model, objective="mle", e_step=e_step)
    assert plain.scalar(idata, "success")
    for name in ("slope", "tau", "sigma"):
        assert_allclose(idata.posterior[name], held.posterior[name], 0.05 if e_step else 1e-3)
