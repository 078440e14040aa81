"""A mixture that is summed by hand is fitted and checked as `pm.Mixture` is."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import pymc_em
from tests import plain

RNG = np.random.default_rng(0)
Y = RNG.normal([0, 5, 11] * 20, [1, 0.5, 1.5] * 20)
TIED = np.r_[RNG.normal([0, 5] * 30), np.full(12, 9.0)]
POINT = {"w": [0.2, 0.3, 0.5], "mu": [0.5, 4, 9], "sigma": [1, 2, 3]}


def table(y, w, mu, sigma):
    return pt.log(w) + pm.logp(pm.Normal.dist(mu, sigma), y[:, None])


def columns(y, w, mu, sigma):
    return [
        pt.log(w[..., k]) + pm.logp(pm.Normal.dist(mu[..., k], sigma[..., k]), y) for k in range(3)
    ]


def longhand(y, w, mu, sigma):
    z = (y[:, None] - mu) / sigma
    return pt.logsumexp(pt.log(w) - z * z / 2 - pt.log(sigma), 1) - np.log(2 * np.pi) / 2


def densities(y, mu, sigma):
    return pt.exp(-(((y[:, None] - mu) / sigma) ** 2) / 2) / (sigma * np.sqrt(2 * np.pi))


FORMS = {
    "logsumexp": lambda *a: pt.logsumexp(table(*a), 1),
    "total": lambda *a: pt.logsumexp(table(*a), -1, keepdims=True).sum(),
    "kept axis": lambda *a: pt.logsumexp(table(*a), -1, keepdims=True),
    "stacked": lambda *a: pt.logsumexp(pt.stack(columns(*a)), 0),
    "logaddexp": lambda *a: pt.logaddexp(pt.logaddexp(*(c := columns(*a))[:2]), c[2]),
    "unshifted": lambda *a: pt.log(pt.exp(table(*a)).sum(1)),
    "longhand": longhand,
    "products": lambda y, w, *a: pt.log((w * densities(y, *a)).sum(1)),
    "matrix product": lambda y, w, *a: pt.log(densities(y, *a) @ w),
    "added": lambda y, w, *a: pt.log(sum(w[k] * densities(y, *a)[:, k] for k in range(3))),
    "logp": lambda y, *a: pm.logp(pm.NormalMixture.dist(*a), y),
}


def mixture(form, y=Y, custom=False):
    with pm.Model() as model:
        w, mu = pm.Dirichlet("w", np.ones(3)), pm.Normal("mu", 0, 10, shape=3)
        sigma = pm.HalfNormal("sigma", 5, shape=3)
        if custom:
            pm.CustomDist("y", w, mu, sigma, logp=form, signature="(k),(k),(k)->()", observed=y)
        else:
            pm.Potential("y", form(pt.as_tensor(y), w, mu, sigma))
    return model


def by_scipy(y):
    return np.log(POINT["w"]) + stats.norm(POINT["mu"], POINT["sigma"]).logpdf(y[:, None])


@pytest.mark.parametrize(
    ("name", "custom"), [(name, False) for name in FORMS] + [("stacked", True), ("total", True)]
)
def test_the_label_has_the_responsibilities_and_the_rows_their_response(name, custom):
    em, joint = pymc_em.EM(mixture(FORMS[name], custom=custom)), by_scipy(Y)
    assert_allclose(em.log_likelihood(POINT), special.logsumexp(joint, 1).sum())
    found = em.e_step(POINT).latents["y_component_probs"].squeeze()
    assert_allclose(found, special.softmax(joint, 1), atol=1e-7)
    shares, rows = em._estimator.analysis.problem.terms
    assert [parameter.name for parameter in shares.graph.parameters] == ["w"]
    assert_allclose(rows.response, [Y])


def test_a_missing_row_drops_out_whatever_the_weights_add_up_to():
    y = np.r_[np.nan, Y]
    em = pymc_em.EM(mixture(lambda y, w, *a: pt.logsumexp(table(y, 2 * w, *a), 1), y, True))
    wanted = special.logsumexp(by_scipy(Y), 1).sum() + len(Y) * np.log(2)
    assert_allclose(em.log_likelihood(POINT), wanted)
    assert_allclose(em.e_step(POINT).latents["y_component_probs"][0], POINT["w"], 1e-6)


def test_a_sum_that_is_subtracted_or_weighted_has_no_label():
    for weight in (-1, 1.0 + np.arange(len(Y)) % 2):
        em = pymc_em.EM(mixture(lambda *a, weight=weight: weight * FORMS["logsumexp"](*a)))
        assert not em._estimator.analysis.problem.latents
        assert_allclose(
            em.log_likelihood(POINT), (weight * special.logsumexp(by_scipy(Y), 1)).sum()
        )


def test_a_shared_limit_of_censoring_is_no_response():
    def censored(y, w, mu, sigma):
        return pt.logsumexp(pt.log(w) + pm.logcdf(pm.Normal.dist(mu, sigma), y[:, None]), 1)

    terms = pymc_em.EM(mixture(censored, np.full(9, 4.0)))._estimator.analysis.problem.terms
    assert [term.response for term in terms] == [None, None]


def test_the_fit_is_that_of_a_mixture():
    found, wanted = (plain.fit(m) for m in (mixture(longhand), plain.normal_mixture(Y, 3)))
    assert_allclose(plain.scalar(found), plain.scalar(wanted), atol=1e-4)
    assert_allclose(found.posterior["mu"], wanted.posterior["mu"], atol=1e-3)


COLLAPSING = {
    "logsumexp": FORMS["logsumexp"],
    "weighted": lambda *a: (1.0 + np.arange(len(TIED)) % 2) * FORMS["logsumexp"](*a),
    "densities": lambda y, w, *a: pt.log(pt.exp(table(y, np.ones(3), *a)) @ w).sum(),
}


@pytest.mark.parametrize("tie", [9.0, 0.0])
@pytest.mark.parametrize("name", COLLAPSING)
def test_a_start_on_tied_values_is_no_success(name, tie):
    start = {"w": [0.4, 0.4, 0.2], "mu": np.array([0, 5, 9]) + tie - 9, "sigma": [1, 1, 0.1]}
    with pytest.raises(pymc_em.DegenerateFitError, match="collapsed: 1"):
        plain.fit(mixture(COLLAPSING[name], TIED + tie - 9), initvals=start)


@pytest.mark.parametrize("scale", [lambda: pm.HalfNormal("s"), lambda: pt.exp(pm.Normal("s"))])
@pytest.mark.slow
def test_an_exact_fit_in_a_potential_is_no_success(scale):
    with pm.Model() as model:
        line = pm.Normal("a") + pm.Normal("b") * Y
        pm.Potential("y", pm.logp(pm.Normal.dist(line, scale()), 1 + 0.3 * Y).sum())
    with pytest.raises(pymc_em.DegenerateFitError, match="'s'"):
        plain.fit(model)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_a_scale_in_other_units_is_no_collapse(unit):
    with pm.Model() as model:
        normal = pm.Normal.dist(pm.Normal("mu"), pm.HalfNormal("s"))
        pm.Potential("y", pm.logp(normal, unit * Y).sum())
    assert_allclose(plain.fit(model).posterior["s"], unit * Y.std(), 1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_a_peak_is_found_on_a_background_that_was_added_to_its_density(seed):
    rng = np.random.default_rng(2)
    y = np.r_[rng.normal(125_300, 150, 40), rng.uniform(1e5, 1.6e5, 1500)]
    with pm.Model() as model:
        share = pm.Beta("share", 1, 1)
        peak = pm.Normal.dist(pm.Uniform("mu", 1e5, 1.6e5), pm.Uniform("sigma", 0, 1e4))
        pm.Potential("y", pt.log(share * pt.exp(pm.logp(peak, y)) + (1 - share) / 6e4).sum())
    at_truth = np.log((40 * stats.norm.pdf(y, 125_300, 150) + 1500 / 6e4) / len(y)).sum()
    assert at_truth < plain.scalar(plain.fit(model, random_seed=seed)) < at_truth + 5


def test_a_term_that_may_be_negative_is_no_component():
    y = np.random.default_rng(0).uniform(-5, 5, 1000)
    y = y[np.abs(y) > 0.3]
    with pm.Model() as model:
        share = pm.Uniform("share", -0.1, 1)
        dip = pt.exp(pm.logp(pm.Normal.dist(pm.Uniform("mu", -3, 3), 0.5), y))
        pm.Potential("y", pt.log(share * dip + (1 - share) / 10))
    assert plain.estimate(plain.fit(model))["share"] < -0.03
