"""Each operation of an emitted loop, and its derivative, against NumPy and SciPy."""

import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from pymc_em.native import constants
from pymc_em.native.assembly import Assembler
from pymc_em.native.program import OPERATIONS, TRUTH_INPUTS

RNG = np.random.default_rng(0)
EDGES = [0, 1, -1, np.inf, -np.inf, np.nan, 2, -2, 0.5, 3]
NUMBERS = np.r_[
    EDGES, RNG.uniform(-30, 30, 500), RNG.choice([-1, 1], 498) * 1e-20 ** RNG.random(498)
]
REFERENCES = {
    "Add": np.add,
    "Sub": np.subtract,
    "Neg": np.negative,
    "Mul": np.multiply,
    "TrueDiv": np.divide,
    "Reciprocal": np.reciprocal,
    "Sqr": np.square,
    "Sqrt": np.sqrt,
    "Pow": np.power,
    "RoundedMul": np.multiply,
    "RoundedPow": np.power,
    "Abs": np.abs,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Log": np.log,
    "Log1p": np.log1p,
    "Log1mexp": lambda x: np.where(x < -1, np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
    "Sigmoid": special.expit,
    "Softplus": special.softplus,
    "Tanh": np.tanh,
    "GammaLn": special.gammaln,
    "Erf": special.erf,
    "Erfc": special.erfc,
    "Erfcx": special.erfcx,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "DisconnectedGrad": np.positive,
    "Sign": np.sign,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Trunc": np.trunc,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
    "EQ": np.equal,
    "NEQ": np.not_equal,
    "IsNan": np.isnan,
    "IsInf": np.isinf,
}


@cache
def emitted(name):
    """A function that gives the operation's value and then its derivative in each input."""
    operation, n_inputs = OPERATIONS[name], getattr(REFERENCES[name], "nin", 1)
    assembler = Assembler(3)
    source, target, count = assembler.arguments
    for row in assembler.range(0, count, 4):
        inputs = [assembler.memory(source).load(i * count + row, 4) for i in range(n_inputs)]
        results = [operation.value(*inputs)]
        if operation.partial:
            results += [operation.partial(i, results[0], *inputs) for i in range(n_inputs)]
        for line, result in enumerate(map(inputs[0].like, results)):
            number = result if result.element == constants.DOUBLE else result.choose(1, 0)
            assembler.memory(target)[line * count + row] = number
    code = assembler.compile()

    def run(*inputs):
        given, results = np.array(inputs[:n_inputs]), np.empty((3, len(inputs[0])))
        code(given.ctypes.data, results.ctypes.data, len(inputs[0]))
        return results

    return run, n_inputs


@pytest.mark.parametrize("name", sorted(OPERATIONS.keys() - {*TRUTH_INPUTS, "MulAdd"}))
@np.errstate(all="ignore")
def test_value_and_derivative(name):
    (run, n_inputs), reference = emitted(name), REFERENCES[name]
    inputs = np.array([NUMBERS, NUMBERS[::-1]])
    inputs = np.c_[inputs, np.reshape(np.meshgrid(EDGES, EDGES), (2, -1))][:n_inputs]
    rtol = 1e-12 if name == "Pow" else 2e-15
    assert_allclose(run(*inputs)[0], reference(*inputs), rtol=rtol, atol=1e-305)
    if OPERATIONS[name].partial:
        points = np.random.default_rng(1).uniform(-3, 3, (n_inputs, 200))
        for number, step in enumerate(1e-6 * np.abs(points) * np.eye(n_inputs)[..., None]):
            slope = (reference(*points + step) - reference(*points - step)) / (2 * step[number])
            defined = np.isfinite(slope)
            assert defined.sum() > 50
            assert_allclose(run(*points)[1 + number, defined], slope[defined], 1e-5, 1e-8)


def test_exp_and_log_keep_their_digits_over_the_whole_range():
    powers = np.linspace(-707, 709, 40_000)
    assert_allclose(emitted("Exp")[0](powers)[0], np.exp(powers), rtol=1e-15)
    numbers = np.r_[np.exp(powers), 5e-324, 1e-310, 1 - 1e-16, 1.7e308]
    assert_allclose(emitted("Log")[0](numbers)[0], np.log(numbers), rtol=1e-15)


FIT_WITHOUT_WRITING = """
import sys
import numpy as np, pymc as pm, pymc_em

with pm.Model():
    y = np.random.default_rng(0).standard_t(4, 3000) + np.arange(3000) % 2 * 8
    components = pm.StudentT.dist(nu=4, mu=pm.Normal("mu", 0, 10, shape=2))
    pm.Mixture("y", [0.5, 0.5], components, observed=y)
    em = pymc_em.EM()
    assert "compiled" in repr(em) and em.fit(progressbar=False).optimizer_result["success"]
assert "numba" not in sys.modules
"""


@pytest.mark.slow
def test_a_compiled_fit_needs_no_compiler_and_no_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTENSOR_FLAGS", f"base_compiledir={tmp_path}")
    subprocess.run([sys.executable, "-c", FIT_WITHOUT_WRITING], check=True)
    assert not [path for path in tmp_path.rglob("*") if path.suffix in (".so", ".nbc", ".cpp")]
