"""The log-prior. A solver evaluates it several times an iteration, so no work is done twice."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorConstant

from pymc_em.graph.freeze import Freezer, constant
from pymc_em.graph.function import Function, gradient
from pymc_em.graph.tape import Tape
from pymc_em.model.types.space import Layout
from pymc_em.model.types.term import Factor

LARGEST_COMPARED = 10_000
"""Larger constants count as equal only if they are one object."""


@dataclass(frozen=True, eq=False)
class Prior:
    """The log-prior of the parameters on their own scale; zero under maximum likelihood."""

    layout: Layout
    factors: tuple[Factor, ...]

    @cached_property
    def _tape(self) -> Tape | None:
        if not self.factors:
            return None
        places = self.layout.places
        logps = [factor.logp for factor in self.factors]
        return Function(self.layout.inputs, logps).tape(list(places.values()))

    @cached_property
    def _groups(self) -> list["_BatchedFactors"]:
        places = self.layout.places
        where = {p.value: places[name] for name, p in self.layout.parameters.items()}
        alike: dict[Hashable, list[tuple[Variable, list[Variable]]]] = {}
        for factor in self.factors:
            total = factor.logp.sum()
            form, inputs = _form(total, where)
            alike.setdefault(form, []).append((total, inputs))
        return [
            _BatchedFactors(*group[0], [[where[value] for value in inputs] for _, inputs in group])
            for group in alike.values()
        ]

    def __call__(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The value and its gradient, for `x` with any batch axes."""
        if self._tape:
            return self._tape.weighted(x, np.ones(self._tape.shape))
        value, grad = np.zeros(x.shape[:-1]), np.zeros(x.shape)
        for group in self._groups:
            with np.errstate(invalid="ignore", over="ignore"):
                group.add_to(value, grad, x)
        return value, grad

    @cached_property
    def support(self) -> "Prior":
        """The factors that only limit the parameters."""
        return replace(self, factors=tuple(f for f in self.factors if f.margins is not None))

    @cached_property
    def unlimited(self) -> "Prior":
        """The other factors."""
        others = tuple(f for f in self.factors if f.margins is None)
        return replace(self, factors=others) if self.support.factors else self

    def margins(self, x: np.ndarray) -> np.ndarray:
        """For each point, numbers that are all positive within the support."""
        (found,) = self._margins(*self.layout.unpack(x).values())
        return np.broadcast_to(found, x.shape[:-1] + found.shape[-1:])

    @cached_property
    def _margins(self) -> Function:
        parts = [margin.ravel() for f in self.factors for margin in f.margins or ()]
        return Function(self.layout.inputs, [Freezer()(pt.concatenate([np.ones(1), *parts]))])

    def by_factor(self, x: np.ndarray) -> dict[Factor, np.ndarray]:
        """Each factor's log-probabilities at one point."""
        function = Function(self.layout.inputs, [factor.logp for factor in self.factors])
        return dict(zip(self.factors, function(*self.layout.unpack(x).values())))


def _form(output: Variable, parameters: Mapping) -> tuple[Hashable, list[Variable]]:
    """What graphs share if they differ only in their parameters, and this one's in order."""
    names: dict[Variable, Hashable] = {}
    inputs: list[Variable] = []
    steps: list[tuple] = []

    def name(variable: Variable) -> Hashable:
        if variable not in names:
            names[variable] = variable
            if variable in parameters:
                names[variable] = len(inputs), variable.type
                inputs.append(variable)
            elif isinstance(variable, TensorConstant) and variable.data.size <= LARGEST_COMPARED:
                names[variable] = variable.type, variable.data.shape, variable.data.tobytes()
            elif variable.owner is None and np.isscalar(data := getattr(variable, "data", None)):
                names[variable] = variable.type, data
        return names[variable]

    for node in toposort([output]):
        steps.append((node.op, *map(name, node.inputs)))
        names.update({v: ("step", len(steps), i) for i, v in enumerate(node.outputs)})
    return (*steps, name(output)), inputs


class _BatchedFactors:
    """Factors of one form, such as a prior for each component, as one graph with a batch axis.

    The last result is kept, since most updates move only some of the parameters.
    """

    def __init__(self, total: Variable, inputs: list[Variable], places: Sequence[list[np.ndarray]]):
        self.function = Function(inputs, [total, *gradient(total, constant(1.0), inputs)])
        self.places = np.array([np.concatenate([[], *own], axis=None) for own in places], int)
        """(factor, element of an input): positions in `x`."""
        ends = np.cumsum([0, *(place.size for place in places[0])]).tolist()
        self.parts = [(slice(a, b), p.shape) for a, b, p in zip(ends, ends[1:], places[0])]
        flat = self.places.ravel()
        in_a_row = flat.size and (np.diff(flat) == 1).all()
        self.span = slice(flat[0], flat[-1] + 1) if in_a_row else None
        self._last: tuple = (None,)

    def add_to(self, value: np.ndarray, grad: np.ndarray, x: np.ndarray) -> None:
        own = x.take(self.places, -1)
        if x.ndim > 2 and len(x) and (own[1:] == own[0]).all():
            own = own[0]
        key, last = (own.shape, own.tobytes()), self._last
        if key != last[0]:
            last = self._last = key, *self._evaluate(own)
        value += last[1]
        if self.span:
            grad[..., self.span] += last[2].reshape(*own.shape[:-2], self.places.size)
        else:
            for number, places in enumerate(self.places):
                grad[..., places] += last[2][..., number, :]

    def _evaluate(self, own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        batch, grad = own.shape[:-1], np.empty(own.shape)
        values = [own[..., part].reshape(batch + shape) for part, shape in self.parts]
        total = np.empty(batch)
        total[...], *grads = self.function(*values)
        if any(np.isnan(piece).any() for piece in grads):
            grads = self.function.absorbing(*values)[1:]
        for (part, shape), piece in zip(self.parts, grads):
            grad[..., part].reshape(batch + shape)[...] = piece
        return total.sum(-1), grad
