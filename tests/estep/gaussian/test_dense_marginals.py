"""Each exact route against the dense Gaussian marginal of a small model."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pymc_em
from pymc_em.estep.choose import choose_marginal
from tests.estep.gaussian.linear_models import BUILDERS, build


@pytest.fixture(scope="module", params=BUILDERS, ids=lambda builder: builder.__name__)
def case(request):
    case = build(request.param)
    case.em = pymc_em.EM(case.model, objective="mle")
    assert case.em._estimator.analysis.marginal.description.startswith("exact Gaussian")
    return case


def dense_slope(case, point, direction, step=1e-5):
    up, down = (
        case.dense(**{n: v + sign * step * direction[n] for n, v in point.items()}).given(case.y)[0]
        for sign in (1, -1)
    )
    return (up - down) / (2 * step)


def any_direction(point):
    rng = np.random.default_rng(0)
    return {name: rng.normal(size=value.shape) for name, value in point.items()}


def test_likelihood_and_latents(case):
    height, mean, sd = case.dense(**case.point).given(case.y)
    e = case.em.e_step(case.point)
    assert_allclose(e.log_likelihood, height, rtol=1e-10)
    for suffix, expected in (("mean", mean), ("sd", sd)):
        names = [name for v in "ab" if (name := f"{v}_{suffix}") in e.latents]
        found = np.concatenate([e.latents[name].values.ravel() for name in names])
        assert_allclose(found, expected, atol=1e-8)


def test_the_gradient_of_q_is_the_score(case):
    analysis, direction = case.em._estimator.analysis, any_direction(case.point)
    x = analysis.read_point(case.point)[None]
    with case.em._estimator.working():
        score = analysis.marginal.evaluate(x).q(x)[1][0]
    expected = dense_slope(case, case.point, direction)
    assert_allclose(score @ analysis.layout.pack(direction), expected, rtol=1e-6, atol=1e-5)


def test_reduced_rows_give_the_q_of_all_rows(case):
    analysis = case.em._estimator.analysis
    x = analysis.read_point(case.point) * np.array([[1.0], [1.1]])
    plain = choose_marginal(analysis.problem)
    for reader in (reader for system in plain.systems for reader in system.readers):
        reader.reduction = None
    with case.em._estimator.working():
        found, expected = (way.evaluate(x).q(0.9 * x[::-1]) for way in (analysis.marginal, plain))
    assert_allclose(found[0], expected[0], rtol=1e-10)
    assert_allclose(found[1], expected[1], rtol=1e-8, atol=1e-8)


@pytest.mark.slow
def test_the_fit_is_a_stationary_point_of_the_dense_likelihood(case):
    idata = case.em.fit(random_seed=0, progressbar=False)
    result = idata.optimizer_result
    point = {name: idata.posterior[name].values[0, 0] for name in case.point}
    assert result.success
    assert_allclose(result.log_likelihood, case.dense(**point).given(case.y)[0], atol=1e-5)
    assert result.log_likelihood > case.dense(**case.point).given(case.y)[0]
    assert abs(dense_slope(case, point, any_direction(point))) < 0.05
    assert (np.diff(idata.history.log_likelihood) > -1e-8).all()
