"""One piece of machine code that runs any tape of scalar steps, and goes back for its gradient.

It is compiled once in a process, so a model waits for no compiler. A register holds one number of
the tape at each of `WIDTH` points.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from pymc_em.native.assembly import Assembler, Memory, Value, Variable
from pymc_em.native.constants import DOUBLE
from pymc_em.native.program import OPERATIONS, TRUTH_INPUTS

WIDTH = 8
"""More lanes would mostly be idle, and take a tape out of the cache sooner."""
COMMON = {
    1: "Neg Reciprocal Sqr Sqrt Abs Exp Log Log1p Sigmoid GammaLn DisconnectedGrad Sign "
    "IsInf IsNan Invert",
    2: "Add Sub Mul RoundedMul TrueDiv Maximum LT LE GT GE EQ NEQ AND OR",
    3: "Switch MulAdd",
}
"""Operations, by the number of their inputs."""
RARE = {
    1: "Expm1 Log1mexp Softplus Tanh Erf Erfc Erfcx Floor Ceil Trunc",
    2: "RoundedPow Minimum",
}
"""These would more than double the time to compile, so they wait for a tape that has one."""
N_INPUTS = {name: n for n, names in (*COMMON.items(), *RARE.items()) for name in names.split()}
CODES = {name: code for code, name in enumerate(N_INPUTS)}
N_COMMON = len(" ".join(COMMON.values()).split())


class Arguments(NamedTuple):
    """Counts, and the `id` of each array. The registers hold `x`, the constants, and the steps."""

    runs: Any
    """(run, 3): a code, its first step, and the step after its last."""
    n_runs: Any
    inputs: Any
    """(step, 3): the registers that each step reads."""
    n_steps: Any
    outputs: Any
    n_outputs: Any
    constants: Any
    n_constants: Any
    places: Any
    """The elements of `x` that the tape reads."""
    n_places: Any
    registers: Any
    x: Any
    """(point, `size`)"""
    size: Any
    n_points: Any
    result: Any
    """(point, output); with `weights`, a number for each point, to add their sum to."""
    weights: Any
    """(`n_weights`, output), whose rows the points take in turn; or else zero."""
    n_weights: Any
    grad: Any
    """As `x`. The gradient of the weighted sum is added to it."""


@cache
def interpreter(with_rare: bool) -> Callable[..., None]:
    """The machine code, which takes `Arguments`."""
    return _Writer(
        {n: code for n, code in CODES.items() if with_rare or code < N_COMMON}
    ).assembler.compile()


class _Writer:
    def __init__(self, codes: dict[str, int]) -> None:
        self.codes = codes
        self.assembler = assembler = Assembler(len(Arguments._fields))
        self.given = given = Arguments(*assembler.arguments)
        self.values = assembler.array(given.registers)
        self.first_step = given.n_places + given.n_constants
        self.n_registers = self.first_step + given.n_steps
        self.adjoints = self.values + self.n_registers * WIDTH
        self.runs, self.inputs, self.outputs, self.places = (
            assembler.array(address, np.int32)
            for address in (given.runs, given.inputs, given.outputs, given.places)
        )
        for number in assembler.range(0, given.n_constants):
            constant = assembler.array(given.constants)[number]
            self.values[(given.n_places + number) * WIDTH] = constant.spread(WIDTH)
        for first in assembler.range(0, given.n_points, WIDTH):
            self._read(first)
            self._forward()
            with assembler.when(given.weights.equals(0)):
                self._write(first)
            with assembler.when(given.weights.differs(0)):
                self._weigh(first)
                self._backward()
                self._add_gradient(first)

    def _points(self, first: Value) -> Iterator[tuple[Value, Value]]:
        """A loop over the lanes that hold a point, and those points."""
        for lane in self.assembler.range(0, (self.given.n_points - first).at_most(WIDTH)):
            yield lane, first + lane

    def _read(self, first: Value) -> None:
        """Spare lanes repeat the last point, since stray numbers may be slow ones."""
        assembler, given = self.assembler, self.given
        for lane in assembler.range(0, WIDTH):
            x = assembler.array(given.x) + (first + lane).at_most(given.n_points - 1) * given.size
            for number in assembler.range(0, given.n_places):
                self.values[number * WIDTH + lane] = x[self.places[number]]

    def _write(self, first: Value) -> None:
        assembler, given = self.assembler, self.given
        for lane, point in self._points(first):
            result = assembler.array(given.result) + point * given.n_outputs
            for number in assembler.range(0, given.n_outputs):
                result[number] = self.values[self.outputs[number] * WIDTH + lane]

    def _weigh(self, first: Value) -> None:
        assembler, given = self.assembler, self.given
        for register in assembler.range(0, self.n_registers):
            self.adjoints[register * WIDTH] = assembler.number(0, WIDTH)
        for lane, point in self._points(first):
            turn = point - point // given.n_weights * given.n_weights
            weights = assembler.array(given.weights) + turn * given.n_outputs
            total = Variable(assembler.number(0, 1))
            for number in assembler.range(0, given.n_outputs):
                place, weight = self.outputs[number] * WIDTH + lane, weights[number]
                total.value += weight.differs(0).choose(weight * self.values[place], 0)
                self.adjoints.add(place, weight)
            assembler.array(given.result).add(point, total.value)

    def _add_gradient(self, first: Value) -> None:
        assembler, given = self.assembler, self.given
        for lane, point in self._points(first):
            grad = assembler.array(given.grad) + point * given.size
            for number in assembler.range(0, given.n_places):
                grad.add(self.places[number], self.adjoints[number * WIDTH + lane])

    def _steps(self, run: Memory, codes: dict[str, int]) -> Iterator[tuple[str, Value, list]]:
        """A loop over a run's steps for each operation: their registers, and those they read."""
        first, stop = run[1], run[2]
        for name in self.assembler.cases(run[0], codes):
            for step in self.assembler.range(first, stop):
                sources = [self.inputs[step * 3 + i] for i in range(N_INPUTS[name])]
                yield name, (self.first_step + step) * WIDTH, sources

    def _operands(self, name: str, sources: list[Value]) -> list[Value]:
        found = [self.values.load(source * WIDTH, WIDTH) for source in sources]
        return [v.differs(0) if i < TRUTH_INPUTS.get(name, 0) else v for i, v in enumerate(found)]

    def _forward(self) -> None:
        for number in self.assembler.range(0, self.given.n_runs):
            for name, own, sources in self._steps(self.runs + number * 3, self.codes):
                self.values[own] = (
                    OPERATIONS[name].value(*self._operands(name, sources)).as_number()
                )

    def _backward(self) -> None:
        """No step reads another of its run, so only the runs need to go in reverse."""
        smooth = {name: code for name, code in self.codes.items() if OPERATIONS[name].partial}
        for number in self.assembler.range(0, self.given.n_runs):
            run = self.runs + (self.given.n_runs - 1 - number) * 3
            for name, own, sources in self._steps(run, smooth):
                rule, adjoint = OPERATIONS[name].partial, self.adjoints.load(own, WIDTH)
                assert rule
                operands = self.values.load(own, WIDTH), *self._operands(name, sources)
                for position, source in enumerate(sources):
                    if name == "Log":  # The reciprocal of a subnormal weight would overflow.
                        ratio = adjoint.equals(0).choose(0, adjoint / operands[1])
                        self.adjoints.add(source * WIDTH, ratio)
                    elif (partial := rule(position, *operands)) is not None:
                        self.adjoints.add(source * WIDTH, _chained(adjoint, partial))


def _chained(adjoint: Value, partial: Value | float) -> Value:
    """Their product, with zero times anything as zero: an impossible state adds nothing."""
    if not isinstance(partial, Value):
        return adjoint * partial
    if partial.element != DOUBLE:
        return partial.choose(adjoint, 0)
    return (adjoint.equals(0) | partial.equals(0)).choose(0, adjoint * partial)
