"""Every fast path gives what the model's own graph gives on every row."""

import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from pymc_em.compute.kernels import row_kernel
from pymc_em.compute.threads import using_threads
from pymc_em.estep.exact.marginal import ExactMarginal
from tests.compute import models
from tests.compute.comparing import analyse, assert_same_e_step, assert_same_q, random_points
from tests.compute.models import MODELS

SLOW = {"many_components", "many_classes_of_answers", "two_labels", "different_families"}
SLOW |= {"integer_covariates", "separate_data_sets", "missing_cells", "no_latent"}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n in SLOW)) for n in MODELS]
)
def test_a_fast_path_equals_the_general_one(name):
    build, passes = MODELS[name]
    em = analyse(build)
    for words in passes:
        assert words in em._estimator.analysis.marginal.description
    problem, x = em._estimator.analysis.problem, random_points(em, 3, 2)
    others = x[:1] * np.ones((2, 1, 1)) if name == "support_moves" else x[1:]
    assert_same_e_step(problem, x[0], others)
    assert_same_e_step(problem, x[0], others, hard=True)
    n_units, rng = len(problem.units), np.random.default_rng(2)
    weighted = problem.subset(np.arange(n_units), rng.gamma(1, size=n_units).round(1))
    assert_same_e_step(weighted, x[0], others)


@pytest.mark.parametrize("build", [models.normal, models.student, models.counts])
@pytest.mark.parametrize("hard", [False, True])
@np.errstate(all="ignore")
def test_the_latents_of_many_rows_equal_the_general_ones(build, hard):
    weights = np.arange(12_000) % 3
    em = analyse(build, 12_000, freq_weights=weights)
    problem, x = em._estimator.analysis.problem, random_points(em)
    fast, general = (ExactMarginal(problem, tuned).posterior(x, hard) for tuned in (True, False))
    assert_allclose(fast.unit_log_likelihood, general.unit_log_likelihood, rtol=1e-12)
    assert_allclose(fast.label_entropy, general.label_entropy, rtol=1e-10)
    ((name, expected),) = general.probabilities.items()
    assert_allclose(fast.probabilities[name], expected, rtol=1e-11, atol=1e-300)
    assert_array_equal(fast.summaries[name]["mode"], general.summaries[name]["mode"])
    assert_allclose(fast.fits[0].weights, general.fits[0].weights)


@pytest.mark.parametrize("build", [models.normal, models.student, models.latent_classes])
@np.errstate(all="ignore")
def test_seeded_labels_give_the_general_q(build):
    em = analyse(build)
    problem, x = em._estimator.analysis.problem, random_points(em, 2)
    (label,) = problem.labels
    seeds = np.random.default_rng(0).dirichlet(np.ones(label.n_states), (2, label.size))
    steps = (ExactMarginal(problem, tuned) for tuned in (True, False))
    assert_same_q(*(step.q_given(x, {label.name: seeds}) for step in steps), x, 1e-11)


@pytest.mark.parametrize("keeps_weights", [True, False])
@pytest.mark.parametrize("build", [models.label_per_group, models.unknown_operation])
def test_blocks_of_units_give_the_whole(limits, build, keeps_weights):
    limits(block_entries=1000, most_blocks=3, most_kept_weights=10**9 * keeps_weights)
    em = analyse(build)
    assert "in blocks" in em._estimator.analysis.marginal.description
    x = random_points(em, 3, 2)
    with using_threads(2):
        assert_same_e_step(em._estimator.analysis.problem, x[0], x[1:])


@pytest.mark.parametrize(("n_rows", "n_starts"), [(70_001, 1), (2_000, 40)])
@pytest.mark.parametrize("build", [models.normal, models.student])
def test_any_number_of_threads_gives_the_same_bits(build, n_rows, n_starts):
    em = analyse(build, n_rows)
    x, results = random_points(em, 2, n_starts), []
    for count in (1, 2, 5):
        with using_threads(count):
            evaluation = em._estimator.analysis.marginal.evaluate(x[0])
            results.append([evaluation.log_likelihood, *evaluation.q(x[0]), *evaluation.q(x)])
    for one, *others in zip(*results):
        for other in others:
            assert_array_equal(one, other)


def test_a_compiled_e_step_survives_pickling():
    em = analyse(models.student)
    step, x = em._estimator.analysis.marginal, random_points(em, 1)
    expected = step.evaluate(x).log_likelihood
    assert cloudpickle.loads(cloudpickle.dumps(step)).evaluate(x).log_likelihood == expected


def test_many_rows_have_pymcs_own_likelihood_and_say_how():
    em = analyse(models.student)
    point = em._estimator.analysis.layout.unpack(random_points(em))
    y = em.model["y"]
    logp = pm.logp(y, em.model.rvs_to_values[y]).sum()
    given = {em.model[name]: value for name, value in point.items()}
    with pytensor.config.change_flags(cxx=""):
        expected = logp.eval(given, mode="FAST_COMPILE")
    assert_allclose(em.log_likelihood(point), expected, rtol=1e-12)
    assert "compiled" in repr(em)


@pytest.mark.parametrize("n_rows", [1153, 2047])
def test_a_thread_that_takes_every_task_gets_the_same_sums(monkeypatch, n_rows):
    """The last block's spare rows must leave no trace on the next group of starts."""
    rng = np.random.default_rng(0)
    y = rng.normal(size=n_rows)
    kernel = row_kernel.RowKernel(n_rows, 2, [row_kernel.Part([y], np.arange(1))])
    coefficients = rng.normal(size=(1, 80, kernel.size))
    monkeypatch.setattr(row_kernel, "in_threads", lambda run, threads: run(0))
    with using_threads(2):
        sums = kernel(coefficients)[0]
    table = coefficients[0, :, :2, None] + coefficients[0, :, 2:, None] * y
    np.testing.assert_allclose(sums[:, :2], softmax(table, 1).sum(-1), rtol=1e-12)
