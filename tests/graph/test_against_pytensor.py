"""Every evaluator, against the `perform` of each operation that it implements."""

from contextlib import contextmanager, suppress
from functools import cache

import numpy as np
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytensor.gradient import NullTypeGradError
from pytensor.graph import Constant, graph_replace
from pytensor.graph.traversal import toposort
from pytensor.graph.utils import MethodNotDefined
from pytensor.scalar import ScalarLoop

from pymc_em.compute.terms.expansion import expand
from pymc_em.compute.terms.fused import FusedPass
from pymc_em.compute.terms.readings import read_by_loop
from pymc_em.graph import numpy_ops
from pymc_em.graph.freeze import Freezer, constant
from pymc_em.graph.function import Function, gradient
from pymc_em.graph.options import OPTIONS, handled_class, is_handled, stock_name
from pymc_em.graph.scalarise import MATRIX_RULES
from pymc_em.graph.simplify import simplified
from pymc_em.graph.spelled_out import spelled_out
from pymc_em.model.lowering.lowerer import Lowerer
from pymc_em.model.lowering.rules import lower
from pymc_em.model.lowering.slots import SlotTable
from pymc_em.model.lowering.values import IndexRequest, new_axes
from pymc_em.model.types.space import Layout
from pymc_em.model.types.term import Factor, Term, TermGraph
from pymc_em.model.types.variables import Quantity
from pymc_em.native.interpreter import CODES
from pymc_em.native.program import OPERATIONS
from tests.graph.operations import ARRAYS, ELEMENTWISE, N_EDGES, N_ROWS, perform

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:SplineWrapper should")
CASES = ELEMENTWISE | ARRAYS


def reals(case):
    return [i for i, value in enumerate(case.usual) if value.dtype == float]


@cache
def expected(name):
    """The values at the usual and the odd inputs; None if PyTensor itself refuses them."""
    case = CASES[name]
    case.run = perform(case.inputs, case.output)
    with suppress(*((TypeError, ValueError) if name in ELEMENTWISE else ())):
        return np.array(case.run(*case.usual)), np.array(case.run(*case.odd))


@cache
def expected_grads(name):
    """Weights, and the gradient of the weighted sum in each real input; NaN where there is none.

    A scalar operation has PyTensor's own at the edges too. Differences check all the others.
    """
    case, (value, _) = CASES[name], expected(name)
    if value.dtype != float or not reals(case):
        return None
    weights, wrt = (
        np.random.default_rng(0).uniform(1, 2, value.shape),
        [case.inputs[i] for i in reals(case)],
    )
    try:
        grads = gradient(case.output, pt.as_tensor(weights), wrt)
    except (NullTypeGradError, NotImplementedError, MethodNotDefined, TypeError):
        if name in ELEMENTWISE:
            return None
    else:
        loops = any(isinstance(getattr(n.op, "scalar_op", 0), ScalarLoop) for n in toposort(grads))
        if (name in ELEMENTWISE and not loops) or not case.by_differences:
            found = perform(case.inputs, grads)(*case.usual)
            if name.startswith("Clip"):  # With crossed limits PyTensor's is not the derivative.
                found = np.where(case.usual[1] > case.usual[2], np.nan, found)
            return weights, [
                np.where(np.isfinite(s + (value if name in ELEMENTWISE else 0)), s, np.nan)
                for s in found
            ]
    grads = []
    for i in reals(case):

        def difference(step, i=i):
            up, down = (
                [v + sign * step if j == i else v for j, v in enumerate(case.usual)]
                for sign in (1, -1)
            )
            return weights * (np.array(case.run(*up)) - case.run(*down)) / 2e-6

        if name in ELEMENTWISE:
            inside = (np.arange(N_ROWS) >= N_EDGES) & (np.arange(N_ROWS) < N_EDGES + 24)
            grads.append(np.where(inside, difference(1e-6), np.nan))
        else:
            steps = 1e-6 * np.eye(case.usual[i].size).reshape(
                case.usual[i].size, *case.usual[i].shape
            )
            grads.append(np.reshape([difference(s).sum() for s in steps], case.usual[i].shape))
    return weights, grads


