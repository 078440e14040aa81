"""Write a `Program` as a loop over a block's rows, and its derivative as another."""

import math
import operator
from abc import ABC, abstractmethod
from functools import cached_property

from pymc_em.compute.kernels.scratch import BLOCK, ScratchBuffer
from pymc_em.native.assembly import LANES, STRIP, Assembler, Memory, Value, Variable, pack
from pymc_em.native.constants import DOUBLE
from pymc_em.native.program import OPERATIONS, TRUTH_INPUTS, Program, Step

LONGEST_LOOP = 60


class Loops:
    """The loops of one program. Its lines hold its cells, its costly results, and running sums.

    Unless it is `guarded`, zero times infinity in the derivative gives NaN.
    """

    def __init__(self, program: Program, guarded: bool = True):
        self.program, steps = program, program.steps
        self._times = _absorbing if guarded else operator.mul
        may_rule_out = any(step.name == "Switch" for step in steps)
        self._times_output = _absorbing if may_rule_out else self._times
        costly = (n for n, step in enumerate(steps) if _is_costly(step) or n in program.outputs)
        self.kept = {number: line for line, number in enumerate(costly, program.n_cells)}
        read = sorted(int(step.number) for step in steps if step.name == "coefficient")
        self.summed = {coefficient: place for place, coefficient in enumerate(read)}
        self.sums_line = program.n_cells + len(self.kept)
        self.n_lines = self.sums_line + math.ceil(len(self.summed) * LANES / BLOCK)

    @cached_property
    def varying(self) -> set[int]:
        """The steps that have a derivative in some coefficient."""
        found: set[int] = set()
        for number, step in enumerate(self.program.steps):
            smooth = step.name in OPERATIONS and OPERATIONS[step.name].partial
            if step.name in ("coefficient", "lookup") or (smooth and found & set(step.inputs)):
                found.add(number)
        return found

    @cached_property
    def groups(self) -> list[list[int]]:
        """The nodes of each loop. Short loops compile sooner, but each repeats the shared steps."""
        groups: list[tuple[list[int], set[int]]] = []
        for node, output in enumerate(self.program.outputs):
            if not groups or len(groups[-1][1]) > LONGEST_LOOP:
                groups.append(([], set()))
            (nodes, needed), waiting = groups[-1], [output]
            nodes.append(node)
            while waiting:
                if (number := waiting.pop()) not in needed:
                    needed.add(number)
                    waiting += self.program.steps[number].inputs
        if sum(len(needed) for _, needed in groups) > 1.5 * len(self.program.steps):
            return [list(range(len(self.program.outputs)))]
        return [nodes for nodes, _ in groups]

    def fill(self, lines: ScratchBuffer, coefficients: Memory, table: ScratchBuffer) -> None:
        """Add the program's outputs to the table; -inf where they are not defined."""
        for nodes in self.groups:
            for row in lines.rows():
                strip = _Strip(self, lines, coefficients, row, first_time=True)
                for node in nodes:
                    output = strip.number(self.program.outputs[node])
                    table[node].add(row, output.at_least(-math.inf))

    def pull(
        self, lines: ScratchBuffer, coefficients: Memory, weights: ScratchBuffer, sums: Memory
    ) -> None:
        """Add the weighted outputs' gradient to `sums`, and after it their weighted sum."""
        assembler, running = lines.assembler, lines[self.sums_line]
        for offset in assembler.range(0, len(self.summed) * LANES, LANES):
            running[offset] = assembler.number(0, LANES)
        total = Variable(assembler.number(0))
        for nodes in self.groups:
            for row in lines.rows():
                strip = _Strip(self, lines, coefficients, row, first_time=False)
                total.value += self._pull_strip(strip, nodes, weights, sums)
        sums.add(self.program.n_coefficients, total.value.total())
        for first, count, place in self._runs():
            for i in assembler.each(0, count, 2):
                sums.add(first + i, running.load((place + i) * LANES, LANES).total())

    def _runs(self) -> list[list[int]]:
        """The summed coefficients in runs: the first, how many follow on, and its running sum."""
        runs: list[list[int]] = []
        for coefficient, place in self.summed.items():
            if not runs or coefficient != runs[-1][0] + runs[-1][1]:
                runs.append([coefficient, 0, place])
            runs[-1][1] += 1
        return runs

    def _pull_strip(
        self, strip: "_Strip", nodes: list[int], weights: ScratchBuffer, sums: Memory
    ) -> Value:
        """Go back through the steps of these nodes, and give their weighted sum."""
        adjoints: dict[int, Value] = {}
        seeds: dict[int, list[int]] = {}
        for node in nodes:
            seeds.setdefault(self.program.outputs[node], []).append(node)
        total, running = weights.assembler.number(-0.0), strip.lines[self.sums_line]
        for number, step in reversed(list(enumerate(self.program.steps))):
            for node in seeds.get(number, ()):
                weight = weights[node].load(strip.row)
                total += self._times_output(weight, strip.number(number))
                _collect(adjoints, number, weight)
            if (adjoint := adjoints.pop(number, None)) is None or number not in self.varying:
                continue
            if step.name == "coefficient":
                offset, (low, high) = self.summed[int(step.number)] * LANES, adjoint.halves()
                running[offset] = running.load(offset, LANES) + low + high
            elif step.name == "lookup":
                for place, amount in zip(strip.places(number), adjoint.lanes()):
                    sums.add(place, amount)
            else:
                self._hand_back(strip, number, adjoint, adjoints)
        return total

    def _hand_back(
        self, strip: "_Strip", number: int, adjoint: Value, adjoints: dict[int, Value]
    ) -> None:
        step = self.program.steps[number]
        rule = OPERATIONS[step.name].partial
        assert rule
        for position, source in enumerate(step.inputs):
            if source not in self.varying:
                continue
            partial = rule(position, strip.number(number), *strip.inputs(number))
            if isinstance(partial, Value) and partial.element != DOUBLE:
                _collect(adjoints, source, partial.choose(adjoint, 0))
            elif isinstance(partial, Value):
                _collect(adjoints, source, self._times(adjoint, partial))
            elif partial:
                _collect(adjoints, source, adjoint if partial == 1 else -adjoint)


