"""What is exact for floats: rounding, remainders, signs, and float16."""

import math

import numpy as np

from aiogpu._languages.python.library import raw
from aiogpu._languages.python.library.raw import Number

_SMALLEST_HALF = 2.0**-24
_HALF_BIAS = (127 - 15) << 23  # between the exponents of the two types, in float32's place


def minimum(a: Number, b: Number) -> Number:
    return a if a < b or math.isnan(a) else b


def maximum(a: Number, b: Number) -> Number:
    return a if a > b or math.isnan(a) else b


def isfinite(x: Number) -> Number:
    return not (math.isnan(x) or math.isinf(x))


def degrees(x: Number) -> Number:
    return x * (180 / math.pi)


def radians(x: Number) -> Number:
    return x * (math.pi / 180)


def power(a: Number, b: Number) -> Number:
    return math.pow(a, b)


def divide(a: Number, b: Number) -> Number:
    """For a device whose division may be off in the last place. One step of Newton's mends that."""
    if 2.0**126 < abs(b) < math.inf:  # its reciprocal would be flushed to 0
        a, b = a * 0.25, b * 0.25
    rough = raw.quotient(a, b)
    reciprocal = raw.quotient(b.dtype.type(1), b)
    better = math.fma(math.fma(-rough, b, a), reciprocal, rough)  # type: ignore[attr-defined, unused-ignore]
    return better if 0 < abs(better) < math.inf else rough


def sqrt(x: Number) -> Number:
    rough = raw.sqrt(x)
    if raw.rounds_division():
        return rough
    if not 0 < x < math.inf:
        return rough
    return rough + raw.quotient(math.fma(-rough, rough, x), rough + rough)  # type: ignore[attr-defined, unused-ignore]


def is_negative(x: Number) -> Number:
    """True of -0.0 too."""
    return raw.signed(raw.bits(x)) < 0


def copysign(size: Number, sign: Number) -> Number:
    top = 1 << raw.width(size) - 1
    return raw.from_bits(raw.bits(size) & top - 1 | raw.bits(sign) & top)


def fmod(a: Number, b: Number) -> Number:
    """Long division, in which each subtraction is exact."""
    rest, divisor = abs(a), abs(b)
    if math.isnan(b) or not (rest < math.inf and divisor > 0):
        return math.nan
    part = divisor
    while 0 < part <= rest * 0.5:
        part *= 2
    while divisor <= part < math.inf:
        if rest >= part:
            rest -= part
        part *= 0.5
    return copysign(rest, a)


def float_modulo(a: Number, b: Number) -> Number:
    rest = math.fmod(a, b)
    if rest == 0:
        return math.copysign(0, b)
    return rest + b if (rest < 0) != (b < 0) else rest


def float_floor_divide(a: Number, b: Number) -> Number:
    """As in Python, it agrees with `%`, which `floor(a / b)` would not."""
    if b == 0:
        return a / b
    rest = math.fmod(a, b)
    near = (a - rest) / b
    if rest != 0 and (rest < 0) != (b < 0):
        near -= 1
    if near == 0:
        return math.copysign(0, a / b)
    whole = raw.floor(near)
    return whole + 1 if near - whole > 0.5 else whole


def two_to(x: Number, n: Number) -> Number:
    """In the type of `x`, whose normal numbers must include it."""
    if raw.width(x) == 64:
        return raw.from_bits(np.uint64(n + 1023) << 52)
    return raw.from_bits(np.uint32(n + 127) << 23)


def ldexp(x: Number, exponent: Number) -> Number:
    most = 1000 if raw.width(x) == 64 else 100
    n = np.int32(min(exponent, 3 * most))
    if raw.is_signed(exponent):
        n = np.int32(max(min(exponent, 3 * most), -3 * most))
    third = raw.quotient(n, 3)
    return x * two_to(x, third) * two_to(x, third) * two_to(x, n - 2 * third)


def to_half_bits(x: Number) -> Number:
    """Rounds to the nearest, and a tie to the even one. Vulkan's own cast need not."""
    sign, size = raw.bits(x) >> 16 & 0x8000, raw.bits(x) & 0x7FFFFFFF
    if size > 0x7F800000:
        return sign | 0x7E00
    if abs(x) < 2.0**-14:  # the sum's last place is that of these
        return sign | raw.bits(abs(x) + 0.5) - 0x3F000000
    return sign | min(size - _HALF_BIAS + 0xFFF + (size >> 13 & 1) >> 13, 0x7C00)


def from_half_bits(half: Number) -> Number:
    size = half & 0x7FFF
    if size < 0x400:
        wide = raw.bits(np.float32(size) * _SMALLEST_HALF)
    else:
        wide = (size << 13) + _HALF_BIAS if size < 0x7C00 else size << 13 | 0x7F800000
    return raw.from_bits((half & 0x8000) << 16 | wide)


def rounded_to_half(x: Number) -> Number:
    return from_half_bits(to_half_bits(x))


def rounded_to_odd(x: Number) -> Number:
    """A float64 as a float32 that rounds to the same float16, which the nearest one may not."""
    near = np.float32(x)
    if near == x or not isfinite(near) or raw.bits(near) & 1:
        return near
    return raw.from_bits(raw.bits(near) + 1 if abs(near) < abs(x) else raw.bits(near) - 1)