def agree(found, wanted, name):
    """PyTensor works some functions of flags out in 32 bits or fewer, and we in 64."""
    coarse = wanted.dtype in ("float16", "float32")
    assert np.shape(found) == wanted.shape, name
    assert np.asarray(found).dtype.kind == wanted.dtype.kind.replace("u", "i"), name
    rtol = 8 * np.finfo(wanted.dtype).eps if coarse else 1e-10
    assert_allclose(found, wanted.astype(float), rtol, 1e-13, err_msg=name)


def grads_agree(found, wanted, name):
    for grad, right in zip(found, wanted, strict=True):
        known = np.isfinite(right)
        assert_allclose(
            np.broadcast_to(grad, right.shape)[known], right[known], 1e-5, 1e-7, err_msg=name
        )


@contextmanager
def listing(wrong):
    """All cases share one compilation, so one failure must not hide the others."""
    try:
        yield
    except AssertionError as error:
        wrong.append(" ".join(str(error).split())[:400])


@cache
def frozen(name):
    return Freezer()(CASES[name].output)


class EveryRule(Lowerer):
    def is_table(self, variable):
        return False


def lowered(output):
    lowerer = EveryRule([], SlotTable(Factor("", "data", pt.zeros(())), 1))
    value = lowerer.lower(output, IndexRequest(new_axes(output.type.shape, 2)))
    return pt.broadcast_to(lowerer.columns.graph(value), (*output.type.shape, 1, 1))[..., 0, 0]


def check_function(name, output):
    """One by one, and as a batch in each input."""
    case, wanted = CASES[name], expected(name)
    function = Function(case.inputs, [output])
    for values, right in zip((case.usual, case.odd), wanted):
        agree(function(*values)[0], right, name)
    if wanted[0].shape == wanted[1].shape:
        (found,) = function(*map(np.stack, zip(case.usual, case.odd)))
        agree(np.broadcast_to(found, (2, *wanted[0].shape)), np.stack(wanted), name)
    (found,) = function(np.stack([case.usual[0]] * 2), *case.usual[1:])
    agree(np.broadcast_to(found, (2, *wanted[0].shape))[1], wanted[0], name)


def check_gradient(name, output):
    if known := expected_grads(name):
        case, (weights, wanted) = CASES[name], known
        grads = gradient(output, constant(weights), [case.inputs[i] for i in reals(case)])
        grads_agree(Function(case.inputs, grads)(*case.usual), wanted, name)


@pytest.mark.parametrize("name", CASES)
@np.errstate(all="ignore")
def test_numpy_with_each_rewrite(name):
    if not (wanted := expected(name)):
        return
    case, output = CASES[name], frozen(name)
    if name != "choose":  # Only freezing turns its list into an array.
        check_function(name, case.output)
    check_function(name, short := simplified(output))
    check_gradient(name, short)
    data = dict(zip(case.inputs, map(constant, case.odd)))
    agree(Freezer(data).value(case.output), wanted[1], name)
    if None not in output.type.shape and wanted[0].size:
        check_function(name, by_element := lowered(output))
        if name in ARRAYS:
            check_gradient(name, by_element)
        if not isinstance(output, Constant):
            by_element = lowered(graph_replace(output, data, strict=False))
            agree(Function([], [by_element])()[0], wanted[1], name)


def tape_of(name, n_moving=None):
    """The case on a flat vector, which holds its real inputs or else the first few of those."""
    case, moving = CASES[name], reals(CASES[name])[:n_moving]
    order = moving + [i for i in range(len(case.inputs)) if i not in moving]
    ends = np.cumsum([0, *(case.usual[i].size for i in moving)])
    places = [
        np.arange(a, b).reshape(case.usual[i].shape) for i, a, b in zip(moving, ends, ends[1:])
    ]
    function = Function([case.inputs[i] for i in order], [simplified(frozen(name))])

    def at(values):
        x = np.concatenate([[], *(values[i] for i in moving)], axis=None)
        return function.tape(places, [values[i] for i in order[len(moving) :]]), x

    return at, places


