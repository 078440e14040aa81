"""A result that any release saved still opens. `saved/` has one for each format version."""

from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import pymc_em
from pymc_em.results.stored import FORMAT_VERSION
from tests.plain import estimate, fit, normal_mixture, scalar

X = np.r_[np.linspace(-1, 1, 12), np.linspace(4, 7, 18)]
SETTINGS = {"fixed": {"sigma": [0.7, np.nan]}, "freq_weights": np.arange(30) % 3 + 1}


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_it_opens_with_the_settings_that_it_was_fitted_with(version):
    saved = xr.load_datatree(Path(__file__).parent / "saved" / f"format_{version}.nc")
    model = normal_mixture(X, 2)
    fresh = fit(model, **SETTINGS)
    assert set(fresh.children) <= set(saved.children)
    assert_allclose(estimate(saved)["mu"], estimate(fresh)["mu"], atol=1e-5)
    assert scalar(saved, "bic") == pytest.approx(scalar(fresh, "bic"))
    then, now = (pymc_em.summary(idata, model) for idata in (saved, fresh))
    assert_allclose(then, now, atol=1e-4)
