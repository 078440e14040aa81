"""A `scan` that steps many units at once, each with its own latent, against PyMC's own graph."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter
from scipy.special import expit, logsumexp, softmax

import pymc_em
from pymc_em.compute.terms import scans
from tests.plain import fit

RNG = np.random.default_rng(0)
N_STEPS, N_UNITS = 9, 12
X, Y = RNG.normal(size=(2, N_STEPS, N_UNITS))
CHOICE, EACH = RNG.integers(3, size=(N_STEPS, N_UNITS)), np.arange(N_UNITS)
PLAIN = pytensor.compile.Mode("py", None)


def scan(step, sequences, first, *shared):
    sequences = list(map(pt.as_tensor, sequences))
    return pytensor.scan(step, sequences, first, shared, return_updates=False)


def carry_over(rate):
    level = scan(lambda x, level, rate: x + rate * level, [X], pt.zeros(N_UNITS), rate)
    return pm.logp(pm.Normal.dist(level), Y).sum(0)


def learning(rate):
    def step(choice, reward, value, rate):
        logp = pt.special.log_softmax(2 * value, axis=1)[EACH, choice]
        return value[EACH, choice].inc(rate * (reward - value[EACH, choice])), logp

    return scan(step, [CHOICE, X], [pt.zeros((N_UNITS, 3)), None], rate)[1].sum(0)


def units_last(rate):
    def step(x, state, rate):
        return pt.tanh(pt.as_tensor([[0.5, -0.3], [0.2, 0.9]]) @ state + rate * x)

    states = scan(step, [X], pt.ones((2, N_UNITS)), rate)
    return pm.logp(pm.Normal.dist(states[:, 1]), Y).sum(0)


def two_states(rate):
    def step(susceptible, infected, rate):
        new = rate * susceptible * infected
        return susceptible - new, 0.7 * infected + new

    first = [pt.ones(N_UNITS), pt.as_tensor(expit(X[0]) / 4)]
    infected = scan(lambda _, *states: step(*states), [X], first, rate)[1]
    return pm.logp(pm.Normal.dist(infected), Y).sum(0)


def two_lags(rate):
    first = {"initial": pt.stack([rate, pt.zeros(N_UNITS)]), "taps": [-2, -1]}
    level = scan(lambda x, older, old, a: x + a * old - 0.2 * older, [X], [first], rate)
    return pm.logp(pm.Normal.dist(level), Y).sum(0)


def in_the_sequence(rate):
    variance = scan(lambda shock, old: 0.3 + shock + old / 2, [rate * X**2], pt.ones(N_UNITS))
    return pm.logp(pm.Normal.dist(0, variance**0.5), Y).sum(0)


MODELS = carry_over, learning, units_last, two_states, two_lags, in_the_sequence


def by_pytensor(logps, rates):
    rate = pt.tensor(shape=(N_UNITS,))
    function = pytensor.function([rate], logps(rate), mode=PLAIN)
    return np.array([function(np.full(N_UNITS, own)) for own in rates])


def assert_matches(em, point, total):
    """The likelihood, and its gradient."""
    assert_allclose(em.log_likelihood(point), total(**point), rtol=1e-7)
    analysis = em._estimator.analysis
    x = analysis.layout.pack(point)
    with np.errstate(all="ignore"):
        (score,) = analysis.marginal.evaluate(x[None]).score()
    up, down = (total(**analysis.layout.unpack(x + side * 1e-5 * x)) for side in (1, -1))
    assert_allclose(score @ x, (up - down) / 2e-5, rtol=1e-5)


@pytest.mark.parametrize("logps", MODELS)
def test_each_unit_has_a_class(logps):
    with pm.Model():
        z = pm.Categorical("z", [0.3, 0.7], shape=N_UNITS)
        pm.Potential("y", logps(pm.Beta("rate", 1, 1, shape=2)[z]))
        em = pymc_em.EM(objective="mle")

    def total(rate):
        return logsumexp(by_pytensor(logps, rate).T + np.log([0.3, 0.7]), 1).sum()

    assert_matches(em, {"rate": np.array([0.2, 0.6])}, total)


@pytest.mark.parametrize("logps", MODELS)
def test_each_unit_has_an_effect(logps):
    with pm.Model():
        effect = pm.Normal("effect", pm.Normal("mu"), pm.HalfNormal("sd"), shape=N_UNITS)
        pm.Potential("y", logps(pt.sigmoid(effect)))
        em = pymc_em.EM(objective="mle")
    assert "quadrature in 1 dimension" in str(em)
    nodes, weights = np.polynomial.hermite_e.hermegauss(30)

    def total(mu, sd):
        table = by_pytensor(logps, expit(mu + sd * nodes)).T
        return logsumexp(table, 1, weights / weights.sum()).sum()

    assert_matches(em, {"mu": np.array(-0.5), "sd": np.array(0.3)}, total)


@pytest.mark.parametrize(
    "mixed", [pt.mean, lambda level: level[::-1], lambda level: level[np.roll(EACH, 1)]]
)
def test_units_that_read_each_other_are_refused(mixed):
    with pm.Model():
        rate = pm.Beta("rate", 1, 1, shape=2)[pm.Bernoulli("z", 0.5, shape=N_UNITS)]
        level = scan(lambda x, level, a: x + a * mixed(level), [X], pt.zeros(N_UNITS), rate)
        pm.Normal("y", level, observed=Y)
        with pytest.raises(pymc_em.UnsupportedModelError, match="may tie units together"):
            pymc_em.EM()


def test_a_long_python_loop_of_writes_is_refused_at_once():
    with pm.Model():
        rate = pm.Beta("rate", 1, 1, shape=2)[pm.Bernoulli("z", 0.5, shape=N_UNITS)]
        value = pt.zeros((N_UNITS, 3))
        for choice in np.tile(CHOICE, (4, 1)):
            value = value[EACH, choice].set(rate * value[EACH, choice] + 1)
        pm.Normal("y", value[:, 0], observed=Y[0])
        with pytest.raises(pymc_em.UnsupportedModelError, match="which a `scan` should do"):
            pymc_em.EM()


@pytest.mark.slow
@pytest.mark.parametrize("logps", [learning, two_states, two_lags])
def test_machine_code_for_each_row_gives_the_same_derivatives(logps, monkeypatch):
    found = []
    for fewest in (100, 1):
        monkeypatch.setattr(scans, "FEWEST_STEPS", fewest)
        with pm.Model():
            effect = pm.Normal("effect", shape=N_UNITS)
            pm.Potential("y", logps(pt.sigmoid(pm.Normal("mu") + pm.HalfNormal("sd") * effect)))
            marginal = pymc_em.EM(objective="mle", e_step="laplace")._estimator.analysis.marginal
        with np.errstate(all="ignore"):
            own = marginal.evaluate(np.array([[-0.5, 0.3], [-1, 0.2]]))
            found.append(np.c_[own.log_likelihood, own.score()])
    assert_allclose(*found, rtol=1e-7, equal_nan=False)


def test_each_step_is_predicted_from_its_unit_s_class():
    with pm.Model() as model:
        rate = pm.Beta("rate", 1, 1, shape=2)[pm.Categorical("z", [0.3, 0.7], shape=N_UNITS)]
        level = scan(lambda x, level, a: x + a * level, [X], pt.zeros(N_UNITS), rate)
        pm.Normal("y", level, observed=Y)
    idata = fit(model, fixed={"rate": [0.1, 0.6]})
    levels = np.array([lfilter([1], [1, -rate], X, 0) for rate in (0.1, 0.6)])
    shares = softmax(np.log([[0.3], [0.7]]) - ((Y - levels) ** 2).sum(1) / 2, 0)
    means = pymc_em.predict(idata, model=model)["y_mean"]
    assert_allclose(means, (shares[:, None] * levels).sum(0))


def test_masked_steps_leave_the_units_apart():
    mask = np.arange(N_STEPS)[:, None] < 4 + EACH % 5
    found = []
    for kept in (lambda logps: logps[mask], lambda logps: logps * mask):
        with pm.Model():
            rate = pt.sigmoid(pm.Normal("effect", 0, pm.HalfNormal("sd"), shape=N_UNITS))
            level = scan(lambda x, level, a: x + a * level, [X], pt.zeros(N_UNITS), rate)
            pm.Potential("y", kept(pm.logp(pm.Normal.dist(level), Y)))
            found.append(pymc_em.EM().log_likelihood({"sd": 0.5}))
    assert_allclose(*found)
