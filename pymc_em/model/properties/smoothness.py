"""Find the parameters along which the likelihood's gradient is a poor guide."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pytensor.scalar as ps
from pytensor.gradient import DisconnectedGrad
from pytensor.graph import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar.math import GammaLn, Sigmoid, Softplus
from pytensor.tensor import TensorConstant
from pytensor.tensor.basic import Alloc, Join, MakeVector
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.shape import Reshape, SpecifyShape

from pymc_em.graph.numpy_ops import READS
from pymc_em.graph.stable import (
    COMPARISONS,
    HINGES,
    ROUNDING_OPS,
    operands,
    operation,
    single_value,
    unwrapped,
)
from pymc_em.model.types.space import ParameterSpace
from pymc_em.model.types.term import Term, TermGraph

POSITIVE = (ps.Exp, ps.Sqr, ps.Sqrt, Sigmoid, Softplus)
KEEP_SIGNS = (
    *(ps.Mul, ps.TrueDiv, ps.Reciprocal, ps.Pow, ps.Neg, ps.Abs, ps.Sign, ps.Switch, ps.Cast),
    *(DimShuffle, Alloc, Join, MakeVector, Reshape, SpecifyShape, CheckAndRaise, *READS),
)
"""Their results cross zero only where an input does."""
FEW_TURNS = 3
"""A label with no more values than this counts no turns."""
GUARD = 1e-5
"""A limit this near to zero, or to a probability of one, is there against rounding."""


@dataclass(frozen=True)
class Smoothness:
    """Names of parameters."""

    jumps: frozenset[str]
    """Compared with the data, as a threshold or a bound of the support is."""
    periodic: frozenset[str]
    """Inside a periodic function of the data, as a frequency is."""
    hinges: frozenset[str]
    """Set against the data in a maximum or a minimum, as the knot of a broken line is."""
    shapes: frozenset[str]
    """Inside a log-gamma function, whose differences lose their digits as it grows."""


def find_smoothness(terms: Sequence[Term]) -> Smoothness:
    """Read it from the terms' graphs."""
    jumps, periodic, hinges, shapes = (set[str]() for _ in range(4))
    for graph in (term.graph for term in terms):
        for both in _choices(graph.logp):
            jumps |= _compared(graph, both)
        for variable in ancestors([graph.logp]):
            if sides := operands(variable, COMPARISONS):
                jumps |= _set_against_data(graph, sides)
            elif (angle := operands(variable, (ps.Sin, ps.Cos))) and _reads_data(graph, angle):
                periodic |= _parameters(graph, angle)
            elif (cycle := operands(variable, ps.Mod)) and _reads_data(graph, cycle):
                names = _parameters(graph, cycle) if variable.dtype == "float64" else set()
                periodic, jumps = periodic | names, jumps | names
            elif sides := operands(variable, HINGES):
                hinges |= _set_against_data(graph, sides)
            elif argument := operands(variable, GammaLn):
                shapes |= _parameters(graph, argument)
            elif summands := operands(variable, (ps.Add, ps.Sub)):
                periodic |= _wrapped(graph, summands)
    return Smoothness(*map(frozenset, (jumps, periodic, hinges, shapes)))


def _wrapped(graph: TermGraph, summands: Sequence[Variable]) -> set[str]:
    """The slopes beside whole turns, as in ``slope * x - 2 * pi * k`` for a label `k`."""

    def counts_turns(v: Variable) -> bool:
        if v.ndim < 2 or v.type.shape[-1] != 1 or (v.type.shape[-2] or 0) <= FEW_TURNS:
            return False
        return set(ancestors([v])).isdisjoint(graph.inputs)

    if not any(map(counts_turns, summands)):
        return set()
    products = filter(None, (operands(v, (ps.Mul, ps.TrueDiv)) for v in ancestors(summands)))
    return _parameters(graph, [v for own in products if _reads_data(graph, own) for v in own])


def compared_data(terms: Sequence[Term], names: Iterable[str]) -> list[np.ndarray]:
    """The arrays that these parameters are set against."""
    found = []
    for term in terms:
        pairs = (operands(v, (*COMPARISONS, *HINGES)) for v in ancestors([term.graph.logp]))
        pairs = (own for own in pairs if own and _compared(term.graph, own) & set(names))
        read = set(ancestors(sides := [side for own in pairs if own for side in own]))
        found += [array for v, array in zip(term.graph.columns, term.columns) if v in read]
        found += _shared_data(sides)
    return found


def has_jumps(output: Variable, variable: Variable | None) -> bool:
    """Whether `variable` reaches the output through a comparison or a rounding."""
    steps = [
        v
        for v in ancestors([output])
        if getattr(v, "dtype", "") in ("bool", "int64") or operands(v, ROUNDING_OPS)
    ]
    return variable in set(ancestors(steps))


def may_kink(graphs: Sequence[Variable], is_positive: Mapping[Variable, bool]) -> bool:
    """Whether a maximum, an absolute value or the like reads one of these inputs, outside a check.

    PyMC takes the sign of many a scale, which makes no kink if that cannot cross zero.
    """
    tests = [v for v in ancestors(graphs) if getattr(v, "dtype", "") == "bool"]
    # These are the signs of a Cholesky factor's diagonal, which changes only through a pole.
    tests += [v for v in ancestors(graphs) if v.owner and isinstance(v.owner.op, DisconnectedGrad)]
    crosses = {variable: not positive for variable, positive in is_positive.items()}
    for node in toposort(graphs, tests):
        if not (read := [crosses[v] for v in node.inputs if v in crosses]):
            continue
        op = operation(node)
        if isinstance(op, (*HINGES, ps.Abs, ps.Sign)) and any(read):
            return True
        if isinstance(op, HINGES) and not _is_guard(node):
            return True
        keeps_sign = isinstance(op, POSITIVE) or (
            isinstance(op, KEEP_SIGNS + HINGES) and not any(read)
        )
        keeps_sign |= _is_sum_of_positives(node)
        crosses |= dict.fromkeys(node.outputs, not keeps_sign)
    return False


