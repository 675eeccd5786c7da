"""Fails every driver call in turn, from opening a device through mixed work to closing it.

The summary of the run gives the number of fault points. AIOGPU_TEST_FAULTS=thin tries only the
first and last occurrence of each call, for drivers that are slow to open.
"""

import itertools
import os

import anyio
import pytest

import aiogpu
from aiogpu import _testing
from aiogpu._testing import Calls
from tests.conftest import LOOPS, SELECTORS
from tests.robustness import errands

MOST_POLLS = 6  # how many there are depends on timing


async def attempt(gpu, errand, failures):
    try:
        async with gpu.stream():
            await errand(gpu)
    except aiogpu.Error as error:
        failures[errand] = error


async def lifetime(selector):
    """The errors met from opening to closing. Whatever did not raise has checked its values."""
    failures = {}
    with anyio.fail_after(60):
        try:
            gpu = await aiogpu.open(selector)
        except aiogpu.Error as error:
            return [error]
        async with gpu:
            async with anyio.create_task_group() as group:
                for errand in errands.ALL:
                    group.start_soon(attempt, gpu, errand, failures)
            await attempt(gpu, errands.traced, failures)
            if "lost" not in repr(gpu):
                for errand in failures:
                    await errand(gpu)
        assert "closed" in repr(gpu)
    return list(failures.values())


def occurrences(name, count):
    if os.environ.get("AIOGPU_TEST_FAULTS") == "thin":
        return sorted({1, min(count, MOST_POLLS) if name in Calls.POLL else count})
    return range(1, 1 + (min(count, MOST_POLLS) if name in Calls.POLL else count))


def check_errors(errors, name, how):
    expected = (aiogpu.DeviceLostError,) if how == "lost" else (aiogpu.OutOfMemoryError,)
    if name in Calls.FATAL:
        expected += (aiogpu.DeviceLostError,)
    for error in errors:
        first = error.__cause__ if isinstance(error, aiogpu.DependencyError) else error
        if not isinstance(first, expected):
            raise AssertionError(f"expected one of {expected}") from error


@pytest.mark.timeout(900)
@pytest.mark.parametrize("how", ["refused", "lost"])
def test_every_driver_call_fails_in_turn(selector, how, tap, logs, capfd, record_property):
    assert anyio.run(lifetime, selector) == []
    assert not tap.leaked()
    points = [
        (name, occurrence)
        for name, count in tap.calls.items()
        if tap.can_fail(name, how)
        for occurrence in occurrences(name, count)
    ]
    tried = noticed = 0
    for (name, occurrence), loop in zip(points, itertools.cycle(LOOPS)):
        backend, options = loop.values[0]
        tap.reset()
        tap.fail(name, occurrence, how)
        logs.clear()
        try:
            errors = anyio.run(lifetime, selector, backend=backend, backend_options=options)
            check_errors(errors, name, how)
            assert tap.fired or not errors
            noticed += bool(errors)
            del errors  # their tracebacks hold pinned arrays
            assert not tap.leaked()
            assert "a background job failed" not in [event["event"] for event in logs]
            assert "Validation" not in "".join(capfd.readouterr())
        except BaseException as error:
            error.add_note(f"call {occurrence} of {name} was {how}, on {loop.id}")
            raise
        tried += tap.fired
    record_property("fault points", tried)
    # Batching varies a little from run to run, so a last occurrence doesn't always come.
    assert tried >= len(points) * 0.7
    assert noticed >= tried // 3
    tap.reset()
    assert anyio.run(lifetime, selector) == []


@pytest.mark.parametrize("name", ["vkCreateDescriptorPool", "vkAllocateDescriptorSets"])
@pytest.mark.backends("vulkan")
def test_descriptor_sets_are_refused(name, tap, logs):
    """Only a device without push descriptors makes these calls."""
    tap.fail(name, 1, "refused")
    with _testing.overridden(push_descriptors=False):
        errors = anyio.run(lifetime, SELECTORS["vulkan"])
    assert errors
    check_errors(errors, name, "refused")
