"""Hidden Markov models beside hmmlearn: the time of an iteration, and what default fits find."""

import logging
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
from hmmlearn.hmm import CategoricalHMM, GaussianHMM, PoissonHMM
from measuring import duration, options, peak_megabytes, per_iteration, print_setting, table, timed
from threadpoolctl import threadpool_limits

import pymc_em

DATA = Path(__file__).parents[1] / "data"
ITERATIONS = 11


def readings(n_steps, k=4):
    """The state changes at one step in ten, and neighbouring states overlap."""
    rng = np.random.default_rng(4)
    state = np.cumsum((rng.random(n_steps) < 0.1) * rng.integers(1, k, n_steps)) % k
    spread = np.resize([1, 0.8, 1.2, 0.9], k)
    return (2 * np.arange(k) - k + 1)[state] + spread[state] * rng.normal(size=n_steps)


def start(k):
    P = 0.4 / k + 0.6 * np.eye(k)
    mu = 2.0 * np.arange(k) - k + 1
    return {"P": P, "mu": mu - np.sign(mu) / 2, "sigma": np.full(k, 1.5)}


def normal_hmm(y, k, lengths, free_init=False):
    with pm.Model() as model:
        init = pm.Dirichlet("init", np.ones(k)) if free_init else np.full(k, 1 / k)
        P = pm.Dirichlet("P", np.ones((k, k)))
        state = pymc_em.MarkovChain("state", P, init, lengths=lengths)
        mu, sigma = pm.Normal("mu", 0, 10, shape=k), pm.HalfNormal("sigma", 5, shape=k)
        pm.Normal("y", mu[state], sigma[state], observed=y)
    return model


def ours(y, k, lengths, threads=1):
    """A function that makes n plain iterations, and gives the log-likelihood before the last."""
    em = pymc_em.EM(normal_hmm(y, k, lengths), objective="mle", executor=threads)

    def iterate(n):
        point = start(k)
        for _ in range(n):
            e = em.e_step(point)
            point = em.m_step(e)
        return e.log_likelihood

    return iterate


def theirs(y, k, lengths):
    def iterate(n):
        hmm = GaussianHMM(
            k,
            covars_prior=0,
            n_iter=n,
            tol=-np.inf,
            params="tmc",
            init_params="",
            implementation="scaling",
        )
        point = start(k)
        hmm.startprob_, hmm.transmat_ = np.full(k, 1 / k), point["P"]
        hmm.means_, hmm.covars_ = point["mu"][:, None], point["sigma"][:, None] ** 2
        return hmm.fit(y[:, None], lengths).monitor_.history[-1]

    return iterate


def side_by_side(k, lengths):
    """Our seconds for an iteration and hmmlearn's, and then the two log-likelihoods."""
    y = readings(sum(lengths), k)
    iterate = ours(y, k, lengths)
    seconds = per_iteration(iterate, ITERATIONS)[0]
    peer_seconds, peer_height = per_iteration(theirs(y, k, lengths), 4, repeats=1)
    return seconds, peer_seconds, iterate(4), peer_height


def w4(quick):
    """Four normal states over a million steps."""
    return side_by_side(4, [10**5 if quick else 10**6])


