"""Exponentials and logarithms as LLVM instructions without branches, for a double or a vector.

The C library's versions take one number at a time, which would keep a loop from using vectors.
These are right to a few units in the last place.
"""

import math
from collections.abc import Sequence

from llvmlite import ir
from numpy.polynomial import Chebyshev, Polynomial

DOUBLE = ir.DoubleType()
LN2_HIGH, LN2_LOW = 6.93147180369123816490e-01, 1.90821492927058770002e-10
UNDERFLOW, OVERFLOW = -708.0, 709.4
"""Outside these, `exp` is zero or infinite. Subnormal numbers would stall the processor."""
_ROOT_HALF_BITS, _ONE_BITS, _TWO_TO_52_BITS = 0x3FE6A09E667F3BCD, 0x3FF << 52, 0x433 << 52


def _economised(taylor: list[float], low: float, high: float, n_terms: int) -> list[float]:
    """The first terms of a series, with the rest folded in as Chebyshev's polynomials allow."""
    rest = Polynomial([0.0] * n_terms + taylor[n_terms:]).convert([low, high], Chebyshev)
    folded = rest.truncate(n_terms).convert(kind=Polynomial).coef
    return [float(extra) + term for extra, term in zip(folded, taylor)]


_EXP_SERIES = _economised([1 / math.factorial(i) for i in range(1, 16)], -0.3466, 0.3466, 10)
_LOG_SERIES = _economised([2 / (2 * i + 1) for i in range(13)], 0, 0.02944, 8)


def call(b: ir.IRBuilder, name: str, *values: ir.Value) -> ir.Value:
    """One of LLVM's own functions, such as "sqrt", whose result has its arguments' type."""
    kind = values[0].type
    suffix = f"v{kind.count}f64" if isinstance(kind, ir.VectorType) else "f64"
    full_name, signature = f"llvm.{name}.{suffix}", ir.FunctionType(kind, [kind] * len(values))
    function = b.module.globals.get(full_name) or ir.Function(b.module, signature, full_name)
    return b.call(function, values)


def like(value: ir.Value, number: float) -> ir.Constant:
    """A constant of the same type as `value`."""
    kind = value.type
    return kind([number] * kind.count if isinstance(kind, ir.VectorType) else number)


def _bits(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    kind = ir.IntType(64)
    return b.bitcast(x, kind if x.type == DOUBLE else ir.VectorType(kind, x.type.count))


def _polynomial(b: ir.IRBuilder, x: ir.Value, coefficients: Sequence[float]) -> ir.Value:
    """Horner's rule on the even and the odd powers apart, which halves the chain of waits."""
    square, halves = b.fmul(x, x), []
    for *lower, top in (coefficients[::2], coefficients[1::2]):
        total = like(x, top)
        for coefficient in reversed(lower):
            total = call(b, "fmuladd", total, square, like(x, coefficient))
        halves.append(total)
    return call(b, "fmuladd", halves[1], x, halves[0])


def _reduce(b: ir.IRBuilder, x: ir.Value, *log_two: float) -> tuple[ir.Value, ir.Value, ir.Value]:
    """2**n, r and (exp(r) - 1) / r, for x = n log 2 + r. The parts of `log_two` add up to it."""
    # Adding this rounds to a whole number, and leaves the exponent of 2**n in the last bits.
    rounder = like(x, 1.5 * 2**52 + 1023)
    rounded = call(b, "fmuladd", x, like(x, 1 / math.log(2)), rounder)
    n, bits = b.fsub(rounded, rounder), _bits(b, rounded)
    r = x
    for part in log_two:
        r = call(b, "fmuladd", n, like(x, -part), r)
    return b.bitcast(b.shl(bits, like(bits, 52)), x.type), r, _polynomial(b, r, _EXP_SERIES)


def exp_up_to_one(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """exp(x) for x <= 0, and zero for NaN. It errs by no more than rounding x would cause."""
    power, r, series = _reduce(b, x, math.log(2))
    y = b.fmul(call(b, "fmuladd", r, series, like(x, 1.0)), power)
    return b.select(b.fcmp_ordered(">", x, like(x, UNDERFLOW)), y, like(x, 0.0))


def exp(b: ir.IRBuilder, x: ir.Value, minus_one: bool = False) -> ir.Value:
    """exp(x), or exp(x) - 1."""
    power, r, series = _reduce(b, x, LN2_HIGH, LN2_LOW)
    if minus_one:
        y = call(b, "fmuladd", b.fmul(r, series), power, b.fsub(power, like(x, 1.0)))
    else:
        y = b.fmul(call(b, "fmuladd", r, series, like(x, 1.0)), power)
    y = b.select(b.fcmp_unordered(">", x, like(x, UNDERFLOW)), y, like(x, float(-minus_one)))
    return b.select(b.fcmp_ordered(">", x, like(x, OVERFLOW)), like(x, math.inf), y)


def log(b: ir.IRBuilder, x: ir.Value, plus_one: bool = False) -> ir.Value:
    """log(x), or log(1 + x)."""
    zero, one, offset = like(x, 0.0), like(x, 1.0), like(x, 2.0**52 + 1023)
    if plus_one:
        whole = normal = b.fadd(x, one)
    else:
        subnormal = b.fcmp_ordered("<", x, like(x, 2.0**-1022))
        whole, normal = x, b.select(subnormal, b.fmul(x, like(x, 2.0**54)), x)
        offset = b.select(subnormal, like(x, 2.0**52 + 1023 + 54), offset)
    # Split into 2**n * (1 + f), with 1 + f within a factor of root two of one.
    bits = _bits(b, normal)
    bits = b.add(bits, like(bits, _ONE_BITS - _ROOT_HALF_BITS))
    exponent = b.or_(b.lshr(bits, like(bits, 52)), like(bits, _TWO_TO_52_BITS))
    n = b.fsub(b.bitcast(exponent, x.type), offset)
    mantissa = b.add(b.and_(bits, like(bits, 2**52 - 1)), like(bits, _ROOT_HALF_BITS))
    f = b.fsub(b.bitcast(mantissa, x.type), one)
    if plus_one:
        f = b.select(b.fcmp_ordered("==", n, zero), x, f)
    s = b.fdiv(f, b.fadd(f, like(x, 2.0)))
    series = _polynomial(b, b.fmul(s, s), _LOG_SERIES)
    y = call(b, "fmuladd", n, like(x, math.log(2)), b.fmul(s, series))
    y = b.select(b.fcmp_ordered("<", whole, like(x, math.inf)), y, whole)
    edge = b.select(b.fcmp_ordered("==", whole, zero), like(x, -math.inf), like(x, math.nan))
    return b.select(b.fcmp_ordered(">", whole, zero), y, edge)
