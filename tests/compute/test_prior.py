"""The prior runs like factors as one and reuses its last result, yet equals PyMC's own."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

from pymc_em.graph.numpy_ops import UNCOMPILED
from pymc_em.model.model_graph import read_model
from pymc_em.settings import ModelOptions


@pytest.mark.parametrize("most_steps", [0, 2**15], ids=["NumPy", "tape"])
def test_twins_shared_parents_and_repeated_points(limits, most_steps):
    limits(most_tape_steps=most_steps)
    with pm.Model() as model:
        centre = pm.Normal("centre")
        for j, eta in enumerate([2, 2, 3, 2]):
            sd = pm.Gamma(f"sd_{j}", eta, 1, shape=2)
            mu = pm.Normal(f"mu_{j}", centre, 2, shape=2)
            pm.Normal(f"y_{j}", mu, sd, observed=np.ones(2))
    model_graph = read_model(model, ModelOptions(latent=()))
    prior, layout = model_graph.prior, model_graph.layout
    plain = pm.model.transform.conditioning.remove_value_transforms(model)
    values = [plain.rvs_to_values[plain[name]] for name in layout.parameters]
    logp = plain.logp(plain.free_RVs)
    with pytensor.config.change_flags(cxx=""):
        function = pytensor.function(values, [logp, *pt.grad(logp, values)], mode=UNCOMPILED)

    x = np.random.default_rng(0).uniform(0.5, 2, (2, layout.size))
    perturbed = np.stack([x, x])
    perturbed[1, :, layout.slices["mu_2"]] += 0.3
    for points in (x, x, perturbed, x[::-1], x[0]):
        value, slope = prior(points)
        for at in np.ndindex(points.shape[:-1]):
            expected, *slopes = function(*layout.unpack(points[at]).values())
            assert_allclose(value[at], expected, rtol=1e-6)  # PyMC has some float32 constants.
            assert_allclose(slope[at], np.concatenate(slopes, axis=None), rtol=1e-9)
        slope[...] = np.nan  # A caller may write to its result.
    assert bool(prior._tape) == bool(most_steps)
    assert sorted(len(group.places) for group in prior._groups) == [1, 1, 3, 4]
