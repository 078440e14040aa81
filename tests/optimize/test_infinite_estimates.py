"""Likelihoods that rise to a limit, against those with a ridge or an ordinary optimum."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import expit, logit

import pymc_em
from tests.plain import estimate, fit, scalar

GROUP = np.arange(60) % 3
EVENTS = np.where(GROUP == 2, 0, np.arange(60) % 5 < 2 + GROUP)


def by_group(levels, likelihood, unit=1.0):
    dummies = np.equal.outer(GROUP, levels) * unit
    with pm.Model() as model:
        likelihood(pm.Normal("a") + dummies @ pm.Normal("b", shape=2))
    return model


def logistic(eta):
    pm.Bernoulli("y", logit_p=eta, observed=EVENTS)


def poisson(eta):
    pm.Poisson("y", pm.math.exp(eta), observed=EVENTS)


def survival(eta):
    pm.Censored("y", pm.Exponential.dist(pm.math.exp(eta)), None, 2, observed=2.0 - EVENTS)


@pytest.mark.parametrize(("likelihood", "unit"), [(logistic, 1), (poisson, 1e4), (survival, 1)])
@pytest.mark.parametrize(
    ("levels", "names"), [([1, 2], r"b\[1\]"), ([0, 1], r"a, b\[0\] and b\[1\]")]
)
def test_a_group_with_no_events_is_named(likelihood, unit, levels, names):
    with pytest.warns(pymc_em.UncertaintyWarning, match=f"no finite estimate of {names}:"):
        idata = fit(by_group(levels, likelihood, unit))
    assert "no finite estimate" in scalar(idata, "message")


def test_the_other_estimates_are_those_of_the_other_groups():
    with pytest.warns(pymc_em.UncertaintyWarning):
        idata = fit(by_group([1, 2], logistic))
    assert scalar(idata, "success")
    assert_allclose(estimate(idata)["a"], logit(EVENTS[GROUP == 0].mean()), atol=1e-4)


def test_a_proper_prior_makes_the_estimate_finite():
    assert "finite" not in scalar(fit(by_group([1, 2], logistic), objective="map"), "message")


def test_complete_separation_is_no_success():
    x = np.random.default_rng(0).normal(size=(40, 2))
    with pm.Model() as model:
        eta = pm.Flat("a") + x @ pm.Flat("b", shape=2)
        pm.Bernoulli("y", logit_p=eta, observed=x.sum(1) > 0.3)
    with pytest.warns(pymc_em.ConvergenceWarning, match="certainty"):
        assert not scalar(fit(model, objective="map"), "success")


def rasch(answers):
    person, item = np.indices(answers.shape).reshape(2, -1)
    with pm.Model() as model:
        ability = pm.Normal("ability", shape=len(answers))
        difficulty = pm.Normal("difficulty", shape=answers.shape[1])
        pm.Bernoulli("y", logit_p=ability[person] - difficulty[item], observed=answers.ravel())
    return model


def test_a_perfect_score_is_told_from_the_ridge_beside_it():
    answers = np.add.outer(np.arange(12), np.arange(6)) % 5 < 2
    model = rasch(answers)
    idata = fit(model, latent=[], n_starts=2)
    assert "finite" not in scalar(idata, "message")
    assert (pymc_em.summary(idata, model)["note"] == "not identified").all()
    answers[3] = True
    with pytest.warns(pymc_em.UncertaintyWarning, match=r"estimate of ability\[3\]:"):
        fit(rasch(answers), latent=[], n_starts=2)


def test_a_curved_ridge_gives_errors_only_for_what_is_identified():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 2))
    y = x @ [1, 2] + rng.normal(size=60)
    with pm.Model() as model:
        beta = pm.Deterministic("beta", pm.Normal("tau", 1) * pm.Normal("z", shape=2))
        pm.Normal("y", x @ beta, 1, observed=y)
    table = pymc_em.summary(fit(model, latent=[]), model)
    assert table["se"][["tau", "z[0]", "z[1]"]].isna().all()
    exact = np.diag(np.linalg.inv(x.T @ x)) ** 0.5
    assert_allclose(table["se"][["beta[0]", "beta[1]"]], exact, rtol=1e-3)


def test_five_rows_of_large_data_can_separate():
    rng, rare = np.random.default_rng(0), np.arange(100_000) % 20_000 == 7
    x = rng.normal(size=len(rare))
    y = (rng.random(len(x)) < expit(3 * x - 4)) | rare
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=np.c_[x**0, x, rare] @ pm.Flat("b", shape=3), observed=y)
    with pytest.warns(pymc_em.UncertaintyWarning, match=r"estimate of b\[2\]:"):
        fit(model)


def test_an_infinite_shape_is_named():
    counts = np.random.default_rng(0).binomial(5, 0.5, 60)
    with pm.Model() as model:
        pm.NegativeBinomial("y", pm.HalfFlat("mu"), pm.HalfFlat("alpha"), observed=counts)
    assert "alpha is on the boundary: its optimum is inf." in scalar(fit(model), "message")


def test_a_slope_that_runs_off_with_every_group_s_intercept_is_named():
    """Doses below one never respond and those above always do, so only that dose informs."""
    group, dose = np.arange(480) % 8, np.arange(480) // 160
    y = np.where(dose == 1, np.arange(480) // 8 % 3 == 0, dose > 1)
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=pm.Flat("a", shape=8)[group] + pm.Flat("b") * dose, observed=y)
    with pytest.warns(pymc_em.UncertaintyWarning, match=r"no finite estimate of a\[0\]"):
        pymc_em.fit(model, n_starts=1, random_seed=0, progressbar=False)


DOSE = np.linspace(1, 6, 60)
NOISE = np.random.default_rng(1).normal(size=60)


def saturating(curve, y):
    with pm.Model() as model:
        mean = curve(pm.HalfNormal("top", 100), pm.HalfNormal("rate", 1))
        pm.Normal("y", mean, pm.HalfNormal("sd", 5), observed=y)
    return model


def hyperbola(top, rate):
    return top * DOSE / (1 / rate + DOSE)


def exponential(top, rate):
    return top * (1 - pm.math.exp(-rate * DOSE))


@pytest.mark.parametrize("seed", [0, 1, 4])
@pytest.mark.parametrize("curve", [hyperbola, exponential])
def test_a_curve_that_never_levels_off_ends_at_the_line_through_the_origin(curve, seed):
    y = 3 * DOSE + 0.1 * DOSE**2 + NOISE
    with pytest.warns(pymc_em.UncertaintyWarning, match="no finite estimate of top and rate:"):
        idata = fit(model := saturating(curve, y), random_seed=seed)
    sd = np.std(residuals := y - DOSE * (DOSE @ y) / (DOSE @ DOSE), mean=0)
    assert_allclose(scalar(idata), stats.norm.logpdf(residuals, 0, sd).sum(), atol=1e-4, rtol=0)
    assert scalar(idata, "n_params") == 3
    table = pymc_em.summary(idata, model=model)
    assert list(table["note"]) == ["on a boundary", "on a boundary", ""]
    assert_allclose(table["se"]["sd"], sd / 120**0.5, rtol=1e-3)


def test_such_a_curve_has_a_profile_interval_with_one_end():
    y = 3 * DOSE + 0.1 * DOSE**2 + NOISE
    with pytest.warns(pymc_em.UncertaintyWarning):
        idata = fit(model := saturating(hyperbola, y))
    ends = pymc_em.profile(idata, model=model)
    shape = hyperbola(1, ends["ub"]["rate"])
    squares = [np.linalg.lstsq(x[:, None], y)[1][0] for x in (shape, DOSE)]
    assert_allclose(60 * np.log(squares[0] / squares[1]), 3.8415, rtol=2e-3)
    assert (ends["lb"]["rate"], ends["ub"]["top"]) == (0, np.inf)


def test_a_curve_that_barely_bends_has_finite_estimates():
    idata = fit(saturating(hyperbola, hyperbola(3e5, 0.01) + 150 * NOISE))
    assert "finite" not in scalar(idata, "message")


def test_a_level_ridge_far_from_the_priors_is_not_infinite():
    y = np.random.default_rng(0).poisson(2 * DOSE)
    with pm.Model() as model:
        pm.Poisson("y", pm.HalfNormal("a") * pm.Beta("p", 1, 1) * DOSE * 1e-6, observed=y)
    assert "finite" not in scalar(fit(model), "message")


def test_a_curved_ridge_is_climbed_to_its_limit():
    y = 2 + 3 * np.log(DOSE) - 0.3 * np.log(DOSE) ** 2 + NOISE / 10
    with pm.Model() as model:
        mean = pm.Normal("a", 0, 10) + pm.Normal("b", 0, 10) * DOSE ** pm.HalfNormal("power")
        pm.Normal("y", mean, pm.HalfNormal("sd"), observed=y)
    with pytest.warns(pymc_em.UncertaintyWarning, match="no finite estimate of a, b and power:"):
        idata = fit(model)
    residuals = y - np.polyval(np.polyfit(np.log(DOSE), y, 1), np.log(DOSE))
    assert_allclose(
        scalar(idata), stats.norm.logpdf(residuals, 0, residuals.std()).sum(), atol=1e-4
    )
    assert pymc_em.summary(idata, model=model)["se"].isna().tolist() == [True, True, True, False]


def test_two_shapes_that_run_off_together_are_named():
    y = np.clip(np.random.default_rng(1).binomial(10, 0.3, 200), 1, 5)
    with pm.Model() as model:
        pm.BetaBinomial("y", n=10, alpha=pm.HalfNormal("a"), beta=pm.HalfNormal("b"), observed=y)
    with pytest.warns(pymc_em.UncertaintyWarning, match="no finite estimate of a and b:"):
        idata = fit(model)
    assert_allclose(scalar(idata), stats.binom.logpmf(y, 10, y.mean() / 10).sum(), atol=1e-3)


def test_a_ridge_is_not_followed_into_rounding_error():
    y = np.random.default_rng(1).gamma(1.15, 2000, 150)
    with pm.Model() as model:
        a, b = pm.Gamma("a", 2, 0.5), pm.HalfNormal("b", 1e4)
        pm.Potential("y", pm.math.log(a) + a * pm.math.log(b) - (a + 1) * pm.math.log(y + b))
    for seed in range(8):
        with pytest.warns(pymc_em.UncertaintyWarning, match="no finite estimate of a and b:"):
            idata = fit(model, random_seed=seed)
        assert_allclose(scalar(idata), -150 * (np.log(y.mean()) + 1), atol=2e-4, rtol=0)


def test_a_curve_that_tends_to_a_step_names_its_steepness():
    dose = np.repeat([0, 10, 30, 100, 300.0], 8)
    y = np.random.default_rng(1).normal(2 + 6 * (dose > 20) - 0.7 * (dose == 10), 1.5)
    with pm.Model() as model:
        power, middle = pm.LogNormal("power"), pm.LogNormal("middle", 3, 2)
        rise = pm.Normal("rise", 0, 20) * dose**power / (middle**power + dose**power)
        pm.Normal("y", pm.Normal("base", 0, 10) + rise, pm.HalfNormal("sd", 5), observed=y)
    assert "power is on the boundary: its optimum is inf" in scalar(fit(model), "message")


def test_an_optimum_on_a_narrow_curved_ridge_has_finite_errors():
    rng = np.random.default_rng(1)
    x = rng.uniform(50, 300, 150)
    y = np.exp(rng.normal(11.5 + 0.005 * x, 0.3))
    with pm.Model() as model:
        power, b = pm.Uniform("power", -2, 2), pm.Normal("b", 0, 100, shape=2)
        noise = pm.Normal.dist(b[0] + b[1] * x, pm.HalfNormal("sd", 10))
        pm.Potential("y", pm.logp(noise, (y**power - 1) / power) + (power - 1) * np.log(y))
    idata = fit(model)

    def profile(power):
        (squares,) = np.polyfit(x, (y**power - 1) / power, 1, full=True)[1]
        return power * np.log(y).sum() - 75 * np.log(squares)

    around = [profile(estimate(idata)["power"] + step) for step in (-0.01, 0, 0.01)]
    error = 0.01 / np.sqrt(-np.diff(around, 2).item())
    assert_allclose(pymc_em.summary(idata, model=model)["se"]["power"], error, rtol=0.01)
    assert scalar(idata, "n_params") == 4 and "finite" not in scalar(idata, "message")


def test_a_broad_optimum_far_from_the_priors_is_kept():
    y = 1e4 * hyperbola(40, 0.02) + 1e3 * NOISE
    idata = fit(saturating(lambda top, rate: hyperbola(top, 1e4 * rate), y))
    rates = np.geomspace(1e-6, 1, 4000)
    squares = min(np.linalg.lstsq(hyperbola(1, rate)[:, None], y)[1][0] for rate in rates)
    assert_allclose(scalar(idata), -30 * (np.log(2 * np.pi * squares / 60) + 1), atol=1e-5, rtol=0)
    assert "finite" not in scalar(idata, "message")


def test_a_probability_that_vanishes_as_its_partner_grows_is_named():
    catches = np.array([20, 22, 19, 25, 23, 24])
    with pm.Model() as model:
        p = pm.Uniform("p", 0, 1)
        pm.Poisson("y", pm.LogNormal("n", 5, 2) * p * (1 - p) ** np.arange(6), observed=catches)
    with pytest.warns(pymc_em.UncertaintyWarning, match="no finite estimate of p and n:"):
        idata = fit(model)
    assert_allclose(scalar(idata), stats.poisson.logpmf(catches, catches.mean()).sum(), atol=1e-4)
