"""The table of criteria, and the chi-squared test."""

from contextlib import nullcontext

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import pymc_em
from tests import plain
from tests.mcmc.small_models import reloaded

rng = np.random.default_rng(0)
STATE = (rng.random((200, 3)) < [0.5, 0.2, 0.2]).cumsum(1) % 2
ANSWERS = (rng.random((200, 3, 4)) < np.array([0.15, 0.85])[STATE, None]).astype(int)
ITEMS = np.repeat([[0.2], [0.8]], 4, 1)
GROUP, X = np.repeat(np.arange(15), 6), rng.normal(size=90)
Y = rng.normal(1 + 0.2 * X + 0.7 * rng.normal(size=15)[GROUP])
CHI2 = {"method": "chi2", "n_starts": 1, "random_seed": 0}


def test_the_table_of_classes():
    y, weights = ANSWERS[:, 0], 1 + np.arange(200) % 3
    start = {"w": [0.5, 0.5], "p": ITEMS}
    idata = plain.fit(plain.latent_classes(y, 2), initvals=start, freq_weights=weights)
    w, p = plain.estimate(idata).values()
    joint = w * stats.bernoulli.pmf(y.repeat(weights, 0)[:, None], p).prod(-1)
    row, n = pymc_em.compare({"two": idata}, "abic").loc["two"], weights.sum()
    assert row.n == n and row.smallest_share == pytest.approx(w.min(), abs=1e-4)
    assert row.entropy == pytest.approx(1 - stats.entropy(joint, base=2, axis=1).mean())
    assert row.abic == pytest.approx(-2 * np.log(joint.sum(1)).sum() + 9 * np.log((n + 2) / 24))
    other = pymc_em.compare({"two": idata}, n=50).loc["two"]
    assert_allclose(row[["bic", "icl"]] - other[["bic", "icl"]], 9 * np.log(n / 50))


def panel(n_matrices):
    with pm.Model() as model:
        P = pm.Dirichlet("P", np.ones((n_matrices, 2, 2)))
        z = pymc_em.MarkovChain("z", P, [0.5, 0.5], shape=(200, 3))
        pm.Bernoulli("y", pm.Beta("p", 1, 1, shape=(2, 4))[z], observed=ANSWERS)
    return model


def test_a_chain_and_its_labels_get_one_bic():
    with pm.Model() as labels:
        P, p = pm.Dirichlet("P", np.ones((2, 2, 2))), pm.Beta("p", 1, 1, shape=(2, 4))
        z = pm.Categorical("z0", [0.5, 0.5], shape=200)
        for wave in range(3):
            z = pm.Categorical(f"z{wave}", P[wave - 1][z]) if wave else z
            pm.Bernoulli(f"y{wave}", p[z], observed=ANSWERS[:, wave])
    start = {"P": np.full((2, 2, 2), 0.5), "p": ITEMS}
    fits = {n: plain.fit(m, initvals=start) for n, m in {"a": labels, "b": panel(2)}.items()}
    table = pymc_em.compare(fits).drop(columns=["icl", "smallest_share"])
    assert_allclose(table.loc["a"], table.loc["b"], atol=1e-3)
    assert table.n["b"] == 200
    assert_allclose(fits["a"].posterior.P, fits["b"].posterior.P, atol=1e-3)


@pytest.mark.parametrize("steps", [[1, 2, 3, 4], [1, 3, 4]])
def test_the_matrices_of_first_steps_may_be_left_out(steps):
    P, path = np.random.default_rng(0).dirichlet([1, 1], (5, 2)), np.array([0, 1, 1, 0, 0])
    chain = pymc_em.MarkovChain.dist(P[steps], [0.5, 0.5], lengths=[2, 3])
    expected = np.log(P[1, 0, 1] * P[3, 1, 0] * P[4, 0, 0] / 4)
    assert pm.logp(chain, path).eval(mode="FAST_COMPILE") == pytest.approx(expected)


@pytest.mark.parametrize(("serial", "n"), [(False, 15), (True, 45)])
def test_bic_counts_respondents_and_not_their_scores(serial, n):
    with pm.Model() as model:
        tau = pm.HalfNormal("tau")
        if serial:
            f = pm.GaussianRandomWalk("f", 0, tau, init_dist=pm.Normal.dist(), shape=(15, 3))
        else:
            f = pm.MvNormal("f", np.zeros(3), tau * (np.eye(3) + 1), shape=(15, 3))
        pm.Normal("y", f[:, [0, 0, 1, 1, 2, 2]], observed=Y.reshape(15, 6))
    assert plain.scalar(plain.fit(model, initvals={"tau": 0.3}), "n") == n


