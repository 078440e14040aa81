"""pymc_em beside the specialists on their own models. About seven minutes in full.

Needs R with mclust and flexmix for their rows.
"""

import compileall
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import chains
import numpy as np
import peers
import workloads
from measuring import duration, has_r, in_turns, options, per_iteration, print_setting, table, timed
from threadpoolctl import threadpool_limits
from workloads import Workload

import pymc_em
from pymc_em.compute.threads import using_threads

PEER_ITERATIONS = 5
OUR_ITERATIONS = 41
"""Ours are so short that more are needed to stand out from the set-up."""


@dataclass(frozen=True)
class Result:
    """One line of the table."""

    work: str
    peer: str
    ours: tuple[float, float]
    """Seconds, and the log-likelihood."""
    theirs: tuple[float, float]

    def cells(self) -> tuple:
        (seconds, logp), (peer_seconds, peer_logp) = self.ours, self.theirs
        ratio, lead = peer_seconds / seconds, logp - peer_logp
        times = duration(seconds), duration(peer_seconds), f"{ratio:.3g}"
        agreement = f"{lead:+.0e}" if abs(lead) < 0.01 else f"{lead:+.1f}".replace("+nan", "")
        return self.work, self.peer, *times, agreement


def plain_fit(work: Workload, threads: int = 1) -> Callable[[int], np.ndarray]:
    """A call that makes so many plain iterations of `fit`, and gives the log-likelihoods."""
    em = pymc_em.EM(work.model, objective="mle", executor=threads)
    settings = {"tol": 0, "accelerate": False, "progressbar": False, "var_names": []}

    def fit(count: int) -> np.ndarray:
        idata = em.fit(initvals=work.start, max_iter=count, **settings)
        return idata.history["log_likelihood"].values

    return fit


def iteration(work: Workload, n: int = PEER_ITERATIONS) -> tuple[float, float]:
    """Seconds for a plain iteration of `fit`, and the log-likelihood after `n` updates."""
    seconds, heights = per_iteration(plain_fit(work), OUR_ITERATIONS, 4)
    return seconds, heights[n]


def score(work: Workload) -> Callable[[], float]:
    """A call for the log-likelihood with its gradient in the unconstrained parameters."""
    em = pymc_em.EM(work.model, objective="mle", executor=1)
    with em._estimator.working():
        objective = em._estimator.analysis.objective
    u = objective.space.unconstrain(em._estimator.analysis.read_point(work.start)[None])

    def evaluate() -> float:
        q, (logp,), _ = objective.evaluate(objective.space.constrain(u))
        q(u)
        return logp

    return evaluate


def beside_pymc(work: Workload) -> list[tuple[float, float]]:
    return in_turns([score(work), peers.pymc_score(work)], 20, 10)


def default_fit(work: Workload) -> tuple[float, float]:
    settings = {"objective": "mle", "executor": 1, "random_seed": 0, "progressbar": False}
    seconds, idata = timed(lambda: pymc_em.fit(work.model, **settings))
    return seconds, idata.optimizer_result["log_likelihood"].item()


