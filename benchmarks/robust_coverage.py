"""How often 95% profile and sandwich intervals hold the truth, over simulated data sets.

Each has 200 groups of 4 values. Profile intervals are for a right model. Sandwich intervals are for
a wrong one, and for a parameter that it still estimates without bias.

Reading a model takes longer than all the rest, so each is read once and refitted as the bootstrap
does it. On the first replicate, the intervals must equal those of `fit`, `profile` and `summary`.
"""

import argparse
import time

import numpy as np
import pymc as pm
from measuring import print_setting, table

import pymc_em
from pymc_em.em import estimator_of
from pymc_em.inference.copies import Layer
from pymc_em.inference.curvature import observed_information
from pymc_em.inference.refit import refit_each
from pymc_em.inference.replicas import Replica
from pymc_em.inference.uncertainty.profile import Region
from pymc_em.inference.uncertainty.sandwich import sandwich
from pymc_em.inference.uncertainty.scalars import Parameters
from pymc_em.settings import SearchOptions

SHAPE = N_GROUPS, LENGTH = 200, 4
TIME = np.arange(LENGTH) - 1.5
SLOPE = 0.5
CHUNK = 50


def effects():
    return pm.Normal("b", 0, pm.HalfFlat("tau"), shape=(N_GROUPS, 1)), {"tau": 1.0}


def mixture():
    z = pm.Bernoulli("z", 0.5, shape=(N_GROUPS, 1))
    return pm.Flat("gap") * (z - 0.5), {"gap": 1.0}


def chain():
    stay = pm.Beta("stay", 1, 1)
    P = stay * np.eye(2) + (1 - stay) * np.eye(2)[::-1]
    return 3 * (pymc_em.MarkovChain("z", P, [0.5, 0.5], shape=SHAPE) - 0.5), {"stay": 0.7}


def by_group(rng):
    return rng.normal(size=(N_GROUPS, 1))


def states(rng, change):
    return (rng.random(SHAPE) < [0.5, change, change, change]).cumsum(-1) % 2 - 0.5


MODELS = {
    "Random intercepts": (effects, 0.7, lambda rng: 0.7 * by_group(rng)),
    "Mixture": (mixture, 1.5, lambda rng: 1.5 * states(rng, 0)),
    "Hidden chain": (chain, 0.8, lambda rng: 3 * states(rng, 0.2)),
}


def model_of(build, y):
    """The model's `EM`, a start, and the name of the latents' parameter."""
    with pm.Model():
        mean, start = build()
        pm.Normal("y", mean + pm.Flat("slope") * TIME, pm.HalfFlat("sigma"), observed=y)
        return pymc_em.EM(objective="mle", executor=1), {"slope": 0, "sigma": 1} | start, *start


def by_public_calls(build, right, wrong):
    """The profile interval, and the slope's from the sandwich and the observed information."""
    em, start, name = model_of(build, right)
    ends = [pymc_em.profile(em.fit(initvals=start, progressbar=False), name, model=em)]
    em = model_of(build, wrong)[0]
    idata = em.fit(initvals=start, progressbar=False)
    ends += [pymc_em.summary(idata, em, var_names="slope", cov=c) for c in ("sandwich", "observed")]
    return np.array([own.to_numpy()[0, -2:] for own in ends])


def by_refits(build, pairs):
    """The same for each pair of data sets, as (replicate, interval, end)."""
    em, start, name = model_of(build, pairs[0][0])
    estimator, found = estimator_of(em), []
    analysis = estimator.analysis
    own, slope = (analysis.layout.slices[n] for n in (name, "slope"))

    def fits(datasets):
        problems = [replica([Layer({"y": y}, np.empty(0))]) for y in datasets]
        rngs = [np.random.default_rng(0) for _ in datasets]
        search = SearchOptions(n_starts=1), rngs, analysis.read_point(start)
        for problem, run in zip(problems, refit_each(analysis.context, problems, *search)):
            objective, x = analysis.whole.on_problem(problem), run.points[-1]
            yield objective, x, observed_information(objective, x)

    with estimator.working():
        replica = Replica.of(analysis)
        for first in range(0, len(pairs), CHUNK):
            for right, wrong in zip(*map(fits, zip(*pairs[first : first + CHUNK]))):
                objective, _, curvature = right
                ends = [*Region.of(objective, curvature).intervals(lambda x: x[:, own], 0.95)]
                objective, x, curvature = wrong
                for errors in (sandwich(objective, curvature), curvature):
                    ends.append(Parameters(errors).interval_around(x, 0.95)[:, slope.start])
                found.append(ends)
    return np.array(found)


def coverage(build, truth, means, replicates):
    """The profile's under the right model; the sandwich's and the usual one's under a wrong one."""
    rng, pairs = np.random.default_rng(0), []
    for _ in range(replicates):
        y = rng.normal(means(rng) + SLOPE * TIME, size=SHAPE)
        pairs.append((y, y + 0.6 * by_group(rng) * TIME))  # No model gives each group a slope.
    ends = by_refits(build, pairs)
    np.testing.assert_allclose(ends[0], by_public_calls(build, *pairs[0]), atol=1e-4)
    return (np.sign(ends - [[truth], [SLOPE], [SLOPE]]) == [-1, 1]).all(-1).mean(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicates", type=int, default=2000)
    parser.add_argument("--quick", action="store_true", help="5 replicates, to see that it runs")
    chosen, began = parser.parse_args(), time.process_time()
    replicates = 5 if chosen.quick else chosen.replicates
    print_setting()
    row = table("Model", "Profile", "Sandwich, wrong model", "Observed, wrong model")
    for title, case in MODELS.items():
        row(title, *(f"{share:.1%}" for share in coverage(*case, replicates)))
    chance, seconds = np.sqrt(0.95 * 0.05 / replicates), time.process_time() - began
    print(f"\nChance moves each by {chance:.1%} (one sd). It took {seconds:.0f} s of CPU.")


if __name__ == "__main__":
    main()
