"""Components come back in one order on every seed, however little the first column says."""

import numpy as np
import pymc as pm
import pytest

import pymc_em
from tests import plain


def estimates(model, name, objective="map"):
    em = pymc_em.EM(model, objective=objective)
    fits = [em.fit(random_seed=seed, progressbar=False) for seed in range(8)]
    found = np.array([idata.posterior[name].values[0, 0] for idata in fits])
    np.testing.assert_allclose(found, np.broadcast_to(found[0], found.shape), atol=2e-3)
    return found[0]


@pytest.mark.parametrize("last", ["yes", "no"], ids=["a copy", "the opposite"])
def test_an_item_that_repeats_another(last):
    other = {"yes": "no", "no": "yes"}[last]
    answers = [["no", "no", other]] * 30 + [["yes", "yes", last]] * 9 + [["yes", None, last]]
    p_no = estimates(pymc_em.latent_classes(answers, 2), "p_0")[:, 0]
    assert p_no[0] < 0.1 < 0.9 < p_no[1]


def test_a_repeated_column_among_six_components():
    x = np.random.default_rng(0).normal(8 * (np.arange(300) % 6))
    with pm.Model() as model:
        z = pm.Categorical("z", pm.Dirichlet("w", np.ones(6)), shape=300)
        pm.Normal("y", pm.Normal("mu", 0, 50, shape=(6, 2))[z], 1, observed=np.c_[x, x])
    np.testing.assert_allclose(estimates(model, "mu")[:, 1], 8 * np.arange(6), atol=0.5)


@pytest.mark.parametrize("family", ["VVI", "VVV"])
@pytest.mark.parametrize("objective", ["map", "mle"])
@pytest.mark.slow
def test_means_that_tie_leave_the_order_to_the_next_column(family, objective):
    half = np.random.default_rng(0).normal(np.repeat([[0, 12], [0, 0], [0, 6]], 50, axis=0))
    mirrored = np.r_[half, half * [-1, 1]]
    mu = estimates(pymc_em.gaussian_mixture(mirrored, 3, family), "mu", objective)
    np.testing.assert_allclose(mu, [[0, 0], [0, 6], [0, 12]], atol=0.4)


def test_probabilities_that_tie_leave_the_order_to_the_next_item():
    rest = np.random.default_rng(0).random((150, 5)) < np.repeat([[0.85], [0.2]], [50, 100], axis=0)
    balanced = np.c_[np.repeat([0, 1], 150), np.r_[rest, rest]]
    p_no = estimates(pymc_em.latent_classes(balanced, 2), "p_1", "mle")[:, 0]
    assert p_no[0] < 0.3 < 0.7 < p_no[1]


def diagnostic_tests():
    rng = np.random.default_rng(1)
    ill = rng.random((600, 1)) < 0.3
    with pm.Model() as model:
        z = pm.Bernoulli("z", pm.Beta("share", 1, 1), shape=600)[:, None]
        se, sp = pm.Beta("se", 1, 1, shape=3), pm.Beta("sp", 1, 1, shape=3)
        positive = rng.random((600, 3)) < np.where(ill, [0.9, 0.8, 0.7], [0.05, 0.1, 0.03])
        pm.Bernoulli("y", pm.math.switch(z, se, 1 - sp), observed=positive)
    return model


def offset():
    with pm.Model() as model:
        z = pm.Bernoulli("z", pm.Beta("share", 1, 1), shape=200)
        y = np.random.default_rng(0).normal(5 * (np.arange(200) < 60))
        pm.Normal("y", pm.Flat("a") + pm.Normal("delta", 0, 50) * z, 1, observed=y)
    return model


def offset_with_effects():
    rng = np.random.default_rng(0)
    y = rng.normal(rng.normal(6 * (np.arange(50) < 15))[:, None], size=(50, 4))
    with pm.Model() as model:
        z = pm.Bernoulli("z", pm.Beta("share", 1, 1), shape=50)
        level = pm.Flat("a") + pm.Normal("delta", 0, 50) * z
        own = pm.Normal("own", level, pm.HalfNormal("tau", 5), shape=50)
        pm.Normal("y", own[:, None], pm.HalfNormal("sigma", 5), observed=y)
    return model


