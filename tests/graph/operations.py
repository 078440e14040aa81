"""A small graph for every operation and option that an evaluator implements."""

# Each lambda is called at once.
# ruff: noqa: B023, E731

from dataclasses import dataclass
from itertools import product

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.sparse
import pytensor.tensor as pt
import scipy.sparse
from pymc.distributions.dist_math import SplineWrapper, check_parameters
from pytensor.compile.ops import wrap_py
from pytensor.gradient import disconnected_grad
from pytensor.raise_op import assert_op
from pytensor.scan.utils import until
from pytensor.tensor.basic import AllocEmpty, Choose
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.shape import Shape_i, SpecifyShape
from scipy.interpolate import InterpolatedUnivariateSpline

from pymc_em.graph.numpy_ops import UNCOMPILED
from pymc_em.graph.uncompiled import uncompiled

RNG = np.random.default_rng(0)
EDGES = np.array([0, 1, -1, 2, -2, 0.5, -2.5, 3, 40, np.inf, -np.inf, np.nan])
N_EDGES, N_ROWS = len(EDGES) ** 2, len(EDGES) ** 2 + 48
SPLINE = SplineWrapper(InterpolatedUnivariateSpline([-2.2, 0.1, 3.3], [1, 3, 2], k=1, ext="zeros"))


@dataclass
class Case:
    """`usual` values are smooth places for a gradient. `odd` ones have edge values and ties."""

    inputs: list
    output: object
    usual: list
    odd: list
    by_differences: bool = True
    """False where PyTensor's gradient assumes of the input what a step would break."""


def case(write, *usual, odd=None, by_differences=True):
    usual = [np.asarray(value) for value in usual]
    inputs = [pt.tensor(dtype=str(value.dtype), shape=value.shape) for value in usual]
    if odd is None:
        odd = [
            np.where(
                RNG.random(v.shape) < 0.6, RNG.choice(EDGES[[0, 1, 1, 2, 9, 10, 11]], v.shape), v
            )
            if v.dtype == float
            else np.flip(v)
            for v in usual
        ]
    outputs = write(*inputs)
    if isinstance(outputs, list | tuple):
        outputs = pt.concatenate([pt.as_tensor(output).ravel() for output in outputs])
    return Case(inputs, outputs, usual, [np.asarray(value) for value in odd], by_differences)


def perform(inputs, outputs):
    with uncompiled():
        return pytensor.function(inputs, outputs, UNCOMPILED, on_unused_input="ignore")


def subclasses(kind):
    for child in kind.__subclasses__():
        yield child
        yield from subclasses(child)


def column(kind, position):
    """Every pair of edge values, and then ordinary ones."""
    edges = [EDGES.repeat(len(EDGES)), np.tile(EDGES, len(EDGES))]
    edges = edges[position] if position < 2 else RNG.choice(EDGES, N_EDGES)
    values = np.r_[edges, RNG.uniform(0, 1, 24), RNG.uniform(-3, 6, 24)]
    whole = np.nan_to_num(values).clip(-4, 9).astype(int)
    return {"f": values, "i": whole, "b": whole > 0}[kind][None]


def elementwise(write, kinds):
    values = [column(kind, position) for position, kind in enumerate(kinds)]
    return case(write, *values, odd=values)


def scalar_cases():
    """PyTensor's scalar operations are found by search, so a new one needs no entry here."""
    for kind in dict.fromkeys(subclasses(ps.ScalarOp)):
        name = kind.__name__
        if not kind.__module__.startswith("pytensor.scalar") or kind.impl is ps.ScalarOp.impl:
            continue
        if issubclass(kind, ps.Cast | ps.basic.ScalarInnerGraphOp | ps.Complex):
            continue
        sizes = [kind.nin] if kind.nin > 0 else [2, 3]
        patterns = [("f", "f"), ("i", "f"), ("i", "i"), ("b", "f"), ("b", "b")]
        if kind.__module__.endswith("math") and name != "PolyGamma":  # Special functions.
            patterns = patterns[:1] if kind.nin > 1 else patterns[:3]
        for kinds in {first * (n - 1) + last for n in sizes for first, last in patterns}:
            try:
                yield f"{name} {kinds}", elementwise(Elemwise(kind()), kinds)
            except TypeError:  # It takes no such types.
                continue
    for source, target in product("fib", ["float64", "int64", "bool"]):
        write = lambda x: pt.switch(abs(x) < 99, x, 0).astype(target)
        yield f"Cast {source} {target}", elementwise(write, source)


