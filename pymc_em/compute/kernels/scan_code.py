"""Write the steps of a recursion as one loop, which runs for each entry of a batch in turn."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from pymc_em.compute.kernels.loops import StepValues
from pymc_em.native.assembly import Assembler, Memory, Value
from pymc_em.native.program import Program


class Tap(NamedTuple):
    """What a step reads or writes: `size` numbers of an array, `offset` rows after its own."""

    array: int
    offset: int
    size: int


@lru_cache(64)
def machine_code(
    program: Program, reads: tuple[Tap, ...], writes: tuple[Tap, ...]
) -> Callable[..., None]:
    """A function of the size of the batch, the number of steps and the address of a table.

    The table has the address of each array, and the distance between its entries of the batch.
    The last array holds the coefficients.
    """
    assembler = Assembler(3)
    n_entries, n_steps, address = assembler.arguments
    table, n_arrays = assembler.memory(address, "int64"), 2 + max(tap.array for tap in writes)
    for entry in assembler.range(0, n_entries):
        arrays = [
            assembler.memory(table[2 * i]) + entry * table[2 * i + 1] for i in range(n_arrays)
        ]
        for time in assembler.range(0, n_steps):
            sources, targets = (
                [
                    (arrays[array] + (time + offset) * size, i)
                    for array, offset, size in taps
                    for i in range(size)
                ]
                for taps in (reads, writes)
            )
            step = _OneStep(program, assembler, sources, arrays[-1])
            # All is read before anything is written, as a step may overwrite what it reads.
            for (row, i), value in zip(targets, list(map(step.number, program.outputs))):
                row[i] = value
    return assembler.compile()


class _OneStep(StepValues):
    def __init__(
        self,
        program: Program,
        assembler: Assembler,
        cells: list[tuple[Memory, int]],
        coefficients: Memory,
    ):
        super().__init__(program, assembler, coefficients, width=1)
        self._cells = cells

    def cell(self, number: int) -> Value:
        row, i = self._cells[number]
        return row[i]
