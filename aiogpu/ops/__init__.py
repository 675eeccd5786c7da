"""Common operations on buffers, with NumPy's names, broadcasting, axes and result dtypes.

Each returns its buffer as soon as the work is queued. All are kernels in Python.
"""

from aiogpu.ops._elementwise import elementwise
from aiogpu.ops._histogram import histogram
from aiogpu.ops._matmul import matmul
from aiogpu.ops._moving import astype, take, transpose
from aiogpu.ops._reductions import argmax, argmin, max, mean, min, sum
from aiogpu.ops._scan import cumsum
from aiogpu.ops._softmax import softmax
from aiogpu.ops._sorting import argsort, sort

__all__ = [
    "argmax",
    "argmin",
    "argsort",
    "astype",
    "cumsum",
    "elementwise",
    "histogram",
    "matmul",
    "max",
    "mean",
    "min",
    "softmax",
    "sort",
    "sum",
    "take",
    "transpose",
]
