import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import pymc_em
from tests import plain, reference
from tests.inference.test_sandwich import chain, effects, mixture
from tests.mcmc.small_models import reloaded

DROP = stats.chi2.ppf(0.95, 1) / 2


def drop(log_likelihood, estimate, at, value):
    """How far the likelihood falls if one parameter is held, by SciPy."""
    found = optimize.minimize(
        lambda rest: -log_likelihood(np.insert(rest, at, value)), np.delete(estimate, at)
    )
    return log_likelihood(estimate) + found.fun


@pytest.mark.parametrize("build", [mixture, chain, effects])
@pytest.mark.slow
def test_each_end_is_where_the_profile_has_fallen(build, tmp_path):
    with pm.Model() as model:
        logps = build(pm.Flat("mu", shape=2), sigma := pm.HalfFlat("sigma"))
        pm.Deterministic("precision", sigma**-2)
    idata = reloaded(plain.fit(model, initvals={"mu": [0, 4], "sigma": 1}), tmp_path)
    table = pymc_em.profile(idata, model=model)
    assert list(table.index) == list(pymc_em.summary(idata).index)
    assert (table.lb < table.estimate).all() and (table.estimate < table.ub).all()
    for at, ends in enumerate(table.to_numpy()[:3, 1:]):
        drops = [drop(lambda t: logps(t).sum(), table.estimate.to_numpy()[:3], at, e) for e in ends]
        assert_allclose(drops, DROP, atol=1e-3)
    assert_allclose(
        table.loc["precision", ["ub", "lb"]], table.loc["sigma", ["lb", "ub"]] ** -2, 1e-4
    )


def test_the_sleep_study_has_the_interval_of_lme4():
    data = reference.table("sleepstudy_lmm")
    with pm.Model() as model:
        beta = pm.Flat("beta", shape=2)
        b = pm.Normal("b", 0, pm.HalfFlat("tau"), shape=18)[data.subject.to_numpy()]
        mean = beta[0] + beta[1] * data.days.to_numpy() + b
        pm.Normal("y", mean, pm.HalfFlat("sigma"), observed=data.reaction)
    idata = plain.fit(model, initvals={"beta": [250, 10], "tau": 36, "sigma": 31})
    ends = pymc_em.profile(idata, "tau", model=model).loc["tau", ["lb", "ub"]]
    assert_allclose(ends, [26.007, 52.936], atol=1e-3)


@pytest.mark.parametrize("spread", [0.5, 1.2])
def test_an_interval_reaches_a_variance_of_zero(spread):
    y = stats.zscore(np.arange(12.0)) * spread
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("b", 0, pm.HalfFlat("tau"), shape=12), observed=y)
    ends = pymc_em.profile(plain.fit(model, latent=["b"], n_starts=1), model=model).loc["tau"]
    top, end = (stats.norm.logpdf(y, 0, sd).sum() for sd in (max(spread, 1), np.hypot(1, ends.ub)))
    assert ends.lb == 0 and top - end == pytest.approx(DROP, abs=1e-3)


def test_a_probability_of_zero_and_a_shape_without_end():
    with pm.Model() as model:
        pm.Categorical("k", pm.Dirichlet("p", np.ones(3)), observed=[0, 0, 0, 1, 1] * 2)
        pm.StudentT("y", pm.HalfFlat("nu"), observed=[-3, -1, -0.5, -0.2, 0, 0.1, 0.4, 0.8, 1, 2])
    table = pymc_em.profile(plain.fit(model, n_starts=1), model=model)
    assert_allclose(table.loc["p[2]"], [0, 0, 1 - np.exp(-DROP / 10)], atol=1e-4)
    assert table.ub["nu"] == np.inf
    # At its lower end, the first shares nothing with the third.
    falls = np.diff(stats.binom.logpmf(6, 10, [table.lb["p[0]"], 0.6]))
    assert_allclose(falls, DROP, atol=1e-3)


def test_a_ridge_has_no_interval():
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("a") + pm.Flat("b"), pm.HalfFlat("sigma"), observed=[0, 1, 3.0])
    with pytest.warns(pymc_em.UncertaintyWarning, match="a, b"):
        table = pymc_em.profile(plain.fit(model, n_starts=1), model=model)
    assert list(table.lb.isna()) == [True, True, False]


