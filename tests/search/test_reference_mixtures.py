"""Default fits of real data reach the best optima that are known."""

import numpy as np
import pytest

from tests import reference
from tests.plain import estimate, scalar

MIXTURES = reference.names("mixture")


@pytest.mark.parametrize("name", MIXTURES)
def test_the_likelihood_at_the_known_optimum(name):
    height = reference.em(name).log_likelihood(reference.optimum(name))
    assert height == pytest.approx(reference.CASES[name]["loglik"], abs=1e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pymc_em.CollapseWarning")
@pytest.mark.parametrize("name", MIXTURES)
def test_the_default_search_finds_it(name):
    em, case = reference.em(name), reference.CASES[name]
    idata = em.fit(random_seed=0, progressbar=False)
    assert scalar(idata, "success")
    assert scalar(idata) == pytest.approx(case["loglik"], abs=0.01)
    assert em.log_likelihood(estimate(idata)) == pytest.approx(scalar(idata), abs=1e-8)
    assert scalar(idata, "n_params") == case["n_params"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pymc_em.CollapseWarning")
@pytest.mark.parametrize("name", MIXTURES)
def test_with_priors_it_is_at_least_as_good_as_a_climb_from_there(name):
    em = reference.em(name, objective="map")
    idata = em.fit(random_seed=0, progressbar=False)
    known = em.fit(initvals=reference.optimum(name), progressbar=False)
    assert scalar(idata, "success")
    assert scalar(idata, "objective") > scalar(known, "objective") - 0.01


def test_acceleration_takes_few_passes_where_plain_em_crawls():
    name = "death_notices_poisson"
    em, passes = reference.em(name), []
    for seed in range(9):
        history = em.fit(n_starts=1, random_seed=seed, progressbar=False).history
        near = history["log_likelihood"].values > reference.CASES[name]["loglik"] - 1e-3
        passes.append(history["n_passes"].values[near][0])
    assert np.median(passes) <= 40
