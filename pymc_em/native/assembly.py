"""Write a function of loops and vectors in Python, and turn it into machine code.

This drives LLVM through llvmlite, as Numba does, but has no types to infer and nothing to
vectorise. So a kernel made for one model is ready in a fraction of a second.

Python's own loops unroll. ``for i in assembler.range(n)`` runs its body once, to write the loop.
"""

import ctypes
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import binding, ir

from pymc_em.native.constants import DOUBLE, Builder
from pymc_em.native.elementary import call, like

_FEATURES = binding.get_host_cpu_features()
LANES = 8 if _FEATURES.get("avx512f") else 4
"""The numbers in a vector, such that the registers hold at least sixteen vectors."""
STRIP = 2 * LANES
"""The rows that most loops take at a time, so that one vector's work hides the other's waits."""
INDEX, _LANE = ir.IntType(64), ir.IntType(32)
_llvm = threading.Lock()

type Operand = Value | float


def _binary(on_floats: str, on_integers: str = "", reflected: bool = False) -> Callable:
    def method(self: "Value", other: Operand) -> "Value":
        pair = (self.raw, self.like(other).raw)[:: -1 if reflected else 1]
        if self.element == DOUBLE:
            return self.new(getattr(self.builder, on_floats)(*pair, flags=["contract"]))
        return self.new(getattr(self.builder, on_integers)(*pair))

    return method


def _comparison(symbol: str) -> Callable:
    def method(self: "Value", other: Operand) -> "Value":
        b = self.builder
        on_floats = b.fcmp_unordered if symbol == "!=" else b.fcmp_ordered
        compare = on_floats if self.element == DOUBLE else b.icmp_signed
        return self.new(compare(symbol, self.raw, self.like(other).raw))

    return method


@dataclass(frozen=True, eq=False)
class Value:
    """An integer, a float64 or a truth value, or a vector of them. It has NumPy's operators."""

    builder: Builder
    raw: ir.Value

    __add__ = __radd__ = _binary("fadd", "add")
    __mul__ = __rmul__ = _binary("fmul", "mul")
    __sub__, __rsub__ = _binary("fsub", "sub"), _binary("fsub", "sub", reflected=True)
    __truediv__, __rtruediv__ = _binary("fdiv"), _binary("fdiv", reflected=True)
    __floordiv__, __and__, __or__ = _binary("", "sdiv"), _binary("", "and_"), _binary("", "or_")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals, differs = _comparison("=="), _comparison("!=")

    def __neg__(self) -> "Value":
        return self.new(self.builder.fneg(self.raw))

    def __invert__(self) -> "Value":
        return self.new(self.builder.xor(self.raw, like(self.raw, 1)))

    @property
    def width(self) -> int:
        return getattr(self.raw.type, "count", 1)

    @property
    def element(self) -> ir.Type:
        return getattr(self.raw.type, "element", self.raw.type)

    def new(self, raw: ir.Value) -> "Value":
        return Value(self.builder, raw)

    def like(self, other: Operand) -> "Value":
        return other if isinstance(other, Value) else self.new(like(self.raw, other))

    def apply(self, function: Callable[..., ir.Value], **options: bool) -> "Value":
        """One of the functions in `elementary`."""
        return self.new(function(self.builder, self.raw, **options))

    def intrinsic(self, name: str) -> "Value":
        """One of LLVM's own functions, such as "sqrt"."""
        return self.new(call(self.builder, name, self.raw))

    def choose(self, if_true: Operand, if_false: Operand) -> "Value":
        """``np.where(self, if_true, if_false)``."""
        given = [value for value in (if_true, if_false) if isinstance(value, Value)]
        model = given[0] if given else self.new(_vector(DOUBLE, self.width)(None))
        return self.new(
            self.builder.select(self.raw, model.like(if_true).raw, model.like(if_false).raw)
        )

    def as_number(self) -> "Value":
        """A float64 as it is, and a truth value as one or zero."""
        return self if self.element == DOUBLE else self.choose(1, 0)

    def at_least(self, other: Operand) -> "Value":
        """The larger of the two; `other` in place of NaN."""
        return (self > other).choose(self, other)

    def at_most(self, other: Operand) -> "Value":
        return (self < other).choose(self, other)

    def to_index(self) -> "Value":
        return self.new(self.builder.fptosi(self.raw, _vector(INDEX, self.width)))

    def lanes(self) -> list["Value"]:
        if self.width == 1:
            return [self]
        extract = self.builder.extract_element
        return [self.new(extract(self.raw, _LANE(lane))) for lane in range(self.width)]

    def spread(self, width: int) -> "Value":
        """A vector with this number in every lane."""
        if width == 1:
            return self
        first = self.builder.insert_element(_vector(DOUBLE, width)(None), self.raw, _LANE(0))
        return self.new(self.builder.shuffle_vector(first, first, _vector(_LANE, width)(None)))

    def halves(self) -> tuple["Value", "Value"]:
        half, shuffle = self.width // 2, self.builder.shuffle_vector
        low, high = (_vector(_LANE, half)(list(range(i, i + half))) for i in (0, half))
        first, second = (self.new(shuffle(self.raw, self.raw, picks)) for picks in (low, high))
        return first, second

    def total(self) -> "Value":
        """The sum of the lanes, which number a power of two."""
        if self.width == 1:
            return self
        first, second = self.halves() if self.width > 2 else self.lanes()
        return (first + second).total()


