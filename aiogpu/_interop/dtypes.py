"""NumPy's dtypes as DLPack's codes and other libraries' names. ml_dtypes has those NumPy lacks."""

import functools
from typing import Any

import numpy as np

from aiogpu._errors import UnsupportedError

Kind = tuple[int, int, int]  # DLPack's code, bits and lanes

_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_EXTRA: dict[str, Kind] = {
    "bfloat16": (4, 16, 1),
    **{f"float8_{name}": (code, 8, 1) for code, name in enumerate(_FLOAT8, 7)},
}
_KINDS: dict[str, Kind] = {
    "bool": (6, 8, 1),
    **{f"int{bits}": (0, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (2, bits, 1) for bits in (16, 32, 64)},
    **{f"complex{bits}": (5, bits, 1) for bits in (64, 128)},
    **_EXTRA,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}


@functools.lru_cache(64)  # a dtype is slow to give its name
def kind_of(dtype: np.dtype[Any]) -> Kind | None:
    return _KINDS.get(dtype.name)


def of_kind(kind: Kind) -> np.dtype[Any]:
    return named(_NAMES.get(kind, f"DLPack's type {kind}"))


def named(name: str) -> np.dtype[Any]:
    if name not in _KINDS:
        raise UnsupportedError(f"a buffer can't hold {name}; convert the array to another dtype")
    if name not in _EXTRA:
        return np.dtype(name)
    try:
        import ml_dtypes

        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    except (ImportError, AttributeError):
        raise UnsupportedError(
            f"NumPy has no {name}; install the package ml_dtypes, or convert the array to float32"
        ) from None
    return dtype