REWRITTEN = {
    "log of exp": (lambda x: pt.log(pt.exp(x)), "f"),
    "log of exp of a count": (lambda n: pt.log(pt.exp(n)) ** -1, "i"),
    "log of a sigmoid": (lambda x: pt.log(pt.sigmoid(x)), "f"),
    "log of a complement": (lambda x: pt.log(1 - x), "f"),
    "log of one less exp": (lambda x: pt.log(1 - pt.exp(x)), "f"),
    "log of a share": (lambda x, y: pt.log(pt.exp(x / 9) / pt.clip(y, -1, 9)), "if"),
    "log1p of exp": (lambda x: pt.log1p(pt.exp(x)), "f"),
    "log1p of a sigmoid": (lambda x: pt.log1p(-pt.sigmoid(pt.minimum(x, 9))), "f"),
    "complement of a sigmoid": (lambda x: 1 - pt.sigmoid(x), "f"),
    "complement twice": (lambda x: (1 - (1 - x)) + x, "b"),
    "square": (lambda x: x**2, "f"),
    "square of a flag": (lambda x: x**2 + x, "b"),
    "known branch": (lambda x, y: pt.switch(np.True_, x, y) + x, "bf"),
    "known flags": (lambda x: (x | np.True_) & (x & np.True_) & ~(x & np.False_), "b"),
    "opposite flag": (lambda x: ~(x > 0), "f"),
    "idle numbers": (lambda x: (x + 0.0) * 1.0 / 1.0 - 0.0, "f"),
    "reciprocal twice": (lambda x: 2 / pt.reciprocal(3 * x), "f"),
    "log of a rate": (lambda x: pt.log(3 * pt.exp(x)), "f"),
    "floor of a power": (lambda x, y: pt.floor(abs(x * 1.0) ** y), "ii"),
    "floor of a ratio": (lambda n: pt.floor(49.0 * n / np.float64(49)), "i"),
    "floor of a line": (lambda n: pt.floor(n / np.float64(10) * 10 - n), "i"),
    "tie of a ratio": (lambda n: (n + 48.0) / np.float64(49) >= 1, "i"),
    "lookup": (lambda n: pt.constant(np.arange(10.0))[n], "i"),
    "spline": (SPLINE, "f"),
    "no gradient": (lambda x: disconnected_grad(x) * x, "f"),
}
ELEMENTWISE = dict(sorted(scalar_cases())) | {k: elementwise(*v) for k, v in REWRITTEN.items()}

T, M, V = RNG.normal(size=(2, 3, 4)), RNG.normal(size=(3, 4)), RNG.normal(size=4)
SQUARE, EMPTY = RNG.normal(size=(3, 3)) / 2 + 2 * np.eye(3), np.zeros((0, 3))
COUNTS, FLAGS, INDEX = (
    RNG.integers(-3, 4, (3, 4)),
    RNG.random((3, 4)) < 0.5,
    np.array([2, -1, 0, 0]),
)
INDICES = {
    "number": np.s_[-1],
    "slices": np.s_[1:, ::-2],
    "no rows": np.s_[2:1],
    "repeats": np.s_[INDEX],
    "repeats across": np.s_[:, INDEX],
    "pairs": np.s_[INDEX, INDEX[::-1]],
    "block": np.s_[INDEX[:, None], [1, 3]],
    "number and array": np.s_[1, INDEX],
    "mask": np.s_[FLAGS],
    "mask of rows": np.s_[np.array([True, False, True])],
    "no indices": np.s_[INDEX[:0]],
}
WRITING = {
    "set": pt.set_subtensor,
    "add": pt.inc_subtensor,
    "add once": lambda x, y: pt.inc_subtensor(x, y, ignore_duplicates=True),
}


