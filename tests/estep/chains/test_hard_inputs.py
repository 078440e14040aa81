"""Sequences on which Baum-Welch software tends to go quietly wrong."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pymc_em
from tests.estep.chains.models import normal_hmm
from tests.plain import estimate, fit, scalar
from tests.reference import hard_inputs as hard


def fit_input(name):
    case = getattr(hard, name)()
    idata = fit(normal_hmm(case["X"], case["K"], case["lengths"]))
    assert scalar(idata, "success")
    assert_allclose(estimate(idata)["P"].sum(1), 1)
    return case, idata, estimate(idata)


def test_unseen_transitions_are_exactly_zero():
    case, idata, point = fit_input("hmm_unseen_transition")
    assert scalar(idata) == pytest.approx(-424.74, abs=0.01)
    assert_array_equal(point["P"] > 0, np.eye(3) + np.eye(3, k=1))
    assert_array_equal(idata.latent_posterior["state_mode"], case["z"])


def test_a_state_that_is_never_left():
    _, idata, point = fit_input("hmm_terminal_state")
    assert_allclose(point["mu"], [0, 5, 100], atol=0.3)
    assert scalar(idata, "n_units") == 40
    assert scalar(idata, "bic") == pytest.approx(-2 * scalar(idata) + 14 * np.log(400))


@pytest.mark.slow
def test_a_million_steps():
    _, idata, point = fit_input("hmm_million_steps")
    assert scalar(idata) == pytest.approx(-1451724.8, abs=0.1)
    assert_allclose(np.diag(point["P"]), [0.99, 0.98], atol=1e-3)


def test_sequences_of_one_step_are_a_mixture():
    _, idata, point = fit_input("hmm_length_one")
    assert scalar(idata) == pytest.approx(-1107.506, abs=1e-3)
    assert_allclose([point["mu"], point["sigma"]], [[-0.077, 4.934], [0.989, 1.332]], atol=1e-3)


@pytest.mark.slow
def test_regimes_in_small_units():
    _, idata, point = fit_input("hmm_small_units")
    assert scalar(idata) == pytest.approx(11600.72, abs=0.01)
    assert_allclose(np.sort(point["sigma"]), [0.00049, 0.00196], atol=5e-6)


def test_gaps_are_integrated_out_and_not_closed_up():
    case, idata, point = fit_input("hmm_ragged_gaps")
    assert_allclose(point["mu"], [0, 5], atol=0.2)
    sequences = np.split(case["X"], np.cumsum(case["lengths"])[:-1])
    heights = []
    for x in sequences:
        z = (x[:, None] - point["mu"]) / point["sigma"]
        densities = np.nan_to_num(np.exp(-(z**2) / 2) / point["sigma"] / (2 * np.pi) ** 0.5, nan=1)
        reach, height = point["init"], 0
        for density in densities:
            height += np.log(reach @ density)
            reach = reach * density / (reach @ density) @ point["P"]
        heights.append(height)
    assert_allclose(idata.log_likelihood["X"].values.ravel(), heights, atol=1e-9)
    gaps, latents = np.isnan(case["X"]), idata.latent_posterior
    assert_allclose(latents["X_mean"][gaps], latents["state_probs"].values[gaps] @ point["mu"])


@pytest.mark.slow
def test_a_state_that_is_never_entered_keeps_a_valid_row():
    case = hard.hmm_small_units()
    P, init = np.array([[np.nan, np.nan, 0]] * 2 + [[np.nan] * 3]), [np.nan, np.nan, 0]
    held = {"P": P, "init": init, "mu": np.zeros(3), "sigma": [np.nan, np.nan, 1]}
    idata = fit(normal_hmm(case["X"][:300], 3), fixed=held)
    assert_allclose(estimate(idata)["P"].sum(1), 1)
    assert (idata.latent_posterior["state_probs"][:, 2] == 0).all()
    two = fit(normal_hmm(case["X"][:300], 2), fixed={"mu": np.zeros(2)})
    assert scalar(idata) == pytest.approx(scalar(two), abs=1e-4)


def test_a_state_that_would_hold_one_tied_value_is_refused():
    x = np.tile(np.repeat([1.0, 2.0], 10), 5)
    with pytest.raises(pymc_em.DegenerateFitError, match="'X'"):
        fit(normal_hmm(x, 2))
