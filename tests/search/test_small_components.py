"""Components at the edge of what the data support: chance peaks, and spares that must be placed."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

from pymc_em import DegenerateFitError
from tests.plain import estimate, fit, normal_mixture, scalar


def evenly(distribution, n):
    return distribution.ppf((np.arange(n) + 0.5) / n)


def climb_onto_peak(n_extra, place, scale):
    y = np.r_[evenly(stats.norm(), 300), evenly(stats.norm(place, 0.004), n_extra)]
    start = {"w": [0.98, 0.02], "mu": scale * np.array([0, place]), "sigma": [scale, 0.004 * scale]}
    return fit(normal_mixture(scale * y, 2), initvals=start)


@pytest.mark.parametrize("scale", [1, 1e6])
def test_a_peak_that_chance_could_make_is_set_aside(scale):
    with pytest.raises(DegenerateFitError):
        climb_onto_peak(5, 0.5, scale)


@pytest.mark.parametrize(("n_extra", "place"), [(20, 0.5), (5, 8.0)])
def test_a_peak_of_many_rows_or_of_remote_ones_is_kept(n_extra, place):
    point = estimate(climb_onto_peak(n_extra, place, 1))
    assert point["mu"][1] == pytest.approx(place, abs=1e-3)
    assert point["w"][1] * (300 + n_extra) == pytest.approx(n_extra, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_spare_component_goes_to_the_one_cluster_that_can_use_it(seed):
    """Splitting any other cluster, however large, only gives two copies of it."""
    mu, sizes = np.r_[20.0 * np.arange(9), 161.6], [300] * 8 + [15, 15]
    y = np.concatenate([evenly(stats.norm(m, 0.9), n) for m, n in zip(mu, sizes)])
    with pm.Model() as model:
        pm.NormalMixture(
            "y", pm.Dirichlet("w", np.ones(10)), pm.Flat("mu", shape=10), 1, observed=y
        )
    from_truth = fit(model, initvals={"mu": mu, "w": np.divide(sizes, len(y))})
    assert scalar(fit(model, random_seed=seed)) == pytest.approx(scalar(from_truth), abs=1e-3)
