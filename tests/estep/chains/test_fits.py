"""Whole fits: known answers, hmmlearn's iterations, and what is refused."""

import pickle

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hmmlearn.hmm import GaussianHMM
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp
from scipy.stats import poisson

import pymc_em
from pymc_em import MarkovChain, UnsupportedModelError
from pymc_em.estep.exact.marginal import ExactMarginal
from tests import reference
from tests.estep.chains.idioms import scanned, toss
from tests.estep.chains.models import free_chain, normal_hmm, path, sticky
from tests.plain import estimate, fit, scalar

RNG = np.random.default_rng(0)
STATES = path(RNG, sticky(3, 0.8), 150)
X, LENGTHS = RNG.normal(3.0 * STATES), [60, 1, 89]
START = {
    "P": sticky(3, 0.6),
    "init": np.array([0.5, 0.3, 0.2]),
    "mu": np.array([1.0, 2, 5]),
    "sigma": np.full(3, 2.0),
}


def peer(point, n_iter=1):
    hmm = GaussianHMM(3, covars_prior=0, n_iter=n_iter, tol=-np.inf, init_params="")
    hmm.startprob_, hmm.transmat_, hmm.n_features = point["init"], point["P"], 1
    hmm.means_, hmm.covars_ = point["mu"][:, None], point["sigma"][:, None] ** 2
    return hmm


def transition_counts(states, k=3):
    return np.eye(k)[states[:-1]].T @ np.eye(k)[states[1:]]


@pytest.mark.parametrize("name", reference.names("hmm"))
def test_the_reference_optima_are_optima(name):
    em, case = reference.em(name), reference.CASES[name]
    assert em.log_likelihood(reference.optimum(name)) == pytest.approx(case["loglik"], abs=1e-3)
    idata = em.fit(initvals=reference.optimum(name), progressbar=False)
    assert scalar(idata) == pytest.approx(case["loglik"], abs=1e-3)
    assert scalar(idata, "n_params") == case["n_params"]
    if "viterbi" in case:
        modes = [v.values for n, v in sorted(idata.latent_posterior.items()) if n.endswith("_mode")]
        assert np.mean(np.concatenate(modes) == np.array(list(case["viterbi"]), int)) > 0.99


