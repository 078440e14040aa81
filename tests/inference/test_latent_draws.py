"""The latents in `laplace` and `bootstrap` draws, against their exact joint distributions."""

import itertools

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import stats

import pymc_em
from pymc_em import MarkovChain
from pymc_em.estep.draws import draw_latents
from tests.inference.predicting import fit_at

QUIET = {"random_seed": 0, "progressbar": False}
RNG = np.random.default_rng(0)
GROUP, OTHER = np.arange(24) % 4, np.arange(24) // 8
Y = np.array([-4, 0, 1, 5])[GROUP] + RNG.normal(size=24)
P, INIT = np.array([[0.8, 0.2], [0.3, 0.7]]), np.array([0.4, 0.6])


def drawn(model, x, **options):
    em = pymc_em.EM(model, **options)
    with em._estimator.working():
        rng = np.random.default_rng(0)
        return draw_latents(
            em._estimator.analysis.problem, np.reshape(x, (-1, 1)), rng, options.get("e_step")
        )


@pytest.fixture(scope="module")
def crossed():
    with pm.Model(coords={"group": list("abcd")}) as model:
        a, b = pm.Normal("a", 0, 3, dims="group"), pm.ZeroSumNormal("b", shape=3)
        pm.Normal("y", pm.Normal("mu") + a[GROUP] + b[OTHER], 1, observed=Y)
    return model, fit_at(model, ["a", "b"], mu=0)


def test_gaussian_effects_are_drawn_jointly_given_each_draw(crossed):
    draws = pymc_em.laplace(crossed[1], 3000, crossed[0], **QUIET)["posterior"]
    prior = np.zeros((7, 7))
    prior[:4, :4], prior[4:, 4:] = 9 * np.eye(4), np.eye(3) - 1 / 3
    design = np.c_[np.eye(4)[GROUP], np.eye(3)[OTHER]]
    gain = prior @ design.T @ np.linalg.inv(design @ prior @ design.T + np.eye(24))
    errors = np.c_[draws["a"][0], draws["b"][0]] - (Y - draws["mu"].values.T) @ gain.T
    cov = prior - gain @ design @ prior
    np.testing.assert_allclose(errors.mean(0), 0, atol=0.03)
    np.testing.assert_allclose(np.cov(errors.T), cov, atol=0.015)
    assert draws["a"].dims == ("chain", "draw", "group")


@pytest.mark.slow
def test_pymc_predicts_for_the_fitted_groups(crossed):
    model, idata = crossed
    draws = pymc_em.laplace(idata, 100, model, **QUIET)
    options = {"compile_kwargs": {"mode": "FAST_COMPILE"}, **QUIET}
    with pytensor.config.change_flags(cxx=""):
        found = pm.sample_posterior_predictive(draws, model, **options)["posterior_predictive"]["y"]
    expected = pymc_em.predict(draws, model=model)["y_mean"]
    np.testing.assert_allclose(found.mean(("chain", "draw")), expected, atol=0.5)


def test_var_names_chooses_the_latents():
    with pm.Model() as model:
        z, kind = pm.Bernoulli("z", 0.5, shape=24), pm.Bernoulli("kind", 0.5, shape=4)
        pm.Normal("y", pm.Normal("mu") + z + kind[GROUP], 3, observed=Y)
    idata = fit_at(model, mu=0)
    for names, expected in ((None, {"mu", "kind"}), ([], {"mu"}), (["z"], {"mu", "z"})):
        assert set(pymc_em.laplace(idata, 5, model, var_names=names)["posterior"]) == expected
    assert set(pymc_em.bootstrap(idata, 2, model, **QUIET)["posterior"]) == {"mu", "kind"}
    with pytest.raises(ValueError, match="'y', which is neither"):
        pymc_em.laplace(idata, 5, model, var_names=["y"])


def test_paths_of_a_chain_within_a_class_follow_their_joint_distribution():
    y = np.array([0.3, 1.2, -0.4])
    with pm.Model() as model:
        kind, z = pm.Bernoulli("kind", 0.3), MarkovChain("z", P, INIT, shape=4)
        pm.Normal("y", z[1:] - z[:-1] / 2 + kind, pm.HalfNormal("sigma"), observed=y)
    found = drawn(model, np.full(20_000, 0.8))
    exact = [
        [0.7, 0.3][kind] * INIT[z[0]] * P[z[:-1], z[1:]].prod()
        * stats.norm.pdf(y, z[1:] - z[:-1] / 2 + kind, 0.8).prod()
        for kind in range(2)
        for z in map(np.array, itertools.product(range(2), repeat=4))
    ]  # fmt: skip
    counts = np.bincount(np.c_[found["kind"], found["z"]] @ 2 ** np.arange(5)[::-1], minlength=32)
    assert stats.chisquare(counts, 20_000 * np.array(exact) / sum(exact)).pvalue > 0.01


@pytest.mark.parametrize(
    ("family", "e_step"),
    [
        ("normal", None),
        ("poisson", None),
        pytest.param("poisson", "sampled", marks=pytest.mark.slow),
    ],
)
def test_effects_and_their_labels_follow_each_point(family, e_step):
    y, centres, grid = np.array([1, 3]), np.array([-1.0, 1.0]), np.linspace(-8, 8, 1601)
    with pm.Model() as model:
        z = pm.Bernoulli("z", 0.4, shape=1)
        b = pm.Normal("b", pm.Normal("mu") + pt.as_tensor(centres)[z], 0.7)
        if family == "normal":
            pm.Normal("y", b[[0, 0]], observed=y)
        else:
            pm.Poisson("y", pt.exp(b[[0, 0]]), observed=y)
    found = drawn(model, np.tile([0.0, 1.0], 2000), latent=["b"], e_step=e_step)
    data = stats.norm(grid).pdf if family == "normal" else stats.poisson(np.exp(grid)).pmf
    for mu in range(2):
        joint = stats.norm.pdf(grid, mu + centres[:, None], 0.7) * [[0.6], [0.4]]
        joint *= data(y[:, None]).prod(0) / (joint * data(y[:, None]).prod(0)).sum()
        labels, effects = found["z"][mu::2, 0], found["b"][mu::2, 0]
        assert labels.mean() == pytest.approx(joint[1].sum(), abs=0.035)
        cdf = joint[1].cumsum() / joint[1].sum()
        assert stats.kstest(np.interp(effects[labels == 1], grid, cdf), "uniform").pvalue > 0.005
