"""A batcher's cost doesn't grow with the number of its keys."""

import anyio
import pytest

import aiogpu
from tests.serving.callers import Callers, Doubler

pytestmark = pytest.mark.anyio


async def test_a_call_that_has_to_wait_does_not_look_through_every_key(monkeypatch):
    fn, looks = Doubler(held=True), []
    batcher = aiogpu.Batcher(fn, max_size=2, max_wait=3600, key=abs)
    look = batcher._ready_group
    async with anyio.create_task_group() as group:
        callers = Callers(group, batcher)
        await callers.add(0, 1)
        monkeypatch.setattr(batcher, "_ready_group", lambda: looks.append(None) or look())
        await callers.add(2, 3, 4)
        assert not looks
        await callers.add(-3)
        assert fn.batches == [[0], [3, -3]]
        group.cancel_scope.cancel()
