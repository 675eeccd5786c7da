"""What the tap sees: the loop's thread calls no driver, and a context is given back."""

import pyopencl
import pytest

import aiogpu
from aiogpu import _testing
from aiogpu._backends.discovery import select
from aiogpu._testing import Calls
from tests.conformance.core import one_loop
from tests.conftest import SELECTORS
from tests.robustness import errands


@one_loop
@pytest.mark.anyio
async def test_only_the_devices_own_threads_call_the_driver(tap, gpu):
    for errand in errands.ALL:
        await errand(gpu)
    assert tap.count(Calls.FLUSH) and tap.count(Calls.POLL) and tap.count(Calls.ALLOCATE)
    assert not tap.on_loop


@pytest.mark.backends("opencl")
def test_a_context_that_the_caller_brings_is_given_back_and_not_kept():
    platform, device = select(SELECTORS["opencl"])._target.address
    context = pyopencl.Context([pyopencl.get_platforms()[platform].get_devices()[device]])
    with _testing.kept_contexts(), _testing.Tap() as tap:
        gpu = aiogpu.blocking(aiogpu.open(context))
        assert tap.live["Context"] == 1
        aiogpu.blocking(gpu.aclose())
        assert not tap.leaked()
        assert context.reference_count == 1
