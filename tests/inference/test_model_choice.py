import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pymc_em
from tests import plain
from tests.reference import hard_inputs

QUIET = {"random_seed": 0, "progressbar": False}
X = hard_inputs.base()["X"][:200]


def build(k):
    return plain.normal_mixture(X, k)


@pytest.fixture(scope="module")
def selection():
    return pymc_em.select(build, [1, 2, 3], objective="mle", n_starts=5, **QUIET)


def test_select_finds_two_components(selection):
    assert selection.best == 2 and list(selection.table.index) == [1, 2, 3]
    alone = stats.norm.logpdf(X, X.mean(), X.std()).sum()
    assert_allclose(selection.table.bic[1], -2 * alone + 2 * np.log(200))
    assert selection.fits[3].posterior.equals(plain.fit(build(3), n_starts=5).posterior)


def test_compare_puts_the_best_first(selection):
    table = pymc_em.compare({"one": selection.fits[1], "two": selection.fits[2]})
    assert list(table.index) == ["two", "one"] and list(table.n_params) == [5, 2]
    assert list(table.columns[:5]) == ["log_likelihood", "n_params", "aic", "bic", "icl"]


def test_compare_notices_other_data(selection):
    with pytest.warns(UserWarning, match="different observations"):
        pymc_em.compare({"a": selection.fits[1], "b": plain.fit(plain.normal_mixture(X / 2, 1))})


def test_a_candidate_without_an_optimum_is_a_row():
    def tied(k):
        return plain.normal_mixture(np.repeat([0.0, 1.0], 20), k)

    selection = pymc_em.select(tied, [2, 1], objective="mle", n_starts=2, **QUIET)
    assert selection.best == 1 and list(selection.fits) == [1]
    assert np.isnan(selection.table.bic[2]) and selection.table.message[2] in repr(selection)
    with pytest.raises(pymc_em.DegenerateFitError, match="No candidate"):
        pymc_em.select(tied, [2], objective="mle", n_starts=2, **QUIET)


@pytest.mark.parametrize("weights", [np.ones(6, int), np.array([2, 0, 1, 3, 1, 1])])
def test_as_many_folds_as_units_leave_one_out(weights):
    def normal(sigma):
        with pm.Model() as model:
            pm.Normal("x", pm.Flat("mu"), sigma, observed=X[:6])
        return model

    x = np.repeat(X[:6], weights)
    options = {"folds": len(x), "freq_weights": weights, "n_starts": 1}
    table = pymc_em.select(normal, [1.0, 3.0], "cv", **options, **QUIET).table
    others = (x.sum() - x) / (len(x) - 1)
    assert_allclose(table.cv, [-2 * stats.norm.logpdf(x, others, s).sum() for s in (1, 3)], 1e-4)


def test_held_out_likelihood_finds_two_components():
    assert pymc_em.select(build, [1, 2], "cv", n_starts=2, **QUIET).best == 2


def test_cv_refuses_candidates_with_other_units():
    group = np.arange(200) // 10

    def grouped(k):
        with pm.Model() as model:
            mu = pm.Normal("mu", 0, 9, shape=k)
            z = pm.Categorical("z", np.ones(k) / k, shape=20)[group] if k > 1 else 0
            pm.Normal("x", mu[z], 1, observed=X)
        return model

    with pytest.raises(ValueError, match="different units"):
        pymc_em.select(grouped, [1, 2], "cv", folds=2, n_starts=2, **QUIET)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((build, [1], "waic"), "criterion"), ((build, []), "empty"), ((str, [1]), "pm.Model")],
)
def test_select_checks_its_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        pymc_em.select(*arguments)


def shifted(y, free, name="y"):
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 0.01) if free else 0
        pm.Normal(name, mu, pm.HalfNormal("sigma"), observed=y)
    return model


@pytest.mark.slow
def test_a_regular_test_is_the_t_test():
    y = np.random.default_rng(1).normal(0.2, 1, 30)
    models = shifted(y, False), shifted(y, True, "other")
    test, t = pymc_em.lr_test(*models, 40, n_starts=1, **QUIET), stats.ttest_1samp(y, 0)
    assert_allclose(test.statistic, 30 * np.log1p(t.statistic**2 / 29), rtol=1e-3)
    assert stats.kstest(29 * np.expm1(test.replicates / 30), stats.f(1, 29).cdf).pvalue > 0.01
    assert test.pvalue == (1 + (test.replicates > test.statistic).sum()) / 41
    assert test.n_failed == 0


def test_replicates_that_need_no_second_component_count_as_no_gain():
    counts = np.random.default_rng(0).poisson(np.repeat([1, 8], 40))
    with pm.Model() as null:
        pm.Poisson("X", pm.HalfFlat("lam"), observed=counts)
    with pytest.warns(pymc_em.UncertaintyWarning, match="count as no gain"):
        test = pymc_em.lr_test(null, plain.poisson_mixture(counts, 2), 9, n_starts=3, **QUIET)
    assert test.pvalue == 0.1 and 0 < test.n_failed <= (test.replicates == 0).sum()


def test_lr_test_needs_the_same_data():
    with pytest.raises(ValueError, match="same data"):
        pymc_em.lr_test(shifted(X, False), shifted(X + 1, True))


def test_ctrl_c_ends_a_selection_and_leaves_no_half_fitted_candidate():
    def interrupt(point, objective, n_iter):
        if n_iter == 2:
            raise KeyboardInterrupt

    y = np.random.default_rng(0).normal(np.repeat([0, 4], 50))
    with pytest.raises(KeyboardInterrupt):
        pymc_em.select(
            lambda k: plain.normal_mixture(y, k), [2, 3], callback=interrupt, progressbar=False
        )