def iterations(quick):
    n = 10**5 if quick else 10**6
    row = table("Steps", "States", "pymc_em", "hmmlearn", "Ratio", "Log-likelihoods differ by")
    for k, lengths in ((4, [n]), (4, [100] * (n // 100)), (2, [n]), (12, [n // 5])):
        seconds, peer_seconds, height, peer_height = side_by_side(k, lengths)
        times = duration(seconds), duration(peer_seconds), f"{peer_seconds / seconds:.1f}"
        row(f"{len(lengths):,} x {lengths[0]:,}", k, *times, f"{abs(height - peer_height):.0e}")


def growth(quick):
    row = table("Steps", "Iteration", "Peak memory of an iteration")
    for n in np.array([10**5, 10**6, 10**7]) // (10 if quick else 1):
        iterate = ours(readings(n), 4, [n])
        seconds = per_iteration(iterate, 4, repeats=1)[0]
        row(f"{n:,}", duration(seconds), f"{peak_megabytes(lambda f=iterate: f(1)):.0f} MB")


def threads(quick):
    lengths = [100] * (10**3 if quick else 10**4)
    row = table("Threads", f"Iteration on {len(lengths):,} x 100 steps, by the wall clock")
    for count in (1, 2):
        iterate = ours(readings(sum(lengths)), 4, lengths, count)
        row(count, duration(per_iteration(iterate, ITERATIONS, clock=time.perf_counter)[0]))


def real_cases():
    """Each has its name, our model, hmmlearn's with its defaults, the data and their lengths."""
    counts = pd.read_csv(DATA / "earthquakes.csv")["count"].to_numpy()
    classes = pd.read_csv(DATA / "geyser.csv")["duration_class"].to_numpy()
    speed = pd.read_csv(DATA / "speed.csv")

    def chain(k, n):
        P, init = pm.Dirichlet("P", np.ones((k, k))), pm.Dirichlet("init", np.ones(k))
        return pymc_em.MarkovChain("state", P, init, shape=n)

    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 2, 0.1, shape=3)[chain(3, len(counts))], observed=counts)
    yield "Earthquakes, 3 Poisson states", model, PoissonHMM(3), counts, None
    with pm.Model() as model:
        emit = pm.Dirichlet("emit", np.ones((2, 3)))
        pm.Categorical("y", emit[chain(2, len(classes))], observed=classes)
    yield "Geyser, 2 categorical states", model, CategoricalHMM(2), classes, None
    times, lengths = speed["rt"].to_numpy(), speed.groupby("series").size().to_numpy()
    model = normal_hmm(times, 2, lengths, free_init=True)
    yield "Response times, 2 normal states", model, GaussianHMM(2), times, lengths


def default_fits(quick):
    seeds = range(2 if quick else 10)
    row = table("Data", "Best", "pymc_em reaches it", "Time", "hmmlearn reaches it", "Time")
    for name, model, peer, y, lengths in real_cases():

        def fit(seed, model=model):
            idata = pymc_em.fit(model, objective="mle", random_seed=seed, progressbar=False)
            return idata.optimizer_result["log_likelihood"].item()

        def peer_fit(seed, peer=peer, y=y[:, None], lengths=lengths):
            fresh = type(peer)(peer.n_components, random_state=seed)
            return fresh.fit(y, lengths).score(y, lengths)

        runs = [np.array([timed(partial(f, s), 1) for s in seeds]).T for f in (fit, peer_fit)]
        best, cells = max(heights.max() for _, heights in runs), []
        for seconds, heights in runs:
            cells += [f"{(heights > best - 0.01).sum()} of {len(seeds)}", duration(seconds.mean())]
        row(name, f"{best:.2f}", *cells)


def long_fit(quick):
    n = 10**5 if quick else 10**6
    y, row = readings(n), table(f"Default fit of {n:,} steps", "Log-likelihood", "Time")
    fit = partial(pymc_em.fit, objective="mle", executor=1, random_seed=0, progressbar=False)
    seconds, idata = timed(lambda: fit(normal_hmm(y, 4, [n], free_init=True)), 1)
    row("pymc_em", f"{idata.optimizer_result['log_likelihood'].item():.2f}", duration(seconds))
    peer = GaussianHMM(4, random_state=0, implementation="scaling")
    seconds, _ = timed(lambda: peer.fit(y[:, None]), 1)
    row("hmmlearn", f"{peer.score(y[:, None]):.2f}", duration(seconds))


if __name__ == "__main__":
    parts = {f.__name__: f for f in (iterations, growth, threads, default_fits, long_fit)}
    chosen = options(__doc__, parts)
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    print_setting("hmmlearn")
    for part in chosen.rows:
        with threadpool_limits(1):
            parts[part](chosen.quick)
        print()