@pytest.mark.parametrize("n_moving", [pytest.param(1, marks=pytest.mark.slow), None])
@np.errstate(all="ignore")
def test_tapes(n_moving):
    wrong, codes, taped = [], set(), set()
    for name in (name for name in CASES if expected(name) and reals(CASES[name])):
        (at, places), case = tape_of(name, n_moving), CASES[name]
        if not at(case.usual)[0]:
            continue
        taped.update(stock_name(getattr(n.op, "core_op", n.op)) for n in toposort([frozen(name)]))
        with listing(wrong):
            for values, right in zip((case.odd, case.usual), expected(name)[::-1]):
                tape, x = at(values)
                found = tape(np.tile(x, (11, 1)))
                assert_array_equal(found, np.broadcast_to(found[0], found.shape), name)
                agree(found[0], right if right.dtype.kind == "f" else 1.0 * right, name)
            codes.update(tape.runs[:, 0].tolist())
            if known := expected_grads(name):
                grad = tape.weighted(x, known[0])[1]
                finite = np.isfinite(sum(case.usual)) if name in ELEMENTWISE else True
                wanted = [np.where(finite, own, np.nan) for own in known[1][:n_moving]]
                grads_agree([grad[own] for own in places], wanted, name)
    assert not wrong, "\n".join(wrong)
    assert not [name for name, code in CODES.items() if code not in codes]
    assert taped >= MATRIX_RULES.keys()


def as_term(names):
    """Each case as one node. Its inputs are columns, and a parameter is added to each real one."""
    parameters, columns, outputs = [], {}, []
    for name in names:
        case, given = CASES[name], {}
        for variable, value in zip(case.inputs, case.usual):
            given[variable] = column = pt.tensor(dtype=variable.dtype, shape=(1, None))
            columns[column] = value
            if value.dtype == float:
                parameters.append(Quantity(str(len(parameters)), pt.dscalar(), None))
                given[variable] = column + parameters[-1].value
        outputs.append(Freezer(given)(frozen(name)).astype("float64"))
    logp = pt.concatenate(outputs)
    graph = TermGraph(tuple(parameters), tuple(columns), None, logp, logp)
    rows = np.arange(N_ROWS)
    return Term("", "data", graph, tuple(columns.values()), (), (), rows, (0,), (N_ROWS,), {})


@pytest.mark.slow
@np.errstate(all="ignore")
def test_kernels():
    names = [name for name in ELEMENTWISE if expected(name) and expand(as_term([name]).graph)]
    term = as_term(names)
    layout = Layout(term.graph.parameters)
    reading, x = read_by_loop(layout, term), np.zeros((1, layout.size))
    assert {step.name for step in reading.part.program.steps} >= OPERATIONS.keys() - {"MulAdd"}
    loaded = FusedPass(layout, [reading], [np.arange(len(names))]).at(x)
    weights, wanted, wrong = np.zeros((1, len(names), N_ROWS)), [], []
    for name, found, own in zip(names, loaded.table()[0], weights[0]):
        value = expected(name)[0][0]
        with listing(wrong):
            agree(found, np.fmax(value, -np.inf) if value.dtype.kind == "f" else 1.0 * value, name)
        given, grads = expected_grads(name) or (0, [np.zeros(N_ROWS)] * len(reals(CASES[name])))
        known = np.isfinite(sum(grads) + sum(CASES[name].usual)) & (np.abs(sum(grads)) < 1e4)
        own[:] = np.where(known, given, 0)
        wanted += [(name, np.where(known, grad, 0).sum()) for grad in grads]
    grad = np.zeros_like(x)
    loaded.weighted(weights).add_to(np.zeros(1), grad, x)
    for found, (name, right) in zip(grad[0], wanted, strict=True):
        with listing(wrong):
            assert_allclose(found, right, 1e-9, 1e-9, err_msg=name)
    assert not wrong, "\n".join(wrong)


