"""The textbook models, and short ways to fit them and read the result."""

import numpy as np
import pymc as pm

import pymc_em


def normal_mixture(x, k, concentration=1.0):
    """Its priors suit data of unit scale, and play no part under maximum likelihood."""
    with pm.Model() as model:
        w = pm.Dirichlet("w", np.full(k, concentration)) if k > 1 else np.ones(1)
        mu = pm.Normal("mu", 0, 10, shape=k)
        sigma = pm.HalfNormal("sigma", 5, shape=k)
        if k > 1:
            pm.NormalMixture("X", w, mu, sigma, observed=x)
        else:
            pm.Normal("X", mu[0], sigma[0], observed=x)
    return model


def multivariate_mixture(x, k):
    n = x.shape[1]
    with pm.Model() as model:
        w = pm.Dirichlet("w", np.ones(k))
        mu = pm.Normal("mu", 0, 10, shape=(k, n))
        spread = pm.HalfNormal.dist(5, shape=n)
        factors = [pm.LKJCholeskyCov(f"chol_{j}", n=n, eta=1, sd_dist=spread)[0] for j in range(k)]
        components = [pm.MvNormal.dist(mu[j], chol=factors[j]) for j in range(k)]
        pm.Mixture("X", w, components, observed=x)
    return model


def gaussian_mixture(x, k):
    return multivariate_mixture(x, k) if np.ndim(x) == 2 else normal_mixture(x, k)


def poisson_mixture(x, k):
    with pm.Model() as model:
        w = pm.Dirichlet("w", np.ones(k))
        lam = pm.Gamma("lam", 2, 0.5, shape=k)
        pm.Mixture("X", w, pm.Poisson.dist(lam), observed=x)
    return model


def latent_classes(x, k):
    with pm.Model() as model:
        w = pm.Dirichlet("w", np.ones(k))
        p = pm.Beta("p", 1, 1, shape=(k, x.shape[1]))
        z = pm.Categorical("z", w, shape=len(x))
        pm.Bernoulli("X", p[z], observed=x)
    return model


def fit(model, **options):
    defaults = {"objective": "mle", "random_seed": 0, "progressbar": False}
    return pymc_em.fit(model, **defaults | options)


def with_settings(em, **changes):
    """An `EM` of the same model and data, with some of its arguments changed."""
    own = em._estimator
    means = {name: getattr(own, name) for name in ("data", "backend", "compile_kwargs", "executor")}
    return pymc_em.EM(em.model, **vars(own.target) | means | changes)


def estimate(idata):
    return {name: array.values[0, 0] for name, array in idata.posterior.data_vars.items()}


def scalar(idata, name="log_likelihood"):
    return idata.optimizer_result[name].item()