@pytest.mark.parametrize(
    "build", [diagnostic_tests, offset, pytest.param(offset_with_effects, marks=pytest.mark.slow)]
)
def test_states_whose_trade_mixes_the_parameters_rise_with_their_data(build):
    model = build()
    assert estimates(model, "share") == pytest.approx(0.3, abs=0.03)
    idata = pymc_em.fit(model, random_seed=0, progressbar=False)
    other = pymc_em.reorder(idata, [1, 0], model)
    assert other.posterior["share"].item() == pytest.approx(
        1 - idata.posterior["share"].item(), 1e-3
    )


def test_sticks_that_are_broken_by_hand():
    y = np.random.default_rng(0).normal(np.repeat([-6, 0, 6], [60, 150, 90]))
    with pm.Model() as model:
        v = pm.Beta("v", 1, 1, shape=2)
        w = pm.math.stack([v[0], (1 - v[0]) * v[1], (1 - v[0]) * (1 - v[1])])
        pm.NormalMixture("y", w, pm.Normal("mu", 0, 9, shape=3), 1, observed=y)
    np.testing.assert_allclose(estimates(model, "mu"), [-6, 0, 6], atol=0.3)


def test_states_that_the_model_tells_apart_keep_their_places():
    y = np.random.default_rng(0).poisson(np.repeat([4, 0], [70, 30]))
    with pm.Model() as model:
        components = [pm.Poisson.dist(pm.HalfFlat("rate")), pm.DiracDelta.dist(0)]
        pm.Mixture("y", pm.Dirichlet("w", np.ones(2)), components, observed=y)
    idata = pymc_em.fit(model, random_seed=0, progressbar=False)
    assert "relabelled" not in idata.optimizer_result["start_origin"]
    with pytest.raises(ValueError, match="cannot take the order"):
        pymc_em.reorder(idata, [1, 0], model)


def test_a_count_of_alleles_has_a_positive_effect():
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        z = pm.Binomial("z", 2, pm.Beta("q", 1, 1), shape=150)
        y = rng.normal(4 * rng.binomial(2, 0.4, 150))
        pm.Normal("y", pm.Flat("a") + pm.Flat("d") * z, 1, observed=y)
    assert estimates(model, "d") == pytest.approx(4, abs=0.3)


@pytest.mark.parametrize("binary", [False, True])
def test_classes_of_groups_follow_those_of_their_rows(binary):
    rng, group = np.random.default_rng(0), np.repeat(np.arange(30), 8)
    y = rng.normal(5 * (rng.random(240) < np.where(group < 10, 0.85, 0.15)))
    with pm.Model() as model:
        c = pm.Categorical("c", pm.Dirichlet("w", np.ones(2)), shape=30)
        if binary:
            z = pm.Bernoulli("z", pm.Beta("shares", 1, 1, shape=(2, 1))[c[group], 0])
        else:
            z = pm.Categorical("z", pm.Dirichlet("shares", np.ones((2, 2)))[c[group]])
        pm.Normal("y", pm.Normal("mu", 0, 5, shape=2)[z], 1, observed=y)
    np.testing.assert_allclose(estimates(model, "shares")[:, 0], [0.15, 0.85], atol=0.1)


def test_two_labels_that_share_every_mean():
    rng, group = np.random.default_rng(0), np.repeat(np.arange(30), 10)
    y = rng.normal(np.array([[0, 6], [18, 12]])[1 * (group < 9), 1 * (rng.random(300) < 0.25)])
    with pm.Model() as model:
        a = pm.Categorical("a", pm.Dirichlet("wa", np.ones(2)), shape=30)
        b = pm.Categorical("b", pm.Dirichlet("wb", np.ones(2)), shape=300)
        pm.Normal("y", pm.Normal("mu", 0, 20, shape=(2, 2))[a[group], b], 1, observed=y)
    np.testing.assert_allclose(estimates(model, "mu"), [[12, 18], [6, 0]], atol=0.5)


def either_side(z, truth, x, rng):
    a, d = pm.Flat("a"), pm.Flat("d")
    pm.Normal("y", a + d * (2 * z - 1), 1, observed=rng.normal(np.where(truth, 2, -2)))


def opposite_slopes(z, truth, x, rng):
    y = rng.normal(np.where(truth, 2, -2) * x, 0.3)
    pm.Normal("y", pm.Flat("d") * (2 * z - 1) * x, 0.3, observed=y)


