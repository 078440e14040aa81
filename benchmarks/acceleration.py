"""The passes that one start takes on the death notices, a case on which plain EM crawls."""

from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
from measuring import options, table

import pymc_em

WITHIN = 1e-3


def main():
    n_starts = 3 if options(__doc__).quick else 20
    notices = pd.read_csv(Path(__file__).parents[1] / "data" / "death_notices.csv")
    with pm.Model():
        components = pm.Poisson.dist(pm.Gamma("lam", 2, 0.5, shape=2))
        pm.Mixture("y", pm.Dirichlet("w", np.ones(2)), components, observed=notices["deaths"])
        em = pymc_em.EM(objective="mle", freq_weights=notices["freq"])
    best = em.fit(random_seed=0, progressbar=False).optimizer_result["log_likelihood"].item()

    def stop(point, objective, iteration):
        if objective > best - WITHIN:
            raise KeyboardInterrupt

    rng = np.random.default_rng(0)
    starts = [{"w": rng.dirichlet([2, 2]), "lam": rng.uniform(0.5, 4, 2)} for _ in range(n_starts)]
    row = table("Iteration", f"Median passes to {WITHIN} nats", "Most")
    for name, accelerate in {"accelerated": True, "plain": False}.items():
        passes = []
        for start in starts:
            how = {"accelerate": accelerate, "tol": 0, "callback": stop, "progressbar": False}
            passes.append(em.fit(initvals=start, **how).history["n_passes"].values[-1])
        row(name, f"{np.median(passes):g}", max(passes))


if __name__ == "__main__":
    main()