def _vector(element: ir.Type, width: int) -> ir.Type:
    return element if width == 1 else ir.VectorType(element, width)


def pack(numbers: Sequence[Value]) -> Value:
    """A vector of these numbers."""
    if len(numbers) == 1:
        return numbers[0]
    vector = _vector(DOUBLE, len(numbers))(None)
    for lane, number in enumerate(numbers):
        vector = number.builder.insert_element(vector, number.raw, _LANE(lane))
    return numbers[0].new(vector)


@dataclass(frozen=True, eq=False)
class Memory:
    """The numbers from some address on. ``memory + n`` starts `n` numbers later."""

    builder: Builder
    pointer: ir.Value
    dtype: np.dtype

    def __add__(self, offset: Operand) -> "Memory":
        steps = offset.raw if isinstance(offset, Value) else INDEX(int(offset))
        return Memory(self.builder, self.builder.gep(self.pointer, [steps]), self.dtype)

    def _typed(self, offset: Operand, width: int) -> ir.Value:
        kind = _vector(_element(self.dtype), width).as_pointer()
        return self.builder.bitcast((self + offset).pointer, kind)

    def __getitem__(self, offset: Operand) -> Value:
        """One number: an index if the memory holds integers."""
        raw = self.builder.load(self._typed(offset, 1))
        return Value(self.builder, raw if self.dtype.kind == "f" else self.builder.sext(raw, INDEX))

    def __setitem__(self, offset: Operand, value: Value) -> None:
        self.builder.store(value.raw, self._typed(offset, value.width), align=8)

    def load(self, offset: Operand, width: int = STRIP) -> Value:
        """`width` numbers as float64."""
        raw = self.builder.load(self._typed(offset, width), align=self.dtype.itemsize)
        if self.dtype.kind != "f":
            convert = self.builder.sitofp if self.dtype.kind == "i" else self.builder.uitofp
            raw = convert(raw, _vector(DOUBLE, width))
        return Value(self.builder, raw)

    def prefetch(self, offset: Operand) -> None:
        """Start to bring this place into the second-level cache. Any address is safe."""
        pointer, flags = (self + offset).pointer, [_LANE(flag) for flag in (0, 2, 1)]
        signature = ir.FunctionType(ir.VoidType(), [pointer.type, *[_LANE] * 3])
        function = self.builder.module.declare_intrinsic("llvm.prefetch", (), signature)
        self.builder.call(function, [pointer, *flags])

    def add(self, offset: Operand, value: Value) -> None:
        self[offset] = self.load(offset, value.width) + value


def _element(dtype: np.dtype) -> ir.Type:
    return DOUBLE if dtype.kind == "f" else ir.IntType(8 * dtype.itemsize)


def scratch(size: int) -> np.ndarray:
    """Zeros for a kernel to work in, which start on a cache line."""
    spacious = np.zeros(size + 8)
    return spacious[-spacious.ctypes.data % 64 // 8 :][:size]


class Variable:
    """A value that a loop changes. It lives in a register."""

    def __init__(self, initial: Value):
        self._builder = initial.builder
        with self._builder.goto_entry_block():
            self._place = self._builder.alloca(initial.raw.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._place))

    @value.setter
    def value(self, value: Value) -> None:
        self._builder.store(value.raw, self._place)


