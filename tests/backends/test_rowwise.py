"""`data=` cuts a model into blocks if its rows stand alone, and names what reads across them."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import pymc_em
from tests.backends.cases import QUIET, first

N = 5000
RNG = np.random.default_rng(0)
DATA = {
    "y": RNG.normal(size=N),
    "x": RNG.normal(size=N),
    "X": RNG.normal(size=(N, 3)),
    "k": RNG.integers(0, 3, N),
    "g": np.arange(N) // 4,
}


@pytest.fixture(autouse=True)
def never_whole(small_blocks, limits):
    limits(most_blocks_as_one=1.5)


def built(write, data):
    with pm.Model() as model:
        write(
            *(
                pm.Data(name, values, dims=("row", "column")[: values.ndim])
                for name, values in data.items()
            )
        )
    return model


def line(covariate):
    return lambda y, x, X, k, g: pm.Normal("obs", pm.Normal("b") * covariate(x, X), observed=y)


def scanned(step, sequence, start):
    return pytensor.scan(step, [sequence], [start], return_updates=False)


def vector(name="b", size=3):
    return pm.Normal(name, shape=size)


def by_group(g):
    return pm.Bernoulli("z", pm.Beta("p", 2, 2), shape=g.max() + 1)


def summed_by_hand(y, x, X, k, g):
    terms = pm.logp(pm.Normal.dist(vector()), y[:, None]) + pt.special.log_softmax(
        vector("w"), axis=-1
    )
    pm.Potential("ll", 0.5 * pm.math.logsumexp(terms, axis=1, keepdims=False).sum())


def label_of_each_row(y, x, X, k, g):
    z = pm.Categorical("z", pm.math.softmax(X * vector(), axis=-1), dims="row")
    pm.Normal("obs", X[pt.arange(X.shape[0]), z], observed=y)


def group_totals(y, x, X, k, g):
    totals = pt.zeros((g.max() + 1,))[g].inc(x)
    pm.Normal("obs", (by_group(g) * totals)[g], observed=y)


def shape_from_the_codes(y, x, X, k, g):
    pm.Normal("obs", vector(size=k.max() + 1)[k], observed=y)


def walk_in_each_row(y, x, X, k, g):
    pm.GaussianRandomWalk("obs", pm.Normal("b"), init_dist=pm.Normal.dist(), observed=X)


ALONE = {
    "columns": line(
        lambda x, X: X[:, ::-1].cumsum(1)[:, 1] + X.sort(1)[:, 0] - X.mean(1) * X.std(1)
    ),
    "filled": line(lambda x, X: pt.ones(x.shape[0]) + pt.zeros_like(x) + pt.full(x.shape, 2.0)),
    "reshaped": line(lambda x, X: x.reshape((-1, 1)).ravel() * X.reshape((X.shape[0], -1))[:, 0]),
    "stacked": line(lambda x, X: pt.stack([x, x**2]).T @ np.ones(2) + X[:, 0].set(x).max(1)),
    "scan of columns": line(lambda x, X: scanned(lambda a, s: s / 2 + a, X.T, x)[-1]),
    "einsum": line(lambda x, X: pt.einsum("ni,ij,nj->n", X, np.eye(3), X)),
    "tensor": line(lambda x, X: pt.dot(X[:, None] * X[..., None], np.ones(3)).sum(-1)),
    "interp": line(lambda x, X: pt.interp(x, [-1.0, 0, 1], [0.0, 2, 1])),
    "dot": lambda y, x, X, k, g: pm.StudentT("obs", 4, mu=pm.math.dot(X, vector()), observed=y),
    "categorical": lambda y, x, X, k, g: pm.Categorical("obs", logit_p=X * vector(), observed=k),
    "ordinal": lambda y, x, X, k, g: pm.OrderedLogistic("obs", X @ vector(), [0, 1], observed=k),
    "vectors": lambda y, x, X, k, g: pm.MvNormal("obs", vector(), np.eye(3), observed=X),
    "covariances": lambda y, x, X, k, g: pm.MvNormal(
        "obs", vector(), pt.exp(x)[:, None, None] * np.eye(3), observed=X
    ),
    "inflated": lambda y, x, X, k, g: pm.ZeroInflatedPoisson(
        "obs", 0.5, pt.exp(X @ vector()), observed=k
    ),
    "hurdle": lambda y, x, X, k, g: pm.HurdlePoisson("obs", 0.5, pt.exp(X @ vector()), observed=k),
    "censored": lambda y, x, X, k, g: pm.Censored(
        "obs", pm.Normal.dist(X @ vector()), -9, x + 9, observed=y
    ),
    "custom": lambda y, x, X, k, g: pm.CustomDist(
        "obs", X @ vector(), dist=lambda mu, size: mu + pm.Normal.dist(size=size), observed=y
    ),
} | {
    write.__name__: write
    for write in (
        summed_by_hand,
        label_of_each_row,
        group_totals,
        shape_from_the_codes,
        walk_in_each_row,
    )
}


@pytest.mark.parametrize("name", ALONE)
@pytest.mark.slow
def test_rows_that_stand_alone_are_cut(name):
    em = pymc_em.EM(built(ALONE[name], first(DATA, 12)), data=DATA)
    whole = pymc_em.EM(built(ALONE[name], DATA))
    point = {
        n: RNG.uniform(0.2, 0.8, p.shape)
        for n, p in whole._estimator.analysis.layout.parameters.items()
    }
    assert em._estimator.analysis.in_blocks
    np.testing.assert_allclose(em.log_likelihood(point), whole.log_likelihood(point), rtol=1e-11)


ACROSS = {
    "late step": lambda x, X: pt.arange(x.shape[0]) >= N - 10,
    "length": lambda x, X: x / x.shape[0],
    "long enough": lambda x, X: x * (x.size > N - 10),
    "counted": lambda x, X: x * pt.ones_like(x).sum(),
    "centred": lambda x, X: (X - X.mean(0))[:, 0],
    "reversed": lambda x, X: x[::-1],
    "rolled": lambda x, X: pt.roll(x, 1),
    "sorted": lambda x, X: x.sort(),
    "ranked": lambda x, X: x.argsort(),
    "zero in front": lambda x, X: x[:1].set(0),
    "shifted index": lambda x, X: x[pt.arange(x.shape[0]) - 1],
    "softmax": lambda x, X: pt.special.softmax(x, axis=0),
    "projected": lambda x, X: X @ (X.T @ x),
    "pairs": lambda x, X: abs(x[:, None] - x).min(1),
    "scrambled": lambda x, X: X.T.reshape(X.shape)[:, 0],
    "filtered": lambda x, X: scanned(lambda a, s: s / 2 + a, x, np.float64(0)),
    "inside a scan": lambda x, X: scanned(lambda a, s: s + a - a.mean(), X.T, x)[-1],
}


def refused(write, match, **options):
    with pytest.raises(pymc_em.UnsupportedModelError, match=match):
        pymc_em.EM(built(write, first(DATA, 12)), data=DATA, **options)


@pytest.mark.parametrize("name", ACROSS)
def test_a_covariate_that_reads_across_rows_is_refused(name):
    refused(line(ACROSS[name]), "'obs' .* beforehand")


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        (
            "c",
            lambda x, b: pm.Normal("o", pm.Normal("c", b, 1 + (x.shape[0] > N - 10)), observed=x),
        ),
        ("c", lambda x, b: pm.Normal("o", pm.Normal("c", b + x.sum()), observed=x)),
        ("ll", lambda x, b: pm.Potential("ll", -((x - b).sum() ** 2))),
        ("ll", lambda x, b: pm.Potential("ll", -((x - b) ** 2).mean())),
        ("ll", lambda x, b: pm.Potential("ll", -((x[1:] - b * x[:-1]) ** 2))),
        ("ll", lambda x, b: pm.Potential("ll", -((x[: N - 10] - b) ** 2))),
        (
            "o",
            lambda x, b: pm.CustomDist(
                "o", b, logp=lambda v, b: -((v - b * v[0]) ** 2), observed=x
            ),
        ),
        ("o", lambda x, b: pm.GaussianRandomWalk("o", b, init_dist=pm.Normal.dist(), observed=x)),
    ],
)
def test_priors_potentials_and_densities_are_proved_too(name, extra):
    def write(y, x, X, k, g):
        pm.Normal("obs", b := pm.Normal("b"), observed=y)
        extra(x, b)

    refused(write, f"'{name}' .* beforehand")


def test_maximum_likelihood_needs_only_the_range_of_a_prior():
    def around(y, x, X, k, g):
        pm.Normal("obs", pm.Normal("b", y.mean()), observed=y)

    def within(y, x, X, k, g):
        pm.Normal("obs", pm.Uniform("b", y.min(), y.max()), observed=y)

    assert pymc_em.EM(
        built(around, first(DATA, 12)), data=DATA, objective="mle"
    )._estimator.analysis.in_blocks
    refused(within, "range of 'b'", objective="mle")


def test_a_latent_that_only_late_rows_read_is_refused():
    def write(y, x, X, k, g):
        z = pm.Bernoulli("z", pm.Beta("p", 2, 2))
        pm.Normal("obs", pt.switch(g > 1200, z, 0), observed=y)

    refused(write, "'z' ties the rows")


@pytest.mark.slow
def test_a_group_number_keeps_its_value():
    def write(y, x, X, k, g):
        pm.Normal("obs", by_group(g)[g] + (g > 1200), observed=y)

    em, point = pymc_em.EM(built(write, first(DATA, 12)), data=DATA), {"p": 0.3}
    wanted = pymc_em.EM(built(write, DATA)).log_likelihood(point)
    np.testing.assert_allclose(em.log_likelihood(point), wanted)


def test_a_deterministic_of_the_position_is_left_out_by_name(caplog):
    def write(y, x, X, k, g):
        pm.Normal("obs", b := pm.Normal("b"), observed=y)
        pm.Deterministic("late", b * ACROSS["late step"](x, X))
        pm.Deterministic("own", b * x)

    found = pymc_em.fit(built(write, first(DATA, 12)), data=DATA, **QUIET)["posterior"]
    assert set(found) == {"b", "own"}
    assert "'late' uses the position" in caplog.text
