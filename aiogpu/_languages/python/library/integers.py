"""Python's rules for integers. Where it raises or grows without bound, these do as NumPy does."""

import math

from aiogpu._languages.python.library import raw
from aiogpu._languages.python.library.raw import Number


def floor_divide(a: Number, b: Number) -> Number:
    """With no branch, so that compilers merge it with a `%` of the same numbers."""
    if not raw.is_signed(a):
        quotient = raw.quotient(a, max(b, 1))
        return 0 if b == 0 else quotient
    is_trivial = b == 0 or b == -1  # the other is the one that can overflow
    quotient = raw.quotient(a, 1 if is_trivial else b)
    rest = a - quotient * b  # whose sign, unlike that of `a`, no optimiser guesses
    return a * b if is_trivial else quotient - (rest != 0 and (rest ^ b) < 0)


def modulo(a: Number, b: Number) -> Number:
    rest = a - floor_divide(a, b) * b
    return 0 if b == 0 else rest


def shift_left(a: Number, count: Number) -> Number:
    return raw.left(a, count) if raw.unsigned(count) < raw.width(a) else 0


def shift_right(a: Number, count: Number) -> Number:
    if raw.unsigned(count) < raw.width(a):
        return raw.right(a, count)
    return raw.right(a, raw.width(a) - 1) if raw.is_signed(a) else 0


def absolute(a: Number) -> Number:
    return -a if a < 0 else a


def integer_power(base: Number, exponent: Number) -> Number:
    """A negative exponent gives the true result, cut to an integer."""
    if raw.is_signed(base) and exponent < 0 and absolute(base) != 1:
        return 0
    return whole_power(base, raw.unsigned(exponent))


def whole_power(base: Number, exponent: Number) -> Number:
    """Of a float too. The exponent is an integer that is not negative."""
    result, rest = base.dtype.type(1), exponent
    while rest != 0:
        if rest & 1:
            result *= base
        base *= base
        rest >>= 1
    return result


def order(signed: Number, unsigned: Number) -> Number:
    """Negative, zero or positive, as the first is less than, equal to or more than a uint64."""
    if signed < 0 or unsigned.dtype.type(signed) < unsigned:
        return -1
    return 0 if unsigned.dtype.type(signed) == unsigned else 1


def range_length(start: Number, stop: Number, step: Number) -> Number:
    if step > 0 and start < stop:
        return raw.quotient(raw.unsigned(stop - start) - 1, step) + 1
    if step < 0 and start > stop:
        return raw.quotient(raw.unsigned(start - stop) - 1, -step) + 1
    return 0


def gcd(a: Number, b: Number) -> Number:
    larger, smaller = raw.unsigned(abs(a)), raw.unsigned(abs(b))
    while smaller != 0:
        larger, smaller = smaller, larger % smaller
    return a.dtype.type(larger)


def isqrt(n: Number) -> Number:
    root, bit = raw.unsigned(n) & 0, (raw.unsigned(n) & 0 | 1) << raw.width(n) // 2 - 1
    while bit != 0 and n > 0:
        if (root | bit) * (root | bit) <= raw.unsigned(n):
            root |= bit
        bit >>= 1
    return n.dtype.type(root)


def to_integer(x: Number, dtype: Number) -> Number:
    """C leaves NaN and what is out of range undefined, and drivers differ."""
    if math.isnan(x):
        return dtype(0)
    if x >= raw.most(dtype) + 1:
        return dtype(raw.most(dtype))
    if x <= -(2 ** (raw.width(dtype) - 1)):
        return dtype(2 ** (raw.width(dtype) - 1))
    if not raw.is_signed(dtype) and x < 0:
        return -raw.convert(-x, dtype)
    return raw.convert(x, dtype)
