"""`math`'s functions for Vulkan, whose own have no float64, and may be off in the fourth digit.

Each reduces its argument to where a series converges quickly. The terms are worked out here.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from itertools import zip_longest

import numpy as np

from aiogpu._languages.python.library import raw
from aiogpu._languages.python.library.floats import copysign, is_negative, ldexp, two_to
from aiogpu._languages.python.library.integers import whole_power
from aiogpu._languages.python.library.raw import Number

Terms = tuple[float, ...]


def _series(term: Callable[[int], float], *counts: int) -> tuple[Terms, ...]:
    """For float32 and for float64."""
    return tuple(tuple(map(term, range(count))) for count in counts)


def _in_pieces(value: Fraction, width: int, count: int) -> Terms:
    """All but the last have few bits, so that their products with a small integer are exact."""
    pieces = []
    for _ in range(count - 1):
        unit = Fraction(2) ** (math.frexp(value)[1] - width)
        pieces.append(float(round(value / unit) * unit))
        value -= Fraction(pieces[-1])
    return (*pieces, float(value))


def _convergent(depth: int) -> tuple[Terms, Terms]:
    """1 / (1 + u / (1 + 2u / (1 + 3u / ...))), cut off and written as a ratio of polynomials."""
    top, bottom = [1], [1]
    for n in range(depth, 0, -1):
        shifted = [0, *(n * each for each in top)]
        top, bottom = bottom, [a + b for a, b in zip_longest(bottom, shifted, fillvalue=0)]
    return tuple(map(float, top)), tuple(map(float, bottom))


def _inverse_arctangent(n: int, sign: int) -> Fraction:
    """Of 1 / n; hyperbolic if `sign` is 1."""
    return sum((Fraction(sign**k, (2 * k + 1) * n ** (2 * k + 1)) for k in range(50)), Fraction())


_HALF_PI = 8 * _inverse_arctangent(5, -1) - 2 * _inverse_arctangent(239, -1)
_HALF_PI_PIECES = _in_pieces(_HALF_PI, 8, 4), _in_pieces(_HALF_PI, 23, 4)
_LOG_2_PIECES = tuple(_in_pieces(2 * _inverse_arctangent(3, 1), each, 2) for each in (15, 41))
_EXPM1 = _series(lambda n: 1 / math.factorial(n + 1), 7, 13)
_SIN = _series(lambda n: (-1) ** n / math.factorial(2 * n + 1), 5, 9)
_COS = _series(lambda n: (-1) ** n / math.factorial(2 * n), 6, 9)
_ATANH = _series(lambda n: 1 / (2 * n + 1), 5, 11)
_ATAN = _series(lambda n: (-1) ** n / (2 * n + 1), 9, 21)
_ERF = _series(lambda n: 2**n / math.prod(range(1, 2 * n + 2, 2)), 14, 24)
_ERFC_TOP, _ERFC_BOTTOM = zip(_convergent(22), _convergent(100), strict=True)
_ERF_SERIES_END = 1.5


def exp(x: Number) -> Number:
    if math.isnan(x):
        return x
    most = 800 if raw.width(x) == 64 else 120  # past where it overflows
    near = min(max(x, -most), most)
    high, low = _LOG_2_PIECES[raw.width(x) == 64]
    n = raw.floor(near * (1 / math.log(2)) + 0.5)
    rest = near - n * high - n * low
    half = raw.convert(n, np.int32) >> 1
    scaled = (1 + rest * raw.polynomial(rest, _EXPM1)) * two_to(x, half)
    return scaled * two_to(x, raw.convert(n, np.int32) - half)


def expm1(x: Number) -> Number:
    return x * raw.polynomial(x, _EXPM1) if abs(x) < 0.34 else exp(x) - 1


def exp2(x: Number) -> Number:
    n = raw.floor(min(max(x, -2000), 2000))
    return ldexp(exp(min(max(x - n, -1), 1) * math.log(2)), np.int32(n))


def split_log(x: Number) -> tuple[Number, Number]:
    """A whole number, and the logarithm of x over 2 to that power."""
    if not 0 < x < math.inf:
        return 0.0, -math.inf if x == 0 else x if x > 0 else math.nan
    places, bias = (52, 1023) if raw.width(x) == 64 else (23, 127)
    is_tiny = x < 2.0**-100
    bits = raw.bits(x * 2.0**64 if is_tiny else x)
    n = np.int32(bits >> places) - bias - (64 if is_tiny else 0)
    near = raw.from_bits(bits - ((bits >> places) - bias << places))
    if near > math.sqrt(2):
        near, n = near * 0.5, n + 1
    ratio = (near - 1) / (near + 1)
    return x.dtype.type(n), 2 * ratio * raw.polynomial(ratio * ratio, _ATANH)


def log(x: Number) -> Number:
    high, low = _LOG_2_PIECES[raw.width(x) == 64]
    n, rest = split_log(x)
    return n * high + (n * low + rest)


def log2(x: Number) -> Number:
    n, rest = split_log(x)
    return n + rest * (1 / math.log(2))


def log10(x: Number) -> Number:
    near = log(x) * (1 / math.log(10))
    whole = raw.floor(near + 0.5)
    is_exact = 0 < whole < 23 and whole_power(x.dtype.type(10), raw.convert(whole, np.int32)) == x
    return whole if is_exact else near


def log1p(x: Number) -> Number:
    total = 1 + x
    if total == 1 or x == math.inf:
        return x
    return log(total) * (x / (total - 1))  # the ratio makes up for the rounding of the sum


def pow(a: Number, b: Number) -> Number:
    if a == 1 or b == 0 or (a == -1 and math.isinf(b)):
        return 1.0
    is_whole = raw.floor(b) == b
    if is_whole and 0 < b <= 32:
        return whole_power(a, raw.convert(b, np.int32))
    if -math.inf < a < 0 and not is_whole:
        return math.nan
    size = exp2(b * log2(abs(a)))
    return -size if is_negative(a) and is_whole and raw.floor(b * 0.5) != b * 0.5 else size


def cbrt(x: Number) -> Number:
    if not 0 < abs(x) < math.inf:
        return x
    near = exp2(log2(abs(x)) * (1 / 3))
    return copysign(near + (abs(x) / (near * near) - near) * (1 / 3), x)


def hypot(a: Number, b: Number) -> Number:
    if math.isinf(a) or math.isinf(b):
        return math.inf
    larger = max(abs(a), abs(b))
    scale = safe_scale(larger)
    a, b = a * scale, b * scale
    return math.sqrt(a * a + b * b) * (1 / scale)


def safe_scale(x: Number) -> Number:
    """A power of two that brings it to where its square is a normal number."""
    edge = 2.0**500 if raw.width(x) == 64 else 2.0**60
    scale = x.dtype.type(2.0**600 if raw.width(x) == 64 else 2.0**70)
    return 1 / scale if x > edge else scale if x < 1 / edge else 1.0


def sine(x: Number, quarters: Number) -> Number:
    """Of x and that many quarter turns."""
    if raw.width(x) == 32 and raw.has_float64() and abs(x) > 1e5:
        return np.float32(sine(np.float64(x), quarters))
    if not abs(x) <= (1e9 if raw.width(x) == 64 else 1e5):  # the pieces' products are not exact
        return math.nan
    first, second, third, last = _HALF_PI_PIECES[raw.width(x) == 64]
    n = raw.floor(x * (2 / math.pi) + 0.5)
    rest = x if n == 0 else x - n * first - n * second - n * third - n * last
    turn = raw.convert(n, np.int32) + quarters
    if turn & 1:
        value = raw.polynomial(rest * rest, _COS)
    else:
        value = rest * raw.polynomial(rest * rest, _SIN)
    return -value if turn & 2 else value


def sin(x: Number) -> Number:
    return sine(x, np.int32(0))


def cos(x: Number) -> Number:
    return sine(x, np.int32(1))


def tan(x: Number) -> Number:
    return sin(x) / cos(x)


def atan2(y: Number, x: Number) -> Number:
    rise, run = abs(y), abs(x)
    ratio = 0.0 if rise == 0 == run else 1.0 if rise == run else min(rise, run) / max(rise, run)
    is_steep = ratio > math.sqrt(2) - 1
    rest = (ratio - 1) / (ratio + 1) if is_steep else ratio
    angle = rest * raw.polynomial(rest * rest, _ATAN) + (math.pi / 4 if is_steep else 0.0)
    if rise > run:
        angle = math.pi / 2 - angle
    return copysign(math.pi - angle if is_negative(x) else angle, y)


def atan(x: Number) -> Number:
    return atan2(x, x.dtype.type(1))


def asin(x: Number) -> Number:
    return atan2(x, math.sqrt((1 - x) * (1 + x))) if abs(x) <= 1 else math.nan


def acos(x: Number) -> Number:
    return atan2(math.sqrt((1 - x) * (1 + x)), x) if abs(x) <= 1 else math.nan


def cosh(x: Number) -> Number:
    root = exp(abs(x) * 0.5)  # whose square may overflow where the result does not
    return root * 0.5 * root + 0.5 * exp(-abs(x))


def sinh(x: Number) -> Number:
    if abs(x) > 20:
        return copysign(cosh(x), x)
    grown = expm1(abs(x))
    return copysign(0.5 * (grown + grown / (grown + 1)), x)


def tanh(x: Number) -> Number:
    shrunk = expm1(-2 * abs(x))
    return copysign(shrunk / (shrunk + 2), x)


def asinh(x: Number) -> Number:
    if abs(x) > 1e9:
        return copysign(log(abs(x)) + math.log(2), x)
    return copysign(log1p(abs(x) + x * x / (1 + math.sqrt(1 + x * x))), x)


def acosh(x: Number) -> Number:
    if x > 1e9:
        return log(x) + math.log(2)
    return log1p(x - 1 + math.sqrt((x - 1) * (x + 1))) if x >= 1 else math.nan


def atanh(x: Number) -> Number:
    return copysign(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x) if abs(x) <= 1 else math.nan


def erf_series(x: Number) -> Number:
    return 2 / math.sqrt(math.pi) * x * exp(-x * x) * raw.polynomial(x * x, _ERF)


def erfc_tail(x: Number) -> Number:
    u = 0.5 / (x * x)
    fraction = raw.polynomial(u, _ERFC_TOP) / raw.polynomial(u, _ERFC_BOTTOM)
    return exp(-x * x) / x * fraction * (1 / math.sqrt(math.pi))


def erf(x: Number) -> Number:
    return erf_series(x) if abs(x) < _ERF_SERIES_END else copysign(1 - erfc_tail(abs(x)), x)


def erfc(x: Number) -> Number:
    return erfc_tail(x) if x >= _ERF_SERIES_END else 1 - erf(x)