@pytest.mark.slow
@pytest.mark.parametrize("name", reference.names("hmm"))
def test_default_fits_find_the_reference_optima(name):
    idata = reference.em(name, latent=None).fit(random_seed=0, progressbar=False)
    assert scalar(idata) == pytest.approx(reference.CASES[name]["loglik"], abs=1e-3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:hmmlearn")
def test_plain_iterations_are_those_of_hmmlearn(recursion):
    idata = fit(normal_hmm(X, 3, LENGTHS), initvals=START, max_iter=4, tol=0, accelerate=False)
    point, hmm = estimate(idata), peer(START, 4).fit(X[:, None], LENGTHS)
    assert_allclose(idata.history["log_likelihood"][:4], hmm.monitor_.history, rtol=1e-9)
    assert_allclose(point["P"], hmm.transmat_, atol=1e-7)
    assert_allclose(point["mu"], hmm.means_[:, 0], atol=1e-7)
    latents = idata.latent_posterior
    assert_allclose(latents["state_probs"], hmm.predict_proba(X[:, None], LENGTHS), atol=1e-6)
    assert_array_equal(latents["state_mode"], hmm.predict(X[:, None], LENGTHS))
    assert scalar(idata, "bic") == pytest.approx(hmm.bic(X[:, None], LENGTHS))
    assert scalar(idata, "n_units") == 3


def test_hard_assignment_is_viterbi_training(recursion):
    idata = fit(normal_hmm(X, 3), initvals=START, assignment="hard")
    point, states = estimate(idata), idata.latent_posterior["state_mode"].values
    assert_array_equal(states, peer(point).predict(X[:, None]))
    counts = transition_counts(states)
    assert_allclose(point["P"], counts / counts.sum(1, keepdims=True), atol=1e-8)
    assert_allclose(point["mu"], [X[states == k].mean() for k in range(3)], atol=1e-7)


def test_a_weight_of_two_is_a_second_copy_of_the_sequence(recursion):
    options = {"initvals": START, "max_iter": 3, "tol": 0}
    weighted = fit(normal_hmm(X, 3, LENGTHS), freq_weights=[2, 0, 1], **options)
    copied = fit(normal_hmm(np.r_[X[:60], X[:60], X[61:]], 3, [60, 60, 89]), **options)
    for name in ("log_likelihood", "bic", "icl", "n_units"):
        assert scalar(weighted, name) == pytest.approx(scalar(copied, name))
    assert_allclose(estimate(weighted)["P"], estimate(copied)["P"], atol=1e-7)


def test_a_prior_on_the_moves_adds_to_their_counts():
    with pm.Model() as model:
        state = MarkovChain(
            "state", pm.Dirichlet("P", 1 + 5 * np.eye(3)), np.ones(3) / 3, shape=150
        )
        pm.Normal("y", 100 * state, observed=100.0 * STATES)
    counts = transition_counts(STATES) + 5 * np.eye(3)
    found = estimate(fit(model, objective="map", n_starts=1))["P"]
    assert_allclose(found, counts / counts.sum(1, keepdims=True), atol=1e-7)


def test_an_observed_chain_needs_no_e_step():
    with pm.Model() as model:
        MarkovChain("state", pm.Dirichlet("P", np.ones((3, 3))), np.ones(3) / 3, observed=STATES)
    counts, idata = transition_counts(STATES), fit(model)
    assert_allclose(estimate(idata)["P"], counts / counts.sum(1, keepdims=True), atol=1e-7)
    assert scalar(idata, "bic") == pytest.approx(-2 * scalar(idata) + 6 * np.log(150))


def test_a_mixture_of_observed_chains():
    rng, P = np.random.default_rng(0), np.array([sticky(2, 0.9), sticky(2, 0.2)])
    kinds = np.arange(24) % 2
    paths = np.array([path(rng, P[kind], 40) for kind in kinds])
    with pm.Model() as model:
        kind = pm.Categorical("kind", pm.Dirichlet("w", np.ones(2)), shape=24)
        moves = pm.Dirichlet("P", np.ones((2, 2, 2)))[kind, None]
        MarkovChain("state", moves, [0.5, 0.5], observed=paths)
    idata = fit(model, n_starts=8)
    found = idata.latent_posterior["kind_mode"].values
    assert_array_equal(found ^ found[0], kinds)
    assert scalar(idata, "n_units") == 24


@pytest.mark.slow
def test_seeds_agree_on_the_order_of_the_states():
    em = pymc_em.EM(normal_hmm(X, 3), objective="mle")
    one, two = (estimate(em.fit(n_starts=4, random_seed=s, progressbar=False)) for s in (0, 1))
    assert (np.diff(one["mu"]) > 0).all()
    assert_allclose(one["P"], two["P"], atol=1e-3)


def test_an_e_step_survives_pickling(recursion):
    analysis = pymc_em.EM(normal_hmm(X, 3), objective="mle")._estimator.analysis
    x = analysis.read_point(START)[None]
    wanted = analysis.marginal.evaluate(x).log_likelihood
    assert pickle.loads(pickle.dumps(analysis.marginal)).evaluate(x).log_likelihood == wanted


@pytest.mark.parametrize(
    "mean",
    [
        lambda level: level + level.sum(),
        lambda level: level.cumsum(),
        lambda level: level + level[::-1],
        lambda level: level + pt.roll(level, 30),
        lambda level: level + level[0],
        lambda level: pt.sort(level),
    ],
)
def test_emissions_that_tie_distant_steps_are_refused(mean):
    with pm.Model():
        pm.Normal("y", mean(pm.Normal("mu", shape=2)[free_chain(2, [150])]), observed=X)
        with pytest.raises(UnsupportedModelError, match="'state'.*'y'.*sampled"):
            pymc_em.EM()


@pytest.mark.parametrize("gaps", [False, True])
def test_every_shortcut_on_a_long_sequence_gives_the_general_e_step(gaps, limits):
    rng = np.random.default_rng(0)
    x = rng.normal(3.0 * path(rng, sticky(3, 0.8), 17_000))
    x[::7] = np.nan if gaps else x[::7]
    analysis = pymc_em.EM(normal_hmm(x, 3), objective="mle")._estimator.analysis
    point, other = (analysis.read_point(START | {"mu": START["mu"] + d})[None] for d in (0, 0.3))
    quick = analysis.marginal.evaluate(point)
    limits(least_compiled_chain=np.inf)
    general = ExactMarginal(analysis.problem, tuned=False).evaluate(point)
    assert_allclose(quick.log_likelihood, general.log_likelihood, rtol=1e-12)
    for found, wanted in zip(quick.q(other), general.q(other)):
        assert_allclose(found, wanted, rtol=1e-9)


def test_the_default_objective_puts_a_free_start_on_one_state():
    idata = fit(normal_hmm(X, 3, concentration=2), objective="map", n_starts=2)
    assert scalar(idata, "success")
    assert_array_equal(estimate(idata)["init"], np.eye(3)[STATES[0]])


def test_a_request_to_sample_a_summable_chain_is_answered_in_the_log(caplog):
    with pm.Model():
        pm.Normal(
            "y",
            pm.Normal("mu", shape=2)[MarkovChain("z", sticky(2, 0.8), [1, 0], shape=150)],
            observed=X,
        )
        pymc_em.EM(e_step="sampled")
    assert "every latent has an exact sum" in caplog.text


def test_a_scan_that_counts_without_end_is_refused():
    def step(last, rng, q):
        rng, rise = toss(q, rng)
        return last + rise, rng

    def dist(q, size):
        return scanned(step, pt.zeros((), "int64"), non_sequences=[q], n_steps=150)

    with pm.Model(), pytest.raises(UnsupportedModelError, match="'z'.*unbounded"):
        z = pm.CustomDist("z", pm.Beta("q", 1, 1), dist=dist, signature="()->(t)")
        pm.Normal("y", z, observed=X)
        pymc_em.EM()


def test_a_switchpoint_as_a_chain_of_known_moves():
    """Long enough to be compiled, though its moves read no parameter."""
    n, rates = 6000, np.array([3.0, 2.5])
    y = np.random.default_rng(0).poisson(np.where(np.arange(n) < 2000, *rates))
    hazard = 1 / np.arange(n, 0, -1)
    P = np.array([[1 - hazard, hazard], [np.zeros(n), np.ones(n)]]).transpose(2, 0, 1)
    with pm.Model():
        after = MarkovChain("after", P, P[0, 0])
        pm.Poisson("y", pm.Exponential("rate", 1, shape=2)[after], observed=y)
        found = pymc_em.EM().log_likelihood({"rate": rates})
    first, second = poisson.logpmf(y, rates[:, None])
    by_switchpoint = second.sum() + np.cumsum(first - second) - (first - second)
    assert_allclose(found, logsumexp(by_switchpoint) - np.log(n), rtol=1e-10)


def test_a_scan_that_starts_from_another_variable_is_one_unit():
    def step(last, rng, P):
        rng, state = toss(P[last], rng)
        return state, rng

    def dist(P, first, size):
        return scanned(step, first, non_sequences=[P], n_steps=150)

    with pm.Model():
        first = pm.Categorical("first", pm.Dirichlet("init", np.ones(2)))
        P = pm.Beta("P", 1, 1, shape=2)
        z = pm.CustomDist("z", P, first, dist=dist, signature="(k),()->(t)")
        pm.Normal("y", z, observed=X)
        assert len(pymc_em.EM()._estimator.analysis.problem.units) == 1