def index_cases():
    for name, at in INDICES.items():
        yield f"read {name}", case(lambda x, at=at: x[at], M)
        for how, write in WRITING.items():
            new = RNG.normal(size=M[at].shape)
            yield f"{how} {name}", case(lambda x, y, at=at, write=write: write(x[at], y), M, new)
    yield "read apart", case(lambda x: x[[1, 0], :, [3, -1]], T)
    moving = {
        "number": (lambda x, i: x[i[1]], M[0]),
        "array": (lambda x, i: x[:, i], M),
        "each row": (lambda x, i: x[np.arange(3), i[:3]], V[:3]),
        "slice": (lambda x, i: x[i[0] :], 1.5),
        "mask": (lambda x, i: x[:, i > 0], 1.5),
    }
    for name, (pick, new) in moving.items():
        yield (
            f"read moving {name}",
            case(lambda x, i, pick=pick: pick(x, i).sum(-1 if name != "slice" else 0), M, INDEX),
        )
        for how, write in WRITING.items():
            writing = lambda x, y, i, pick=pick, write=write: write(pick(x, i), y)
            yield f"{how} moving {name}", case(writing, M, new, INDEX)
    yield "add counts", case(lambda x: x[INDEX].inc(2), COUNTS)
    yield "set flags", case(lambda x, y: x[:].set(y) + y, M, FLAGS)
    yield "add to nothing", case(lambda x: x[INDEX[:0]].inc(1.0), EMPTY)


def reduction_cases():
    for name in ("sum", "prod", "max", "min", "all", "any", "argmax"):
        for values, axis in [(T, None), (T, (0, 2)), (M, -1), (COUNTS, 0), (FLAGS, 1)]:
            write = lambda x: getattr(pt, name)(x, axis=axis)
            yield f"{name} {values.dtype} {axis}", case(write, values)
    for name in ("sum", "prod", "all", "any", "logsumexp"):
        yield f"{name} of nothing", case(lambda x: getattr(pt, name)(x, axis=0), EMPTY)
    yield "min by its own name", case(pt.math.Min((0,)), M)
    yield "max from the lowest", case(lambda x: x.max(0, initial=-np.inf), EMPTY)
    yield "sum as counts", case(lambda x: pt.sum(x, 0, "int64"), 3 * M, odd=[M])
    yield "sum as reals", case(lambda x: pt.sum(x, 0, "float64") ** -1, COUNTS)
    yield "product without zeros", case(lambda x: pt.prod(x, 0, no_zeros_in_input=True), M)
    yield "sum of repeats", case(lambda x: CAReduce(ps.add, (0,))(pt.alloc(x, 3, 4)), V)
    yield "sum of flags as a flag", case(CAReduce(ps.add, (0,)), FLAGS)
    yield "bits in common", case(CAReduce(ps.and_, (0,)), COUNTS)
    for name, axis in product(["softmax", "log_softmax", "logsumexp"], [None, 0]):
        odd = np.where(FLAGS, -np.inf, 800 * M)
        yield (
            f"{name} {axis}",
            case(lambda x: getattr(pt.special, name)(x, axis=axis), M, odd=[odd]),
        )
    yield "logaddexp", case(pt.logaddexp, M, V)
    for mode, (values, axis) in product(["add", "mul"], [(M, 0), (COUNTS, 1), (FLAGS, 1)]):
        yield f"running {mode} {values.dtype}", case(CumOp(axis=axis, mode=mode), values)
    for name, (axis, kind) in product(["sort", "argsort"], [(0, "quicksort"), (-1, "stable")]):
        yield f"{name} {kind}", case(lambda x: getattr(pt, name)(x, axis, kind), M)
    for side in ("left", "right"):
        yield f"search {side}", case(lambda a, x: pt.searchsorted(pt.sort(a), x, side), V, M)
    yield "einsum", case(lambda x, y: pt.einsum("a,na,nb,b->n", y, x, x, y), M, V)
    yield "interpolation", case(lambda x, y: pt.interp(x, np.arange(-1.0, 3), y), M, V)
    pick = pt.vectorize(lambda row, at: row[at], "(a),()->()")
    yield "a pick from each row", case(lambda x: pick(x, (x[:, 0] > 0).astype(int)), M)


