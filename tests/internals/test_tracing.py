"""What a trace costs when it is off, and how the device's clock is mapped to the host's."""

import pytest

from aiogpu._tracing.clock import Clock
from tests.conformance.core import one_loop
from tests.kernels import kernel


@one_loop
@pytest.mark.anyio
async def test_a_trace_that_is_off_costs_nothing(tap, gpu):
    add, y = await kernel(gpu, "add"), await gpu.zeros(4, "i4")
    async with gpu.trace():
        add(4, y, 1, 4)
    timing = ("clGetEventProfilingInfo", "vkCmdWriteTimestamp", "cuEventElapsedTime")
    assert tap.count(timing)
    tap.reset()
    await add(4, y, 1, 4)
    assert not tap.count(timing)


@pytest.mark.parametrize("rate", [1, 1 + 5e-5, 1 - 5e-5])
def test_the_clock_follows_drift_and_ignores_late_looks(rate):
    clock, ends = Clock(), range(1, 600)
    for end in ends:
        late = 0.3 if end % 3 else 1e-5
        clock.note([(9000 + (end - 0.5) * rate, 9000 + end * rate)], end + late)
    to_host = clock.mapping()
    assert all(0 <= to_host(9000 + end * rate) - end < 5e-4 for end in ends)


def test_the_clock_survives_a_counter_that_wraps():
    clock = Clock()
    (before,) = clock.note([(99.0, 99.5)], 10.5)
    assert clock.note([(99.9, 0.1)], 11.1) == []
    (after,) = clock.note([(1.0, 1.5)], 12.5)
    assert list(map(clock.mapping(), before + after)) == pytest.approx([10, 10.5, 12, 12.5], 1e-4)
