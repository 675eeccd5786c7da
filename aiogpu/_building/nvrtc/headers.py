"""Stands in for the C headers that kernels written for nvcc include, and that NVRTC lacks.

NVRTC declares the maths functions, `printf`, `assert`, `malloc`, `memcpy` and `size_t` by itself.
"""

import sys

_LONG_BITS = 32 if sys.platform == "win32" else 64  # as on the host
# These are the types of <cuda/std/cstdint>, which may be included too.
_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}
_FLOATS = {
    "FLT": ("f", 24, 6, -125, 128),
    "DBL": ("", 53, 15, -1021, 1024),
}
_MATHS = {
    "M_E": "2.71828182845904523536",
    "M_LOG2E": "1.44269504088896340736",
    "M_LOG10E": "0.434294481903251827651",
    "M_LN2": "0.693147180559945309417",
    "M_LN10": "2.30258509299404568402",
    "M_PI": "3.14159265358979323846",
    "M_PI_2": "1.57079632679489661923",
    "M_PI_4": "0.785398163397448309616",
    "M_1_PI": "0.318309886183790671538",
    "M_2_PI": "0.636619772367581343076",
    "M_2_SQRTPI": "1.12837916709551257390",
    "M_SQRT2": "1.41421356237309504880",
    "M_SQRT1_2": "0.707106781186547524401",
    "INFINITY": "__int_as_float(0x7f800000)",
    "HUGE_VALF": "INFINITY",
    "HUGE_VAL": "((double)INFINITY)",
    "NAN": "__int_as_float(0x7fc00000)",
}
_FUNCTIONS = (
    "abs acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2 "
    "expm1 fabs fdim floor fma fmax fmin fmod frexp hypot isfinite isinf isnan ldexp lgamma log "
    "log10 log1p log2 lrint lround modf nearbyint nextafter pow remainder rint round signbit sin "
    "sinh sqrt tan tanh tgamma trunc"
)


def _macros(values: dict[str, str]) -> str:
    guarded = "#ifndef {}\n#define {} {}\n#endif\n"
    return "".join(guarded.format(n.partition("(")[0], n, value) for n, value in values.items())


def _range(signed: str, unsigned: str, bits: int, suffix: str) -> dict[str, str]:
    most = f"{2 ** (bits - 1) - 1}{suffix}"
    return {
        f"{signed}_MIN": f"(-{most} - 1)",
        f"{signed}_MAX": most,
        f"{unsigned}_MAX": f"{2**bits - 1}{'U' * (bits >= 32)}{suffix}",
    }


def _integer_types() -> dict[str, str]:
    types: dict[str, str] = {}
    for bits, name in _INTEGERS.items():
        for kind in (f"int{bits}", f"int_least{bits}", f"int_fast{bits}"):
            types |= {f"{kind}_t": f"signed {name}", f"u{kind}_t": f"unsigned {name}"}
    for kind in ("intptr", "intmax"):
        types |= {f"{kind}_t": "long long", f"u{kind}_t": "unsigned long long"}
    return types


def _stdint() -> str:
    macros = {"SIZE_MAX": "UINT64_MAX"}
    for bits in _INTEGERS:
        suffix = "LL" * (bits == 64)
        macros |= _range(f"INT{bits}", f"UINT{bits}", bits, suffix)
        macros[f"INT{bits}_C(x)"] = f"x##{suffix}" if suffix else "x"
        macros[f"UINT{bits}_C(x)"] = f"x##U{suffix}" if bits >= 32 else "x"
    types = "".join(f"typedef {real} {name};\n" for name, real in _integer_types().items())
    return types + _macros(macros)


def _limits() -> str:
    return _macros(
        {"CHAR_BIT": "8", "CHAR_MIN": "('\\xff' < 0 ? -128 : 0)"}
        | {"CHAR_MAX": "('\\xff' < 0 ? 127 : 255)"}
        | _range("SCHAR", "UCHAR", 8, "")
        | _range("SHRT", "USHRT", 16, "")
        | _range("INT", "UINT", 32, "")
        | _range("LONG", "ULONG", _LONG_BITS, "L")
        | _range("LLONG", "ULLONG", 64, "LL")
    )


def _float() -> str:
    macros = {"FLT_RADIX": "2"}
    for name, (suffix, bits, digits, least, most) in _FLOATS.items():
        values = {
            "MIN": 2.0 ** (least - 1),
            "MAX": (2 - 2.0 ** (1 - bits)) * 2.0 ** (most - 1),
            "EPSILON": 2.0 ** (1 - bits),
        }
        counts = {"MANT_DIG": bits, "DIG": digits, "MIN_EXP": least, "MAX_EXP": most}
        macros |= {f"{name}_{what}": f"{value!r}{suffix}" for what, value in values.items()}
        macros |= {f"{name}_{what}": f"({count})" for what, count in counts.items()}
    return _macros(macros)


def _headers() -> dict[str, str]:
    # Each one's text, and the names that its C++ twin puts into `std`.
    table = {
        "stdint": (_stdint(), " ".join(_integer_types())),
        "inttypes": ("#include <stdint.h>\n", ""),
        "limits": (_limits(), ""),
        "float": (_float(), ""),
        "math": (_macros(_MATHS), _FUNCTIONS),
        "stddef": ("", "size_t ptrdiff_t"),
        "stdio": ("", "printf"),
        "stdlib": ("", "abs malloc free size_t"),
        "string": ("", "memcpy memset size_t"),
        "assert": ("", ""),
        "stdbool": ("", ""),
    }
    headers = {}
    for stem, (text, names) in table.items():
        usings = "".join(f"using ::{name};\n" for name in names.split())
        if stem in ("stdint", "limits", "float"):
            # CUDA's own come first, or they would warn of our macros when they are included later.
            own = f"<cuda/std/c{stem}>"
            text = f"#if __has_include({own})\n#include {own}\n#endif\n{text}"
        headers[f"{stem}.h"] = f"#pragma once\n{text}"
        headers[f"c{stem}"] = f"#pragma once\n#include <{stem}.h>\nnamespace std {{\n{usings}}}\n"
    return headers


C_HEADERS = _headers()
# The real one declares host functions, which NVRTC takes only with one of these options.
DRIVER_HEADER = {"cuda.h": "#include <stdint.h>\n#include <stdlib.h>\n"}
DEFAULT_DEVICE = ("-default-device", "--device-as-default-execution-space")
# A kernel needs nothing from these, so they are empty where they are not installed.
HOST_HEADERS = ("cuda_runtime.h", "cuda_runtime_api.h", "device_launch_parameters.h")
