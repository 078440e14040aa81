"""The short log-probability of a label, against PyMC's own."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pymc.logprob.utils import ParameterValueError

from pymc_em.graph.freeze import constant
from pymc_em.model.reading.mixtures import log_weight
from tests.model.oracle import UNCOMPILED


@pytest.mark.parametrize("shape", [(1,), (3,), (5, 3), (1, 3), (2, 1, 3)])
def test_every_value_has_the_logp_of_a_categorical(shape):
    weights = np.random.default_rng(0).dirichlet(np.ones(shape[-1]), shape[:-1])
    values = np.tile(np.arange(-1, 4), (2, 1))
    ours = log_weight(constant(weights), constant(values))
    theirs = pm.logp(pm.Categorical.dist(weights), values)
    assert_allclose(ours.eval(mode=UNCOMPILED), theirs.eval(mode=UNCOMPILED))


@pytest.mark.parametrize("given", [[0.5, 0.6], [1.2, -0.2], [np.nan, 1.0]])
def test_weights_that_are_no_probabilities_fail_the_check(given):
    weights = pt.tensor(dtype="float64", shape=(2,))
    with pytest.raises(ParameterValueError):
        log_weight(weights, constant(0)).eval({weights: given}, mode=UNCOMPILED)