class Assembler:
    """Writes one function. Its arguments are all integers: counts, flags and addresses."""

    def __init__(self, n_arguments: int):
        self._module = ir.Module()
        signature = ir.FunctionType(ir.VoidType(), [INDEX] * n_arguments)
        function = ir.Function(self._module, signature, "kernel")
        self.builder = Builder(function)
        self.arguments = [Value(self.builder, argument) for argument in function.args]
        body = function.append_basic_block()
        self.builder.branch(body)
        self.builder.position_at_end(body)

    def number(self, number: float, width: int = STRIP) -> Value:
        return Value(self.builder, like(_vector(DOUBLE, width)(None), number))

    def index(self, number: Operand) -> Value:
        return self.arguments[0].like(number)

    def memory(self, address: Value, dtype: Any = float) -> Memory:
        pointer = self.builder.inttoptr(address.raw, _element(np.dtype(dtype)).as_pointer())
        return Memory(self.builder, pointer, np.dtype(dtype))

    def array(self, identity: Value, dtype: Any = float) -> Memory:
        """The numbers of the NumPy array with this `id`, found as NumPy's C interface does.

        Python takes longer to give an array's address than a short kernel takes to run.
        """
        return self.memory(self.memory(identity + object.__basicsize__, np.int64)[0], dtype)

    def when(self, condition: Value) -> AbstractContextManager:
        return self.builder.if_then(condition.raw)

    def range(self, start: Operand, stop: Operand, step: int = 1) -> Iterator[Value]:
        """Write a loop around the body of the caller's."""
        b, counter = self.builder, Variable(self.index(start))
        test, body, after = (b.append_basic_block() for _ in "123")
        b.branch(test)
        b.position_at_end(test)
        index = counter.value
        b.cbranch((index < stop).raw, body, after)
        b.position_at_end(body)
        yield index
        counter.value = index + step
        b.branch(test)
        b.position_at_end(after)

    def claims(self, counter: Memory, stop: Value) -> Iterator[Value]:
        """A loop that threads share: each turn takes the next number below `stop` from memory."""
        b = self.builder
        test, body, after = (b.append_basic_block() for _ in "123")
        b.branch(test)
        b.position_at_end(test)
        index = Value(b, b.atomic_rmw("add", counter.pointer, INDEX(1), "monotonic"))
        b.cbranch((index < stop).raw, body, after)
        b.position_at_end(body)
        yield index
        b.branch(test)
        b.position_at_end(after)

    def cases[K](self, number: Value, numbers: Mapping[K, int]) -> Iterator[K]:
        """Write the body of the caller's loop for each key, to run if `number` is that key's."""
        b = self.builder
        switch = b.switch(number.raw, after := b.append_basic_block())
        for key, own in numbers.items():
            switch.add_case(INDEX(own), body := b.append_basic_block())
            b.position_at_end(body)
            yield key
            b.branch(after)
        b.position_at_end(after)

    def each(self, start: int, stop: int, unrolled: int = 8) -> Iterable[Operand]:
        """A loop whose length is known, written out in full if it is short."""
        return range(start, stop) if stop - start <= unrolled else self.range(start, stop)

    def tiles(self, count: int, at_most: int) -> Iterator[tuple[Operand, int]]:
        """Cover `count` items with tiles, each given as its first item and its size."""
        n_tiles = -(-count // at_most)
        size = -(-count // n_tiles) if n_tiles else 1
        whole = count - count % size
        firsts = self.range(0, whole, size) if whole > size else range(0, whole, size)
        yield from ((first, size) for first in firsts)
        if count > whole:
            yield whole, count - whole

    def exactly(self, count: Value) -> Iterator[tuple[Value, int]]:
        """Cover `count` rows and no more: whole strips, and then one row at a time."""
        whole = count // STRIP * STRIP
        yield from ((row, STRIP) for row in self.range(0, whole, STRIP))
        yield from ((row, 1) for row in self.range(whole, count))

    def compile(self) -> Callable[..., None]:
        """The function as machine code for this processor. It runs free of the GIL."""
        self.builder.finish()
        with _llvm:
            binding.initialize_native_target()
            binding.initialize_native_asmprinter()
            machine = binding.Target.from_triple(
                binding.get_process_triple()
            ).create_target_machine(
                binding.get_host_cpu_name(), _FEATURES.flatten(), opt=2, jit=True
            )
            context = binding.create_context()
            module = binding.parse_assembly(str(self._module), context)
            passes = binding.create_new_module_pass_manager()
            passes.add_sroa_pass()
            tuning = binding.create_pipeline_tuning_options()
            passes.run(module, binding.create_pass_builder(machine, tuning))
            engine = binding.create_mcjit_compiler(module, machine)
            engine.finalize_object()
            address = engine.get_function_address("kernel")
        function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(self.arguments))(address)
        # The engine owns the code. A garbage collector could free its context first, and crash.
        weakref.finalize(function, _close, engine, context).atexit = False
        return function


def _close(*resources: Any) -> None:
    for resource in resources:
        resource.close()
