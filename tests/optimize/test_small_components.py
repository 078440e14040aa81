"""Components at the edge of what the data support: chance peaks, tight clusters and spares."""

import numpy as np
import pymc as pm
import pytest
from scipy import optimize, stats

import pymc_em
from pymc_em import DegenerateFitError
from pymc_em.optimize.degeneracy.diagnosis import diagnose
from pymc_em.optimize.solvers.run import run_at
from tests.plain import estimate, fit, multivariate_mixture, normal_mixture, scalar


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


def test_a_few_rows_in_the_tail_of_many_are_no_cluster():
    y = np.r_[evenly(stats.norm(), 2000), 3.19, 3.2, 3.22]
    with pytest.raises(DegenerateFitError):
        fit(
            normal_mixture(y, 2), initvals={"w": [0.999, 0.001], "mu": [0, 3.2], "sigma": [1, 0.01]}
        )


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


def polished(log_density, start):
    """The log-likelihood at SciPy's optimum from `start`."""
    options = {"xatol": 1e-9, "fatol": 1e-9, "maxfev": 5000}
    found = optimize.minimize(
        lambda p: -log_density(*p).sum(), start, method="Nelder-Mead", options=options
    )
    return -found.fun


@pytest.mark.parametrize(
    ("n_broad", "n_tight", "width", "decimals"),
    [(400, 20, 0.01, 12), (900, 20, 0.003, 12), (6000, 40, 0.002, 12), (500, 60, 0.02, 2)],
)
def test_a_tight_cluster_inside_a_broad_one_is_found(n_broad, n_tight, width, decimals):
    rng = np.random.default_rng(1)
    y = np.r_[rng.normal(0, 1, n_broad), rng.normal(0.3, width, n_tight)].round(decimals)

    def log_density(w, mu, sigma, place, narrow):
        return np.log((1 - w) * stats.norm.pdf(y, mu, sigma) + w * stats.norm.pdf(y, place, narrow))

    best = polished(log_density, [n_tight / len(y), 0.01, 1, 0.3, width])
    assert scalar(fit(normal_mixture(y, 2))) == pytest.approx(best, abs=1e-3)


def p_values(y):
    with pm.Model() as model:
        signal = pm.Beta.dist(pm.HalfNormal("a", 5), pm.HalfNormal("b", 10))
        pm.Mixture("y", pm.Dirichlet("w", np.ones(2)), [signal, pm.Uniform.dist()], observed=y)
    return model


def test_an_immense_density_near_zero_is_no_collapse():
    y = np.r_[1e-120, evenly(stats.beta(0.3, 4), 150), evenly(stats.uniform(), 350)]
    best = polished(lambda w, a, b: np.log(w * stats.beta.pdf(y, a, b) + 1 - w), [0.3, 0.2, 3])
    assert scalar(fit(p_values(y))) == pytest.approx(best, abs=1e-3)


def test_a_chance_peak_is_seen_beside_a_density_of_exactly_one():
    y = np.r_[0.4, 0.4001, evenly(stats.uniform(), 100)]
    with pytest.raises(DegenerateFitError):
        fit(p_values(y), initvals={"w": [0.02, 0.98], "a": 4.0005e7, "b": 5.9995e7})


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_a_spare_component_without_a_scale_takes_a_lone_outlier(seed):
    y = np.r_[[evenly(stats.t(4, 40 * j), 150) for j in range(3)]].ravel()
    y = np.r_[y, 58.0]
    with pm.Model() as model:
        components = pm.StudentT.dist(4, mu=pm.Flat("mu", shape=4), sigma=1)
        pm.Mixture("y", pm.Dirichlet("w", np.ones(4)), components, observed=y)
    point = estimate(fit(model, random_seed=seed))
    assert point["mu"] == pytest.approx([0, 40, 58, 80], abs=0.05)