@pytest.mark.parametrize(
    ("counts", "infinite"),
    [
        ([0, 8, 6, 6], [0]),
        ([8, 6, 6, 0], [2]),
        ([0, 0, 8, 6, 6, 0], [0, 1, 4]),
    ],
)
@pytest.mark.slow
def test_a_cutpoint_past_unused_ratings_is_on_the_boundary(counts, infinite):
    with pm.Model() as model:
        first, y = np.arange(len(counts) - 1.0) - 1, np.repeat(np.arange(len(counts)), counts)
        cuts = pm.Normal("c", first, 3, transform=pm.distributions.transforms.ordered)
        pm.OrderedLogistic("y", eta=0, cutpoints=cuts, observed=y, compute_p=False)
    with pytest.warns(pymc_em.UncertaintyWarning, match=rf"no finite estimate of c\[{infinite[0]}"):
        idata = plain.fit(model, initvals={"c": first})
    assert plain.scalar(idata, "n_params") == len(first)
    notes = pymc_em.summary(idata, model).note
    assert list(notes) == ["on a boundary" * (at in infinite) for at in range(len(first))]
    # The share of the ratings beyond it may be as large as this.
    reach, table = special.logit(np.exp(-DROP / 20)), pymc_em.profile(idata, model=model)
    for at in infinite:
        expected = [-np.inf, -reach] if at < len(first) - 1 else [reach, np.inf]
        assert_allclose(table.iloc[at, 1:], expected, atol=2e-3)
    for at in set(range(len(first))) - set(infinite):  # The others have a binomial's interval.
        below, ends = sum(counts[: at + 1]), special.expit(table.iloc[at, 1:].to_numpy(float))
        drops = stats.binom.logpmf(below, 20, below / 20) - stats.binom.logpmf(below, 20, ends)
        assert_allclose(drops, DROP, atol=5e-3)


def test_a_group_without_events_has_a_bound_on_one_side():
    with pm.Model() as model:
        odds = pm.Flat("a") + pm.Flat("b") * np.array([0, 1])
        pm.Binomial("y", 20, logit_p=odds, observed=[0, 8])
    with pytest.warns(pymc_em.UncertaintyWarning, match="no finite estimate"):
        idata = plain.fit(model, n_starts=1)
    assert list(pymc_em.summary(idata, model).note) == ["on a boundary"] * 2
    table = pymc_em.profile(idata, model=model)
    assert_allclose(table.iloc[0, 1:], [-np.inf, -special.logit(np.exp(-DROP / 20))], atol=2e-3)
    assert 0 < table.lb["b"] < table.ub["b"] == np.inf


@pytest.mark.slow
def test_an_integral_over_kinks_is_rough_but_has_a_profile():
    rng = np.random.default_rng(0)
    x = 2 * np.arange(5) + rng.random((20, 5))
    y = rng.normal(-1.2 * np.maximum(x - rng.normal(4, 1.3, (20, 1)), 0), 0.6)
    with pm.Model() as model:
        turn = pm.Normal("turn", pm.Flat("mu"), 1.3, shape=(20, 1))
        pm.Normal("y", pm.Flat("slope") * pm.math.maximum(x - turn, 0), 0.6, observed=y)
    idata = pymc_em.fit(model, latent=["turn"], random_seed=0, progressbar=False)
    turns = np.linspace(-4, 12, 4001)[:, None, None]

    def deviance(slope):
        logps = stats.norm.logpdf(y, slope * np.maximum(x - turns, 0), 0.6).sum(-1)
        return optimize.minimize_scalar(
            lambda mu: (
                -2 * special.logsumexp(logps + stats.norm.logpdf(turns[:, 0], mu, 1.3), 0).sum()
            ),
            bounds=(2, 6),
        ).fun

    best, *ends = map(deviance, pymc_em.profile(idata, "slope", model=model).iloc[0])
    np.testing.assert_allclose(np.subtract(ends, best), stats.chi2.ppf(0.95, 1), atol=0.03)
