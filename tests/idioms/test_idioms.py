"""Every way of writing a model gives PyMC's own likelihood, its score, and a fit."""

import pytest

import pymc_em
from tests.idioms import labels, mixtures
from tests.idioms.oracle import FEW, MANY, build, check_likelihood

IDIOMS = labels.IDIOMS | mixtures.IDIOMS
pytestmark = pytest.mark.filterwarnings("ignore:SplineWrapper should implement")
STATES = {
    "discrete_uniform": (1, 2),
    "binomial_dose": range(3),
    "abundance": range(3),
    "switchpoint": range(FEW),
    "switchpoint_by_slice": range(FEW),
    "two_switchpoints": range(FEW),
    "switchpoint_in_a_potential": range(FEW),
    "switchpoint_by_repeat": range(FEW),
}


@pytest.mark.parametrize("name", IDIOMS)
def test_likelihood_and_score_equal_enumeration(name):
    check_likelihood(build(IDIOMS[name], FEW), STATES.get(name, (0, 1)))


@pytest.mark.slow
@pytest.mark.parametrize("name", IDIOMS)
def test_fits_under_both_objectives(name):
    model = build(IDIOMS[name], MANY)
    fits = {
        objective: pymc_em.fit(model, objective=objective, random_seed=0, progressbar=False)
        for objective in ("mle", "map")
    }
    assert all(fit.optimizer_result["success"] for fit in fits.values())
    best, other = (float(fit.optimizer_result["log_likelihood"]) for fit in fits.values())
    assert best + 1e-3 > other
