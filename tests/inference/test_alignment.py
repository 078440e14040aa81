import numpy as np
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import pymc_em
from pymc_em.optimize.labels.ordering import align
from tests import plain, reference
from tests.reference import hard_inputs


def aligned(em, point, target):
    layout = em._estimator.analysis.layout
    with em._estimator.working():
        x = align(em._estimator.analysis.context, layout.pack(point)[None], layout.pack(target))[0]
    return layout.unpack(x[0])


@pytest.fixture(scope="module")
def galaxies():
    return reference.em("galaxies_tied")


@given(order=st.permutations(range(6)))
def test_any_order_is_undone_exactly(galaxies, order):
    target = reference.optimum("galaxies_tied")
    near = target | {"mu": target["mu"] + 0.2}
    found = aligned(galaxies, near | {name: near[name][order] for name in ("w", "mu")}, target)
    assert (found["mu"] == near["mu"]).all() and (found["w"] == near["w"]).all()


def test_a_gate_against_a_baseline_changes_sign():
    target = reference.optimum("ethanol_experts")
    swapped = {
        "gate": -target["gate"],
        "beta": target["beta"][::-1],
        "sigma": target["sigma"][::-1],
    }
    for name, value in aligned(reference.em("ethanol_experts"), swapped, target).items():
        assert_allclose(value, target[name])


def test_one_probability_and_named_components_trade_places():
    with pm.Model() as model:
        p, a, b = pm.Beta("p", 1, 1), pm.Normal("a"), pm.Normal("b")
        z = pm.Bernoulli("z", p, shape=500)
        pm.Normal("x", pm.math.switch(z, a, b), 1, observed=hard_inputs.base()["X"])
    found = aligned(pymc_em.EM(model), {"p": 0.3, "a": 0.2, "b": 5.1}, {"p": 0.6, "a": 5, "b": 0})
    assert_allclose([found["p"], found["a"], found["b"]], [0.7, 5.1, 0.2])


def test_components_with_one_mean_are_told_apart_by_their_spreads():
    em = pymc_em.EM(plain.normal_mixture(hard_inputs.same_mean()["X"], 2))
    target = {"w": [0.5, 0.5], "mu": [-0.05, 0.05], "sigma": [1, 4]}
    found = aligned(em, target | {"sigma": [4.1, 0.9]}, target)
    assert_allclose(np.r_[found["sigma"], found["mu"]], [0.9, 4.1, 0.05, -0.05])