def regression(slope, effects):
    with pm.Model() as model:
        beta = pm.Flat("beta", shape=1 + slope)
        mean = np.c_[np.ones(90), X][:, : 1 + slope] @ beta
        for name, x in zip("ab"[:effects], (1, X)):
            mean += x * pm.Normal(name, 0, pm.HalfNormal(f"{name}_sd"), shape=15)[GROUP]
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=Y)
    return model


@pytest.mark.slow
def test_restricted_likelihoods_need_the_same_fixed_effects():
    def reml(slope, effects):
        return pymc_em.EM(
            regression(slope, effects), objective="mle", latent=["beta", *"a" * effects]
        )

    fits = {key: reml(*key).fit(n_starts=1, progressbar=False) for key in [(1, 0), (1, 1), (0, 1)]}
    assert len(pymc_em.compare({key: fits[key] for key in [(1, 0), (1, 1)]})) == 2
    for other in (fits[0, 1], plain.fit(regression(1, 1), n_starts=1)):
        with pytest.raises(ValueError, match="REML"):
            pymc_em.compare({"one": fits[1, 1], "other": other})
    with pytest.raises(ValueError, match="REML"):
        pymc_em.lr_test(reml(0, 1), reml(1, 1), **CHI2)


def test_a_slope_is_chi_squared():
    test = pymc_em.lr_test(regression(0, 0), regression(1, 0), **CHI2)
    statistic = -90 * np.log1p(-(np.corrcoef(X, Y)[0, 1] ** 2))
    assert_allclose([test.statistic, test.df], [statistic, 1], 1e-5)
    assert test.pvalue == pytest.approx(stats.chi2.sf(statistic, 1), 1e-4)


def test_a_variance_at_zero_halves_the_pvalue():
    test, y = pymc_em.lr_test(regression(0, 0), regression(0, 1), **CHI2), Y.reshape(15, 6)
    within, between = y.var(1, ddof=1).mean(), 6 * y.mean(1).var()
    statistic = 90 * np.log(y.var()) - 75 * np.log(within) - 15 * np.log(between)
    assert_allclose(
        [test.statistic, test.pvalue], [statistic, stats.chi2.sf(statistic, 1) / 2], 1e-4
    )


def test_a_chain_with_a_matrix_for_each_wave_is_chi_squared():
    test = pymc_em.lr_test(panel(1), panel(2), **CHI2)
    assert test.df == 2 and test.pvalue == pytest.approx(stats.chi2.sf(test.statistic, 2))


@pytest.mark.parametrize(
    ("models", "message"),
    [
        (lambda: [plain.normal_mixture(Y, k) for k in (1, 2)], "number of components"),
        (lambda: [regression(1, 0), regression(0, 0)], "not nested"),
        (lambda: [regression(0, 0), regression(0, 2)], "2 variances at zero"),
    ],
)
def test_chi_squared_is_refused_where_it_does_not_hold(models, message):
    with pytest.raises(ValueError, match=message):
        pymc_em.lr_test(*models(), **CHI2)


def test_an_earlier_result_with_lazy_latents_gets_the_same_row():
    idata = plain.fit(
        plain.latent_classes(ANSWERS[:, 0], 2), initvals={"w": [0.5, 0.5], "p": ITEMS}
    )
    old = idata.copy()
    old["optimizer_result"] = old["optimizer_result"].to_dataset().drop_vars("n")
    old["latent_posterior"] = old["latent_posterior"].to_dataset().chunk(50)
    assert_allclose(pymc_em.compare({0: old}), pymc_em.compare({0: idata}))


@pytest.mark.parametrize("other", ["recoded", "another covariate", "rescaled"])
@pytest.mark.slow
def test_restricted_likelihoods_need_the_same_design(other, tmp_path):
    rng = np.random.default_rng(0)
    (x, w), group = rng.normal(size=(2, 40)), np.arange(40) // 4
    y = rng.normal(100 + x + rng.normal(size=10)[group])
    column = {"recoded": 1 - x, "another covariate": w, "rescaled": 2 * x}[other]
    ems = []
    for design, effects in ((np.c_[np.ones(40), x], False), (np.c_[column, np.ones(40)], True)):
        with pm.Model():
            mean = design @ pm.Flat("beta", shape=2)
            if effects:
                mean += pm.Normal("b", 0, pm.HalfNormal("tau"), shape=10)[group]
            pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=y)
            ems.append(pymc_em.EM(objective="mle", latent=["beta", "b"][: 1 + effects]))
    quiet = {"n_starts": 1, "progressbar": False, "random_seed": 0}
    fits = {n: reloaded(em.fit(**quiet), tmp_path) for n, em in zip("ab", ems)}
    for call in (
        lambda: pymc_em.compare(fits),
        lambda: pymc_em.lr_test(*ems, method="chi2", **quiet),
    ):
        with (
            pytest.raises(ValueError, match="different fixed")
            if other != "recoded"
            else nullcontext()
        ):
            call()