def first_fit(method: str, case: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as cache:
        settings = {
            "PYTENSOR_FLAGS": f"base_compiledir={cache}",
            "NUMBA_CACHE_DIR": cache,
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
        }
        command = [sys.executable, Path(__file__).with_name("first_fit.py"), method, case]
        output = subprocess.check_output(command, env=os.environ | settings, text=True)
    seconds, log_likelihood = map(float, output.split()[-2:])
    return seconds, log_likelihood


def w1(rows: float) -> Iterator[Result]:
    work = workloads.w1(int(1e6 * rows))
    ours = iteration(work)
    yield Result("W1 iteration", "scikit-learn", ours, peers.scikit_learn(work, PEER_ITERATIONS))
    if has_r():
        yield Result("W1 iteration", "mclust", ours, peers.mclust(work, PEER_ITERATIONS))


def w2(rows: float) -> Iterator[Result]:
    work = workloads.w2(int(2e5 * rows))
    theirs = peers.scikit_learn(work, PEER_ITERATIONS)
    yield Result("W2 iteration", "scikit-learn", iteration(work), theirs)


def w3(rows: float) -> Iterator[Result]:
    work = workloads.w3(int(2e5 * rows))
    yield Result("W3 iteration", "StepMix", iteration(work), peers.stepmix(work, PEER_ITERATIONS))


def w4(rows: float) -> Iterator[Result]:
    seconds, peer_seconds, logp, peer_logp = chains.w4(quick=rows < 1)
    yield Result("W4 iteration", "hmmlearn", (seconds, logp), (peer_seconds, peer_logp))


def w5(rows: float) -> Iterator[Result]:
    work = workloads.w5(int(2e5 * rows))
    yield Result("W5 likelihood and score", "PyMC", *beside_pymc(work))


def gamma(rows: float) -> Iterator[Result]:
    work = workloads.gamma_regressions(int(2e5 * rows))
    name = "Gamma regressions, likelihood and score"
    yield Result(name, "PyMC", *beside_pymc(work))


def regressions(rows: float) -> Iterator[Result]:
    if has_r():
        work = workloads.regressions(int(1e6 * rows))
        theirs = peers.flexmix(work, PEER_ITERATIONS)
        yield Result("Linear regressions, iteration", "flexmix", iteration(work), theirs)


def whole(rows: float) -> Iterator[Result]:
    work = workloads.w1(int(1e6 * rows))
    theirs = peers.scikit_learn_default(work)
    yield Result("W1 whole default fit", "scikit-learn", default_fit(work), theirs)


def first(rows: float) -> Iterator[Result]:
    compileall.compile_dir(Path(pymc_em.__file__).parent, quiet=1)  # As an installer does.
    ours, theirs = partial(first_fit, "pymc_em"), partial(first_fit, "find_MAP")
    yield Result("W6 first fit", "find_MAP", ours("w6"), theirs("w6"))
    if rows == 1:
        iris = theirs("iris_full")
        yield Result("Iris first fit", "find_MAP", ours("iris_full"), iris)
        chain = ours("earthquakes_hmm")
        yield Result("Earthquakes first fit", "find_MAP on iris", chain, (iris[0], float("nan")))


def threads(rows: float) -> Iterator[Result]:
    for name, n in (("w1", 1e6), ("w2", 2e5), ("w3", 2e5)):
        work = getattr(workloads, name)(int(n * rows))
        call = score(work)
        scores = in_turns([using_threads(n)(call) for n in (2, 1)], 6, 30, time.perf_counter)
        yield Result(f"{name.upper()} E-step and score, two threads", "one thread", *scores)
        fits = plain_fit(work, 2), plain_fit(work, 1)
        calls = [partial(fit, count) for fit in fits for count in (1, OUR_ITERATIONS)]
        times = in_turns(calls, 8, clock=time.perf_counter)
        two, one = (
            ((long - short) / (OUR_ITERATIONS - 1), heights[-1])
            for (short, _), (long, heights) in (times[:2], times[2:])
        )
        yield Result(f"{name.upper()} iteration, two threads", "one thread", two, one)


def limits(rows: float) -> Iterator[Result]:
    """W2 beside its multiplications alone, and W3 beside a loop that was written for it."""
    work = workloads.w2(int(2e5 * rows))
    flops, square = 4 * 8 * 153 * len(work.y), np.ones((1000, 1000))
    seconds = timed(lambda: square @ square, 10)[0] * flops / 2e9
    yield Result("W2 iteration", "its flops at BLAS's rate", iteration(work), (seconds, np.nan))
    work = workloads.w3(int(2e5 * rows))
    theirs = peers.hand_written_classes(work, PEER_ITERATIONS)
    seconds, logps = per_iteration(plain_fit(work), 401, 4)  # Fewer are lost in the set-up.
    yield Result("W3 iteration", "a hand-written loop", (seconds, logps[PEER_ITERATIONS]), theirs)


def tiny(rows: float) -> Iterator[Result]:
    work = workloads.w6()
    theirs = peers.scikit_learn(work, OUR_ITERATIONS)
    yield Result("W6 iteration", "scikit-learn", iteration(work, n=OUR_ITERATIONS), theirs)
    theirs = peers.scikit_learn_default(work)
    yield Result("W6 whole default fit", "scikit-learn", default_fit(work), theirs)


ROWS = {
    f.__name__: f
    for f in (w1, w2, w3, w4, w5, gamma, regressions, whole, first, threads, limits, tiny)
}


def main() -> None:
    chosen = options(__doc__, ROWS)
    packages = "llvmlite", "scikit-learn", "stepmix", "hmmlearn", "pytensor", "numba"
    print_setting(*packages, r_packages=["mclust", "flexmix"])
    if not has_r():
        print("Rscript is not on the PATH, so the rows for mclust and flexmix are left out.\n")
    row = table("Work", "Peer", "pymc_em", "Peer's time", "Ratio", "Log-likelihood lead")
    with threadpool_limits(1):
        for name in chosen.rows:
            for result in ROWS[name](0.1 if chosen.quick else 1):
                row(*result.cells())


if __name__ == "__main__":
    main()
