"""The loop's thread calls no driver."""

import pytest

from aiogpu._testing import Calls
from tests.conformance.core import one_loop
from tests.robustness import errands


@one_loop
@pytest.mark.anyio
async def test_only_the_devices_own_threads_call_the_driver(tap, gpu):
    for errand in errands.ALL:
        await errand(gpu)
    assert tap.count(Calls.FLUSH) and tap.count(Calls.POLL) and tap.count(Calls.ALLOCATE)
    assert not tap.on_loop
