"""Take apart a `Scan` that steps many units at once, such as each subject's learning, by unit.

Its step is lowered like any graph. The units are independent if, for one unit's new state, the step
asks for that unit's old state alone. The result is a `Scan` over the lowered values.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Constant, Variable, graph_replace
from pytensor.graph.basic import equal_computations
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scan.op import Scan

from pymc_em.graph.freeze import Freezer
from pymc_em.graph.loops import BY_ROW
from pymc_em.graph.numpy_ops import READS
from pymc_em.graph.split_scan import Steps, steps_of
from pymc_em.model.lowering.lowerer import Lowerer
from pymc_em.model.lowering.rules import NoRule, filled, lower, read_index
from pymc_em.model.lowering.values import ZERO, IndexRequest, Value, depth, new_axes, padded


@lower.register(Scan)
def _scan(op: Scan, node: Apply, out: Variable, request: IndexRequest, outer: Lowerer) -> Value:
    steps = steps_of(op, node.inputs, Freezer) if outer.latent_in(out) else None
    if not steps:
        raise NoRule
    if out.index >= len(steps.buffers):
        return outer.lower(Freezer()(steps.series(out.index)), request)
    time, *index = request.index
    for axis, units in enumerate(index):
        # A row of one step still takes them all, which repays only to part the units' own latents.
        if units.size > 1 and (time.shape[-1] == 1 or _has_own(out, 1 + axis, outer)):
            units = padded(units, request.depth) if outer.tracing else units
            with suppress(NoRule):
                if (key := (out, axis, units.shape, units.tobytes())) not in outer.kept:
                    step = _Step(outer, steps, units, {out.index: axis})
                    outer.kept[key] = step.series(out.index)
                others, series = (time, *index[:axis], *index[axis + 1 :]), outer.kept[key]
                return ZERO if outer.tracing else outer.columns.take(series, others, units.ndim)
    raise NoRule


def _has_own(out: Variable, axis: int, lowerer: Lowerer) -> bool:
    """Whether a latent that enters seems to have a site for each place along the axis."""
    latents = filter(None, map(lowerer.latents.get, ancestors([out])))
    return any(latent.shape[:1] == (out.type.shape[axis],) for latent in latents)


class _Step(Lowerer):
    """A pass over the step's graph for `units`. `axes` has each state's axis of units."""

    def __init__(self, outer: Lowerer, steps: Steps, units: np.ndarray, axes: dict[int, int]):
        super().__init__(outer.latents.values(), outer.slots)
        self.outer, self.steps, self.units, self.axes = outer, steps, units, axes
        self.columns, self.ndim = self.columns if outer.tracing else outer.columns, units.ndim
        self.states_of = {own: state for state, past in enumerate(steps.earlier) for own in past}
        latent = next(iter(outer.latents.values()))  # None of the step's inputs is a table.
        self._entering = dict.fromkeys([*self.states_of, *steps.sequences, *steps.shared], latent)
        by_row = pt.zeros_like(self.columns.graph(units, self.ndim), float)
        self.zeros = by_row + np.zeros((outer.states.shape[1], 1))
        """As large as any lowered value, since a state must keep its shape."""
        self.earlier: dict[Variable, Variable] = {}
        self.sequences: dict[Variable, Variable] = {}

    def series(self, wanted: int) -> Variable | None:
        """A state as (time, its other axes, lowered axes). None if only tracing."""
        later: dict[int, Variable] = {}
        while waiting := self.axes.keys() - later.keys():
            state = min(waiting)
            later[state] = self._whole(self, self.steps.outputs[state], self.axes[state])
        states, steps = sorted(later), self.steps
        buffers = [self._whole(self.outer, steps.buffers[s], 1 + self.axes[s]) for s in states]
        if self.outer.tracing:
            return None
        earlier = [self._earlier(own) for state in states for own in steps.earlier[state]]
        outputs, varying = [later[state] for state in states], [*self.sequences, *earlier]
        frozen = {own: Freezer()(own) for own in _invariants(outputs, varying)}
        shared = {own: own.type() for own, v in frozen.items() if not isinstance(v, Constant)}
        outputs = graph_replace(outputs, frozen | shared) if frozen else outputs
        found = steps.rebuilt(
            dict(zip(states, outputs)),
            earlier=earlier,
            buffers=buffers,
            sequences=self.sequences,
            shared={inner: outer for outer, inner in shared.items()},
            name=BY_ROW,
        )
        at = states.index(wanted)
        return pt.specify_shape(found[at], buffers[at].type.shape)

    def _whole(self, lowerer: Lowerer, variable: Variable, axis: int) -> Variable:
        """All of each unit's part."""
        shape = variable.type.shape
        sizes = shape[:axis] + shape[axis + 1 :]
        index = list(new_axes(sizes, self.ndim))
        value = lowerer.lower(variable, IndexRequest((*index[:axis], self.units, *index[axis:])))
        return (filled(value, sizes, self.ndim, self) + self.zeros).astype(variable.dtype)

    def _earlier(self, variable: Variable) -> Variable:
        if variable not in self.earlier:
            sizes = np.delete(variable.type.shape, self.axes[self.states_of[variable]]).tolist()
            shape = (*sizes, *self.zeros.type.shape)
            self.earlier[variable] = pt.tensor(dtype=variable.dtype, shape=shape)
        return self.earlier[variable]

    def _answer(self, variable: Variable, request: IndexRequest) -> Value:
        if variable in self.steps.shared:
            return self._from_outside(self.steps.shared[variable], request)
        if variable in self.steps.sequences:
            count, used = self.steps.count, request.depth
            whole = request.at([*new_axes((count,), used), *request.index])
            value = self._from_outside(self.steps.sequences[variable], whole)
            series = filled(value, (count,), used, self)
            known = (
                own for own, old in self.sequences.items() if equal_computations([old], [series])
            )
            self.sequences[element := next(known, series[0].type())] = series
            return element
        if variable not in self.states_of:
            return super()._answer(variable, request)
        index = list(request.index)
        own = [axis for axis, entry in enumerate(index) if self._is_units(entry)]
        if not own or (axis := self.axes.setdefault(self.states_of[variable], own[0])) not in own:
            raise NoRule
        del index[axis]
        return self.columns.take(self._earlier(variable), tuple(index), self.ndim)

    def _is_units(self, index: np.ndarray) -> bool:
        return np.array_equal(padded(index, self.ndim + 8), padded(self.units, self.ndim + 8))

    def _from_outside(self, variable: Variable, request: IndexRequest) -> Value:
        value = self.outer.lower(variable, replace(request, live=None))
        if self.outer.tracing and not (request.as_index and isinstance(value, np.ndarray)):
            return pt.tensor(dtype=variable.dtype, shape=(1, 1))
        # Shared among the rows, its gradient would add them up within the scan.
        is_shared = isinstance(value, Variable) and value.type.shape[-1] == 1
        return value + self.zeros[..., :1, :].astype(value.dtype) if is_shared else value

    def _unrolled(self, variable: Variable, request: IndexRequest) -> Value:
        """An index that changes with the step, as in ``value[subject, choice]``, is a switch."""
        if not isinstance((node := variable.owner).op, READS):
            raise NoRule
        source, index = node.inputs[0], read_index(node, request, self)
        if len(moving := [a for a, own in enumerate(index) if isinstance(own, Variable)]) != 1:
            raise NoRule
        length, picked = source.type.shape[moving[0]], index[moving[0]]
        used = depth(*index, *request.index)
        (index[moving[0]],) = (places,) = new_axes((length,), used)
        options = filled(self.lower(source, request.at(index)), (length,), used, self)
        return pt.switch(pt.eq(picked % length, places), options, 0).sum(0)


def _invariants(outputs: list[Variable], varying: list[Variable]) -> Iterator[Variable]:
    """The largest parts of the graph that are the same at every step."""
    moving, seen = set(varying), dict[Variable, None]()
    for node in toposort(outputs):
        if not moving.isdisjoint(node.inputs):
            moving.update(node.outputs)
            seen |= dict.fromkeys(node.inputs)
    return (own for own in [*seen, *outputs] if own not in moving and not isinstance(own, Constant))
