"""What the tests of foreign calls share. The functions work on the arrays of every library."""

import threading

import numpy as np
import pytest

from tests import kernels

_PAIRS = {"pyopencl": "opencl", "torch": "cuda", "cupy": "cuda"}


def on(*libraries):
    """Marks a test that is for these alone, each on one backend."""
    pairs = [(_PAIRS.get(name, "opencl"), name) for name in libraries]
    marks = [[pytest.mark.backends(backend), pytest.mark.needs(name)] for backend, name in pairs]
    params = [pytest.param(p, id=p[1], marks=m) for p, m in zip(pairs, marks, strict=True)]
    return pytest.mark.parametrize("pair", params)


native = on("pyopencl", "torch", "cupy")


def add_one(y):
    y += 1


def to_numpy(array):
    if isinstance(array, np.ndarray):
        return array
    return array.get() if hasattr(array, "get") else array.cpu().numpy()


class Blocker:
    """A function that doesn't return until it is told to, or the test has left the block."""

    def __init__(self):
        self.entered = []
        self._go = threading.Event()

    def __call__(self, *arrays):
        self.entered.append(threading.get_ident())
        assert self._go.wait(120)
        for array in arrays:
            array += 1

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.go()

    def go(self):
        self._go.set()

    async def reached(self, count=1):
        await kernels.until(lambda: len(self.entered) >= count)
