"""A long chain, held as ramps and summed by stretches, against the general E-step on arrays."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import pymc_em
from pymc_em.compute.threads import using_threads
from pymc_em.estep.exact.marginal import ExactMarginal
from pymc_em.estep.exact.plain_chain import PlainChainMarginal
from pymc_em.model.types.ranges import LazyRange
from pymc_em.optimize.coreset import windows
from tests.compute.comparing import assert_same_q, random_points

N = 6000
RAGGED = [1, 3500, 2, 1, 496, 1999, 1]


def normal(state, y):
    pm.Normal("y", pm.Normal("mu", shape=3)[state], 1, observed=y)


def student(state, y):
    pm.StudentT("y", nu=4, mu=pm.Normal("mu", shape=3)[state], sigma=1, observed=y)


def two_series(state, y):
    normal(state, np.where(np.arange(N) % 7, y, np.nan))
    pm.Poisson("count", pm.Exponential("rate", 1, shape=3)[state], observed=np.abs(y).astype(int))


def regression(state, y):
    """The covariate equals the response at first, so parts of the rows differ in their graphs."""
    x = np.where(np.arange(N) < N / 2, y, np.cos(np.arange(N)))
    pm.Normal("y", pm.Normal("mu", shape=3)[state] * x, 1, observed=y)


def free():
    return pm.Dirichlet("P", np.ones((3, 3)))


def sticky():
    """It forgets too slowly for any guess."""
    return 1e-9 * free() + (1 - 1e-9) * np.eye(3)


def left_to_right():
    stay = pm.Beta("stay", 1, 1, shape=2)
    return pt.stacklists([[stay[0], 1 - stay[0], 0], [0, stay[1], 1 - stay[1]], [0, 0, 1.0]])


def problem_of(moves, emit, **layout):
    y = np.random.default_rng(0).normal(np.arange(N) // 2000 - 1.0).reshape(layout.get("shape", N))
    with pm.Model():
        emit(pymc_em.MarkovChain("state", moves(), pm.Dirichlet("init", np.ones(3)), **layout), y)
        weights = [2, 0.5, 1, 3, 1, 0.25, 1] if "lengths" in layout else None
        return pymc_em.EM(objective="mle", latent=[], freq_weights=weights)


def treat_as_long(limits):
    limits(
        least_plain_chain_steps=0,
        least_lowered_rows=2000,
        chunk_entries=5 * 1200,
        chunk_burn_in=200,
        boundaries_at_once=3,
        most_kept_weights=0,
    )


@pytest.mark.parametrize(
    ("moves", "emit", "layout", "guesses_hold"),
    [
        (free, normal, {"shape": N}, True),
        (free, normal, {"shape": (60, 100)}, True),
        (free, student, {"lengths": RAGGED}, True),
        (free, two_series, {"shape": N}, True),
        (free, regression, {"shape": N}, True),
        (sticky, normal, {"lengths": RAGGED}, False),
        (left_to_right, normal, {"shape": N}, False),
    ],
)
@np.errstate(divide="ignore", invalid="ignore")
def test_stretches_give_the_whole(limits, monkeypatch, moves, emit, layout, guesses_hold):
    general = ExactMarginal(
        problem_of(moves, emit, **layout)._estimator.analysis.problem, tuned=False
    )
    treat_as_long(limits)
    if guesses_hold:
        monkeypatch.delattr(PlainChainMarginal, "_in_order")
    em = problem_of(moves, emit, **layout)
    fast = em._estimator.analysis.marginal
    assert isinstance(fast, PlainChainMarginal)
    x, other = random_points(em, 2, 2)
    with using_threads(2):
        found, wanted = fast.evaluate(x), general.evaluate(x)
    assert_allclose(found.log_likelihood, wanted.log_likelihood, rtol=1e-12)
    assert_same_q(found.q, wanted.q, other, 1e-9)
    assert_same_q(found.q.take(np.array([1])), wanted.q.take(np.array([1])), x[1:], 1e-9)
    paths = (step.posterior(x[0]).summaries["state"]["mode"] for step in (fast, general))
    assert_array_equal(*paths)


def test_a_path_that_underflows_at_a_join_is_kept(limits):
    """The last step before a join all but rules out state 0, and the later steps need it."""

    def emit(state, _):
        y = np.zeros(N)
        y[1199], y[1200:] = 1000, -5
        pm.Normal("y", pm.Normal("mu", shape=3)[state], 1, observed=y)

    point = {"mu": [0, 1, 2], "stay": [0.9, 0.9], "init": [0.4, 0.3, 0.3]}
    wanted = problem_of(left_to_right, emit, shape=N).log_likelihood(point)
    treat_as_long(limits)
    assert_allclose(problem_of(left_to_right, emit, shape=N).log_likelihood(point), wanted, 1e-12)


def test_a_lone_sequence_with_a_free_start_is_one_unit():
    assert len(problem_of(free, normal, shape=N)._estimator.analysis.problem.units) == 1


def test_windows_are_those_of_any_chain(limits):
    wanted, opening = windows._cut(
        problem_of(free, normal, lengths=RAGGED)._estimator.analysis.problem, 300
    )
    treat_as_long(limits)
    problem = problem_of(free, normal, lengths=RAGGED)._estimator.analysis.problem
    found, opens = windows._cut_plain(problem, 300)
    assert_array_equal(opens, opening)
    assert_array_equal(found.units.weights, wanted.units.weights)
    for ours, theirs in zip(found.units.of_rows, wanted.units.of_rows, strict=True):
        assert_array_equal(np.asarray(ours), theirs)
    for ours, theirs in zip(found.terms, wanted.terms, strict=True):
        assert_array_equal(np.asarray(ours.rows), theirs.rows)
        assert_array_equal([s.sites for s in ours.labels], [s.sites for s in theirs.labels])


@given(st.data(), st.lists(st.tuples(st.integers(0, 4), st.integers(-9, 9))), st.integers(0, 1))
def test_a_lazy_range_reads_as_its_array(data, runs, step):
    lengths, offsets = np.array([*runs, (1, 0), *runs]).T
    array = offsets.repeat(lengths) + step * np.arange(lengths.sum())
    lazy_range = LazyRange(np.r_[0, lengths.cumsum()], offsets, step)
    places = np.array(data.draw(st.lists(st.integers(-len(array), len(array) - 1))), int)
    for index in (data.draw(st.slices(len(array))), places, -1, array > 0):
        assert_array_equal(np.asarray(lazy_range[index]), array[index])
    assert lazy_range.max() == array.max()