def beside_a_zero_inflation(z, truth, x, rng):
    y = rng.poisson(np.exp(1 + 2 * truth)) * (rng.random(200) < 0.7)
    rate = pm.math.exp(pm.Flat("a") + pm.Flat("d") * z)
    pm.ZeroInflatedPoisson("y", pm.Beta("psi", 1, 1), rate, observed=y)


@pytest.mark.parametrize("observe", [either_side, opposite_slopes, beside_a_zero_inflation])
def test_a_contrast_between_two_states_is_positive(observe):
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        z = pm.Bernoulli("z", pm.Beta("p", 1, 1), shape=200)
        observe(z, np.arange(200) < 60, rng.normal(size=200), rng)
    assert estimates(model, "d") == pytest.approx(2, abs=0.2)


def test_means_that_are_a_running_sum():
    y = np.random.default_rng(0).normal(np.repeat([0, 6, 12], [100, 40, 60]))
    with pm.Model() as model:
        mu = pm.math.cumsum(pm.Flat("gaps", shape=3))
        pm.NormalMixture("y", pm.Dirichlet("w", np.ones(3)), mu, 1, observed=y)
    np.testing.assert_allclose(estimates(model, "gaps"), [0, 6, 6], atol=0.4)


@pytest.mark.parametrize("family", ["EVI", "EEV"])
def test_components_with_their_own_zero_sum_shape_or_turn_can_be_reordered(family):
    x = np.random.default_rng(0).normal(np.repeat([[0, 0], [8, 0], [16, 9]], 40, 0), [1, 2])
    model = pymc_em.gaussian_mixture(x, 3, family)
    idata = pymc_em.fit(model, objective="mle", random_seed=0, progressbar=False)
    moved = pymc_em.reorder(idata, [2, 0, 1], model=model)
    for name in ("mu", "cov"):
        found, wanted = moved.posterior[name][0, 0], idata.posterior[name][0, 0, [2, 0, 1]]
        np.testing.assert_allclose(found, wanted, rtol=1e-12, atol=1e-12)


def three_clusters():
    rng = np.random.default_rng(1)
    return rng.normal(np.array([-3, 0, 4])[rng.integers(3, size=150)])


@pytest.mark.parametrize("seed", range(3))
def test_a_last_weight_that_is_what_the_others_leave_stays_with_its_mean(seed):
    """The priors' medians leave it nothing."""
    y = three_clusters()
    with pm.Model() as model:
        a, b = pm.Uniform("a"), pm.Uniform("b")
        pm.NormalMixture(
            "y", pm.math.stack([a, b, 1 - a - b]), pm.Flat("mu", shape=3), 1, observed=y
        )
    with pm.Model() as usual:
        pm.NormalMixture("y", pm.Dirichlet("w", np.ones(3)), pm.Flat("mu", shape=3), 1, observed=y)
    found, right = (
        plain.estimate(plain.fit(model, random_seed=seed)),
        plain.estimate(plain.fit(usual)),
    )
    assert [found["a"], found["b"]] == pytest.approx(right["w"][:2], abs=1e-4)
    assert found["mu"] == pytest.approx(right["mu"], abs=1e-3)


def test_known_weights_go_to_the_clusters_that_they_suit_on_every_seed():
    with pm.Model() as model:
        z = pm.Categorical("z", [0.25, 0.25, 0.5], shape=150)
        pm.Normal("y", pm.Flat("mu", shape=3)[z], 1, observed=three_clusters())
    best = max(
        plain.scalar(plain.fit(model, initvals={"mu": np.roll([-3, 0, 4], n)})) for n in range(3)
    )
    assert [plain.scalar(plain.fit(model, random_seed=seed)) for seed in range(4)] == pytest.approx(
        [best] * 4
    )


@pytest.mark.parametrize("offset", [1e3, 1e6])
def test_states_that_differ_are_not_traded_far_from_the_origin(offset):
    rng, w = np.random.default_rng(3), np.array([0.4, 0.3, 0.2, 0.1])
    means = offset + np.array([12.0, 8, 4, 0])
    y = rng.normal(rng.choice(means, 500, p=w))
    with pm.Model() as model:
        pm.NormalMixture("y", w, pm.Flat("mu", shape=4), pm.HalfFlat("sigma"), observed=y)
    idata = pymc_em.fit(model, objective="mle", random_seed=0, progressbar=False)
    np.testing.assert_allclose(idata.posterior["mu"].values.ravel(), means, rtol=0, atol=0.5)
