"""JAX, on its CPU device, and PyTensor's compilers give the result of the default backend."""

import jax
import numpy as np
import pymc as pm
import pytest
from pytensor.compile import Mode

import pymc_em
from pymc_em.backends.device import step
from tests import reference
from tests.backends.cases import QUIET, SOME_SLOW, START, STEPS, assert_same, case, mixture
from tests.plain import with_settings

slow = pytest.mark.slow


@pytest.fixture
def device_only(limits, monkeypatch):
    """Several blocks, and no point that falls back to the CPU's E-step."""
    limits(jax_cpu_entries=2**13)

    def forbid(em):
        monkeypatch.setattr(
            em._estimator.analysis.marginal,
            "inner",
            _NoExpect(em._estimator.analysis.marginal.inner),
        )
        return em

    return forbid


class _NoExpect:
    def __init__(self, host):
        self.host = host

    def __getattr__(self, name):
        assert name != "evaluate"
        return getattr(self.host, name)


@pytest.mark.parametrize("kind", SOME_SLOW)
@pytest.mark.slow
def test_plain_steps_on_jax(kind, device_only):
    own = case(kind)
    em = device_only(with_settings(own.em, backend="jax"))
    assert "JAX's CPU" in repr(em)
    assert {len(array) for array in jax.tree.leaves(em._estimator.analysis.marginal.stack)} != {1}
    assert_same(em.fit(initvals=own.start, **STEPS), own.stepped, 1e-6)
    assert not jax.config.jax_enable_x64
    assert jax.numpy.ones(1).dtype == "float32"


@slow
@pytest.mark.parametrize("kind", ["mixture", "ragged"])
def test_hard_assignment_on_jax(kind, device_only):
    own = case(kind)
    options = {"initvals": own.start, "assignment": "hard", **STEPS}
    em = device_only(with_settings(own.em, backend="jax"))
    assert_same(em.fit(**options), own.em.fit(**options))


@slow
@pytest.mark.parametrize("name", ["iris_full", "earthquakes_hmm", "cbpp_glmm"])
def test_default_search_on_jax_reaches_the_reference(name):
    em = reference.em(name)
    found = with_settings(em, backend="jax").fit(**QUIET)
    assert "JAX's CPU" in found["fit_settings"].attrs["e_step_method"]
    assert_same(found, em.fit(**QUIET), 1e-3, ["posterior"])


@slow
def test_jax_with_data_in_blocks(small_blocks):
    own = case("mixture")
    found = own.in_blocks(backend="jax").fit(initvals=START, **STEPS)
    assert_same(found, own.stepped, groups=["posterior"])


@slow
def test_an_integrand_with_two_peaks_goes_to_the_cpu():
    with pm.Model() as model:
        b = pm.Normal("b", 0.3, pm.HalfNormal("tau"), shape=20)
        pm.Normal("y", b**2, 0.3, observed=np.linspace(3, 6, 20))
    here, there = (pymc_em.EM(model, latent=["b"], backend=b) for b in (None, "jax"))
    assert "JAX's CPU" in repr(there)
    np.testing.assert_allclose(there.log_likelihood({"tau": 2}), here.log_likelihood({"tau": 2}))


def test_a_model_without_a_pass_on_jax_still_fits_and_says_so(caplog):
    step._say_once.cache_clear()
    em = reference.em("sleepstudy_lmm")
    on_jax, point = with_settings(em, backend="jax"), reference.optimum("sleepstudy_lmm")
    assert "JAX has no pass" in caplog.text
    assert on_jax.log_likelihood(point) == em.log_likelihood(point)


@pytest.mark.parametrize(
    "options",
    [
        {"compile_kwargs": {"mode": Mode("py", None)}},
        pytest.param({"backend": "numba"}, marks=slow),
    ],
)
@pytest.mark.slow
def test_pytensor_backends(options):
    model = mixture(case("mixture").data["y"][:40])
    em = pymc_em.EM(model, **options)
    assert_same(em.fit(initvals=START, **STEPS), pymc_em.fit(model, initvals=START, **STEPS))
    assert any(
        "_compiled" in vars(term.graph.backward) for term in em._estimator.analysis.problem.terms
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "gpu"}, 'backend may be None, "numba", "c" or "jax"'),
        ({"backend": "numba", "compile_kwargs": {"mode": "JAX"}}, "only define one"),
    ],
)
def test_bad_backend(options, message):
    with pytest.raises(ValueError, match=message):
        pymc_em.EM(mixture(np.arange(5.0)), **options)
