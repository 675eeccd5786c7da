"""Cancels a call at a chosen one of its suspensions."""

import asyncio
import itertools
import types

import anyio
import anyio.lowlevel


@types.coroutine
def _stepping(awaitable, suspending):
    steps = awaitable.__await__()
    resume, value = steps.send, None
    for number in itertools.count():
        try:
            request = resume(value)
        except StopIteration as stop:
            return stop.value
        suspending(number)
        try:
            resume, value = steps.send, (yield request)
        except BaseException as error:
            resume, value = steps.throw, error


async def cancel_at(call, point, *, native, turns=0, before=lambda: None):
    """Whether `call()` was cancelled, `turns` loop turns after suspension number `point`.

    `before` is called just ahead of the cancellation, if that comes.
    """
    reached, over = anyio.Event(), False

    def cancel():
        if not over:
            before()
            (task if native else scope).cancel()

    async def cancel_later():
        await reached.wait()
        for _ in range(turns - 1):
            await anyio.lowlevel.checkpoint()
        cancel()

    def suspending(number):
        if number == point:
            reached.set() if turns else cancel()

    async def victim():
        nonlocal over
        try:
            await _stepping(call(), suspending)
        finally:
            over = True

    async with anyio.create_task_group() as group:
        group.start_soon(cancel_later)
        if native:
            await asyncio.wait([task := asyncio.create_task(victim())])
        else:
            with anyio.CancelScope() as scope:
                await victim()
        group.cancel_scope.cancel()
    if native and not task.cancelled():
        task.result()
    return task.cancelled() if native else scope.cancelled_caught
