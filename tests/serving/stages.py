"""Sources and state for the tests of order in a pipeline."""

import itertools

import numpy as np

import aiogpu
from tests import kernels
from tests.conformance.core import LARGE, SMALL

COUNT = 12


async def collect(source, stage, **options):
    async with aiogpu.pipeline(source, stage, **options) as results:
        return [result async for result in results]


async def at_once(items):
    """A source that gives the pipeline every chance to start items together."""
    for item in items:
        yield item


def frame(item, size=None):
    """Large and small in turn, so that later uploads are the quicker ones."""
    return np.full(size or (SMALL if item % 3 else LARGE), item + 1, "u4")


def warnings(logs):
    return [event for event in logs if event["log_level"] == "warning"]


class Digest:
    """State on the device whose value tells the order in which items reached it."""

    @classmethod
    async def make(cls, gpu):
        self = cls()
        self.blend = await kernels.kernel(gpu, "blend")
        self.state = await gpu.zeros(1, "u4")
        return self

    def add(self, x):
        return self.blend(1, x, self.state, 0, 1)

    async def read(self):
        return int((await self.state.read())[0])

    @staticmethod
    def expected(count=COUNT):
        return list(itertools.accumulate(range(1, count + 1), lambda a, b: (a * 31 + b) % 2**32))
