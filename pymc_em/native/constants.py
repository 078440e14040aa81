"""The numbers of a series, kept in memory as whole vectors.

An instruction reads such a vector as it works. Given plain constants, LLVM would spread each over
a register of its own, run out of registers, and spend a third of a logarithm on moving them about.
"""

import numpy as np
from llvmlite import ir

DOUBLE = ir.DoubleType()
_ENTRY = ir.VectorType(ir.IntType(64), 16)
"""The bits of one number, in as many lanes as any vector has."""
_POOL = ir.ArrayType(_ENTRY, 64)


class Builder(ir.IRBuilder):
    """Writes the one public function of a module, which has the pool of numbers."""

    def __init__(self, function: ir.Function):
        super().__init__(function.append_basic_block())
        self._places: dict[int, int] = {}
        self._pool = ir.GlobalVariable(self.module, _POOL, "pool")
        address = ir.GlobalVariable(self.module, self._pool.type, "address")
        address.initializer = self._pool
        self._address = self.load(address)  # LLVM cannot see through this, so it folds nothing.

    def pooled(self, model: ir.Value, number: float) -> ir.Value:
        """The number, with the same type as `model`."""
        if not isinstance(kind := model.type, ir.VectorType):
            return kind(number)
        bits = int(np.float64(number).view("int64") if kind.element == DOUBLE else number)
        place = self._places.setdefault(bits, len(self._places))
        entry = self.gep(self._address, [ir.IntType(32)(i) for i in (0, place)])
        return self.load(self.bitcast(entry, kind.as_pointer()), align=8 * kind.count)

    def finish(self) -> None:
        self.ret_void()
        entries = [_ENTRY([bits] * _ENTRY.count) for bits in self._places]
        self._pool.initializer = _POOL(entries + [_ENTRY(None)] * (_POOL.count - len(entries)))
