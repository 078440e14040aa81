"""Separate a term into products of a function of the data and a function of the parameters.

That is the form of an exponential family. The first factors are the rows' features, and the second
their coefficients, so a row of d elements needs about d of each. Anchor rows would take d * d.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
import scipy.sparse
from pytensor.graph import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import All, Sum
from pytensor.tensor.shape import SpecifyShape

from pymc_em.compute.terms.features import Features
from pymc_em.graph.numpy_ops import implement_node
from pymc_em.graph.stable import operands, operation, single_value
from pymc_em.model.types.term import Term, TermGraph

MOST_PRODUCTS = 16


class _Product(NamedTuple):
    """An array times a graph of the parameters. Either may be None, which stands for one."""

    data: Any
    factor: Any
    is_summed: bool = False
    """Whether both have a further first axis, which is yet to be added up."""


class _Guard(NamedTuple):
    """A flag that is false in every row unless some parameter has an exact value, such as zero."""

    at_value: Variable


class _InseparableError(Exception):
    pass


type _Products = list[_Product]


@np.errstate(all="ignore")
def separated(term: Term) -> tuple[Features, TermGraph] | None:
    """The term's features, and the graph whose table (node, feature) holds their coefficients."""
    found: dict[Variable, Any] = {
        column: [_Product(array, None)] for column, array in zip(term.graph.columns, term.columns)
    }
    for node in toposort([term.graph.logp]):
        if not found.keys().isdisjoint(node.inputs):
            found.update(dict.fromkeys(node.outputs))
            with suppress(_InseparableError):
                found[node.outputs[0]] = _through(
                    node, [found.get(v, _lone(v)) for v in node.inputs]
                )
    with suppress(_InseparableError):
        return _as_features(term, _known(found.get(term.graph.logp)))
    return None


def _as_features(term: Term, products: _Products) -> tuple[Features, TermGraph]:
    n_nodes = term.graph.logp.type.shape[0]
    lines, columns = [], [pt.zeros((n_nodes, 1))]
    for data, factor, _ in products:
        factor = pt.ones((1, 1)) if factor is None else factor
        if data is None:
            columns[0] += factor
        elif data.shape[-2] > 1 or not np.isfinite(data).all():
            raise _InseparableError
        else:
            lines.append(np.broadcast_to(data, (*data.shape[:-1], term.n_rows))[..., 0, :])
            count = lines[-1].size // term.n_rows
            columns.append(pt.broadcast_to(factor, (count, n_nodes, 1))[..., 0].T)
    if not lines:
        raise _InseparableError
    matrix = np.vstack(lines, dtype=float)
    sizes = np.sqrt(np.vecdot(matrix, matrix) / term.n_rows)
    sizes[sizes == 0] = 1
    scaling, pairs = np.c_[0 * sizes, 1 / sizes], np.empty((0, 2), int)
    to_units = scipy.sparse.diags_array(np.append(1, sizes), format="csr")
    table = pt.specify_shape(pt.concatenate(columns, 1), (n_nodes, 1 + len(matrix)))
    graph = replace(term.graph, columns=(), elements=table.T[..., None], logp=table)
    return Features((matrix,), np.arange(len(matrix)), scaling, pairs, (), to_units), graph


def _lone(variable: Variable) -> _Products:
    return [_Product(None, variable)]


def _known(value: Any) -> _Products:
    if not isinstance(value, list) or len(value) > MOST_PRODUCTS:
        raise _InseparableError
    return value


def _single(value: Any) -> _Product:
    if len(_known(value)) != 1 or value[0].is_summed:
        raise _InseparableError
    return value[0]


def _data(value: Any) -> np.ndarray | None:
    """The array, if no parameter enters the value."""
    match value:
        case [(data, None, False)]:
            return data
        case [(None, Constant(data=data), False)]:
            return data
    return None


def _factor(value: Any) -> Variable | None:
    """The graph, if no column enters the value."""
    match value:
        case [(None, factor, False)]:
            return factor
    return None


def _through(node: Apply, inputs: list[Any]) -> _Products | _Guard:
    op = node.op
    if isinstance(op, SpecifyShape | Alloc) and node.inputs[0].ndim == node.outputs[0].ndim:
        return _known(inputs[0])
    if isinstance(op, Sum):
        return _total(_known(inputs[0]), node.inputs[0].type.shape, op.axis)
    if isinstance(op, Elemwise | DimShuffle | All) and len(node.outputs) == 1:
        if all(_data(own) is not None for own in inputs):
            return [_Product(implement_node(node)(*map(_data, inputs)), None)]
        if all(_factor(own) is not None for own in inputs):
            return _lone(op(*map(_factor, inputs)))
    if isinstance(op, DimShuffle):
        return [_mapped(_single([own]), implement_node(node), op) for own in _known(inputs[0])]
    if isinstance(op, Elemwise):
        is_flag = node.outputs[0].dtype == "bool"
        return _flag(node, inputs) if is_flag else _elementwise(op.scalar_op, inputs)
    raise _InseparableError


def _mapped(product: _Product, on_data: Callable, on_factor: Callable) -> _Product:
    data, factor, _ = product
    return _Product(
        None if data is None else on_data(data), None if factor is None else on_factor(factor)
    )


