"""Stands in for the current stream while one task records a graph."""

from aiogpu._core import Memory, StreamState
from aiogpu._engine.script import Script
from aiogpu._log import logger


class Recorder(StreamState):
    def __init__(self, parent: StreamState, task: object) -> None:
        super().__init__()
        self.parent = parent
        self.redirects = True
        self.task = task
        self.script: Script | None = Script()  # None once the recording has ended
        self.bypassed = False
        self.zeroed: list[Memory] = []  # what `zeros` and `image` have made inside it

    def bypass(self) -> None:
        """Work comes from a task that began inside the recording."""
        if not self.bypassed:
            self.bypassed = True
            logger().warning(
                "work from a task that began inside a recording runs at once, and is not recorded",
                why="only the task that entered `with gpu.record()` is recorded, and `gather`, "
                "`wait_for` and task groups start others",
                cure="call or `await` the work directly, or start the task outside the block",
            )
