"""How much work may be in the driver at once.

Submitted work can be neither withdrawn nor overtaken, so the window holds only enough to keep the
device busy: a count that the driver takes without blocking, and a span of device time.
"""

from aiogpu._scheduling.work import Command, Cost

RELAXED_SECONDS = 0.025
URGENT_SECONDS = 0.0008  # while streams of different priorities are about
URGENT_LASTS = 30.0
# What an operation counts as until it has been timed: few enough go out that a slow one is found
# before the window is full of it.
UNKNOWN_SECONDS = 0.001
# MoltenVK's submit blocks past 64 unfinished ones. Urgent work may add an eighth, and transfers,
# which share the queue there, up to 18: six direct copies, and one for each copier thread.
MOST_BATCHES = 40
_BRIEF_SECONDS = 0.0002
_LEAST_SECONDS = 1e-7


class Batch:
    """What goes to the driver in one submission."""

    __slots__ = ("commands", "cut", "priority", "runnable", "seconds", "weight")

    def __init__(self, priority: int = 0) -> None:
        self.priority = priority
        self.commands: list[Command] = []  # all that end with it
        # What to run, by level. A barrier stands wherever the level rises, counting from 0.
        self.runnable: list[Command] = []
        self.weight = 0
        self.seconds = 0.0
        self.cut = False  # more was ready than the window took


class Window:
    def __init__(self, capacity: int, batch_capacity: int) -> None:
        self.capacity = capacity
        self.batch_capacity = batch_capacity
        self.batches: list[Batch] = []
        self.weight = 0
        self.budget = RELAXED_SECONDS
        self._urgent_until = 0.0

    def expect_priorities(self, now: float) -> None:
        self.budget = URGENT_SECONDS
        self._urgent_until = now + URGENT_LASTS

    def room(self, priority: int) -> tuple[int, float]:
        """The weight and the seconds that the next batch may take. It may run over by one."""
        if not self.batches:
            return self.batch_capacity, self.budget
        # Urgent work doesn't wait for a window that lesser work has filled.
        rivals = [batch for batch in self.batches if batch.priority >= priority]
        urgent = len(rivals) < len(self.batches)
        if len(self.batches) >= MOST_BATCHES + urgent * MOST_BATCHES // 8:
            return 0, 0.0
        reserve = urgent * self.capacity // 8
        weight = min(self.capacity + reserve - self.weight, self.batch_capacity)
        seconds = self.budget - sum(batch.seconds for batch in rivals)
        if len(rivals) == 1:
            # One more stands behind a lone batch, so that the device has no gap between them.
            seconds = max(seconds, self.budget / 2)
        return weight, seconds

    def enter(self, batch: Batch) -> None:
        self.batches.append(batch)
        self.weight += batch.weight

    def leave(self, batch: Batch) -> None:
        del self.batches[0]
        self.weight -= batch.weight

    def learn(self, batch: Batch, seconds: float, at_most: float, now: float) -> None:
        """Corrects the costs in a batch that ran for about `seconds`, and surely not longer than
        `at_most`. `seconds` is 0 if the device was done before the loop first looked."""
        if batch.priority:
            self.expect_priorities(now)
        elif self.budget == URGENT_SECONDS and now > self._urgent_until:
            self.budget = RELAXED_SECONDS
        if at_most < _BRIEF_SECONDS and batch.seconds < _BRIEF_SECONDS:
            return  # expected to be brief, and it was
        costs: list[Cost] = [command.op.cost for command in batch.runnable]
        distinct = set(costs)
        expected = sum([cost.seconds for cost in costs])
        if not expected:
            return
        # A busy loop must not pass for a slow device, or the window would shrink just when it
        # should grow. But nor may one late look make slow work seem free.
        factor = max(
            seconds / expected, min(at_most / expected, 0.5 if seconds or batch.cut else 1)
        )
        if factor > 2:
            # A surprise is put down to the newcomers, if there are any.
            new = {cost for cost in distinct if not cost.known}
            if new:
                share = sum(cost.seconds for cost in costs if cost in new)
                factor, distinct = (seconds - expected + share) / share, new
        for cost in distinct:
            cost.seconds = max(cost.seconds * factor, _LEAST_SECONDS)
            cost.known = True
