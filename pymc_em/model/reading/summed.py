"""Find the mixture in a log-probability that was summed by hand, so that it can have a label."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar.math import BetaInc, Erf, Erfc, Erfcx
from pytensor.scan.op import Scan
from pytensor.tensor.basic import Alloc, Join
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Sum

from pymc_em.graph.freeze import Freezer, constant, free_inputs
from pymc_em.graph.stable import operands, single_value
from pymc_em.model.reading.densities import Limit, log_terms
from pymc_em.model.reading.mixtures import pick


@dataclass(frozen=True)
class SummedMixture:
    """A log-probability that equals ``around(logsumexp(table, -1))``.

    `around` only adds to its argument or rules it out, so the sum can be taken last.
    """

    table: Variable
    around: Callable[[Variable], Variable]

    @property
    def n_components(self) -> int:
        return self.table.type.shape[-1]

    def given(self, label: Variable, empty: np.ndarray | None = None) -> tuple[Variable, Variable]:
        """The log-weight of each row's `label`, and the rest of the log-probability.

        The weights of `empty` rows are made to add up to one, since those rows drop out.
        """
        freezer, shape, weights = Freezer(), self.table.type.shape, _weights(self.table)
        log_weights = freezer(_rebuilt(self.table, weights.__contains__))
        densities = freezer(_rebuilt(self.table, lambda addend: addend not in weights))
        if empty is not None:
            totals = pt.logsumexp(log_weights, -1, keepdims=True)
            log_weights = freezer(log_weights - pt.switch(constant(empty[..., None]), totals, 0.0))
        if log_weights.type.shape[-1] == 1:  # Equal weights must still read the label.
            log_weights = freezer(log_weights + constant(np.zeros(shape[-1])))
        log_weight, chosen = (pick(table, label, label.ndim) for table in (log_weights, densities))
        return freezer(log_weight), freezer(self.around(chosen))


def find_mixture(logp: Variable, limit: Limit | None) -> SummedMixture | None:
    """The mixture of each element of a frozen array, if it is the logarithm of a sum.

    Given a `limit`, plain terms may be densities too, unless more is added to each row: they are
    then likelier to be hazards.
    """
    node, shape = logp.owner, logp.type.shape
    if node is None or not shape or None in shape:
        return None
    if (table := summed_table(logp)) is None and limit:
        table = log_terms(logp, limit)
    if table is not None:
        # The last step of a forward recursion is such a sum too, but over no components.
        recursive = any(isinstance(step.op, Scan) for step in toposort([table]))
        return None if recursive or table.type.shape[-1] < 2 else SummedMixture(table, lambda v: v)
    if sum(part.type.shape == shape for part in operands(logp, (ps.Add, ps.Sub)) or ()) > 1:
        limit = None
    for at in _passed_on(logp):
        if node.inputs[at].type.shape == shape and (inner := find_mixture(node.inputs[at], limit)):
            break
    else:
        return None
    before, after, around = node.inputs[:at], node.inputs[at + 1 :], inner.around
    return SummedMixture(inner.table, lambda v: node.op(*before, around(v), *after))


def find_response(logp: Variable) -> np.ndarray | None:
    """The data from which `logp` measures a distance, as in ``(y - mu) ** 2``, by its own rows."""
    shape = logp.type.shape
    if not shape or operands(logp, (ps.Mul, ps.TrueDiv)):  # Weighted rows are no densities.
        return None
    rows, distances, tails = tuple(n for n in shape if n != 1), [], []
    for variable in ancestors([logp]):
        factors = operands(variable, ps.Mul) or []
        distances += operands(variable, (ps.Sqr, ps.Abs)) or []
        distances += [factor for factor in factors if factors.count(factor) > 1]
        tails += operands(variable, (Erf, Erfc, Erfcx, BetaInc)) or []
    censored = set(ancestors(tails))  # A limit that rows share is no tie.
    for variable in ancestors(distances):
        for side in (variable not in censored and operands(variable, ps.Sub)) or []:
            if isinstance(side, Constant) and (data := side.data.squeeze()).ndim:
                if data.shape[: len(rows)] == rows:
                    return np.asarray(data, float).reshape(shape + data.shape[len(rows) :])
    return None


def _passed_on(logp: Variable) -> list[int]:
    """The positions of the inputs that the last operation adds to, or replaces by -inf."""
    if parts := operands(logp, ps.Add):
        return list(range(len(parts)))
    if parts := operands(logp, ps.Switch):
        return [at for at in (1, 2) if single_value(parts[3 - at]) == -np.inf]
    return [0] if operands(logp, ps.Sub) or isinstance(logp.owner.op, CheckAndRaise) else []


def summed_table(total: Variable) -> Variable | None:
    """The terms of a log-sum-exp along their last axis, with or without its shift by the top."""
    log, *shift = operands(total, ps.Add) or [total]
    node = (operands(log, ps.Log) or [None])[0]
    if not (node is not None and (node := node.owner) and isinstance(node.op, Sum)):
        return None
    axes, (table,) = node.op.axis or (), operands(node.inputs[0], ps.Exp) or [None]
    if table is None or len(axes) != 1:
        return None
    if shift:
        table, top = operands(table, ps.Sub) or (None, None)
        if len(shift) > 1 or not shift[0].owner or shift[0].owner.inputs != [top]:
            return None
        if shift[0].owner.op != node.op:
            return None
    freezer, axis = Freezer(), min(axes)
    if table.owner and isinstance(table.owner.op, Join) and table.owner.op.axis == axis:
        # In logaddexp(logaddexp(a, b), c), all three are components.
        parts = [_inner_table(part, axis) for part in table.owner.inputs]
        return freezer(pt.concatenate(parts, -1))
    return freezer(pt.moveaxis(table, axis, -1))


def _inner_table(part: Variable, axis: int) -> Variable:
    node, order = part.owner, [*range(part.ndim - 1)]
    order.insert(axis, "x")  # type: ignore[arg-type]
    if node and isinstance(node.op, DimShuffle) and list(node.op.new_order) == order:
        if (inner := summed_table(node.inputs[0])) is not None:
            return inner
    return pt.moveaxis(part, axis, -1)


def _parts(variable: Variable) -> list[Variable]:
    """The inputs of a sum, a difference or a rearrangement."""
    node = variable.owner
    if node and isinstance(node.op, DimShuffle | Alloc):
        return node.inputs[:1]
    joined = node.inputs if node and isinstance(node.op, Join) else []
    return operands(variable, (ps.Add, ps.Sub)) or joined


def _addends(variable: Variable) -> Iterator[Variable]:
    if not (parts := _parts(variable)):
        yield variable
    for part in parts:
        yield from _addends(part)


def _weights(table: Variable) -> set[Variable]:
    """The addends that are the same in every row, and share no parameter with one that is not."""
    addends, lengths = set(_addends(table)), set(table.type.shape[:-1]) - {1}
    by_row = {addend for addend in addends if lengths.intersection(addend.type.shape)}
    read = free_inputs(by_row)
    return {addend for addend in addends - by_row if read.isdisjoint(ancestors([addend]))}


def _rebuilt(variable: Variable, keep: Callable[[Variable], bool]) -> Variable:
    """The sum of the addends to keep, which broadcasts to the shape of `variable`."""
    node, parts, flags = variable.owner, _parts(variable), list(map(keep, _addends(variable)))
    if all(flags):
        return variable
    if not any(flags):
        return constant(np.zeros((1,) * variable.ndim))
    freezer = Freezer()
    kept = [freezer(_rebuilt(part, keep)) for part in parts]
    if isinstance(node.op, Alloc):
        return pt.atleast_Nd(kept[0], n=variable.ndim)
    if isinstance(node.op, Join):
        axis, shapes = node.op.axis, np.array([part.type.shape for part in kept]).max(0).tolist()
        own = ([*shapes[:axis], part.type.shape[axis], *shapes[axis + 1 :]] for part in parts)
        return pt.concatenate(list(map(pt.broadcast_to, kept, own)), axis)
    if isinstance(node.op, DimShuffle):
        return node.op(*kept)
    if operands(variable, ps.Sub):
        return kept[0] if single_value(kept[1]) == 0 else kept[0] - kept[1]
    return reduce(pt.add, [part for part in kept if single_value(part) != 0] or kept)
