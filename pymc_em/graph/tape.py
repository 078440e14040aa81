"""A small graph as a list of scalar steps, which machine code runs for many points in one call.

On small arrays NumPy spends its time on the calls, and PyTensor takes longer to write a gradient
than a whole search takes to use it. A tape needs neither.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.shape import Shape, Shape_i

from pymc_em.graph.numpy_ops import implement_node
from pymc_em.graph.scalarise import NoScalarFormError, Scalariser
from pymc_em.limits import LIMITS
from pymc_em.native.assembly import scratch
from pymc_em.native.interpreter import CODES, N_COMMON, N_INPUTS, WIDTH, interpreter

SHORT_SUM = 16
"""A longer product is added up in pairs, which takes more steps but fewer runs."""
_rooms: list[np.ndarray] = []
"""Memory for registers and their adjoints. There is one for each call that ran beside others."""


@dataclass(frozen=True)
class Tape:
    """A function of points `x` (..., P). The arrays are those of the interpreter's `Arguments`."""

    size: int
    """The least P."""
    shape: tuple[int, ...]
    """Of the result at one point."""
    runs: np.ndarray
    inputs: np.ndarray
    outputs: np.ndarray
    constants: np.ndarray
    places: np.ndarray
    has_rare: bool

    def __call__(self, x: np.ndarray) -> np.ndarray:
        result = np.empty(x.shape[:-1] + self.shape)
        self._run(x, id(result), 0, 0, 0)
        return result

    def weighted(self, x: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weighted sum of the result, and its gradient.

        `weights` may have the last of the points' axes before those of the result.
        """
        lead = x.shape[max(x.ndim - 1 + len(self.shape) - weights.ndim, 0) : -1]
        if weights.shape != (shape := lead + self.shape):
            weights = np.full(shape, weights)
        weights = np.ascontiguousarray(weights, float)
        value, grad = np.zeros(x.shape[:-1]), np.zeros(x.shape)
        self._run(x, id(value), id(weights), math.prod(lead), id(grad))
        return value, grad

    def _run(self, x: np.ndarray, *rest: int) -> None:
        if x.shape[-1] < self.size:
            raise ValueError(f"A point needs {self.size} values, but has {x.shape[-1]}.")
        x, count = np.ascontiguousarray(x, float), len(self.places) + len(self.constants)
        try:
            room = _rooms.pop()
        except IndexError:
            room = np.empty(0)
        if len(room) < (needed := 2 * WIDTH * max(count + len(self.inputs), 1)):
            room = scratch(needed)
        interpreter(self.has_rare)(
            *(id(self.runs), len(self.runs), id(self.inputs), len(self.inputs)),
            *(id(self.outputs), len(self.outputs), id(self.constants), len(self.constants)),
            *(id(self.places), len(self.places), id(room)),
            *(id(x), x.shape[-1], math.prod(x.shape[:-1]), *rest),
        )
        _rooms.append(room)


def record(size: int, write: Callable[["Recorder"], np.ndarray]) -> Tape | None:
    """The tape of the steps that `write` returns; None if they have no short scalar form.

    The steps numbered below `size` are the elements of `x`.
    """
    recorder = Recorder(size)
    try:
        with np.errstate(all="ignore"):
            return recorder.tape(write(recorder))
    except NoScalarFormError:
        return None


class Recorder(Scalariser):
    """Numbers the registers as it meets them. A run is one operation on whole arrays."""

    def __init__(self, size: int):
        self._data: dict[Variable, Any] = {}
        self._steps: dict[Variable, np.ndarray] = {}
        self._n_places = self._count = size
        self._made: dict[tuple, np.ndarray] = {}
        self._constants: list[tuple[np.ndarray, np.ndarray]] = []
        self._runs: list[tuple[str, int, np.ndarray]] = []
        """An operation, its first register, and those that it reads as (input, step)."""

    def graph(
        self,
        outputs: Sequence[Variable],
        steps: Mapping[Variable, Any],
        data: Mapping[Variable, Any],
    ) -> np.ndarray:
        """The steps of one output, or of several end to end, from the inputs' steps or values."""
        self._steps, self._data = dict(steps), dict(data)
        for node in toposort(outputs):
            self._visit(node)
        found = [self.elements(output) for output in outputs]
        return found[0] if len(found) == 1 else np.concatenate(found, axis=None)

    def _visit(self, node: Apply) -> None:
        if isinstance(node.op, Shape | Shape_i) and node.inputs[0] in self._steps:
            found, kept = implement_node(node)(self._steps[node.inputs[0]]), self._data
        elif any(variable in self._steps for variable in node.inputs):
            found, kept = self.through(node), self._steps
        else:
            found, kept = implement_node(node)(*map(self.known, node.inputs)), self._data
        kept.update(zip(node.outputs, found if node.nout > 1 else [found]))

    def known(self, variable: Variable) -> Any:
        return self._data[variable] if variable in self._data else super().known(variable)

    def elements(self, variable: Variable) -> np.ndarray:
        if variable not in self._steps:
            return self.constants(self.known(variable))
        if (steps := np.asarray(self._steps[variable])).size > LIMITS.most_tape_steps:
            raise NoScalarFormError
        return steps

    def _new(self, count: int) -> np.ndarray:
        self._count += count
        if self._count > self._n_places + LIMITS.most_tape_steps:
            raise NoScalarFormError
        return np.arange(self._count - count, self._count)

    def constants(self, values: Any) -> np.ndarray:
        if np.size(values) > LIMITS.most_tape_steps or np.asarray(values).dtype.kind not in "biuf":
            raise NoScalarFormError
        values = np.asarray(values, float)
        if (key := (values.tobytes(),)) not in self._made:
            self._made[key] = self._new(values.size)
            self._constants.append((self._made[key], values.ravel()))
        return self._made[key].reshape(values.shape)

    def apply(self, name: str, *inputs: np.ndarray) -> np.ndarray:
        shape = np.broadcast(*inputs).shape
        if N_INPUTS.get(name) != len(inputs) or math.prod(shape) > LIMITS.most_tape_steps:
            raise NoScalarFormError
        read = np.empty((len(inputs), *shape), np.int32)
        for number, own in enumerate(inputs):
            read[number] = own
        if (key := (name, read.tobytes())) not in self._made:
            first, self._made[key] = self._count, self._new(math.prod(shape))
            self._runs.append((name, first, read.reshape(len(inputs), -1)))
        return self._made[key].reshape(shape)

    def combine(self, name: str, inputs: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
        if not isinstance(inputs, np.ndarray):
            return reduce(partial(self.apply, name), inputs)
        while half := len(inputs) // 2:
            paired = self.apply(name, inputs[:half], inputs[half : 2 * half])
            inputs = np.concatenate([paired, inputs[2 * half :]])
        return inputs[0]

    def product(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if not 0 < a.shape[-1] <= SHORT_SUM:
            return super().product(a, b)
        total = self.apply("Mul", a[..., :1], b[..., :1, :])
        for j in range(1, a.shape[-1]):
            total = self.apply("MulAdd", a[..., j, None], b[..., j, None, :], total)
        return total

    def tape(self, outputs: np.ndarray) -> Tape:
        """Only the registers that the outputs need, in the interpreter's order."""
        needed, runs = np.zeros(self._count, bool), []
        needed[outputs] = True
        for name, first, read in reversed(self._runs):
            if (own := needed[first : first + read.shape[1]].nonzero()[0]).size:
                needed[read := read[:, own]] = True
                runs.append((CODES[name], first + own, read))
        runs.reverse()
        places = needed[: self._n_places].nonzero()[0]
        held, values = (np.concatenate([[], *own]) for own in zip(([], []), *self._constants))
        values, held = values[used := needed[held.astype(int)]], held[used].astype(int)
        order = np.concatenate([places, held, *(own for _, own, _ in runs)])
        renumbered = np.zeros(self._count, np.int32)
        renumbered[order] = np.arange(len(order))
        ends = np.cumsum([0, *(len(own) for _, own, _ in runs)])
        inputs = np.zeros((ends[-1], 3), np.int32)
        for (_, _, read), first, stop in zip(runs, ends, ends[1:]):
            inputs[first:stop, : len(read)] = renumbered[read].T
        listed = np.column_stack([[code for code, *_ in runs], ends[:-1], ends[1:]])
        return Tape(
            self._n_places,
            outputs.shape,
            np.ascontiguousarray(listed, np.int32),
            inputs,
            renumbered[outputs.ravel()],
            values,
            places.astype(np.int32),
            any(code >= N_COMMON for code, *_ in runs),
        )
