"""How often the default fit of a random mixture is at least as good as a climb from the truth."""

import time
import warnings
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pymc as pm
from joblib import Parallel, delayed
from measuring import duration, options, print_setting, table
from sklearn.mixture import GaussianMixture

import pymc_em

N_MIXTURES = 280
MARGIN = 0.01
"""In nats: a fit this close to the climb from the truth is as good."""


@dataclass
class Mixture:
    """A model of simulated data, and the parameters that they came from."""

    model: pm.Model
    truth: dict
    gaussian: tuple[np.ndarray, str] | None = None
    """For scikit-learn: the data and the covariance type."""


def centres(rng, k, dimension):
    """Points whose nearest neighbours are typically 1.5 to 5 standard deviations away."""
    points = rng.uniform(size=(k, dimension))
    apart = np.linalg.norm(points[:, None] - points, axis=-1) + 9 * np.eye(k)
    return points * rng.uniform(1.5, 5) / np.quantile(apart.min(1), 0.3)


def normal(rng, w, z):
    k = len(w)
    mu, sigma = centres(rng, k, 1)[:, 0], rng.uniform(0.5, 1.5, k)
    y = rng.normal(mu[z], sigma[z])
    with pm.Model() as model:
        parameters = pm.Flat("mu", shape=k), pm.HalfFlat("sigma", shape=k)
        pm.NormalMixture("y", pm.Dirichlet("w", np.ones(k)), *parameters, observed=y)
    return Mixture(model, {"mu": mu, "sigma": sigma}, (y[:, None], "full"))


def diagonal(rng, w, z):
    shape = len(w), int(rng.integers(2, 11))
    mu, sigma = centres(rng, *shape), rng.uniform(0.5, 1.5, shape)
    y = rng.normal(mu[z], sigma[z])
    with pm.Model() as model:
        label = pm.Categorical("z", pm.Dirichlet("w", np.ones(len(w))), shape=len(z))
        means, spreads = pm.Flat("mu", shape=shape), pm.HalfFlat("sigma", shape=shape)
        pm.Normal("y", means[label], spreads[label], observed=y)
    return Mixture(model, {"mu": mu, "sigma": sigma}, (y, "diag"))


def full(rng, w, z):
    k, n = len(w), int(rng.integers(2, 5))
    mu, roots = centres(rng, k, n), rng.normal(size=(k, n, 2 * n)) / np.sqrt(2 * n)
    factors = np.linalg.cholesky(roots @ roots.mT)
    y = mu[z] + (factors[z] @ rng.normal(size=(len(z), n, 1)))[..., 0]
    with pm.Model() as model:
        means, spread = pm.Flat("mu", shape=(k, n)), pm.HalfNormal.dist(shape=n)
        chols = [pm.LKJCholeskyCov(f"chol_{j}", n=n, eta=1, sd_dist=spread)[0] for j in range(k)]
        components = [pm.MvNormal.dist(means[j], chol=chols[j]) for j in range(k)]
        pm.Mixture("y", pm.Dirichlet("w", np.ones(k)), components, observed=y)
    packed = {f"chol_{j}": factors[j][np.tril_indices(n)] for j in range(k)}
    return Mixture(model, {"mu": mu} | packed, (y, "full"))


def poisson(rng, w, z):
    k = len(w)
    rate = (1 + centres(rng, k, 1)[:, 0] / 2) ** 2
    with pm.Model() as model:
        components = pm.Poisson.dist(pm.HalfFlat("rate", shape=k))
        pm.Mixture("y", pm.Dirichlet("w", np.ones(k)), components, observed=rng.poisson(rate[z]))
    return Mixture(model, {"rate": rate})


def student(rng, w, z):
    k = len(w)
    mu = centres(rng, k, 1)[:, 0]
    with pm.Model() as model:
        components = pm.StudentT.dist(4, mu=pm.Flat("mu", shape=k), sigma=pm.HalfFlat("sigma"))
        y = mu[z] + rng.standard_t(4, len(z))
        pm.Mixture("y", pm.Dirichlet("w", np.ones(k)), components, observed=y)
    return Mixture(model, {"mu": mu, "sigma": 1.0})


