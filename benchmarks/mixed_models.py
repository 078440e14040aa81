"""Whole fits of linear Gaussian models, beside lme4 and statsmodels, and at ten times the size.

Our time runs from the built `pm.Model` to the finished result, with default settings and
objective="mle", on one thread. A small fit comes first, so that nothing is still to be imported.
lme4 needs `Rscript` on the PATH.
"""

import numpy as np
import pymc as pm
import statsmodels.api as sm
from measuring import duration, has_r, options, peak_megabytes, print_setting, run_r, table, timed
from threadpoolctl import threadpool_limits

import pymc_em

ROWS_PER_GROUP = 10
N_ITEMS = 100
FIRST_SD = 10.0


def grouped_rows(n_rows):
    rng, n_groups = np.random.default_rng(0), n_rows // ROWS_PER_GROUP
    group, item = rng.integers(n_groups, size=n_rows), rng.integers(N_ITEMS, size=n_rows)
    effects = rng.multivariate_normal([0, 0], [[1, 0.15], [0.15, 0.25]], n_groups)[group]
    x = rng.normal(size=(n_rows, 3))
    y = 5 + x @ [1, -0.5, 0.2] + effects[:, 0] + rng.normal(size=n_rows)
    return y, x, group, item, effects[:, 1] * x[:, 0], 0.5 * rng.normal(size=N_ITEMS)[item]


def fixed_part(x):
    return np.column_stack([np.ones(len(x)), x]) @ pm.Normal("beta", 0, 10, shape=4)


def lmer(formula, y, x, group, item):
    def run():
        return run_r(
            f"""
            suppressMessages(library(lme4))
            d <- data.frame(y, a = x[, 1], b = x[, 2], c = x[, 3], g = factor(g), i = factor(i))
            fit <- function(d) suppressMessages(lmer(y ~ a + b + c + {formula}, d, REML = FALSE))
            invisible(try(suppressWarnings(fit(d[as.integer(d$g) < 50, ])), silent = TRUE))
            times <- replicate(2, sum(system.time(m <<- fit(d))[1:2]))
            result <- c(min(times), logLik(m))
            """,
            y=y,
            x=x,
            g=group,
            i=item,
        )

    return "lme4", run if has_r() else None


def intercepts(n_rows):
    y, x, group, item, *_ = grouped_rows(n_rows)
    with pm.Model() as model:
        b = pm.Normal("b", 0, pm.HalfNormal("tau", 2), shape=n_rows // ROWS_PER_GROUP)
        pm.Normal("y", fixed_part(x) + b[group], pm.HalfNormal("sigma", 2), observed=y)
    return model, lmer("(1 | g)", y, x, group, item)


def slopes(n_rows):
    y, x, group, item, by_slope, _ = grouped_rows(n_rows)
    with pm.Model() as model:
        chol, *_ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.HalfNormal.dist(2))
        b = pm.MvNormal("b", np.zeros(2), chol=chol, shape=(n_rows // ROWS_PER_GROUP, 2))
        mean = fixed_part(x) + b[group, 0] + b[group, 1] * x[:, 0]
        pm.Normal("y", mean, pm.HalfNormal("sigma", 2), observed=y + by_slope)
    return model, lmer("(1 + a | g)", y + by_slope, x, group, item)


def crossed(n_rows):
    y, x, group, item, _, by_item = grouped_rows(n_rows)
    with pm.Model() as model:
        b = pm.Normal("b", 0, pm.HalfNormal("tau", 2), shape=n_rows // ROWS_PER_GROUP)
        c = pm.Normal("c", 0, pm.HalfNormal("item_sd", 2), shape=N_ITEMS)
        mean = fixed_part(x) + b[group] + c[item]
        pm.Normal("y", mean, pm.HalfNormal("sigma", 2), observed=y + by_item)
    return model, lmer("(1 | g) + (1 | i)", y + by_item, x, group, item)


def local_level(n_steps):
    rng = np.random.default_rng(0)
    y = np.cumsum(0.3 * rng.normal(size=n_steps)) + rng.normal(size=n_steps)
    with pm.Model() as model:
        first, step = pm.Normal.dist(0, FIRST_SD), pm.HalfNormal("step", 2)
        level = pm.GaussianRandomWalk("level", sigma=step, init_dist=first, shape=n_steps)
        pm.Normal("y", level, pm.HalfNormal("sigma", 2), observed=y)

    def fit():
        peer = sm.tsa.UnobservedComponents(y, "llevel", loglikelihood_burn=0)
        peer.ssm.initialize_known(np.zeros(1), np.full((1, 1), FIRST_SD**2))
        return peer.fit(disp=False).llf

    return model, ("statsmodels", lambda: timed(fit, 1))


ROWS = {build.__name__: build for build in (intercepts, slopes, crossed, local_level)}


def fit(model):
    idata = pymc_em.fit(model, objective="mle", random_seed=0, progressbar=False, executor=1)
    assert idata.optimizer_result.success
    return idata.optimizer_result.log_likelihood.item()


def main():
    chosen = options(__doc__, ROWS)
    size = 5_000 if chosen.quick else 100_000
    print_setting("statsmodels", r_packages=["lme4"])
    row = table(
        f"Model, {size:,} rows",
        "pymc_em",
        "Peer",
        "Peer's time over ours",
        "Log-likelihood above the peer's",
        "Time at ten times the size",
        "Peak memory",
        "Memory at ten times the size",
    )
    for name in chosen.rows:
        fit(ROWS[name](1_000)[0])
        (model, (peer, run_peer)), large = ROWS[name](size), ROWS[name](10 * size)[0]
        seconds, height = timed(lambda model=model: fit(model), 2)
        against = ["not run", "", ""]
        if run_peer:
            theirs, their_height = run_peer()
            ratio, lead = f"{theirs / seconds:.1f}", f"{height - their_height:.1e}"
            against = [f"{peer}, {duration(theirs)}", ratio, lead]
        longer = timed(lambda large=large: fit(large), 1)[0]
        memory, more = (peak_megabytes(lambda m=m: fit(m)) for m in (model, large))
        growth = f"{longer / seconds:.1f} x", f"{memory:.0f} MB", f"{more / memory:.1f} x"
        row(name.replace("_", " "), duration(seconds), *against, *growth)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
