"""The seeded data, models and starting points that `speed.py` and `scaling.py` measure."""

from dataclasses import dataclass

import numpy as np
import pymc as pm


@dataclass(frozen=True)
class Workload:
    """A model with its data, and a point from which we and the peers both start."""

    model: pm.Model
    y: np.ndarray
    start: dict[str, np.ndarray]
    x: np.ndarray | None = None


def _even(k: int) -> np.ndarray:
    return np.full(k, 1 / k)


def _quantiles(y: np.ndarray, k: int) -> np.ndarray:
    return np.quantile(y, (np.arange(k) + 0.5) / k)


def _normal_mixture(y: np.ndarray, k: int, sigma: float) -> Workload:
    with pm.Model() as model:
        w = pm.Dirichlet("w", np.ones(k))
        mu = pm.Normal("mu", y.mean(), 3 * y.std(), shape=k)
        pm.NormalMixture("y", w, mu, pm.HalfNormal("sigma", y.std(), shape=k), observed=y)
    return Workload(model, y, {"w": _even(k), "mu": _quantiles(y, k), "sigma": np.full(k, sigma)})


def w1(n: int = 1_000_000, k: int = 5) -> Workload:
    """Five overlapping Normals."""
    rng = np.random.default_rng(1)
    mu, sigma = np.array([-6.0, -3, 0, 3, 6]), np.array([1, 0.8, 1.2, 0.9, 1.1])
    z = rng.choice(5, n, p=[0.15, 0.2, 0.3, 0.2, 0.15])
    return _normal_mixture(mu[z] + sigma[z] * rng.normal(size=n), k, 1.5)


def w2(n: int = 200_000, k: int = 8, d: int = 16) -> Workload:
    """Normals in 16 dimensions with full covariances."""
    rng = np.random.default_rng(2)
    means, roots = 0.6 * rng.normal(size=(k, d)), np.eye(d) + 0.1 * rng.normal(size=(k, d, d))
    z, y = rng.integers(k, size=n), rng.normal(size=(n, d))
    for j in range(k):
        y[z == j] = means[j] + y[z == j] @ roots[j].T
    with pm.Model() as model:
        w, mu = pm.Dirichlet("w", np.ones(k)), pm.Normal("mu", 0, 5, shape=(k, d))
        sd = pm.HalfNormal.dist(3, shape=d)
        chols = [pm.LKJCholeskyCov(f"chol_{j}", n=d, eta=2, sd_dist=sd)[0] for j in range(k)]
        pm.Mixture("y", w, [pm.MvNormal.dist(mu[j], chol=chols[j]) for j in range(k)], observed=y)
    packed = np.sqrt(1.5) * np.eye(d)[np.tril_indices(d)]
    start = {"w": _even(k), "mu": means + 0.4 * rng.normal(size=(k, d))}
    return Workload(model, y, start | {f"chol_{j}": packed for j in range(k)})


def w3(n: int = 200_000, k: int = 5, d: int = 20) -> Workload:
    """Latent classes of 20 yes-or-no answers."""
    rng = np.random.default_rng(3)
    truth = rng.uniform(0.15, 0.85, (k, d))
    y = rng.random((n, d)) < truth[rng.integers(k, size=n)]
    with pm.Model() as model:
        z = pm.Categorical("z", pm.Dirichlet("w", np.ones(k)), shape=n)
        pm.Bernoulli("y", pm.Beta("p", 1, 1, shape=(k, d))[z], observed=y)
    return Workload(model, y, {"w": _even(k), "p": rng.uniform(0.3, 0.7, (k, d))})


def w5(n: int = 200_000, k: int = 3) -> Workload:
    """Three Student-t components with free degrees of freedom."""
    rng = np.random.default_rng(5)
    z = rng.choice(3, n, p=[0.3, 0.45, 0.25])
    noise = rng.standard_t(np.array([4.0, 6, 3])[z])
    y = np.array([-4.0, 0, 4])[z] + np.array([1, 0.8, 1.2])[z] * noise
    with pm.Model() as model:
        w, nu = pm.Dirichlet("w", np.ones(k)), pm.Gamma("nu", 2, 0.1, shape=k)
        mu, sigma = pm.Normal("mu", 0, 10, shape=k), pm.HalfNormal("sigma", 5, shape=k)
        pm.Mixture("y", w, pm.StudentT.dist(nu=nu, mu=mu, sigma=sigma), observed=y)
    start = {"w": _even(k), "nu": np.full(k, 10.0), "mu": _quantiles(y, k)}
    return Workload(model, y, start | {"sigma": np.full(k, 1.5)})


def w6() -> Workload:
    """Two Normals on 272 rows, like Old Faithful's waiting times."""
    rng = np.random.default_rng(6)
    y = np.where(rng.random(272) < 0.36, 54.6, 80.1) + 5.9 * rng.normal(size=272)
    return _normal_mixture(y, 2, 10.0)


def gamma_regressions(n: int = 200_000, k: int = 3, d: int = 5) -> Workload:
    """Gamma regressions with a log link, on an intercept and four covariates."""
    rng = np.random.default_rng(7)
    x, truth = np.c_[np.ones(n), rng.normal(size=(n, d - 1))], 0.5 * rng.normal(size=(k, d))
    y = rng.gamma(8, np.exp(np.vecdot(x, truth[rng.integers(k, size=n)])) / 8)
    with pm.Model() as model:
        w, shape = pm.Dirichlet("w", np.ones(k)), pm.LogNormal("shape", 1, 2, shape=k)
        mean = pm.math.exp(x @ pm.Normal("beta", 0, 2, shape=(k, d)).T)
        pm.Mixture("y", w, pm.Gamma.dist(shape, shape / mean), observed=y)
    start = {"w": _even(k), "shape": np.full(k, 3.0), "beta": truth + 0.2 * rng.normal(size=(k, d))}
    return Workload(model, y, start, x)


def regressions(n: int = 1_000_000, k: int = 3, d: int = 10) -> Workload:
    """Linear regressions on an intercept and ten covariates."""
    rng = np.random.default_rng(8)
    x, truth = np.c_[np.ones(n), rng.normal(size=(n, d))], rng.normal(size=(k, d + 1))
    y = np.vecdot(x, truth[rng.integers(k, size=n)]) + rng.normal(size=n)
    with pm.Model() as model:
        w, sigma = pm.Dirichlet("w", np.ones(k)), pm.HalfNormal("sigma", 5, shape=k)
        mu = x @ pm.Normal("beta", 0, 5, shape=(k, d + 1)).T
        pm.NormalMixture("y", w, mu, sigma, observed=y)
    beta = truth + 0.5 * rng.normal(size=truth.shape)
    return Workload(model, y, {"w": _even(k), "sigma": np.full(k, 2.0), "beta": beta}, x)
