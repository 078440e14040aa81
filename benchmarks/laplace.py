"""Whole fits with standard errors, beside the R packages that use Laplace's approximation.

The first eight rows are real data, and run by default. The others are large simulations, which
only `e_step="laplace"` fits. The peers run if `Rscript` is on the PATH and GPBoost is installed.
Times are seconds of CPU on one thread, from a model that is built to its standard errors.
"""

import gc
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
from measuring import duration, has_r, options, print_setting, run_r, table, timed
from scipy.signal import lfilter
from scipy.special import expit
from threadpoolctl import threadpool_limits

import pymc_em

DATA = Path(__file__).parents[1] / "data"


@dataclass
class Case:
    """The data of a model, and for each R package the call that fits `d`."""

    data: pd.DataFrame
    calls: dict[str, str] = field(default_factory=dict)
    gpboost: Callable[[], float] | None = None


def read(name):
    return pd.read_csv(DATA / name)


def effect(name, groups):
    """A normal intercept for each group, in each of its rows."""
    codes, levels = pd.factorize(groups)
    return pm.Normal(name, 0, pm.HalfNormal(f"sd_{name}"), shape=len(levels))[codes]


def fixed(*columns, name="beta", intercept=True):
    design = np.column_stack([np.ones(len(columns[0]))] * intercept + [*columns]).astype(float)
    return pm.math.dot(design, pm.Normal(name, 0, 3, shape=design.shape[1]))


def mixed(formula, family):
    return {
        "glmmTMB": f"glmmTMB({formula}, d, {family})",
        "lme4": f"glmer({formula}, d, {family})",
    }


def mating():
    d = read("mating.csv")
    eta = fixed(d.female_ws, d.male_ws, d.female_ws * d.male_ws)
    pm.Bernoulli("y", logit_p=eta + effect("f", d.female) + effect("m", d.male), observed=d.mated)
    return Case(d, mixed("mated ~ female_ws * male_ws + (1 | female) + (1 | male)", "binomial"))


def grouseticks():
    d = read("grouseticks.csv").assign(chick=lambda d: d.index, high=lambda d: d.height / 100 - 4.6)
    eta = fixed(d.year == 1996, d.year == 1997, d.high)
    eta += sum(effect(name, d[name]) for name in ("location", "brood", "chick"))
    pm.Poisson("y", pm.math.exp(eta), observed=d.ticks)
    formula = "ticks ~ factor(year) + high + (1 | location) + (1 | brood) + (1 | chick)"
    return Case(d, mixed(formula, "poisson"))


def salamanders():
    d = read("salamanders.csv").assign(species=lambda d: pd.factorize(d.species)[0])
    eta = fixed(*np.eye(7)[d.species].T, d.mined, intercept=False) + effect("b", d.site)
    psi, alpha = pm.math.invlogit(-fixed(d.mined, name="gamma")), pm.Gamma("alpha", 2, 0.5)
    pm.ZeroInflatedNegativeBinomial("y", psi, pm.math.exp(eta), alpha, observed=d["count"])
    call = "glmmTMB(count ~ 0 + factor(species) + mined + (1 | site), d, nbinom2, ~mined)"
    return Case(d, {"glmmTMB": call})


def insteval():
    d = read("insteval.csv.gz")
    mean = fixed(d.service) + sum(effect(n, d[n]) for n in ("student", "lecturer", "department"))
    pm.Normal("y", mean, pm.HalfNormal("sigma", 2), observed=d.rating)
    formula = "rating ~ service + (1 | student) + (1 | lecturer) + (1 | department)"
    return Case(d, {"lme4": f"lmer({formula}, d, REML = FALSE)"})


def soup():
    d = read("soup.csv").assign(pairing=lambda d: 2 * d.respondent + d.test)
    eta = fixed(d.test, d.day2, intercept=False)
    eta += effect("respondent", d.respondent) + effect("pairing", d.pairing)
    cuts = pm.Normal(
        "cuts", np.linspace(-1, 1, 5), 3, transform=pm.distributions.transforms.ordered
    )
    pm.OrderedProbit("y", eta, cuts, compute_p=False, observed=d.sureness)
    formula = "ordered(sureness) ~ test + day2 + (1 | respondent) + (1 | pairing)"
    factors = "transform(d, respondent = factor(respondent), pairing = factor(pairing))"
    return Case(d, {"ordinal": f"clmm({formula}, {factors}, link = 'probit')"})


