"""How strided copies are cut up, and what copies the pieces."""

from dataclasses import replace

import numpy as np
import pytest
from numpy import s_
from numpy.testing import assert_array_equal

import aiogpu
from aiogpu._arguments.indexing import boxes
from aiogpu._backends.opencl import context
from aiogpu._backends.opencl.quirks import quirks_of
from tests.conformance.core import holds, one_loop
from tests.conftest import BACKENDS, SELECTORS

RECTANGULAR = (
    "cuMemcpy3DAsync",
    *(f"clEnqueue{way}BufferRect" for way in ("Copy", "Read", "Write")),
)
NARROW = [
    ((200, 300, 4), "u1", s_[..., 1]),
    ((2, 9000, 8), "f4", s_[:, 1:, 4:]),
    ((600, 401), "f4", s_[::3, ::2]),
    ((1500, 1500, 3), "u2", s_[..., 2]),
]


@pytest.fixture
def slow(monkeypatch):
    monkeypatch.setattr(
        context, "quirks_of", lambda name: replace(quirks_of(name), slow_at_narrow_rows=True)
    )


def test_a_run_of_elements_is_a_few_boxes():
    host = np.arange(3 * 8 * 9).reshape(3, 8, 9)[:, 1::2, 2:7]
    for first in range(host.size):
        for end in range(first, host.size + 1):
            found = list(boxes(host.shape, host.strides, first, end))
            parts = [
                np.ndarray(box, int, host.base, 11 * host.itemsize + offset, host.strides)
                for offset, box in found
            ]
            assert [n for part in parts for n in part.flat] == list(host.flat[first:end])
            assert len(found) <= 5


@pytest.mark.anyio
@one_loop
@pytest.mark.parametrize(("shape", "dtype", "index"), NARROW, ids=["1", "16", "4", "large"])
async def test_many_narrow_rows_go_by_a_kernel(tap, selector, slow, shape, dtype, index):
    async with aiogpu.open(selector) as gpu:
        host = np.random.default_rng(0).integers(0, 250, shape).astype(dtype)
        whole, part = await gpu.array(host), await gpu.empty(host[index].shape, dtype)
        await gpu.fence()
        tap.reset()
        with gpu.record() as graph:
            part.copy_from(whole[index])
        for _ in range(2):
            part.fill(0)
            graph.replay()
            assert_array_equal([await part.read(), await whole[index].read()], [host[index]] * 2)
        host[index] = host[index][::-1].copy()
        await whole[index].write(host[index])
        assert not tap.count(RECTANGULAR)
        assert_array_equal(await whole.read(), host)
        whole[index].fill(3)
        host[index] = 3
        assert_array_equal(await whole.read(), host)
    assert not tap.leaked()


@pytest.mark.anyio
@one_loop
@pytest.mark.parametrize("backend", [each for each in BACKENDS if each.values != ("vulkan",)])
async def test_narrow_rows_are_copied_even_if_their_kernel_is_refused(tap, backend, slow, logs):
    async with aiogpu.open(SELECTORS[backend]) as gpu:
        pairs = await gpu.array(np.tile([1, 2], (20_000, 1)))
        tap.fail_next(("clBuildProgram", "cuModuleLoadData"), "refused")
        assert await holds(pairs[:, 0], 1) and await holds(pairs[:, 1], 2)
    assert sum("will be slow" in each["event"] for each in logs) == 1
