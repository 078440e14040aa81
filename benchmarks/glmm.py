"""Whole fits of a logistic mixed model beside lme4's glmer, and at ten times the size.

Each group has 10 rows, 3 covariates and a random intercept. Every estimate is scored on one
likelihood, computed here on a fine grid, so "short by" compares the tools' accuracy. lme4 runs with
its default Laplace approximation, and with enough quadrature nodes to reach the optimum.
"""

from functools import partial

import numpy as np
import pymc as pm
from measuring import duration, has_r, options, peak_megabytes, print_setting, run_r, table, timed
from scipy.special import expit, logsumexp

import pymc_em

ROWS_PER_GROUP = 10
BETA, TAU = np.array([-0.5, 1.0, -0.7, 0.3]), 1.0
GLMER = """
suppressMessages(library(lme4))
frame <- data.frame(y = y, x = x[, -1], group = factor(group))
formula <- y ~ x.1 + x.2 + x.3 + (1 | group)
seconds <- system.time(fit <- glmer(formula, frame, binomial, nAGQ = nodes))
result <- c(seconds[[1]] + seconds[[2]], fixef(fit), getME(fit, "theta"))
"""


def simulate(n_groups):
    rng, group = np.random.default_rng(0), np.repeat(np.arange(n_groups), ROWS_PER_GROUP)
    x = np.column_stack([np.ones(len(group)), rng.normal(size=(len(group), 3))])
    y = rng.random(len(group)) < expit(x @ BETA + rng.normal(0, TAU, n_groups)[group])
    return {"x": x, "y": y.astype(int), "group": group}


def fit(x, y, group):
    with pm.Model():
        beta = pm.Normal("beta", 0, 5, shape=x.shape[1])
        b = pm.Normal("b", 0, pm.HalfNormal("tau", 2), shape=int(group.max()) + 1)
        pm.Bernoulli("y", logit_p=x @ beta + b[group], observed=y)
        idata = pymc_em.fit(objective="mle", executor=1, random_seed=0, progressbar=False)
    return np.append(idata.posterior["beta"], idata.posterior["tau"])


def log_likelihood(estimate, x, y, group):
    grid, step = np.linspace(-8, 8, 65, retstep=True)
    fixed, sign = x @ estimate[:-1], 1 - 2 * y
    by_group = [
        -np.bincount(group, np.logaddexp(0, sign * (fixed + estimate[-1] * z))) - z**2 / 2
        for z in grid
    ]
    return logsumexp(by_group, 0, step / np.sqrt(2 * np.pi)).sum()


def main():
    chosen = options(__doc__, ["lme4", "scaling"])
    n_groups = 500 if chosen.quick else 10_000
    print_setting(r_packages=["lme4"])
    data = simulate(n_groups)
    fit(**simulate(20))  # The first fit in a process also imports and compiles.
    if "lme4" in chosen.rows:
        seconds, ours = timed(lambda: fit(**data), 1)
        best = log_likelihood(ours, **data)
        row = table(f"{n_groups:,} groups", "Time", "Against pymc_em", "Short by (nats)", "tau")
        row("pymc_em", duration(seconds), "1", f"0 (at {best:.4f})", f"{ours[-1]:.5f}")
        for nodes in (1, 7) if has_r() else ():
            theirs, *estimate = run_r(GLMER, nodes=nodes, **data)
            short = best - log_likelihood(np.array(estimate), **data)
            ratio = f"{theirs / seconds:.1f} times"
            row(
                f"glmer, nAGQ={nodes}",
                duration(theirs),
                ratio,
                f"{short:.4f}",
                f"{estimate[-1]:.5f}",
            )
        print()
    if "scaling" in chosen.rows:
        row = table("Groups", "Time", "Peak memory")
        for count in (n_groups, 10 * n_groups):
            spent, peak = timed(partial(peak_megabytes, partial(fit, **simulate(count))), 1)
            row(f"{count:,}", duration(spent), f"{peak:,.0f} MB")


if __name__ == "__main__":
    main()
