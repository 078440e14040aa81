"""Small data sets, and the marginal likelihood by brute force from PyMC's own logp."""

import itertools
from functools import partial
from types import SimpleNamespace

import numpy as np
import pymc as pm
import pytensor
from numpy.testing import assert_allclose
from pymc.distributions.multivariate import _LKJCholeskyCovRV
from pymc.logprob.basic import conditional_logp
from pymc.logprob.utils import ParameterValueError, replace_rvs_by_values
from pytensor.graph.rewriting.utils import rewrite_graph
from scipy.differentiate import jacobian
from scipy.special import logsumexp

import pymc_em

FEW, MANY = 4, 160
UNCOMPILED = pytensor.compile.Mode("py", None)


def sample(n):
    """`n` rows from two clear clusters. Groups of rows share a cluster."""
    rng = np.random.default_rng(n)
    n_groups = max(n // 8, 2)
    group = rng.permutation(np.arange(n) % n_groups)
    z, x = group % 2, rng.normal(size=n)
    mean = 5.0 * z - 2
    return SimpleNamespace(
        n=n,
        n_groups=n_groups,
        group=group,
        z=z,
        x=x,
        design=np.column_stack([np.ones(n), x]),
        y=rng.normal(mean, 0.7 + 0.4 * z),
        line=rng.normal(mean + (1 - 2 * z) * x, 0.6),
        pairs=rng.normal(mean[:, None] * [1, -1, 0.5], 1, (n, 3))[:, :2],
        triples=rng.normal(mean[:, None] * [1, -1, 0.5] + 0.5 * x[:, None], 1),
        positive=rng.gamma(9, (1 + 6 * z) / 9),
        shares=rng.beta(4 + 12 * z, 16 - 12 * z),
        counts=rng.poisson(rng.gamma(9, (2 + 16 * z) / 9)),
        inflated=z * rng.poisson(rng.gamma(5, 1, n)),
        successes=rng.binomial(30, rng.beta(4 + 12 * z, 16 - 12 * z)),
        items=(rng.random((n, 5)) < 0.2 + 0.6 * z[:, None]).astype(int),
        answers=rng.binomial(2, 0.25 + 0.5 * z[:, None], (n, 5)),
        compositions=(parts := np.array([rng.dirichlet([[12, 4, 4], [3, 5, 12]][k]) for k in z])),
        tallies=rng.multinomial(25, parts),
        shifted=rng.poisson(np.where(np.arange(n) < n // 2, 9, 2)),
    )


def build(idiom, n):
    with pm.Model() as model:
        idiom(sample(n))
    return model


def some_point(em):
    """An `x` near the priors' centres at which no two components are alike."""
    space = em._estimator.analysis.space
    u = space.unconstrain(em._estimator.analysis.model_graph.typical)
    return space.constrain(u + np.random.default_rng(1).uniform(-0.3, 0.3, u.shape))


def enumerate_labels(model, point, states=(0, 1)):
    """log p(data | point), log p(data, point) and each label's posterior mean.

    The free variables that `point` leaves out run over `states`.
    """
    labels = [rv for rv in model.free_RVs if rv.name not in point]
    values = {rv: rv.type(rv.name) for rv in model.free_RVs}
    given = values | {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
    if any("_unobserved" in rv.name or hasattr(rv, "dims") for rv in given):
        logps = list(map(conditional_logp(given).get, given.values()))
    else:  # The joint route fails in PyMC on mixtures of derived distributions.
        logps = []
        for rv, value in given.items():
            inputs = replace_rvs_by_values(rv.owner.inputs, rvs_to_values=given)
            logps.append(pm.logp(rv.owner.clone_with_new_inputs(inputs).outputs[rv.index], value))
    terms = {rv.name: logp for rv, logp in zip(given, logps)}
    potentials = replace_rvs_by_values(model.potentials, rvs_to_values=given)
    terms |= {old.name: new for old, new in zip(model.potentials, potentials)}
    totals = [getattr(term, "values", term).sum() for term in terms.values()]
    with pytensor.config.change_flags(cxx=""):
        if any(hasattr(rv, "dims") for rv in given):
            totals = rewrite_graph(totals, include=["lower_xtensor"])
        function = pytensor.function(
            list(values.values()), totals, mode=UNCOMPILED, on_unused_input="ignore"
        )
        shapes = [tuple(rv.shape.eval(mode=UNCOMPILED)) for rv in labels]
        sites = [states for shape in shapes for _ in np.ndindex(shape)]
        ends = np.cumsum([int(np.prod(shape)) for shape in shapes])
        combinations, table = [], []
        for combination in itertools.product(*sites):
            parts = [p.reshape(s) for p, s in zip(np.split(np.array(combination), ends), shapes)]
            now = point | {rv.name: part for rv, part in zip(labels, parts)}
            try:
                with np.errstate(all="ignore"):
                    table.append(function(*(np.asarray(now[rv.name], rv.dtype) for rv in values)))
            except ParameterValueError:
                continue
            combinations.append(parts)
    table = np.nan_to_num(np.array(table, float), nan=-np.inf, neginf=-np.inf)
    is_prior = [name in point or name.endswith("penalty") for name in terms]
    joint = table.sum(1)
    weights = np.exp(joint - logsumexp(joint))
    means = {
        rv.name: np.tensordot(weights, [parts[i] for parts in combinations], 1)
        for i, rv in enumerate(labels)
    }
    return logsumexp(table[:, ~np.array(is_prior)].sum(1)), logsumexp(joint), means


def lkj_log_jacobian(packed):
    """PyMC's log-density of a Cholesky factor, less that of its deviations and correlations."""
    lower = np.tril_indices(size := int(np.sqrt(2 * len(packed))))

    def stated(packed):
        factor = np.zeros((size, size))
        factor[lower] = packed
        sd = np.linalg.norm(factor, axis=1)
        return (factor @ factor.T / np.outer(sd, sd) + np.diag(sd - 1))[lower]

    return np.linalg.slogdet(
        jacobian(partial(np.apply_along_axis, stated, 0), packed, initial_step=0.01).df
    )[1]


def check_likelihood(model, states=(0, 1), rtol=1e-9):
    em = pymc_em.EM(model, latent=[])
    x = some_point(em)
    point = em._estimator.analysis.layout.unpack(x)
    likelihood, joint, means = enumerate_labels(model, point, states)
    factors = [rv for rv in model.free_RVs if isinstance(rv.owner.op, _LKJCholeskyCovRV)]
    joint -= sum(lkj_log_jacobian(point[rv.name]) for rv in factors)
    e = em.e_step(point)
    assert np.isfinite(joint)
    assert_allclose([em.log_likelihood(point), em.lower_bound(e, point)], [likelihood, joint], rtol)
    for source in em._estimator.analysis.model_graph.sources:
        if (mean := means.pop(f"{source.name}_unobserved", None)) is not None:
            assert_allclose(e.latents[f"{source.name}_mean"].values[source.missing], mean)
    for name, mean in means.items():
        probabilities = e.latents[f"{name}_probs"]
        values = probabilities[probabilities.dims[-1]].values
        one_hot = probabilities.shape == mean.shape
        assert_allclose(
            probabilities if one_hot else probabilities.values @ values, mean, atol=1e-6
        )
    check_score(em, x)


@np.errstate(all="ignore")
def check_score(em, x):
    space, e_step, prior = (
        em._estimator.analysis.space,
        em._estimator.analysis.marginal,
        em._estimator.analysis.model_graph.prior,
    )
    u, x = space.unconstrain(x)[None], x[None]
    score = space.gradient(u, x, e_step.evaluate(x).q(x)[1] + prior(x)[1])[0]
    up, down = (space.constrain(u + step * np.eye(space.size)) for step in (1e-5, -1e-5))
    rise = np.subtract(*(e_step.evaluate(v).log_likelihood + prior(v)[0] for v in (up, down)))
    assert_allclose(score, rise / 2e-5, rtol=1e-5, atol=1e-6)
