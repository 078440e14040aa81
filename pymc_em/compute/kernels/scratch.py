"""The scratch memory of a pass: a line of numbers for each quantity, over one block of rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from pymc_em.native.assembly import STRIP, Assembler, Memory, Operand, Value

BLOCK = 128
PITCH = BLOCK + 8
"""The spare length keeps the lines from competing for the same places in the cache."""


@dataclass(frozen=True)
class ScratchBuffer:
    """Some lines of the scratch memory. ``slate[n]`` is line n, and ``slate + n`` starts there."""

    assembler: Assembler
    memory: Memory
    count: Value
    """The rows in this block. The last strip may run past them, into rows of weight zero."""

    def __getitem__(self, line: Operand) -> Memory:
        return self.memory + line * PITCH

    def __add__(self, line: Operand) -> "ScratchBuffer":
        return replace(self, memory=self[line])

    def rows(self, width: int = STRIP) -> Iterator[Value]:
        """A loop over the block, `width` rows at a time."""
        return self.assembler.range(0, self.count, width)

    def spare_rows(self) -> Iterator[Value]:
        """A loop over the rows that only fill the last strip."""
        return self.assembler.range(self.count, (self.count + (STRIP - 1)) // STRIP * STRIP)

    def read(self, line: Operand, source: Memory) -> None:
        for row, width in self.assembler.exactly(self.count):
            self[line][row] = source.load(row, width)
        for row in self.spare_rows():
            self[line][row] = self.assembler.number(0, 1)

    def write(self, line: Operand, target: Memory) -> None:
        for row, width in self.assembler.exactly(self.count):
            target[row] = self[line].load(row, width)