def _is_costly(step: Step) -> bool:
    return len(step.inputs) > 3 or (step.name in OPERATIONS and OPERATIONS[step.name].costly)


def _absorbing(weight: Value, factor: Value) -> Value:
    """The product, with zero times anything as zero: an impossible state adds nothing."""
    return weight * weight.differs(0).choose(factor, 0)


def _collect(adjoints: dict[int, Value], number: int, amount: Value) -> None:
    adjoints[number] = adjoints[number] + amount if number in adjoints else amount


class StepValues(ABC):
    """The steps' values on `width` rows. Each is written when it is first needed."""

    def __init__(self, program: Program, assembler: Assembler, coefficients: Memory, width: int):
        self.program, self.assembler = program, assembler
        self.coefficients, self.width = coefficients, width
        self._values: dict[int, Value] = {}

    @abstractmethod
    def cell(self, number: int) -> Value: ...

    def number(self, step: int) -> Value:
        return self._value(step).as_number()

    def truth(self, step: int) -> Value:
        value = self._value(step)
        return value.differs(0) if value.element == DOUBLE else value

    def inputs(self, number: int) -> list[Value]:
        step = self.program.steps[number]
        n_truths = TRUTH_INPUTS.get(step.name, 0)
        return [(self.truth if i < n_truths else self.number)(s) for i, s in enumerate(step.inputs)]

    def places(self, lookup: int) -> list[Value]:
        """The coefficient that each row reads. Even a spare row's stays among the coefficients."""
        place = self.inputs(lookup)[0].at_least(0).at_most(self.program.n_coefficients - 1)
        return [lane.to_index() for lane in place.lanes()]

    def _value(self, number: int) -> Value:
        if number not in self._values:
            self._values[number] = self._write(number)
        return self._values[number]

    def _write(self, number: int) -> Value:
        step = self.program.steps[number]
        match step.name:
            case "constant":
                return self.assembler.number(step.number, self.width)
            case "cell":
                return self.cell(int(step.number))
            case "coefficient":
                return self.coefficients[step.number].spread(self.width)
            case "lookup":
                return pack([self.coefficients[place] for place in self.places(number)])
        return OPERATIONS[step.name].value(*self.inputs(number))


class _Strip(StepValues):
    """One strip of a block's rows, whose costly steps are stored for the derivative's loop."""

    def __init__(
        self, loops: Loops, lines: ScratchBuffer, coefficients: Memory, row: Value, first_time: bool
    ):
        super().__init__(loops.program, lines.assembler, coefficients, STRIP)
        self.kept, self.lines, self.row, self.first_time = loops.kept, lines, row, first_time

    def cell(self, number: int) -> Value:
        return self.lines[number].load(self.row)

    def _write(self, number: int) -> Value:
        if number not in self.kept or self.program.steps[number].name not in OPERATIONS:
            return super()._write(number)
        if not self.first_time:
            return self.lines[self.kept[number]].load(self.row)
        self.lines[self.kept[number]][self.row] = value = super()._write(number)
        return value
