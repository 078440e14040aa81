"""Whole fits of models with many parameters, beside the specialist for each.

    python benchmarks/wide.py [--quick] [ROW ...]

One thread, CPU time, maximum likelihood and the default search. scikit-learn and hmmlearn get ten
starts and their own default tolerance. mirt gets a fine grid and tolerance, and needs `Rscript` on
the PATH. Each row runs in a process of its own, whose peak memory includes the imports.
"""

import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import multiprocessing
import resource
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from measuring import duration, has_r, options, print_setting, run_r, table, timed

import pymc_em

type Peer = Callable[[], tuple[float, float]]
"""Gives its seconds and its log-likelihood."""
type Case = tuple[pm.Model, str, Peer | None]


def gaussian_peer(y: np.ndarray, k: int, kind: str = "full") -> tuple[float, float]:
    from sklearn.mixture import GaussianMixture

    peer = GaussianMixture(k, covariance_type=kind, n_init=10, random_state=0)
    seconds, _ = timed(lambda: peer.fit(y), 1)
    return seconds, peer.score(y) * len(y)


def items(quick: bool) -> Case:
    """200 items with a slope and a difficulty each, answered by 500 persons."""
    rng, n, m = np.random.default_rng(0), 500, 10 if quick else 200
    logit = rng.lognormal(0, 0.3, m) * rng.normal(size=(n, 1)) - rng.normal(size=m)
    y = rng.logistic(size=(n, m)) < logit
    with pm.Model() as model:
        a, b = pm.LogNormal("a", 0, 0.5, shape=m), pm.Normal("b", 0, 3, shape=m)
        pm.Bernoulli("y", logit_p=a * pm.Normal("ability", shape=n)[:, None] - b, observed=y)
    code = """
        suppressMessages(library(mirt)); colnames(y) <- paste0("i", seq_len(ncol(y)))
        took <- system.time(fit <- mirt(y, 1, verbose = FALSE, quadpts = 121, TOL = 1e-5,
                                        technical = list(NCYCLES = 5000)))
        result <- c(took[[1]] + took[[2]], extract.mirt(fit, "logLik"))"""
    return model, "mirt", (lambda: tuple(run_r(code, y=y))) if has_r() else None


