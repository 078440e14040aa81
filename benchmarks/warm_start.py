"""Effective draws per gradient: `pymc_em.sample` against `pm.sample`'s default, nutpie.

Both run 4 chains of 1,000 draws on one core with their own defaults. The effective draws are the
least bulk ESS of any parameter after relabelling. The gradients include tuning, and for
`pymc_em.sample` the fit's passes over the data too. R-hat is the largest before relabelling.
"""

import sys
import warnings
from functools import partial
from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm
from measuring import duration, options, print_setting, table, timed

import pymc_em

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests import reference


def galaxies_with_four():
    velocity = reference.table("galaxies_unequal")["velocity"]
    with pm.Model() as model:
        w = pm.Dirichlet("w", np.ones(4))
        mu = pm.Normal("mu", 20, 10, shape=4)
        sigma = pm.HalfNormal("sigma", 5, shape=4)
        pm.NormalMixture("y", w, mu, sigma, observed=velocity)
    return model


MODELS = {
    name: partial(reference.model, name)
    for name in ("iris_full", "faithful_gamma", "biochemists_zip", "galaxies_unequal")
} | {"galaxies_four": galaxies_with_four}


def judged(idata, mcmc, em, passes):
    """Effective draws per 1,000 gradients, R-hat, divergences, and chains in a worse mode."""
    names = [rv.name for rv in em.model.free_RVs]
    gradients = sum(int(mcmc[g]["n_steps"].sum()) for g in ("sample_stats", "warmup_sample_stats"))
    ess = az.ess(pymc_em.relabel(mcmc, idata, em), var_names=names)
    r_hat = az.rhat(mcmc, var_names=names)
    worse = pymc_em.compare_to_mcmc(idata, mcmc, em).attrs["worse_chains"]
    return (
        1000 * min(float(ess[name].min()) for name in names) / (gradients + passes),
        f"{max(float(r_hat[name].max()) for name in names):.3f}",
        f"{float(mcmc['sample_stats']['diverging'].mean()):.2%}",
        len(worse),
    )


def main():
    chosen = options(__doc__, MODELS)
    settings = {"chains": 4, "cores": 1, "random_seed": 1, "quiet": True, "progressbar": False}
    settings |= {"discard_tuned_samples": False} | (
        {"draws": 100, "tune": 100} if chosen.quick else {}
    )
    warnings.simplefilter("ignore", pymc_em.ModeWarning)
    print_setting("nutpie")
    row = table(
        "Model", "Sampler", "ESS per 1,000 gradients", "R-hat", "Divergent",
        "Chains in a worse mode", "CPU time", "Gain",
    )  # fmt: skip
    for name in chosen.rows:
        em = pymc_em.EM(MODELS[name]())
        idata = em.fit(random_seed=1, progressbar=False)
        runs = {
            "pm.sample": (partial(pm.sample, model=em.model, nuts_sampler="nutpie"), 0),
            "pymc_em.sample": (
                partial(pymc_em.sample, idata, model=em),
                int(idata["optimizer_result"]["n_passes"]),
            ),
        }
        rates = []
        for sampler, (run, passes) in runs.items():
            seconds, mcmc = timed(partial(run, **settings), repeats=1)
            rate, *checks = judged(idata, mcmc, em, passes)
            gain = f"{float(f'{rate / rates[0]:.2g}'):,g}x" if rates else ""
            row(name, f"`{sampler}`", f"{rate:.3g}", *checks, duration(seconds), gain)
            rates.append(rate)


if __name__ == "__main__":
    main()
