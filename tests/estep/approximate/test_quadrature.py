"""The quadrature E-step against SciPy's integrals and against closed forms."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats
from scipy.special import betaln, expit, gammaln, logsumexp, roots_hermitenorm

import pymc_em
from pymc_em.estep.quadrature.step import QuadratureMarginal
from pymc_em.optimize.information import measure_information
from pymc_em.optimize.local import LocalObjective
from tests import reference
from tests.estep.approximate import integrals
from tests.estep.approximate.integrals import CASES, GROUP, GROUPS


def analysed(model, latent=("b",), **options):
    em = pymc_em.EM(model, objective="mle", latent=list(latent), **options)
    assert "quadrature" in em._estimator.analysis.marginal.description
    return em


@pytest.mark.parametrize("name", CASES)
def test_likelihood_moments_and_score_match_scipy(name):
    case = CASES[name]()
    em, (by_unit, mean, sd) = analysed(case.model), case.integrals()
    e = em.e_step(case.point)
    assert_allclose(e.log_likelihood, by_unit.sum(), atol=1e-4)
    assert_allclose(e.latents["b_mean"], mean, atol=3e-4 * sd.max())
    assert_allclose(e.latents["b_sd"], sd, rtol=3e-4)

    # Fisher's identity: Q and the likelihood have the same slope.
    scale = [key for key in case.point if key != "w"][-1]
    ends = [case.point | {scale: case.point[scale] * factor} for factor in (0.999, 1.001)]
    rise = np.diff([em.log_likelihood(point) for point in ends])
    assert_allclose(np.diff([em.Q(e, point) for point in ends]), rise, rtol=2e-3, atol=2e-6)


def test_label_probabilities_integrate_the_effect_out():
    case = integrals.mixture_of_effects()
    states = [case.integrals(case.point | {"w": w})[0] for w in np.eye(2)]
    joint = np.log(case.point["w"]) + np.transpose(states)
    em = analysed(case.model)
    latents = em.e_step(case.point).latents
    assert_allclose(
        latents["b_component_probs"], np.exp(joint - logsumexp(joint, 1)[:, None]), atol=1e-6
    )
    hard = em.e_step(case.point, assignment="hard").latents
    assert_array_equal(hard["b_component_probs"].round(9), np.eye(2)[joint.argmax(1)])


def test_hard_assignment_of_labels_under_an_effect_is_refused():
    case = integrals.zero_inflated()
    with pytest.raises(pymc_em.UnsupportedModelError, match="y_component.*soft"):
        analysed(case.model).e_step(case.point, assignment="hard")


@pytest.fixture(scope="module")
def scale_mixture():
    y = np.array([-30, -2, -0.3, 0, 0.5, 1, 4, 1e3])
    with pm.Model() as model:
        nu = pm.HalfNormal("nu", 10)
        precision = pm.Gamma("b", nu / 2, nu / 2, shape=len(y))
        pm.Normal("y", pm.Normal("mu"), pm.HalfNormal("s") / pt.sqrt(precision), observed=y)
    return y, analysed(model)


@given(st.floats(0.3, 300), st.floats(-20, 20), st.floats(-6, 6))
@pytest.mark.slow
def test_a_scale_mixture_of_normals_is_student_t(scale_mixture, nu, mu, log_scale):
    (y, em), scale = scale_mixture, np.exp(log_scale)
    found = em.log_likelihood({"nu": nu, "mu": mu, "s": scale})
    assert_allclose(found, stats.t.logpdf(y, nu, mu, scale).sum(), atol=1e-4)


@pytest.mark.parametrize("shape", [(0.5, 0.7), (2, 9), (300, 100)])
def test_a_beta_effect_gives_the_beta_binomial(shape):
    y = np.array([0, 1, 5, 19, 20])
    with pm.Model() as model:
        a = pm.HalfNormal("a", shape=2)
        pm.Binomial("y", 20, pm.Beta("b", a[0], a[1], shape=5), observed=y)
    e = analysed(model).e_step({"a": shape})
    assert_allclose(e.log_likelihood, stats.betabinom.logpmf(y, 20, *shape).sum(), atol=1e-4)
    assert_allclose(e.latents["b_mean"], (y + shape[0]) / (20 + sum(shape)), atol=1e-5)


def test_a_dirichlet_effect_gives_the_dirichlet_multinomial():
    y, a = np.array([[3, 4, 5], [0, 2, 10], [9, 3, 0]]), np.array([2.0, 3.0, 1.5])
    with pm.Model() as model:
        shares = pm.Dirichlet("b", pm.HalfNormal("a", shape=3), shape=(3, 3))
        pm.Multinomial("y", 12, shares, observed=y)
    e = analysed(model).e_step({"a": a})
    assert_allclose(e.log_likelihood, stats.dirichlet_multinomial.logpmf(y, a, 12).sum(), atol=1e-4)
    assert_allclose(e.latents["b_mean"], (y + a) / (12 + a.sum()), atol=1e-4)


@pytest.mark.parametrize("dimension", [2, 3, 4])
def test_correlated_effects_match_a_product_of_single_integrals(dimension):
    """Mixing independent effects by a matrix, and undoing that in the data, changes nothing."""
    rng = np.random.default_rng(dimension)
    y, mixing = rng.poisson(4, (5, dimension)), np.tril(rng.uniform(0.5, 2, (dimension,) * 2))
    with pm.Model() as model:
        chol = pm.HalfNormal("tau") * mixing
        b = pm.MvNormal("b", np.zeros(dimension), chol=chol, shape=y.shape)
        pm.Poisson("y", pt.exp(1 + b @ np.linalg.inv(mixing).T), observed=y)
    grid, step = np.linspace(-5, 5, 2001, retstep=True)
    table = stats.poisson.logpmf(y[..., None], np.exp(1 + grid)) + stats.norm.logpdf(grid, 0, 0.6)
    expected = logsumexp(table, -1, b=step).sum()
    assert_allclose(analysed(model).log_likelihood({"tau": 0.6}), expected, atol=1e-3)


@pytest.mark.parametrize(("offset", "unit"), [(1e6, 1.0), (0, 1e-9), (-3e12, 1e10)])
def test_the_scale_of_the_data_does_not_matter(offset, unit):
    y = np.random.default_rng(0).standard_t(4, len(GROUP)) + GROUP / 3

    def likelihood(offset, unit):
        with pm.Model() as model:
            b = pm.StudentT("b", 6, mu=pm.Flat("mu"), sigma=pm.HalfFlat("tau"), shape=GROUPS)
            pm.Logistic("y", b[GROUP], unit, observed=offset + unit * y)
        point = {"mu": offset + unit, "tau": 0.8 * unit}
        return analysed(model).log_likelihood(point) + len(y) * np.log(unit)

    assert_allclose(likelihood(offset, unit), likelihood(0, 1), atol=1e-5)


def test_a_missing_covariate_is_integrated_out_of_its_row_alone():
    x, y = np.array([0.3, np.nan, -1.0, np.nan, 2.0]), np.array([1, 0, 0, 1, 1])
    with pm.Model() as model:
        covariate = pm.Normal("x", pm.Normal("mu"), 1.3, observed=x)
        pm.Bernoulli("y", logit_p=pm.Normal("beta") * covariate, observed=y)
    grid, step = np.linspace(-12, 12, 2001, retstep=True)

    def joint(x, y):
        return stats.norm.pdf(x, 0.4, 1.3) * stats.bernoulli.pmf(y, expit(1.5 * x))

    rows = np.where(np.isnan(x), joint(grid[:, None], y).sum(0) * step, joint(x, y))
    e = analysed(model, ()).e_step({"mu": 0.4, "beta": 1.5})
    assert_allclose(e.log_likelihood, np.log(rows).sum(), atol=1e-5)
    means = grid @ joint(grid[:, None], y) * step / rows
    assert_allclose(e.latents["x_mean"], np.where(np.isnan(x), means, x), atol=1e-4)


def test_a_missing_response_is_predicted_over_its_effect():
    y = np.ma.masked_equal([3, -1, 5, 0, 1, -1], -1)
    with pm.Model() as model:
        b = pm.Gamma("b", pm.HalfNormal("a"), 1, shape=2)
        pm.Poisson("y", b[np.repeat([0, 1], 3)], observed=y)
    latents = analysed(model).e_step({"a": 2.0}).latents
    counts = stats.nbinom(2 + np.array([8, 1]), 3 / 4)
    assert_allclose(latents["y_mean"][[1, 5]], counts.mean(), rtol=1e-5)
    assert_allclose(latents["y_sd"][[1, 5]], counts.std(), rtol=1e-4)


def test_a_markov_chain_under_an_effect_is_summed_at_each_node():
    y = np.array([[0, 1, 7, 9], [2, 0, 1, 6], [8, 5, 0, 1]])
    moves, first = np.array([[0.8, 0.2], [0.3, 0.7]]), np.array([0.6, 0.4])
    with pm.Model() as model:
        z = pymc_em.MarkovChain("z", moves, first, shape=y.shape)
        b = pm.Normal("b", 0, pm.HalfNormal("tau"), shape=3)
        pm.Poisson("y", pt.exp(pm.Normal("mu", shape=2)[z] + b[:, None]), observed=y)
    grid, step = np.linspace(-5, 5, 1001, retstep=True)
    forward = first * stats.norm.pdf(grid, 0, 0.5)[:, None]
    for counts in y.T:
        rates = np.exp(np.array([0.0, 2.0]) + grid[:, None])
        forward = (forward * stats.poisson.pmf(counts[:, None, None], rates)) @ moves
    found = analysed(model).log_likelihood({"tau": 0.5, "mu": [0.0, 2.0]})
    assert_allclose(found, np.log(forward.sum((1, 2)) * step).sum(), atol=1e-4)


def test_batches_blocks_and_repeats_change_nothing(limits):
    em = reference.em("lsat6_irt")
    problem, x = (
        em._estimator.analysis.problem,
        em._estimator.analysis.read_point(reference.optimum("lsat6_irt")),
    )
    points = x * np.array([[1.0], [3.0], [0.2]])
    with em._estimator.working():
        together = QuadratureMarginal(problem).evaluate(points)
        limits(quadrature_block_work=2000)
        apart = [QuadratureMarginal(problem).posterior(p).unit_log_likelihood.sum() for p in points]
        last = QuadratureMarginal(problem).evaluate(points[2:])
        slopes = [q(points[2:])[1] for q in (last.q, together.q.take(np.array([2])))]
    assert_allclose(together.log_likelihood, apart, rtol=1e-13)
    assert_allclose(*slopes, rtol=1e-10)


def test_frequency_weights_are_copies_of_a_unit():
    case, weights = integrals.gamma_frailty(), np.array([3, 0, 1, 2, 0.5, 1, 1, 4])
    found = analysed(case.model, freq_weights=weights).log_likelihood(case.point)
    assert_allclose(found, weights @ case.integrals()[0], atol=1e-4)


def test_a_jointly_constrained_effect_is_refused():
    with pm.Model() as model:
        b = pm.Uniform("b", 0, pm.HalfNormal("top"), shape=3)
        pm.Poisson("y", b, observed=[1, 2, 3])
    with pytest.raises(pymc_em.UnsupportedModelError, match="'b'.*constant bounds"):
        pymc_em.fit(model, latent=["b"])


@pytest.fixture(scope="module")
def customers():
    """Each buys at a Gamma rate, and may leave after a purchase (Fader, Hardie and Lee, 2005)."""
    rng = np.random.default_rng(0)
    weeks, rates = rng.uniform(27, 39, 150), rng.gamma(0.6, 1 / 5, 150)
    times = np.cumsum(rng.exponential(size=(100, 150)) / rates, 0)
    count = np.minimum((times < weeks).sum(0), rng.geometric(rng.beta(0.8, 2.4, 150)))
    last = np.where(count > 0, times[count - 1, np.arange(150)], 0)
    with pm.Model() as model:
        r, alpha, a, b = (pm.HalfNormal(name, 10) for name in ("r", "alpha", "a", "b"))
        rate, leaves = pm.Gamma("rate", r, alpha, shape=150), pm.Beta("leaves", a, b, shape=150)
        stayed = count * pt.log1p(-leaves) - rate * weeks
        left = pt.log(leaves) + (count - 1) * pt.log1p(-leaves) - rate * last
        either = pt.logaddexp(stayed, pt.switch(count > 0, left, -np.inf))
        pm.Potential("y", count * pt.log(rate) + either)

    def exact(r, alpha, a, b):
        stayed = np.exp(betaln(a, b + count)) / (alpha + weeks) ** (r + count)
        left = np.exp(betaln(a + 1, b + np.maximum(count - 1, 0))) / (alpha + last) ** (r + count)
        shared = gammaln(r + count) - gammaln(r) + r * np.log(alpha) - betaln(a, b)
        return np.sum(shared + np.log(stayed + (count > 0) * left))

    return analysed(model, ["rate", "leaves"]), exact


@pytest.mark.parametrize("values", [(0.6, 5, 1, 3), (0.2, 4, 0.4, 1), (3, 20, 3, 8)])
def test_two_skewed_latents_match_their_closed_form(customers, values):
    em, exact = customers
    point = dict(zip(["r", "alpha", "a", "b"], values))
    assert em.log_likelihood(point) == pytest.approx(exact(**point), abs=5e-4)


@pytest.mark.slow
def test_slow_integrals_get_few_starts(customers):
    em, exact = customers
    idata = em.fit(random_seed=0, progressbar=False)
    best = optimize.minimize(lambda logs: -exact(*np.exp(logs)), np.zeros(4), bounds=[(-4, 4)] * 4)
    assert idata.optimizer_result["log_likelihood"].item() == pytest.approx(-best.fun, abs=1e-3)
    assert idata.optimizer_result.sizes["start"] < 5


def test_an_animal_that_no_trap_caught_may_be_anywhere_around_them():
    traps = np.array(list(np.ndindex(4, 4))) + 1.5
    with pm.Model() as model:
        squares = ((pm.Uniform("b", 0, 6, shape=(2, 1, 2)) - traps) ** 2).sum(-1)
        rate = 2 * pt.exp(-squares / 2 / pm.HalfNormal("range") ** 2)
        pm.Poisson("y", rate, observed=np.zeros((2, 16)))
    em, (line, weights) = analysed(model), np.polynomial.legendre.leggauss(80)
    squares = ((3 * line[:, None] + 3 - np.arange(1.5, 5)) ** 2)[..., None]
    for width in np.linspace(0.55, 0.7, 6):
        along = np.exp(-squares / 2 / width**2).sum((1, 2))
        expected = 2 * np.log(weights @ np.exp(-2 * np.outer(along, along)) @ weights / 4)
        assert em.log_likelihood({"range": width}) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("shape", [3e4, 4e7])
def test_a_narrow_latent_far_from_one_does_not_mislead_the_other(shape):
    y = np.random.default_rng(0).poisson(np.linspace(5, 30, 20))
    with pm.Model() as model:
        rate = pm.Gamma("b", pm.HalfNormal("a"), 0.04, shape=20)
        pm.Poisson("y", 50 * rate * pm.Gamma("c", shape, shape * 1000, shape=20), observed=y)
    nodes, weights = np.polynomial.hermite_e.hermegauss(9)
    exposures = 0.05 * (1 + nodes[:, None] / shape**0.5)
    expected = np.log(weights @ stats.nbinom.pmf(y, 12, 0.04 / (0.04 + exposures)) / weights.sum())
    found = analysed(model, "bc").log_likelihood({"a": 12})
    assert found == pytest.approx(expected.sum(), abs=1e-3)


def test_the_information_is_right_where_units_change_their_rule():
    y, (nodes, weights) = np.repeat([0, 1, 2, 3], [90, 60, 60, 90]), roots_hermitenorm(150)
    with pm.Model() as model:
        b = pm.Normal("b", 0, pm.HalfFlat("s"), shape=300)
        pm.Binomial("y", 3, logit_p=b, observed=y)
    objective = analysed(model)._estimator.analysis.objective

    def exact(u):
        chances = stats.binom.pmf(np.c_[:4], 3, expit(np.exp(u) * nodes))
        return np.log(chances @ weights / weights.sum())[y].sum()

    low, high = 0.0, 1.0
    for _ in range(4):  # Close in on the largest jump of the error.
        points = np.linspace(low, high, 101)
        errors = objective.logps(points[:, None]) - [*map(exact, points)]
        low, high = points[np.abs(np.diff(errors)).argmax() + np.arange(2)]
    assert np.ptp(errors) > 1e-6
    local = LocalObjective(objective, np.array([low]))
    found = measure_information(local, np.arange(1), score=local.score)
    bend = (2 * exact(low) - exact(low - 1e-3) - exact(low + 1e-3)) / 1e-6
    assert_allclose(found.axes.item() ** -2, abs(bend), rtol=0.005)


def test_a_logit_normal_effect_lies_between_zero_and_one():
    y, (z, weights) = np.array([3, 20, 11, 35]), np.polynomial.hermite_e.hermegauss(150)
    with pm.Model():
        p = pm.LogitNormal("p", pm.Normal("mu"), pm.HalfNormal("sd"), shape=4)
        pm.Binomial("y", 40, p, observed=y)
        found = pymc_em.EM().log_likelihood({"mu": -0.5, "sd": 0.4})
    each = stats.binom.pmf(y[:, None], 40, 1 / (1 + np.exp(0.5 - 0.4 * z))) @ weights
    assert_allclose(found, np.log(each / weights.sum()).sum(), rtol=1e-7)


@pytest.mark.parametrize(
    "effect",
    [
        lambda sd: pm.Censored("b", pm.Normal.dist(0, sd), 0, None, shape=4),
        lambda sd: pm.HurdleLogNormal("b", 0.8, 0, sd, shape=4, default_transform=None),
    ],
)
def test_an_effect_with_a_point_mass_is_refused(effect):
    with pm.Model():
        pm.Normal("y", effect(pm.HalfNormal("sd")), observed=np.ones((3, 4)))
        with pytest.raises(pymc_em.UnsupportedModelError, match=r"'b' .* has a point mass"):
            pymc_em.EM()