@pytest.mark.slow
@np.errstate(all="ignore")
def test_jax():
    jax = pytest.importorskip("jax")
    from pymc_em.backends.device import graphs

    def run(name, usual, odd):
        case, output = CASES[name], frozen(name)

        def of_reals(*values):
            given = dict(zip(case.inputs, usual)) | {
                case.inputs[i]: v for i, v in zip(reals(case), values)
            }
            return graphs.evaluate(output, given)

        value, pull = jax.vjp(of_reals, *(usual[i] for i in reals(case)))
        known = expected_grads(name)
        at_odd = (
            value if name in ELEMENTWISE else graphs.evaluate(output, dict(zip(case.inputs, odd)))
        )
        return value, at_odd, pull(known[0]) if known else ()

    def run_all(given):
        found = {}
        for name, values in given.items():
            with suppress(*graphs.NO_PASS):
                found[name] = run(name, *values)
        return found

    given = {name: (case.usual, case.odd) for name, case in CASES.items() if expected(name)}
    for name in given:  # So that no error of these is taken for a gap in JAX.
        frozen(name), expected_grads(name)
    with jax.enable_x64(True):
        found = jax.jit(run_all).lower(given).compile({"xla_backend_optimization_level": 0})(given)
    used = [node.op for name in found for node in toposort([frozen(name)])]
    used = {
        type(getattr(op, part, op)).__name__ for op in used for part in ("scalar_op", "core_op")
    }
    assert used >= {*graphs.SCALAR, *graphs.PLAIN} - {"Second", "SpecifyShape"}
    wrong = []
    for name, (*values, grads) in found.items():
        with listing(wrong):
            for value, wanted in zip(values, expected(name)):
                # JAX's incomplete gamma function has no value at a shape of zero.
                kept = CASES[name].usual[0] != 0 if name == "GammaInc ff" else ...
                agree(np.asarray(value)[kept], wanted[kept], name)
            if CASES[name].by_differences and (known := expected_grads(name)):
                finite = np.isfinite(sum(CASES[name].usual)) if name in ELEMENTWISE else True
                grads_agree(grads, [np.where(finite, grad, np.nan) for grad in known[1]], name)
    assert not wrong, "\n".join(wrong)


def test_every_operation_and_option_has_a_case():
    ops = [node.op for case in CASES.values() for node in toposort([case.output])]
    ops += [op.core_op for op in ops if hasattr(op, "core_op")]
    for rules in (numpy_ops.implement, spelled_out, lower):
        assert not [kind for kind in rules.registry if not any(isinstance(op, kind) for op in ops)]
    same_result = ("inplace", "overwrite", "view", "destroyhandler", "as_view", "upcast", "spline")
    missing = []
    for name, options in OPTIONS.items():
        own = [op for op in ops if handled_class(type(op)) == name]
        missing += [name] * (not own)
        for option in options.split():
            values = {str(getattr(op, option, None)) for op in own}
            missing += [f"{name}.{option}"] * (
                len(values) < 2 and not option.startswith(same_result)
            )
    fixed_for_max_and_min = {"NonZeroDimsCAReduce.dtype", "NonZeroDimsCAReduce.acc_dtype"}
    assert not set(missing) - fixed_for_max_and_min


@pytest.mark.parametrize("name", ["a user's namesake", "an unknown option"])
def test_what_we_do_not_know_is_left_to_perform(name):
    assert not is_handled(CASES[name].output.owner.op)


def test_a_tape_keeps_the_gradient_of_a_logarithm_of_a_subnormal_number():
    x = pt.tensor(dtype="float64", shape=(2,))
    tape = Function([x], [pt.log(x.prod())]).tape([np.arange(2)])
    grad = tape.weighted(np.array([1e-150, 1e-160]), np.array(1e-300))[1]
    assert_allclose(grad, [1e-150, 1e-140], rtol=1e-9)