def vans():
    d, sigma = read("vans.csv"), pm.HalfNormal("sigma", 0.2)
    level = pm.GaussianRandomWalk(
        "level", 0, sigma, init_dist=pm.Normal.dist(0, sigma), shape=len(d)
    )
    eta = level + fixed(*np.eye(12)[d.month].T, d.law, intercept=False)
    pm.Poisson("y", pm.math.exp(eta), observed=d.killed)
    steps = "d$one <- factor(1); d$steps <- 1 * lower.tri(diag(nrow(d)), TRUE)"
    formula = "killed ~ 0 + factor(month) + law + homdiag(0 + steps | one)"
    return Case(d, {"glmmTMB": f"{{{steps}; glmmTMB({formula}, d, poisson)}}"})


def loaloa():
    d = read("loaloa.csv").assign(
        km=lambda d: d.elevation / 1e3, green=lambda d: 10 * d.max_ndvi - 8
    )
    places = d[["longitude", "latitude"]].to_numpy()
    distance = np.linalg.norm(places[:, None] - places, axis=-1)
    cov = pm.HalfNormal("amplitude", 2) ** 2 * pm.math.exp(-distance / pm.LogNormal("lengthscale"))
    eta = fixed(d.km, d.km**2, d.green) + pm.MvNormal("field", np.zeros(len(d)), cov)
    pm.Binomial("y", d.tested, logit_p=eta, observed=d.positive)
    places = "d$one <- factor(1); d$place <- numFactor(d$longitude, d$latitude)"
    formula = "cbind(positive, tested - positive) ~ km + I(km^2) + green + exp(0 + place | one)"
    return Case(d, {"glmmTMB": f"{{{places}; glmmTMB({formula}, d, binomial)}}"})


def flights():
    d = read("flights.csv")
    d = d.assign(time=d.pop("hour") / 6 - 2, jfk=d.origin == "JFK", lga=d.pop("origin") == "LGA")
    design = np.column_stack([np.ones(len(d)), d.time, d.time**2, d.jfk, d.lga]).astype(float)
    chol = pm.LKJCholeskyCov("chol", n=5, eta=2, sd_dist=pm.HalfNormal.dist(shape=5))[0]
    b = pm.MvNormal("b", pm.Normal("beta", 0, 3, shape=5), chol=chol, shape=(d.day.max() + 1, 5))
    pm.Binomial("y", d.flights, logit_p=(b[d.day.to_numpy()] * design).sum(1), observed=d.late)
    terms = "time + I(time^2) + jfk + lga"
    return Case(d, mixed(f"cbind(late, flights - late) ~ {terms} + ({terms} | day)", "binomial"))


