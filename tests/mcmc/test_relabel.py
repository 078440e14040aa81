import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import pymc_em
from tests import plain
from tests.mcmc import small_models as small


def around(idata, model, draws=40, chains=2):
    """Draws in the fit's label order, as arrays (chain, draw, ...)."""
    starts = pymc_em.make_initvals(idata, chains * draws, model=model, random_seed=0)
    stacks = {name: np.stack([start[name] for start in starts]) for name in starts[0]}
    return {name: v.reshape(chains, draws, *v.shape[1:]) for name, v in stacks.items()}


@pytest.fixture(scope="module")
def three():
    with small.normal_mixture(True, small.THREE, 3) as model:
        pm.Deterministic("variance", model["sigma"] ** 2)
        pm.Deterministic("in_first", pt.eq(model["z"], 0).sum())
    em = pymc_em.EM(model)
    idata = em.fit(n_starts=6, random_seed=0, progressbar=False)
    return em, idata, around(idata, em)


def with_deterministics(values):
    extra = {"variance": values["sigma"] ** 2, "in_first": (values["z"] == 0).sum(-1)}
    return small.as_draws(**values | extra)


def shuffled(values, seed):
    order = np.random.default_rng(seed).random(values["mu"].shape).argsort(-1)
    moved = {name: np.take_along_axis(values[name], order, -1) for name in ("w", "mu", "sigma")}
    return moved | {"z": np.take_along_axis(order.argsort(-1), values["z"], -1)}


@given(seed=st.integers(0, 1000))
@pytest.mark.slow
def test_parameters_labels_and_deterministics_move_together(three, seed):
    em, idata, values = three
    mixed = with_deterministics(shuffled(values, seed))
    before = mixed.copy(deep=True)
    xr.testing.assert_allclose(
        pymc_em.relabel(mixed, idata, em).posterior.to_dataset(),
        with_deterministics(values).posterior.to_dataset(),
    )
    xr.testing.assert_identical(mixed, before)


def swapped_halves(values, swap):
    return {name: np.stack([value[0], swap(values)[name][1]]) for name, value in values.items()}


def check_restored(model, swap, tmp_path):
    idata = small.reloaded(small.fit(model), tmp_path)
    values = around(idata, model, draws=8)
    result = pymc_em.relabel(small.as_draws(**swapped_halves(values, swap)), idata, model)
    for name, value in values.items():
        assert_allclose(result.posterior[name], value, rtol=1e-9)


@pytest.mark.slow
def test_a_transition_matrix_moves_on_both_axes(tmp_path):
    def swap(v):
        return {"P": v["P"][..., ::-1, ::-1], "lam": v["lam"][..., ::-1], "z": 1 - v["z"]}

    check_restored(small.chain(True), swap, tmp_path)


@pytest.mark.slow
def test_listed_components_with_their_own_names(tmp_path):
    with pm.Model() as model:
        p = pm.Beta("p", 2, 2)
        parts = [pm.Normal.dist(pm.Normal(f"mu_{n}", 0, 3), pm.HalfNormal(f"sd_{n}")) for n in "ab"]
        pm.Mixture("y", pt.stack([1 - p, p]), parts, observed=small.Y)

    def swap(v):
        names = {f"{n}_{a}": f"{n}_{b}" for n in ("mu", "sd") for a, b in ("ab", "ba")}
        return {name: v[other] for name, other in names.items()} | {"p": 1 - v["p"]}

    check_restored(model, swap, tmp_path)


@pytest.mark.slow
def test_unequal_priors_are_left_alone():
    model = small.normal_mixture(False, means=np.array([-1.0, 1.0]))
    idata = small.fit(model, objective="mle")
    values = {name: value[..., ::-1] for name, value in around(idata, model, draws=4).items()}
    result = pymc_em.relabel(small.as_draws(**values), idata, model)
    assert_array_equal(result.posterior["mu"], values["mu"])


def test_the_table_describes_the_relabelled_draws(three):
    em, idata, values = three
    table = pymc_em.compare_to_mcmc(idata, small.as_draws(**shuffled(values, 0)), em)
    assert list(table) == ["estimate", "se", "mcmc_mean", "mcmc_sd", "z", "r_hat"]
    assert len(table) == 9
    row, draws = table.loc["mu[2]"], values["mu"][..., 2]
    estimate = plain.estimate(idata)["mu"][2]
    assert_allclose(row[["estimate", "mcmc_mean"]], [estimate, draws.mean()])
    assert_allclose(row["z"], (estimate - draws.mean()) / draws.std(ddof=1))
    assert_allclose(row["se"], pymc_em.standard_errors(idata, em)["mu"][2])
    assert table["r_hat"].max() < 1.1
    assert table.attrs["worse_chains"] == {}


@pytest.mark.parametrize("draws", [10, pytest.param(60, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_chains_in_a_worse_mode_are_named_although_they_agree(draws):
    model = small.normal_mixture(False, np.r_[small.THREE, small.THREE[:14]])
    idata = small.fit(model, n_starts=12)
    local = [
        small.fit(model, n_starts=None, initvals={"w": [0.5, 0.5], "mu": mu, "sigma": sigma})
        for mu, sigma in (([-2, 3], [0.7, 2]), ([-0.5, 6], [2, 0.6]))
    ]
    worse = min(local, key=lambda result: plain.scalar(result, "objective"))
    gap = plain.scalar(idata, "objective") - plain.scalar(worse, "objective")
    good, bad = around(idata, model, draws, 1), around(worse, model, draws, 2)
    mcmc = small.as_draws(**{name: np.concatenate([good[name], bad[name]]) for name in good})
    with pytest.warns(pymc_em.ModeWarning, match="2 of 3 chains.*chain 1 by"):
        found = pymc_em.compare_to_mcmc(idata, mcmc, model).attrs["worse_chains"]
    assert list(found) == [1, 2]
    assert_allclose(list(found.values()), gap, atol=1.5)


def test_draws_of_another_model_are_refused(three):
    em, idata, values = three
    with pytest.raises(ValueError, match="no 'sigma' of shape"):
        pymc_em.relabel(small.as_draws(w=values["w"], mu=values["mu"]), idata, em)
    with pytest.raises(ValueError, match="order of the arguments"):
        pymc_em.relabel(idata, idata, em)


@pytest.mark.slow
def test_an_angle_keeps_its_label_and_its_spread_on_both_sides_of_pi():
    rng = np.random.default_rng(0)
    turns = rng.vonmises(0, 8, 60)
    y = np.r_[np.pi - np.abs(turns), np.abs(turns) - np.pi, rng.vonmises(0.5, 20, 80)]
    with pm.Model() as model:
        components = pm.VonMises.dist(pm.VonMises("mu", 0, 1e-3, shape=2), 8)
        pm.Mixture("y", pm.Dirichlet("w", np.ones(2)), components, observed=y)
    idata = small.fit(model)
    values = around(idata, model)
    assert np.ptp(values["mu"], (0, 1)).max() > 6
    mixed = small.as_draws(**swapped_halves(values, lambda v: {n: v[n][..., ::-1] for n in v}))
    assert_allclose(pymc_em.relabel(mixed, idata, model).posterior["mu"], values["mu"])
    table = pymc_em.compare_to_mcmc(idata, mixed, model)
    assert_allclose(table["mcmc_sd"], table["se"], rtol=0.25)
    assert table["z"].abs().max() < 0.5
    ends = pymc_em.summary(idata, model, var_names="mu")
    assert_allclose(ends.iloc[:, 3] - ends.iloc[:, 2], 3.92 * ends["se"], rtol=1e-3)