def covariances(quick: bool) -> Case:
    """Two Normals with full covariances, on 5,000 rows of 100 columns."""
    rng, n, d = np.random.default_rng(0), 5000, 5 if quick else 100
    means, roots = 0.3 * rng.normal(size=(2, d)), np.eye(d) + 0.03 * rng.normal(size=(2, d, d))
    y = np.concatenate([means[j] + rng.normal(size=(n // 2, d)) @ roots[j].T for j in range(2)])
    with pm.Model() as model:
        w, mu = pm.Dirichlet("w", np.ones(2)), pm.Normal("mu", 0, 5, shape=(2, d))
        sd = pm.HalfNormal.dist(3, shape=d)
        chols = [pm.LKJCholeskyCov(f"chol_{j}", n=d, eta=2, sd_dist=sd)[0] for j in range(2)]
        pm.Mixture("y", w, [pm.MvNormal.dist(mu[j], chol=chols[j]) for j in range(2)], observed=y)
    return model, "scikit-learn", lambda: gaussian_peer(y, 2)


def diagonals(quick: bool) -> Case:
    """Four Normals with diagonal covariances, on 5,000 rows of 300 columns."""
    rng, n, shape = np.random.default_rng(0), 5000, (4, 20 if quick else 300)
    y = rng.normal(0.4 * rng.normal(size=shape)[rng.integers(4, size=n)])
    with pm.Model() as model:
        z = pm.Categorical("z", pm.Dirichlet("w", np.ones(4)), shape=n)
        mu, sigma = pm.Normal("mu", 0, 5, shape=shape), pm.HalfNormal("sigma", 3, shape=shape)
        pm.Normal("y", mu[z], sigma[z], observed=y)
    return model, "scikit-learn", lambda: gaussian_peer(y, 4, "diag")


def components(quick: bool) -> Case:
    """100 Normals on 10,000 rows."""
    rng, k = np.random.default_rng(0), 4 if quick else 100
    y = rng.normal(6.0 * rng.integers(k, size=100 * k))
    with pm.Model() as model:
        w, mu = pm.Dirichlet("w", np.ones(k)), pm.Normal("mu", y.mean(), y.std(), shape=k)
        pm.NormalMixture("y", w, mu, pm.HalfNormal("sigma", 5, shape=k), observed=y)
    return model, "scikit-learn", lambda: gaussian_peer(y[:, None], k)


def states(quick: bool) -> Case:
    """A chain of 30 states over 10,000 steps."""
    rng, k = np.random.default_rng(0), 3 if quick else 30
    jumps = np.where(rng.random(n := 1000 * k // 3) < 0.1, rng.integers(k, size=n), 0)
    y = rng.normal(4.0 * (np.cumsum(jumps) % k))
    with pm.Model() as model:
        P, first = pm.Dirichlet("P", np.ones((k, k))), pm.Dirichlet("first", np.ones(k))
        z = pymc_em.MarkovChain("z", P, first, shape=n)
        mu, sigma = pm.Normal("mu", y.mean(), y.std(), shape=k), pm.HalfNormal("sigma", 5, shape=k)
        pm.Normal("y", mu[z], sigma[z], observed=y)

    def peer() -> tuple[float, float]:
        from hmmlearn.hmm import GaussianHMM

        def one(seed: int) -> float:
            settings = {"covars_prior": 0, "implementation": "scaling", "random_state": seed}
            return GaussianHMM(k, n_iter=500, **settings).fit(y[:, None]).score(y[:, None])

        return timed(lambda: max(map(one, range(10))), 1)

    return model, "hmmlearn", peer


def factors(quick: bool) -> Case:
    """Three factors of 30 columns, written as one `MvNormal` of 1,000 rows."""
    rng, n, d, k = np.random.default_rng(0), 1000, 8 if quick else 30, 3
    y = rng.normal(size=(n, k)) @ rng.normal(size=(k, d)) + rng.normal(size=(n, d))
    with pm.Model() as model:
        W, psi = pm.Normal("W", 0, 2, shape=(d, k)), pm.HalfNormal("psi", 2, shape=d)
        pm.MvNormal("y", pm.Normal("mu", 0, 5, shape=d), W @ W.T + pt.diag(psi**2), observed=y)

    def peer() -> tuple[float, float]:
        from sklearn.decomposition import FactorAnalysis

        def one(seed: int) -> float:
            noise = np.random.default_rng(seed).uniform(0.1, 1, d) * y.var(0)
            peer = FactorAnalysis(k, svd_method="lapack", noise_variance_init=noise)
            return peer.fit(y).score(y) * n

        return timed(lambda: max(map(one, range(10))), 1)

    return model, "scikit-learn", peer


def effects(quick: bool) -> Case:
    """A regression on 30,000 rows with 3,000 fixed effects, and its standard errors."""
    rng, k = np.random.default_rng(0), 30 if quick else 3000
    group, x = np.arange(10 * k) % k, rng.normal(size=10 * k)
    y = rng.normal(rng.normal(size=k)[group] + 0.5 * x)
    with pm.Model() as model:
        mean = pm.Flat("effect", shape=k)[group] + pm.Normal("slope", 0, 5) * x
        pm.Normal("y", mean, pm.HalfNormal("sigma", 5), observed=y)
    return model, "", None


BUILDERS = items, covariances, diagonals, components, states, factors, effects
CASES = {case.__name__: case for case in BUILDERS}


def fit(name: str, model: pm.Model) -> float:
    em = pymc_em.EM(model, objective="mle", executor=1)
    idata = em.fit(random_seed=0, progressbar=False)
    if name == "effects":
        pymc_em.summary(idata, model=em)
    return float(idata["optimizer_result"]["log_likelihood"])


def measure(name: str, quick: bool) -> list[str]:
    warnings.simplefilter("ignore")
    fit(name, CASES[name](True)[0])  # What is imported on first use is not part of a fit.
    model, peer_name, peer = CASES[name](quick)
    ours, log_likelihood = timed(lambda: fit(name, model), 1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e3
    )
    cells = [duration(ours), f"{peak:.0f} MB", f"{log_likelihood:.3f}"]
    if peer is None:
        return [*cells, "", "", ""]
    theirs, reached = peer()
    return [
        *cells,
        f"{peer_name} {duration(theirs)}",
        f"{theirs / ours:.2g}",
        f"{log_likelihood - reached:+.3f}",
    ]


if __name__ == "__main__":
    chosen = options(__doc__, CASES)
    print_setting("scikit-learn", "hmmlearn", r_packages=["mirt"] * ("items" in chosen.rows))
    row = table("", "Time", "Peak", "Log-likelihood", "Peer", "Its time over ours", "Nats above it")
    for name in chosen.rows:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            row(name, *pool.submit(measure, name, chosen.quick).result())