def crossed(n_rows):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(n_rows // size, size=n_rows) for size in (20, 200))
    x, (u, v) = rng.normal(size=n_rows), rng.normal(size=(2, n_rows))
    d = pd.DataFrame({"x": x, "a": a, "b": b, "y": rng.binomial(1, expit(x + u[a] + 0.7 * v[b]))})
    pm.Bernoulli("y", logit_p=fixed(d.x) + effect("a", d.a) + effect("b", d.b), observed=d.y)

    def boost():
        import gpboost

        model = gpboost.GPModel(group_data=d[["a", "b"]].to_numpy(), likelihood="bernoulli_logit")
        model.fit(d.y.to_numpy(), np.column_stack([np.ones(n_rows), x]))
        model.get_coef(std_err=True)
        return -model.get_current_neg_log_likelihood()

    return Case(d, {"glmmTMB": "glmmTMB(y ~ x + (1 | a) + (1 | b), d, binomial)"}, boost)


def grid(n_cells):
    """Each cell's log-rate leans towards those of its neighbours above and to the left."""
    side, rng = round(n_cells**0.5), np.random.default_rng(0)
    truth = lfilter([1], [1, -0.8], lfilter([0.25], [1, -0.8], rng.normal(size=(side, side))), 0)
    rho, field = pm.Beta("rho", 2, 2), pm.Flat("field", shape=(side, side))
    shocks = pm.math.concatenate([field[:1], field[1:] - rho * field[:-1]])
    shocks = pm.math.concatenate([shocks[:, :1], shocks[:, 1:] - rho * shocks[:, :-1]], 1)
    pm.Potential("neighbours", pm.logp(pm.Normal.dist(0, pm.HalfNormal("sigma")), shocks))
    pm.Poisson("y", pm.math.exp(pm.Normal("mu") + field), observed=rng.poisson(np.exp(1 + truth)))
    return Case(pd.DataFrame())


def volatility(n_steps):
    rng = np.random.default_rng(0)
    returns = rng.normal(0, np.exp(lfilter([0.1], [1, -0.97], rng.normal(size=n_steps))))
    rho, sigma = pm.Beta("rho", 10, 1, shape=1), pm.HalfNormal("sigma", 0.5)
    h = pm.AR("h", rho, sigma=sigma, init_dist=pm.Normal.dist(), shape=n_steps)
    pm.Normal("y", 0, pm.math.exp(pm.Normal("mu") + h), observed=returns)
    return Case(pd.DataFrame())


def animals(n_steps, with_effect=True):
    """A hidden Markov chain for each of six animals, which have a mean of their own."""
    rng = np.random.default_rng(0)
    states = np.cumsum(rng.random((6, n_steps)) < 0.1, 1) % 2
    counts = rng.poisson(np.exp(0.5 + 1.5 * states + rng.normal(0, 0.3, (6, 1))))
    z = pymc_em.MarkovChain(
        "z", P=pm.Dirichlet("P", np.ones((2, 2))), init=[0.5, 0.5], shape=counts.shape
    )
    shift = effect("animal", np.arange(6))[:, None] if with_effect else 0
    pm.Poisson("y", pm.math.exp(pm.Normal("mu", 0, 3, shape=2)[z] + shift), observed=counts)
    return Case(pd.DataFrame())


REAL = mating, grouseticks, salamanders, insteval, soup, vans, loaloa, flights
LARGE = {
    "crossed": (crossed, 100_000),
    "grid_tenth": (grid, 95**2),
    "grid": (grid, 300**2),
    "volatility": (volatility, 100_000),
    "volatility_x10": (volatility, 1_000_000),
    "animals": (animals, 200),
    "animals_alike": (partial(animals, with_effect=False), 200),
}


def ours(model, e_step):
    em = pymc_em.EM(model, objective="mle", e_step=e_step, executor=1)
    idata = em.fit(random_seed=0, progressbar=False)
    pymc_em.standard_errors(idata, model=em)
    return idata.optimizer_result


def timed_fit(model, e_step):
    gc.collect()  # As R's `system.time` does first.
    return timed(partial(ours, model, e_step), 1)


def peers(case):
    """The seconds and the log-likelihood of each."""
    found, columns = {}, ", ".join(f"{name} = {name}" for name in case.data)
    for package, call in case.calls.items() if has_r() else ():
        code = f"""suppressMessages(library({package})); d <- data.frame({columns})
            took <- system.time({{m <- {call}; vcov(m)}}); result <- c(sum(took[1:2]), logLik(m))"""
        found[package] = tuple(run_r(code, **{name: case.data[name] for name in case.data}))
    if case.gpboost and find_spec("gpboost"):
        found["GPBoost"] = timed(case.gpboost, 1)
    return found


def main():
    real = {build.__name__: build for build in REAL}
    chosen, ratios = options(__doc__, [*real, *LARGE]), []
    names = [name for name in chosen.rows if name in sys.argv] or [*real][
        : 1 if chosen.quick else None
    ]
    print_setting(r_packages=["glmmTMB", "lme4", "ordinal"])
    row = table(
        "Case",
        "Peers",
        '`"laplace"`',
        "Its log-likelihood",
        "Less the peer's",
        "Default",
        "It adds",
    )
    with pm.Model() as model:  # R's times leave out the loading of its packages, too.
        volatility(500)
        pymc_em.standard_errors(pymc_em.fit(n_starts=1, progressbar=False))
    for name in names:
        with pm.Model() as model:
            build, size = LARGE.get(name, (None, 0))
            case = build(size // (20 if chosen.quick else 1)) if build else real[name]()
        others = peers(case)
        seconds, plain = timed_fit(model, "laplace")
        logp, cells = float(plain["log_likelihood"]), ["", ""]
        best = min(others.values(), default=(np.nan, np.nan))
        if name in real or name == "animals":
            is_exact = plain["log_likelihood_error"] == 0  # Then both take the same route.
            longer, result = (seconds, plain) if is_exact else timed_fit(model, None)
            gain = float(result["log_likelihood"]) - logp
            cells = duration(longer), f"{gain:.2f} ± {float(result['log_likelihood_error']):.2f}"
            ratios += [np.array([seconds, longer]) / best[0]] if others else []
        listed = ", ".join(f"{peer} {duration(own[0])}" for peer, own in others.items())
        gap = f"{logp - best[1]:.4f}" if others else ""
        row(name, listed, duration(seconds), f"{logp:.4f}", gap, *cells)
    if ratios:
        plain, default = np.exp(np.log(ratios).mean(0))
        print("\nTime over the quickest peer's, in geometric mean:")
        print(f'{plain:.2f} for "laplace", and {default:.2f} for the default.')


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
