"""A batch function and its callers, which a test moves on step by step."""

import anyio


class Doubler:
    """A batch function that notes its batches, and holds them until it is released."""

    def __init__(self, held=False):
        self.batches = []
        self.release = anyio.Event()
        if not held:
            self.release.set()

    async def __call__(self, items):
        self.batches.append(list(items))
        await self.release.wait()
        return [2 * item for item in items]


class Callers:
    def __init__(self, group, batcher):
        self.group, self.batcher = group, batcher
        self.outcomes, self.scopes = {}, {}

    async def add(self, *items):
        """Calls the batcher with each item in turn, and lets it settle after each."""
        for item in items:
            self.group.start_soon(self.call, item)
            await anyio.wait_all_tasks_blocked()

    async def call(self, item):
        with anyio.CancelScope() as self.scopes[item]:
            try:
                self.outcomes[item] = await self.batcher(item)
            except Exception as error:
                self.outcomes[item] = error