def lines(x, y, k):
    with pm.Model() as model:
        means = pm.Flat("a", shape=k) + pm.Flat("b", shape=k) * x[:, None]
        spreads = pm.HalfFlat("sigma", shape=k)
        pm.NormalMixture("y", pm.Dirichlet("w", np.ones(k)), means, spreads, observed=y)
    return model


def test_a_line_through_ordinary_rows_of_several_components_is_no_cluster():
    """Each of its rows is far from all components but its own."""
    rng, levels = np.random.default_rng(0), np.array([-20.0, 0, 20])
    x, y = rng.uniform(-1.2, 1.2, 300), rng.normal(np.tile(levels, 100))
    x[:6], y[:6] = y[:6] / 20, rng.normal(y[:6], 0.03)
    start = {"a": [*levels, 0], "b": [0, 0, 0, 20], "sigma": [1, 1, 1, 0.03]}
    with pytest.raises(DegenerateFitError, match="collapses onto rows"):
        fit(lines(x, y, 4), initvals=start | {"w": [0.33, 0.33, 0.32, 0.02]})


def test_a_diagnosis_names_every_state_on_a_chance_peak():
    places = [-0.9, 0.5]
    peaks = [evenly(stats.norm(place, 0.004), 5) for place in places]
    y = np.concatenate([*(evenly(stats.norm(mean), 300) for mean in (0, 30, 60, 90)), *peaks])
    estimator = pymc_em.EM(normal_mixture(y, 4), objective="mle")._estimator
    start = {"w": [0.25, 0.004, 0.004, 0.742], "mu": [0, *places, 60], "sigma": [1, 4e-3, 4e-3, 25]}
    with estimator.working():
        context, x = estimator.analysis.context, estimator.analysis.read_point(start)
        run = run_at(context.objective, context.objective.space.unconstrain(x))
        found = diagnose(context.objective, context.component_sets, run)
    assert (found.fault, found.states, found.n_wasted) == ("collapsed", (1, 2), 2)


@pytest.mark.parametrize("offset", [8, 1e5])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_a_tight_line_is_found_beside_a_dummy_and_a_remote_line(offset, seed):
    rng, z = np.random.default_rng(1), np.repeat([0, 1, 2], [150, 150, 20])
    design = np.c_[np.ones(320), rng.normal(size=320), rng.integers(2, size=320)]
    truth = {"w": [0.47, 0.47, 0.06], "sigma": np.array([1, 1, 0.005])}
    truth["b"] = np.array([[0, offset, 0.3], [1, 1, 0.6], [0, 0, 0]])
    y = rng.normal(np.vecdot(design, truth["b"].T[z]), truth["sigma"][z])
    with pm.Model() as model:
        parameters = design @ pm.Flat("b", shape=(3, 3)), pm.HalfFlat("sigma", shape=3)
        pm.NormalMixture("y", pm.Dirichlet("w", np.ones(3)), *parameters, observed=y)
    assert scalar(fit(model, random_seed=seed)) > scalar(fit(model, initvals=truth)) - 0.01


@pytest.mark.parametrize("seed", range(3))
def test_one_tight_group_among_many_is_a_class(seed):
    classes, group = np.repeat([0, 1, 2], [20, 20, 1]), np.repeat(range(41), 10)
    mu, sigma = np.array([[0, 100, 0.5], [1, 1, 0.01]])[:, classes[group]]
    y = np.random.default_rng(1).normal(mu, sigma)
    with pm.Model() as model:
        z = pm.Categorical("z", pm.Dirichlet("w", np.ones(3)), shape=41)[group]
        pm.Normal("y", pm.Flat("mu", shape=3)[z], pm.HalfFlat("sigma", shape=3)[z], observed=y)
    point = estimate(fit(model, random_seed=seed))
    assert point["sigma"][1] == pytest.approx(y[-10:].std(), rel=1e-3)


