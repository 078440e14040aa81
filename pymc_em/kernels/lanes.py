"""A Numba type for several rows at once, held in vector registers.

Numba vectorises only innermost loops, and cannot keep several running sums in registers across
them. `Lanes` supports ``+ - * /`` with its own kind, and the functions here.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from pymc_em.kernels.elementary import DOUBLE

WIDTH = 16 if binding.get_host_cpu_features().get("avx512f") else 8
"""Two registers' worth, so that one's work hides the other's waits."""
_VECTOR, _INDEX = ir.VectorType(DOUBLE, WIDTH), ir.IntType(32)


class Lanes(types.Type):
    """`WIDTH` float64 numbers."""


lanes = Lanes("Lanes")
register_model(Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _define(operation: Callable, instruction: str) -> None:
    type_callable(operation)(lambda _: lambda a, b: lanes if a == b == lanes else None)
    lower_builtin(operation, Lanes, Lanes)(
        lambda context, builder, signature, values: getattr(builder, instruction)(
            *values, flags=["contract"]
        )
    )


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define(getattr(operator, _name), _instruction)
    _define(getattr(operator, f"i{_name}"), _instruction)


def _address(context: Any, builder: ir.IRBuilder, signature: Any, values: list) -> ir.Value:
    array = context.make_array(signature.args[0])(context, builder, values[0])
    row_length = cgutils.unpack_tuple(builder, array.shape)[1]
    offset = builder.add(builder.mul(values[1], row_length), values[2])
    return builder.bitcast(builder.gep(array.data, [offset]), _VECTOR.as_pointer())


@intrinsic
def load(_: Any, matrix: Any, row: Any, column: Any) -> tuple:
    """``matrix[row, column : column + WIDTH]`` of a C-ordered float64 matrix."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: list) -> ir.Value:
        return builder.load(_address(context, builder, signature, values), align=8)

    return lanes(matrix, types.intp, types.intp), emit


@intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, value: Any) -> tuple:
    """The reverse of `load`."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: list) -> None:
        builder.store(values[3], _address(context, builder, signature, values), align=8)

    return types.void(matrix, types.intp, types.intp, lanes), emit


@intrinsic
def splat(_: Any, number: Any) -> tuple:
    """The number in every lane."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: list) -> ir.Value:
        first = builder.insert_element(_VECTOR(None), values[0], _INDEX(0))
        return builder.shuffle_vector(first, first, ir.VectorType(_INDEX, WIDTH)(None))

    return lanes(types.float64), emit


@intrinsic
def larger(_: Any, a: Any, b: Any) -> tuple:
    """The larger of the two in each lane."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: list) -> ir.Value:
        return builder.select(builder.fcmp_ordered(">", *values), *values)

    return lanes(lanes, lanes), emit


@intrinsic
def total(_: Any, value: Any) -> tuple:
    """The sum of the lanes."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: list) -> ir.Value:
        (vector,) = values
        while half := vector.type.count // 2:
            picks = (ir.VectorType(_INDEX, half)(list(range(i, i + half))) for i in (0, half))
            vector = builder.fadd(*(builder.shuffle_vector(vector, vector, pick) for pick in picks))
        return builder.extract_element(vector, _INDEX(0))

    return types.float64(lanes), emit


@intrinsic
def pointer(_: Any, address: Any) -> tuple:
    """An address as a pointer, for `numba.carray`."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: list) -> ir.Value:
        return builder.inttoptr(values[0], cgutils.voidptr_t)

    return types.voidptr(types.intp), emit
