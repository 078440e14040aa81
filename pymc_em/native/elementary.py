"""Exponentials and logarithms as LLVM instructions, for a double or a vector.

The C library's versions take one number at a time, which would keep a loop from using vectors.
These are right to a few units in the last place.
"""

import math
from collections.abc import Sequence

from llvmlite import ir
from numpy.polynomial import Chebyshev, Polynomial

from pymc_em.native.constants import DOUBLE, Builder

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


def call(b: Builder, name: str, *values: ir.Value) -> ir.Value:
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


def _bits(b: Builder, x: ir.Value) -> ir.Value:
    kind = ir.IntType(64)
    return b.bitcast(x, kind if x.type == DOUBLE else ir.VectorType(kind, x.type.count))


def _polynomial(b: Builder, x: ir.Value, coefficients: Sequence[float]) -> ir.Value:
    """Horner's rule on the even and the odd powers apart, which halves the chain of waits."""
    square, halves = b.fmul(x, x), []
    for *lower, top in (coefficients[::2], coefficients[1::2]):
        total = b.pooled(x, top)
        for coefficient in reversed(lower):
            total = call(b, "fmuladd", total, square, b.pooled(x, coefficient))
        halves.append(total)
    return call(b, "fmuladd", halves[1], x, halves[0])


def _reduce(b: Builder, x: ir.Value, *log_two: float) -> tuple[ir.Value, ir.Value, ir.Value]:
    """2**n, r and (exp(r) - 1) / r, for x = n log 2 + r. The parts of `log_two` add up to it."""
    # Adding this rounds to a whole number, and leaves the exponent of 2**n in the last bits.
    rounder = b.pooled(x, 1.5 * 2**52 + 1023)
    rounded = call(b, "fmuladd", x, b.pooled(x, 1 / math.log(2)), rounder)
    n, bits = b.fsub(rounded, rounder), _bits(b, rounded)
    r = x
    for part in log_two:
        r = call(b, "fmuladd", n, b.pooled(x, -part), r)
    return b.bitcast(b.shl(bits, like(bits, 52)), x.type), r, _polynomial(b, r, _EXP_SERIES)


def exp_below_overflow(b: Builder, x: ir.Value) -> ir.Value:
    """exp(x) for x < 709, and zero for NaN. It errs by no more than rounding x would cause."""
    power, r, series = _reduce(b, x, math.log(2))
    y = b.fmul(call(b, "fmuladd", r, series, b.pooled(x, 1.0)), power)
    return b.select(b.fcmp_ordered(">", x, b.pooled(x, UNDERFLOW)), y, like(x, 0.0))


def exp(b: Builder, x: ir.Value, minus_one: bool = False) -> ir.Value:
    """exp(x), or exp(x) - 1."""
    power, r, series = _reduce(b, x, LN2_HIGH, LN2_LOW)
    if minus_one:
        y = call(b, "fmuladd", b.fmul(r, series), power, b.fsub(power, b.pooled(x, 1.0)))
    else:
        y = b.fmul(call(b, "fmuladd", r, series, b.pooled(x, 1.0)), power)
    y = b.select(
        b.fcmp_unordered(">", x, b.pooled(x, UNDERFLOW)), y, b.pooled(x, float(-minus_one))
    )
    return b.select(b.fcmp_ordered(">", x, b.pooled(x, OVERFLOW)), b.pooled(x, math.inf), y)


def log(b: Builder, x: ir.Value, plus_one: bool = False) -> ir.Value:
    """log(x), or log(1 + x). Only a vector with an odd number in it pays for such numbers."""
    whole = b.fadd(x, b.pooled(x, 1.0)) if plus_one else x
    y, bits = ordinary_log(b, whole, x if plus_one else None), _bits(b, whole)
    # Zero, subnormal and negative numbers start below the bar, and infinity and NaN wrap around.
    odd = b.icmp_signed("<", b.add(bits, b.pooled(bits, 2**52)), b.pooled(bits, 2**53))
    lanes, before = ir.IntType(getattr(x.type, "count", 1)), b.block
    with b.if_then(b.icmp_unsigned("!=", b.bitcast(odd, lanes), lanes(0)), likely=False):
        mended, mending = b.select(odd, _odd_log(b, whole, plus_one), y), b.block
    result = b.phi(x.type)
    result.add_incoming(y, before)
    result.add_incoming(mended, mending)
    return result


def ordinary_log(b: Builder, x: ir.Value, less_one: ir.Value | None = None) -> ir.Value:
    """log(x) for positive normal x. `less_one` is x - 1 with the digits that x has lost."""
    # Split into 2**n * (1 + f), with 1 + f within a factor of root two of one.
    bits = _bits(b, x)
    bits = b.add(bits, b.pooled(bits, _ONE_BITS - _ROOT_HALF_BITS))
    exponent = b.or_(b.lshr(bits, like(bits, 52)), b.pooled(bits, _TWO_TO_52_BITS))
    n = b.fsub(b.bitcast(exponent, x.type), b.pooled(x, 2.0**52 + 1023))
    mantissa = b.add(b.and_(bits, b.pooled(bits, 2**52 - 1)), b.pooled(bits, _ROOT_HALF_BITS))
    f = b.fsub(b.bitcast(mantissa, x.type), b.pooled(x, 1.0))
    if less_one is not None:
        f = b.select(b.fcmp_ordered("==", n, like(x, 0.0)), less_one, f)
    s = b.fdiv(f, b.fadd(f, b.pooled(x, 2.0)))
    series = _polynomial(b, b.fmul(s, s), _LOG_SERIES)
    return call(b, "fmuladd", n, b.pooled(x, math.log(2)), b.fmul(s, series))


def _odd_log(b: Builder, x: ir.Value, never_subnormal: bool) -> ir.Value:
    """log(x) for all other x."""
    y, zero = x, like(x, 0.0)
    if not never_subnormal:
        y = b.fsub(ordinary_log(b, b.fmul(x, like(x, 2.0**54))), like(x, 54 * math.log(2)))
        y = b.select(b.fcmp_ordered("<", x, like(x, math.inf)), y, x)
    edge = b.select(b.fcmp_ordered("==", x, zero), like(x, -math.inf), like(x, math.nan))
    return b.select(b.fcmp_ordered(">", x, zero), y, edge)