def matrix_cases():
    linalg, singular = pt.linalg, np.array([[1.0, 2, 0], [2, 0, 0], [0, 0, 0]])
    for lower in (True, False):
        factor = lambda a: linalg.cholesky(a + a.T, lower=lower)
        yield f"cholesky {lower}", case(factor, SQUARE, odd=[singular])
        for right, unit in [(M, False), (V[:3], True)]:
            options = {"lower": lower, "unit_diagonal": unit}
            solve = lambda a, b: linalg.solve_triangular(a, b, **options)
            yield f"triangular {lower} {unit}", case(solve, SQUARE, right, odd=[-SQUARE, 0 * right])
        for kind in ("gen", "sym", "pos", "tridiagonal"):
            options, right = {"lower": lower, "assume_a": kind}, M[:, :3] if lower else V[:3]
            solve = lambda a, b: linalg.solve(a + a.T, b, **options)
            settings = {"odd": [SQUARE.T, right], "by_differences": kind != "tridiagonal"}
            yield f"solve {lower} {kind}", case(solve, SQUARE, right, **settings)
            solve = lambda a, b: linalg.solve(a, b, **options)
            settings["by_differences"] = kind == "gen"
            yield f"solve lopsided {lower} {kind}", case(solve, SQUARE, right, **settings)
    for name, write in {"inverse": linalg.inv, "exponential": linalg.expm}.items():
        yield name, case(write, SQUARE, odd=[-9 * SQUARE])
    yield "determinant", case(linalg.det, SQUARE, odd=[singular])
    yield "log determinant", case(lambda a: linalg.SLogDet()(a), -SQUARE, odd=[singular])
    yield (
        "many triangles",
        case(
            lambda a, b: linalg.solve_triangular(a, b, b_ndim=1),
            SQUARE,
            T.reshape(8, 3).repeat(2, 0),
            odd=[-SQUARE, np.ones((16, 3))],
        ),
    )
    square = lambda v: linalg.cholesky((L := pt.zeros((2, 2))[np.tril_indices(2)].set(v)) @ L.T)
    yield "cholesky of a square", case(square, V[:3], odd=[-V[:3]])
    yield "product", case(pt.dot, SQUARE, M)
    yield "product of stacks", case(pt.matmul, SQUARE, T)
    yield "product of flags", case(lambda a, b: pt.dot(a, b.T), FLAGS, ~FLAGS[::-1])
    yield "product with nothing", case(lambda a: pt.dot(a.T, a), EMPTY)
    design = pytensor.sparse.as_sparse(scipy.sparse.csr_matrix(SQUARE * FLAGS[:, :3]))
    yield "sparse product", case(lambda x: pytensor.sparse.dot(design, x), M, odd=[-M])
    yield (
        "structured product",
        case(lambda x: pytensor.sparse.structured_dot(design, x), M, odd=[-M]),
    )
    for offset, axes in [(0, (0, 1)), (-1, (2, 1))]:
        yield f"diagonal {offset}", case(lambda x: pt.diagonal(x, offset, *axes), T)
        yield f"diagonal matrix {offset}", case(lambda x: pt.diag(x, offset), V)


def scan(step, sequences, initial=None, shared=None, **options):
    return pytensor.scan(step, sequences, initial, shared, return_updates=False, **options)


def several_states(x, y):
    def step(now, slow2, slow1, fast, last):
        return slow2 / 2 + slow1 * y[0], pt.tanh(fast + slow1), now, fast * last

    return scan(step, x, [{"initial": y[:2], "taps": [-2, -1]}, y[2], y[3], None])


class Dot(pt.math.Dot):
    """A user's operation that has the name and the class of one that we know."""

    def perform(self, node, inputs, storage):
        storage[0][0] = -(inputs[0] @ inputs[1])

    def pullback(self, inputs, outputs, grads):
        return [-(grads[0] @ inputs[1].T), -(inputs[0].T @ grads[0])]


class Scaled(CumOp):
    """A known operation with an option that we have never heard of."""

    __props__ = (*CumOp.__props__, "scale")
    scale = 2


