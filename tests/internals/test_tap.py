"""The tap tells the loop's calls from those of other threads."""

import pytest

from aiogpu._testing import Calls
from tests.conformance.core import one_loop


@one_loop
@pytest.mark.anyio
async def test_the_loop_submits_and_a_thread_allocates(tap, gpu):
    await (await gpu.empty(64, "i4")).fill(1)
    assert tap.on_loop & set(Calls.FLUSH)
    assert tap.count(Calls.ALLOCATE) and not tap.on_loop & set(Calls.ALLOCATE)
