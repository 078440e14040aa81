"""The peak memory of a default fit with `var_names=[]`, beyond the model, in copies of its data.

In full it takes about ten minutes. To save time, a fit of 20 states has two starts, and two
iterations on all the rows. The first line is also the first fit of its process.
"""

import gc

import numpy as np
import pymc as pm
from measuring import options, peak_megabytes, print_setting, table

import pymc_em

GROUP = 10
SHORT = {"n_starts": 2, "max_iter": 2, "tol": 0}


def normals(label, y, k):
    mu, sigma = pm.Normal("mu", 0, 50, shape=k), pm.HalfNormal("sigma", 5, shape=k)
    pm.Normal("y", mu[label], sigma[label], observed=y)


def lasting(rng, n, k):
    """Readings whose state changes at every tenth row."""
    return rng.normal(5.0 * rng.integers(k, size=n // GROUP).repeat(GROUP))


def rows(rng, n, k):
    """A label per row."""
    y, w = lasting(rng, n, k), pm.Dirichlet("w", np.ones(k))
    mu, sigma = pm.Normal("mu", 0, 50, shape=k), pm.HalfNormal("sigma", 5, shape=k)
    pm.NormalMixture("y", w, mu, sigma, observed=y)
    return [y]


def groups(rng, n, k, order=slice(None)):
    """A label per group of ten rows."""
    y, group = lasting(rng, n, k)[order], (np.arange(n) // GROUP)[order]
    normals(pm.Categorical("z", pm.Dirichlet("w", np.ones(k)), shape=n // GROUP)[group], y, k)
    return [y, group]


def scattered(rng, n, k):
    """The same, with the rows in random order."""
    return groups(rng, n, k, rng.permutation(n))


def chain(rng, n, k, **layout):
    """One chain."""
    layout = layout or {"shape": n}
    y, init = lasting(rng, n, k).reshape(layout.get("shape", n)), pm.Dirichlet("init", np.ones(k))
    normals(pymc_em.MarkovChain("z", pm.Dirichlet("P", np.ones((k, k))), init, **layout), y, k)
    return [y]


def batch(rng, n, k):
    """Chains of 100 steps."""
    return chain(rng, n, k, shape=(n // 100, 100))


def ragged(rng, n, k):
    """Chains of 50 and 150 steps, with `lengths`."""
    return chain(rng, n, k, lengths=np.tile([50, 150], n // 200))


def with_effects(rng, n):
    """A linear predictor with an intercept for each group, its true values, and its data."""
    x, group = rng.normal(size=n), np.arange(n) // GROUP
    effects = pm.Normal("effects", 0, pm.HalfNormal("tau", 2), shape=n // GROUP)
    predictor = pm.Normal("a", 0, 5) + pm.Normal("b", 0, 5) * x + effects[group]
    return predictor, x / 2 + rng.normal(size=n // GROUP)[group], [x, group]


def gaussian(rng, n, _):
    """A linear mixed model, exact."""
    predictor, truth, data = with_effects(rng, n)
    pm.Normal("y", predictor, pm.HalfNormal("sigma", 2), observed=(y := rng.normal(truth)))
    return [y, *data]


def quadrature(rng, n, _):
    """A Poisson mixed model, by quadrature."""
    predictor, truth, data = with_effects(rng, n)
    pm.Poisson("y", pm.math.exp(predictor), observed=(y := rng.poisson(np.exp(truth))))
    return [y, *data]


def measure(build, n, k, **settings):
    """The megabytes of the data, and those of the fit's peak."""
    with pm.Model() as model:
        size = sum(array.nbytes for array in build(np.random.default_rng(0), n, k)) / 1e6
    settings |= {"var_names": [], "random_seed": 0, "progressbar": False}
    gc.collect()  # An earlier fit's row numbers would be shared, and so not counted.
    return size, peak_megabytes(lambda: pymc_em.fit(model, **settings))


def main():
    labelled = rows, groups, scattered, chain, batch, ragged
    sizes = dict.fromkeys(labelled, (8 * 10**6, (3, 20)))
    sizes |= dict.fromkeys((gaussian, quadrature), (10**6, ("",)))
    builds = {build.__name__: build for build in sizes}
    chosen = options(__doc__, builds)
    print_setting("llvmlite")
    row = table("Model", "Rows", "K", "Data", "Peak", "Copies")
    for build in map(builds.get, chosen.rows):
        n, counts = sizes[build]
        n //= 20 if chosen.quick else 1
        for k in counts[: 1 if chosen.quick else None]:
            size, peak = measure(build, n, k, **(SHORT if k == 20 else {}))
            figures = f"{size:.0f} MB", f"{peak:.0f} MB", f"{peak / size:.1f}"
            row(build.__doc__[:-1], f"{n:,}", k, *figures)


if __name__ == "__main__":
    main()