OTHERS = {
    "shuffle": case(lambda x: x[:1].dimshuffle(2, "x", 1), T),
    "transpose": case(lambda x: x.T, M),
    "reshape": case(lambda x: [x.reshape((4, -1)), x.reshape((2, 1, 12))[1]], T),
    "many moves": case(
        lambda x, y: pt.concatenate([x.T[::-1].T[1:].T[::2].T[::-1].T, y[:2, None]], 1), M, V
    ),
    "fill": case(lambda x: pt.alloc(x, 2, 3, 4), V),
    "empty": case(lambda x: [AllocEmpty(k)(4)[:].set(x.astype(k)) for k in ("float64", "bool")], V),
    "shapes": case(lambda x: [x.shape, Shape_i(0)(x), Shape_i(1)(x), SpecifyShape()(x, 3, 4)], M),
    "scalars": case(lambda x: pt.tensor_from_scalar(2 * pt.scalar_from_tensor(x[0])), V),
    "ranges": case(lambda n: [pt.arange(n, 9, 2), pt.arange(n, 4, 0.5)], 1, odd=[-1]),
    "identity": case(lambda k: [pt.eye(2, 3, k), pt.eye(2, 3, k, "int64")], 1, odd=[-1]),
    "nonzero": case(lambda x: [part.sum() for part in (x > 0).nonzero()], M),
    "vectors": case(lambda x, n: [pt.stack([x[0], n[1], 2]), pt.stack([n[0], n[1]])], V, INDEX),
    "join": case(lambda x, n: pt.concatenate([x, n, x[:, :0]], -1), M, COUNTS),
    "split": case(lambda x: pt.split(x, [1, 0, 3], axis=1)[::-1], M),
    "split in one": case(lambda x: pt.split(x, [3], axis=0), M),
    "repeat": case(lambda x: [pt.repeat(x, [2, 0, 1], 0), pt.repeat(x, [1, 2, 0, 1], 1)], M),
    "join axes": case(lambda x: [pt.join_dims(x, 0, 2), pt.join_dims(x, 2, 0)], T),
    "split axes": case(lambda x: [pt.split_dims(x, (2, 2), 1), pt.split_dims(x, (3, 1), 0)], M),
    "choose": case(lambda i, x: pt.choose(i % 3, [x[0], x[1], 2.0 * x[2]]), INDEX, M),
    "choose wrap": case(Choose("wrap"), 2 * INDEX, M),
    "choose clip": case(Choose("clip"), 2 * INDEX, M),
    "if": case(lambda t, x: pytensor.ifelse(t > 0, x, -2 * x), 1, V, odd=[0, V]),
    "if for two": case(lambda t, x: pytensor.ifelse(t > 0, [x, x[1:]], [-x, x[:3]]), 0, V),
    "checks": case(lambda x: check_parameters(x, x < 9) + assert_op(x, x[0] < 9), V, odd=[-V]),
    "check of counts": case(lambda x, n: x[assert_op(n, x[0] < 9)], V, INDEX, odd=[-V, INDEX]),
    "distinct values": case(lambda x: pt.unique(x).sum(), V, odd=[np.ones(4)]),
    "black box": case(wrap_py([pt.dvector], [pt.dvector])(np.sinc), V, odd=[-V]),
    "black box of int32": case(
        lambda x, n: x[wrap_py([pt.ivector], [pt.ivector])(np.abs)(n.astype("int32"))], V, INDEX
    ),
    "a user's namesake": case(Dot(), SQUARE, M),
    "an unknown option": case(Scaled(axis=0), V),
    "scan as a map": case(lambda i, x: scan(lambda j, y: y[j] ** 2, i, None, x), INDEX, M),
    "scan with taps": case(
        lambda x: scan(lambda a, b: a - 2 * b, {"input": x, "taps": [-2, 1]}), V
    ),
    "scan backwards": case(lambda x: scan(lambda a, s: s / 2 + a, x, x[0], go_backwards=True), M),
    "scan of several states": case(several_states, V, -V),
    "scan of a check": case(lambda x: scan(lambda a: check_parameters(a, a < 9), x), V, odd=[-V]),
    "scan of growing slices": case(
        lambda x: scan(lambda t, y: y[:t].sum(), pt.arange(4), None, x), V
    ),
    "scan of a constant": case(lambda x: scan(lambda y: 2 * y, None, None, x, n_steps=3), V),
    "scan until": case(lambda x: scan(lambda a: (a, until(a > 99)), x), V, odd=[-V]),
}
ARRAYS = dict([*index_cases(), *reduction_cases(), *matrix_cases()]) | OTHERS