@pytest.mark.slow
def test_a_clump_of_a_coreset_that_collapses_on_all_rows_gives_way_to_the_next_optimum():
    rng = np.random.default_rng(0)
    means, roots = 0.3 * rng.normal(size=(2, 5)), np.eye(5) + 0.03 * rng.normal(size=(2, 5, 5))
    y = np.concatenate([means[j] + rng.normal(size=(2500, 5)) @ roots[j].T for j in range(2)])
    idata = fit(multivariate_mixture(y, 2))
    one_normal = stats.multivariate_normal(y.mean(0), np.cov(y.T, ddof=0)).logpdf(y).sum()
    assert scalar(idata, "success") and scalar(idata) > one_normal


def test_counted_rows_are_judged_as_the_same_rows_written_out():
    y = np.random.default_rng(1).normal(5.0 * (np.arange(400) % 2)).round(1)
    values, counts = np.unique(y, return_counts=True)
    start = {"w": [0.5, 0.495, 0.005], "mu": [0, 5, 8], "sigma": [1, 1, 0.1]}
    whole = fit(normal_mixture(y, 3), initvals=start)
    counted = fit(normal_mixture(values, 3), initvals=start, freq_weights=counts)
    assert scalar(counted) == pytest.approx(scalar(whole), abs=1e-5)


def planes(x, y, k):
    with pm.Model() as model:
        parameters = x @ pm.Flat("beta", shape=(k, x.shape[1])).T, pm.HalfFlat("sigma", shape=k)
        pm.NormalMixture("y", pm.Dirichlet("w", np.ones(k)), *parameters, observed=y)
    return model


@pytest.mark.parametrize("seed", range(3))
def test_a_surplus_regression_does_not_settle_on_a_thin_plane(seed):
    rng = np.random.default_rng(seed)
    x = np.c_[np.ones(300), rng.normal(size=(300, 3))]
    point = estimate(fit(planes(x, rng.normal(x.sum(1)), 2)))
    assert point["sigma"].min() > 0.25 * point["sigma"].max()


def test_a_real_thin_plane_is_kept():
    rng, is_thin = np.random.default_rng(0), np.arange(300) < 40
    x = np.c_[np.ones(300), rng.normal(size=(300, 3))]
    y = np.where(is_thin, rng.normal(x @ [1, -1, 0, 2], 0.2), rng.normal(x.sum(1)))
    point = estimate(fit(planes(x, y, 2)))
    assert point["beta"][point["sigma"].argmin()] == pytest.approx([1, -1, 0, 2], abs=0.15)


def test_a_plane_through_a_few_remote_rows_is_no_cluster():
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(300), rng.normal(size=(300, 2))]
    y = np.r_[rng.normal(6, 0.02, 5), rng.normal(size=295)]
    start = {"w": [0.98, 0.02], "beta": [[0, 0, 0], [6, 0, 0]], "sigma": [1, 0.02]}
    with pytest.raises(DegenerateFitError):
        fit(planes(x, y, 2), initvals=start)


@pytest.mark.parametrize(("distance", "is_kept"), [(4.2, False), (9, True)])
def test_a_few_flat_rows_are_a_cluster_only_far_beyond_the_tails(distance, is_kept):
    rng = np.random.default_rng(0)
    few = rng.normal(size=(6, 4)) * [0.001, 0.3, 1, 1] + [0, distance, 0, 0]
    broad = rng.normal(size=(400, 4))
    start = {"w": [0.985, 0.015], "mu": [broad.mean(0), few.mean(0)]}
    for number, rows in enumerate([broad, few]):
        start[f"chol_{number}"] = np.linalg.cholesky(np.cov(rows.T))[np.tril_indices(4)]
    idata = fit(multivariate_mixture(np.r_[broad, few], 2), initvals=start, n_starts=8)
    assert idata.optimizer_result["start_fate"][0] == ("best" if is_kept else "collapsed")
    assert scalar(idata, "success")
