"""Around a fit: Ctrl-C, new data, `var_names`, and saving the result."""

import signal

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import scipy.stats
import xarray as xr

import pymc_em
from tests.backends.cases import KINDS, QUIET, START, STEPS, case, components, grouped, mixture


def closed_form(y, point):
    parts = scipy.stats.norm.pdf(y[:, None], point["mu"], point["sigma"])
    return np.log(parts @ point["w"]).sum()


@pytest.fixture
def heeding_ctrl_c():
    """A process started in the background inherits an order to ignore it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("heeding_ctrl_c")
@pytest.mark.parametrize(("n_rows", "in_blocks"), [(300, False), (6000, False), (6000, True)])
@pytest.mark.slow
def test_ctrl_c_returns_the_best_point_so_far(n_rows, in_blocks, small_blocks):
    y, heights = case("mixture").data["y"][:n_rows], []

    def press(point, objective, iteration):
        heights.append(objective)
        if iteration == 1:
            signal.raise_signal(signal.SIGINT)

    em = case("mixture").in_blocks() if in_blocks else pymc_em.EM(mixture(y))
    with pytest.warns(pymc_em.ConvergenceWarning, match="Interrupted") as caught:
        idata = em.fit(callback=press, **QUIET)
    assert caught[0].filename == __file__
    result = idata["optimizer_result"]
    assert not result["success"]
    np.testing.assert_allclose(result["objective"], max(heights))
    point = {name: idata["posterior"][name].values[0, 0] for name in START}
    np.testing.assert_allclose(result["log_likelihood"], closed_form(y, point))


@pytest.mark.slow
def test_em_sees_set_data():
    y = case("mixture").data["y"]
    em = pymc_em.EM(mixture(y[:100]))
    np.testing.assert_allclose(em.log_likelihood(START), closed_form(y[:100], START))
    pm.set_data({"y": y[100:350]}, model=em.model)
    np.testing.assert_allclose(em.log_likelihood(START), closed_form(y[100:350], START))
    idata = em.fit(initvals=START, **STEPS)
    assert idata["latent_posterior"].sizes["row"] == idata["optimizer_result"]["n_units"] == 250


def test_new_group_numbers_give_new_units():
    y = case("mixture").data["y"][:60]
    em = pymc_em.EM(grouped(y, np.arange(60) // 6))
    assert em.e_step(START).latents["z_mode"].shape == (10,)
    pm.set_data({"g": np.arange(60)}, model=em.model)
    assert em.e_step(START).latents["z_mode"].shape == (60,)
    np.testing.assert_allclose(em.log_likelihood(START), closed_form(y, START))


@pytest.mark.parametrize(
    ("var_names", "latents", "has_units"),
    [
        ([], set(), False),
        (["mu"], set(), False),
        ("obs_component", {"obs_component_probs", "obs_component_mode"}, False),
        (["obs_component_mode", "obs"], {"obs_component_mode"}, True),
    ],
)
def test_var_names(var_names, latents, has_units):
    own = case("mixture")
    idata = own.em.fit(initvals=START, var_names=var_names, **STEPS)
    assert set(idata["posterior"]) == set(START)
    assert set(idata["latent_posterior"]) == latents
    assert ("log_likelihood" in idata.children) == has_units
    for name in ("log_likelihood", "icl"):
        np.testing.assert_allclose(*(fit["optimizer_result"][name] for fit in (idata, own.stepped)))


def test_unknown_var_names_are_refused_before_the_search():
    with pytest.raises(ValueError, match="var_names has 'nu'"):
        case("mixture").em.fit(var_names=["nu"], callback=pytest.fail)


def awkward():
    """Labels of several types, a gap in the data, a fixed value and weights."""
    y = case("mixture").data["y"][:50].copy()
    y[3] = np.nan
    coords = {"day": pd.date_range("2020-01-01", periods=50), "kind": [("a", 1), "é / <b>"]}
    with pm.Model(coords=coords):
        w, mu, sigma = components()
        shifted = pm.Deterministic("shifted", mu + pm.Data("shift", [0, 1]), dims="kind")
        pm.NormalMixture("obs", w, shifted, sigma, observed=y, dims="day")
        options = {"fixed": {"sigma": [1, np.nan]}, "freq_weights": np.arange(50) % 3}
        return pymc_em.fit(**options, **QUIET)


@pytest.mark.parametrize("kind", [*KINDS, "awkward"])
@pytest.mark.slow
def test_every_group_survives_netcdf(kind, tmp_path):
    idata = awkward() if kind == "awkward" else case(kind).stepped
    idata.to_netcdf(tmp_path / "fit.nc")
    if kind == "awkward":  # netCDF has no tuples, so they are saved as text.
        text, latents = ["('a', 1)", "é / <b>"], idata["latent_posterior"].to_dataset()
        idata["posterior"] = idata["posterior"].to_dataset().assign_coords(kind=text)
        labels = {"obs_component_label": ("obs_component_state", text)}
        idata["latent_posterior"] = latents.assign_coords(labels)
    with xr.open_datatree(tmp_path / "fit.nc") as reloaded:
        xr.testing.assert_identical(reloaded.load(), idata)