def latent_classes(rng, w, z):
    shape = len(w), int(rng.integers(8, 21))
    p = 0.05 + 0.9 * rng.beta(0.5, 0.5, shape)
    with pm.Model() as model:
        label = pm.Categorical("z", pm.Dirichlet("w", np.ones(len(w))), shape=len(z))
        pm.Bernoulli("y", pm.Beta("p", 1, 1, shape=shape)[label], observed=rng.binomial(1, p[z]))
    return Mixture(model, {"p": p})


def regressions(rng, w, z):
    k, n = len(w), int(rng.integers(2, 5))
    x = np.c_[np.ones(len(z)), rng.normal(size=(len(z), n - 1))]
    beta, sigma = centres(rng, k, n), rng.uniform(0.5, 1.5, k)
    beta -= beta.mean(0)
    with pm.Model() as model:
        parameters = x @ pm.Flat("beta", shape=(k, n)).T, pm.HalfFlat("sigma", shape=k)
        y = rng.normal(np.vecdot(x, beta[z]), sigma[z])
        pm.NormalMixture("y", pm.Dirichlet("w", np.ones(k)), *parameters, observed=y)
    return Mixture(model, {"beta": beta, "sigma": sigma})


FAMILIES = [normal, diagonal, full, poisson, student, latent_classes, regressions]


def simulate(seed):
    rng, family = np.random.default_rng(seed), FAMILIES[seed % len(FAMILIES)]
    k = int(np.exp(rng.uniform(np.log(2), np.log(13))))
    w = rng.uniform(1, 20) ** rng.uniform(size=k)
    w /= w.sum()
    mixture = family(rng, w, rng.choice(k, int(k * rng.integers(80, 200)), p=w))
    mixture.truth["w"] = w
    return family.__name__.replace("_", " "), k, mixture


def height(em, **how):
    try:
        result = em.fit(progressbar=False, **how).optimizer_result
    except pymc_em.DegenerateFitError:
        return -np.inf
    return result["log_likelihood"].item() if result["success"] else -np.inf


def trial(seed):
    """The family, K, the default fit's time, and how far each fit falls short.

    None if the climb from the truth ends at no proper optimum, and so sets no bar.
    """
    with warnings.catch_warnings(action="ignore"):
        family, k, mixture = simulate(seed)
        bar = height(pymc_em.EM(mixture.model, objective="mle", executor=1), initvals=mixture.truth)
        if bar == -np.inf:
            return None
        began = time.process_time()
        em = pymc_em.EM(mixture.model, objective="mle", executor=1)
        heights = [height(em, random_seed=seed)]
        seconds = time.process_time() - began
        for n_init in (1, 10) if mixture.gaussian else ():
            y, kind = mixture.gaussian
            peer = GaussianMixture(k, covariance_type=kind, n_init=n_init, random_state=seed)
            heights.append(peer.fit(y).score(y) * len(y))
        return family, k, seconds, bar - np.array(heights)


def share(shortfalls, margin):
    reached = ~(np.array(shortfalls) > margin)
    return f"{reached.sum()} ({reached.mean():.1%})"


def main():
    count = 14 if options(__doc__).quick else N_MIXTURES
    print_setting("scikit-learn")
    found = Parallel(-1)(delayed(trial)(seed) for seed in range(count))
    trials, groups = {seed: one for seed, one in enumerate(found) if one}, defaultdict(list)
    for one in trials.values():
        groups[one[0]].append(one)
    peers = [f"scikit-learn, {starts}" for starts in ("1 start", "10 starts")]
    row = table("Family", "Mixtures", "pymc_em", "Median time", *peers)
    for name, group in [*groups.items(), ("all", [*trials.values()])]:
        _, _, seconds, shortfalls = zip(*group)
        cells = [share([s[0] for s in shortfalls], MARGIN), duration(np.median(seconds))]
        for column in (1, 2):  # Its default tolerance stops early, so it is allowed a whole nat.
            theirs = [s[column] for s in shortfalls if len(s) > 1]
            cells.append(share(theirs, 1) if theirs else "")
        row(name, len(group), *cells)
    print(f"\n{count - len(trials)} more had a degenerate climb from the truth, and are left out.")
    for seed, (family, k, _, shortfalls) in trials.items():
        if shortfalls[0] > MARGIN:
            print(f"Missed: seed {seed}, {family}, K={k}, by {shortfalls[0]:.2f} nats")


if __name__ == "__main__":
    main()
