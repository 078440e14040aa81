"""Small models, each with labels made explicit and as a twin that PyMC can differentiate."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import xarray as xr

import pymc_em
from tests import plain

_rng = np.random.default_rng(3)
Y = np.r_[_rng.normal(-2, 0.7, 14), _rng.normal(1.5, 0.5, 22)]
THREE = np.r_[Y, _rng.normal(6, 0.6, 18)]
GROUP = np.arange(len(Y)) // 4
COUNTS = _rng.poisson(np.repeat([1, 9, 1], 3))
UNCOMPILED = {"cxx": "", "mode": "FAST_COMPILE"}
SHORT = {"draws": 60, "tune": 60, "chains": 2, "cores": 1, "quiet": True, "progressbar": False}


def uncompiled():
    return pytensor.config.change_flags(**UNCOMPILED)


def fit(model, **options):
    return plain.fit(model, **{"objective": "map", "n_starts": 4} | options)


def reloaded(idata, folder):
    idata.to_netcdf(folder / "fit.nc")
    return xr.load_datatree(folder / "fit.nc")


def as_draws(**values):
    """Arrays (chain, draw, ...) as a result of MCMC."""
    variables = {
        name: (["chain", "draw", *(f"{name}_dim_{i}" for i in range(value.ndim - 2))], value)
        for name, value in values.items()
    }
    posterior = xr.Dataset(variables)
    coords = {dim: np.arange(size) for dim, size in posterior.sizes.items()}
    return xr.DataTree.from_dict({"posterior": posterior.assign_coords(coords)})


def normal_mixture(explicit, y=Y, k=2, means=0.0, **mu_options):
    with pm.Model() as model:
        w = pm.Dirichlet("w", np.full(k, 2.0))
        mu = pm.Normal("mu", means, 3, shape=k, **mu_options)
        sigma = pm.Gamma("sigma", 4, 5, shape=k)
        if explicit:
            z = pm.Categorical("z", w, shape=len(y))
            pm.Normal("y", mu[z], sigma[z], observed=y)
        else:
            pm.NormalMixture("y", w, mu, sigma, observed=y)
    return model


def ordered(explicit):
    order = pm.distributions.transforms.ordered
    return normal_mixture(explicit, transform=order, initval=np.array([-1.0, 1.0]))


def bounded(explicit):
    """Bounds on either side, on both, and one that is itself a parameter."""
    with pm.Model() as model:
        p = pm.Beta("p", 2, 3)
        top = pm.Uniform("top", 0, 5)
        low = pm.TruncatedNormal("low", 0, 3, upper=top)
        sigma = pm.Pareto("sigma", 2, 0.2)
        shift = pm.TruncatedNormal("shift", 0, 1, upper=0.7)
        mu = pt.stack([low, top]) + shift
        if explicit:
            pm.Normal("y", mu[pm.Bernoulli("z", p, shape=len(Y))], sigma, observed=Y)
        else:
            pm.NormalMixture("y", pt.stack([1 - p, p]), mu, sigma, observed=Y)
    return model


def covariance(explicit):
    data = np.column_stack([Y, Y[::-1] + np.cos(np.arange(len(Y)))])
    with pm.Model() as model:
        w = pm.Dirichlet("w", np.ones(2))
        mu = pm.ZeroSumNormal("mu", 3, shape=(2, 2))
        chol = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.Exponential.dist(1.0))[0]
        if explicit:
            z = pm.Categorical("z", w, shape=len(Y))
            pm.MvNormal("y", mu[z], chol=chol, observed=data)
        else:
            pm.Mixture("y", w, pm.MvNormal.dist(mu, chol=chol), observed=data)
    return model


def nested_labels(explicit):
    """A label for each group, and inside it one for each row."""
    counts = np.where(np.arange(len(Y)) % 3 == 0, 0, np.where(Y > 0, 7, 2))
    with pm.Model() as model:
        w = pm.Dirichlet("w", np.ones(2))
        lam, psi = pm.Gamma("lam", 2, 0.5, shape=2), pm.Beta("psi", 2, 2)
        if explicit:
            z = pm.Categorical("z", w, shape=9)
            pm.ZeroInflatedPoisson("y", psi, lam[z[GROUP]], observed=counts)
        else:
            rows = pm.logp(pm.ZeroInflatedPoisson.dist(psi, lam), counts[:, None])
            pm.Potential("y", pt.logsumexp(rows.reshape((-1, 4, 2)).sum(1) + pt.log(w), 1))
    return model


def chain(explicit):
    with pm.Model() as model:
        P = pm.Dirichlet("P", np.ones((2, 2)))
        lam = pm.Gamma("lam", 2, 0.5, shape=2)
        if explicit:
            state = pymc_em.MarkovChain("z", P, [0.5, 0.5], shape=len(COUNTS))
            pm.Poisson("y", lam[state], observed=COUNTS)
        else:
            paths = np.indices((2,) * len(COUNTS)).reshape(len(COUNTS), -1).T
            moves = pt.log(P)[paths[:, :-1], paths[:, 1:]].sum(1)
            seen = pm.logp(pm.Poisson.dist(lam[paths]), COUNTS).sum(1)
            pm.Potential("y", pt.logsumexp(moves + seen))
    return model


def random_effects(explicit=True):
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 3), pm.Gamma("tau", 4, 2)
        b = pm.Normal("b", mu, tau, shape=9)
        pm.Normal("y", b[GROUP], pm.Gamma("sigma", 4, 5), observed=Y)
    return model


def positive_effects(explicit=True):
    with pm.Model() as model:
        rate = pm.Gamma("rate", 2, pm.Gamma("beta", 4, 4), shape=3)
        pm.Poisson("y", rate[np.arange(9) // 3], observed=COUNTS)
    return model
