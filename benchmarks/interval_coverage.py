"""How often the 95% intervals of `summary` hold the truth, over simulated data sets.

Each set has 500 rows from 0.4 N(0, 1) + 0.6 N(4, 1.5^2). The components overlap, so the errors are
well above those that known labels would give. No fit is shown the truth.
"""

import time

import numpy as np
import pandas as pd
import pymc as pm
from measuring import options, print_setting, table

import pymc_em

N_ROWS = 500
TRUTH = pd.Series({"w[0]": 0.4, "mu[0]": 0.0, "mu[1]": 4.0, "sigma[0]": 1.0, "sigma[1]": 1.5})


def simulate(rng):
    z = (rng.random(N_ROWS) > TRUTH["w[0]"]).astype(int)
    return rng.normal(TRUTH.filter(like="mu").values[z], TRUTH.filter(like="sigma").values[z])


def main():
    n_sets, rng = 10 if options(__doc__).quick else 500, np.random.default_rng(0)
    with pm.Model() as model:
        w = pm.Dirichlet("w", np.ones(2))
        mu = pm.Normal("mu", 0, 10, shape=2)
        sigma = pm.HalfNormal("sigma", 5, shape=2)
        pm.NormalMixture("y", w, mu, sigma, observed=pm.Data("x", np.zeros(N_ROWS)))
    em, began, summaries = pymc_em.EM(model, objective="mle"), time.process_time(), []
    for _ in range(n_sets):
        pm.set_data({"x": simulate(rng)}, model)
        idata = em.fit(n_starts=1, random_seed=rng, progressbar=False)
        summaries.append(pymc_em.summary(idata, em))

    print_setting()
    row, found = table("Parameter", "Coverage", "Mean se", "Sd of estimates"), pd.concat(summaries)
    covered = []
    for name, truth in TRUTH.items():
        own = found.loc[name]
        covered.append(((own.ci95_lb < truth) & (truth < own.ci95_ub)).mean())
        row(f"`{name}`", f"{covered[-1]:.1%}", f"{own.se.mean():.4f}", f"{own.estimate.std():.4f}")
    chance, seconds = np.sqrt(0.95 * 0.05 / n_sets), time.process_time() - began
    print(f"\n{np.mean(covered):.1%} in all. Chance moves each row by {chance:.1%} (one sd).")
    print(f"{n_sets} data sets in {seconds:.0f} s of CPU.")


if __name__ == "__main__":
    main()