def _elementwise(op: ps.ScalarOp, inputs: list[Any]) -> _Products:
    if isinstance(op, ps.Switch):
        return _switch(inputs[0], _known(inputs[1]), _known(inputs[2]))
    if isinstance(op, ps.Second):
        return _known(inputs[1])
    first, *others = map(_known, inputs)
    match op:
        case ps.Add():
            return _centred(_collected(sum(others, first)))
        case ps.Sub():
            return _centred(_collected(first + _negated(others[0])))
        case ps.Neg():
            return _negated(first)
        case ps.Mul():
            return reduce(_times, others, first)
        case ps.Sqr():
            return _times(first, first)
        case ps.TrueDiv():
            return _times(first, [_mapped(_single(others[0]), lambda a: 1 / a, pt.reciprocal)])
        case ps.Cast() if op.o_type.dtype == "float64":
            return first
        case ps.Log() if _is_positive((own := _single(first)).data):
            data, factor, _ = _mapped(own, np.log, pt.log)
            return [_Product(data, None), _Product(None, factor)]
        case ps.Exp():
            data, factor = _summands(first)
            return [_Product(np.exp(data), pt.exp(factor))]
    raise _InseparableError


def _is_positive(data: np.ndarray | None) -> bool:
    return data is not None and bool(((data > 0) & (data < np.inf)).all())


def _summands(products: _Products) -> tuple[np.ndarray, Variable]:
    """The two sides of a value that is finite data plus a function of the parameters."""
    match sorted(products, key=lambda product: product.data is None):
        case [(np.ndarray() as data, None, False), (None, Variable() as factor, False)]:
            if np.isfinite(data).all():
                return data, factor
    raise _InseparableError


def _centred(products: _Products) -> _Products:
    """With the data's mean moved to the parameters, or a square would lose its digits."""
    with suppress(_InseparableError):
        data, factor = _summands(products)
        centre = data.mean(-1, keepdims=True)
        return [_Product(data - centre, None), _Product(None, factor + centre)]
    return products


def _negated(products: _Products) -> _Products:
    return [
        own._replace(data=-1.0 * own.data)
        if own.factor is None
        else own._replace(factor=-1.0 * own.factor)
        for own in products
    ]


def _times(left: _Products, right: _Products) -> _Products:
    def times(a: Any, b: Any) -> Any:
        return b if a is None else a if b is None else 1.0 * a * b

    if any(own.is_summed for own in left) and any(own.is_summed for own in right):
        raise _InseparableError
    return _collected(
        [
            _Product(times(a.data, b.data), times(a.factor, b.factor), a.is_summed or b.is_summed)
            for a in left
            for b in right
        ]
    )


def _collected(products: _Products) -> _Products:
    """With one product for each array of data, and one for all that have no factor."""
    alike: dict[Any, _Product] = {}
    for own in products:
        key = None if own.factor is None else id(own.data)
        if (other := alike.get(key)) is None:
            alike[key] = own
        elif key is None:
            alike[key] = own._replace(data=1.0 * own.data + other.data)
        else:
            alike[key] = own._replace(factor=1.0 * own.factor + other.factor)
    return list(alike.values())


def _switch(test: Any, chosen: _Products, other: _Products) -> _Products:
    if isinstance(test, _Guard):  # A coefficient of NaN leaves that point to the graph's own pass.
        return _collected(other + _lone(pt.switch(test.at_value, np.nan, 0.0)))
    if (flags := _data(test)) is not None:
        if flags.all() or not flags.any():
            return chosen if flags.any() else other
        return _collected(
            [
                own._replace(data=np.where(mask, 1 if own.data is None else own.data, 0))
                for mask, products in ((flags != 0, chosen), (flags == 0, other))
                for own in products
            ]
        )
    if (flag := _factor(test)) is None:
        raise _InseparableError
    return _collected(
        [
            own._replace(factor=pt.switch(mask, 1.0 if own.factor is None else own.factor, 0.0))
            for mask, products in ((flag, chosen), (pt.eq(flag, 0), other))
            for own in products
        ]
    )


def _flag(node: Apply, inputs: list[Any]) -> _Products | _Guard:
    """The flags in PyMC's checks of parameters, and in its guards against zero times infinity."""
    op = operation(node)
    if isinstance(op, ps.AND | ps.Mul):
        rest = [own for own in inputs if (flags := _data(own)) is None or not flags.all()]
        if len(rest) == 1:
            return rest[0]
        for flag in map(_factor, rest):
            if flag is not None and operands(flag, ps.EQ):
                return _Guard(flag)
    if isinstance(op, ps.LogicalComparison):
        bound = single_value(node.inputs[1])
        if bound == -math.inf:
            return _lone(node.op(_summands(_known(inputs[0]))[1], node.inputs[1]))
        if bound == 0 and _is_positive((own := _single(inputs[0])).data):
            return _lone(node.op(own.factor, node.inputs[1]))
    raise _InseparableError


def _total(products: _Products, shape: tuple, axes: tuple[int, ...] | None) -> _Products:
    """Only an axis along which both sides vary is kept for later."""
    if axes is None or max(axes) >= len(shape) - 2 or any(shape[a] is None for a in axes):
        raise _InseparableError
    found = []
    for own in products:
        data, factor, _ = _single([own])
        data = np.ones((1,) * len(shape)) if data is None else np.asarray(data, float)
        factor = pt.ones((1,) * len(shape)) if factor is None else 1.0 * factor
        for axis in axes:
            if data.shape[axis] == 1:
                repeats = shape[axis] if factor.type.shape[axis] == 1 else 1
                factor = repeats * factor.sum(axis, keepdims=True)
            elif factor.type.shape[axis] == 1:
                data = data.sum(axis, keepdims=True)
        order = [*axes, *(axis for axis in range(len(shape)) if axis not in axes)]
        data, factor = data.transpose(order), factor.transpose(order)
        count = math.prod(data.shape[: len(axes)])
        data = data.reshape(count, *data.shape[len(axes) :])
        factor = factor.reshape((count, *factor.type.shape[len(axes) :]))
        found.append(
            _Product(None, factor[0]) if own.data is None else _Product(data, factor, True)
        )
    return found