def _is_sum_of_positives(node: Apply) -> bool:
    def is_positive(v: Variable) -> bool:
        if isinstance(v, Constant):
            return bool(np.all(v.data >= 0))
        return bool(v.owner and (operands(v, POSITIVE) or _is_sum_of_positives(v.owner)))

    return isinstance(operation(node), ps.Add) and all(map(is_positive, node.inputs))


def _is_guard(node: Apply) -> bool:
    """Whether it only keeps a positive value from rounding to zero, or a probability to one."""
    value, *limits = sorted(node.inputs, key=lambda v: isinstance(v, Constant))
    if len(numbers := [v.data for v in limits if isinstance(v, Constant)]) < len(limits):
        return False
    op = operation(node)
    low, high = (0, *numbers) if isinstance(op, ps.Minimum) else (*numbers, np.inf)[:2]
    top = 1 - GUARD if operands(unwrapped(value, DimShuffle), Sigmoid) else np.inf
    return bool(np.all(low <= GUARD) and np.all(high >= top))


def kinks_in_effects(term: Term) -> bool:
    """The same for a term's continuous latents, which may also be compared with the data."""
    graph = term.graph
    if graph.draws is None:
        return False
    compared = [v for sides in _choices(graph.logp) for v in _beside_data(graph, sides)]
    if term.kind == "data" and graph.draws in ancestors(compared):
        return True
    is_positive = all(np.min(slot.latent.domain.low) >= 0 for slot in term.effects)
    return may_kink([graph.logp], {graph.draws: is_positive})


def picks_out_counts(term: Term) -> bool:
    """Whether it may favour scattered values of a count, which a search among some would miss."""
    graph = term.graph
    for variable in ancestors([graph.logp]) if term.effects else ():
        if sides := operands(variable, (ps.EQ, ps.NEQ)):
            others = [side for side in sides if graph.draws not in ancestors([side])]
            if len(others) == 1 and _reads_data(graph, others):
                return True
        elif sides := operands(variable, (*ROUNDING_OPS, ps.Mod, ps.IntDiv)):
            is_idle = len(sides) == 1 and (sides[0].dtype == "int64" or operands(variable, ps.Sign))
            if not is_idle and graph.draws in ancestors(sides):
                return True
    return False


def _choices(graph: Variable) -> Iterator[Sequence[Variable]]:
    """The sides of each comparison that picks a value, as a check of the support does not."""
    tests = []
    for node in toposort([graph]):
        if isinstance(node.op, Elemwise) and node.outputs[0].dtype != "bool":
            if not any(single_value(unwrapped(v, DimShuffle)) == -np.inf for v in node.inputs):
                tests += [v for v in node.inputs if v.dtype == "bool"]
    return filter(None, (operands(v, COMPARISONS) for v in ancestors(tests)))


def coordinates_of(space: ParameterSpace, names: Iterable[str]) -> np.ndarray:
    """Where in `u` these parameters lie."""
    flags = np.zeros(space.size, bool)
    for name in names:
        flags[space.blocks[name]] = True
    return np.flatnonzero(flags)


def _set_against_data(graph: TermGraph, sides: Sequence[Variable]) -> set[str]:
    """The parameters in ``x < c`` or ``x - c < 0``, but not in a check such as ``rate >= 0``."""
    return _parameters(graph, _beside_data(graph, sides))


def _compared(graph: TermGraph, sides: Sequence[Variable]) -> set[str]:
    """Also those on both sides, as in ``abs(x - middle) < width``. A check may look like that."""
    if all(_parameters(graph, [side]) for side in sides) and _reads_data(graph, sides):
        return _parameters(graph, sides)
    return _set_against_data(graph, sides)


def _beside_data(graph: TermGraph, sides: Sequence[Variable]) -> Sequence[Variable]:
    """The two sides, if one of them is data alone."""
    varying = [v for v in sides if not (isinstance(v, Constant) and np.unique(v.data).size == 1)]
    if len(varying) == 1:
        varying = operands(varying[0], (ps.Sub, ps.Add)) or []
    has_data = any(_reads_data(graph, [v]) and not _parameters(graph, [v]) for v in varying)
    return varying if has_data else []


def _parameters(graph: TermGraph, variables: Sequence[Variable]) -> set[str]:
    read = set(ancestors(variables))
    return {parameter.name for parameter in graph.parameters if parameter.value in read}


def _reads_data(graph: TermGraph, variables: Sequence[Variable]) -> bool:
    return bool(_shared_data(variables)) or not set(ancestors(variables)).isdisjoint(graph.columns)


def _shared_data(variables: Sequence[Variable]) -> list[np.ndarray]:
    """The arrays among their inputs that all rows share, such as the times of a panel."""
    arrays = (v.data for v in ancestors(variables) if isinstance(v, TensorConstant))
    return [own for own in arrays if own.size > 3 and np.unique(own).size > 3]
