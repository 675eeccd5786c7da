from collections.abc import Callable
from typing import Self

from typing_extensions import disjoint_base

from aiogpu._core.player import Code, Player

NOT_IN_A_GRAPH_STATUS: int

@disjoint_base
class CudaCode(Code):
    def __new__(cls, function: int, parameters: list[tuple[int, bool]]) -> Self:
        """Each parameter is a value's offset or else -1, and whether it is `sized`."""

@disjoint_base
class Encoder(Player): ...

@disjoint_base
class CudaPlayer(Encoder):
    """The statuses that it gives are CUDA's, negated."""

    def __init__(
        self,
        look_up: Callable[[str, int], int],
        context: int,
        lowest: int,
        highest: int,
        branches: int,
        polite: bool,
    ) -> None:
        """`lowest` and `highest` are hardware priorities. A graph has at most `branches`."""

    @property
    def stream_handles(self) -> list[int]:
        """Those that were made, at first use. For when the thread has left."""

    def hardware_priority(self, priority: int) -> int: ...
    def expect_printing(self) -> None: ...
    def release_events(self) -> None:
        """For after `close`."""

    def follow(self, stream: int, other: int) -> int:
        """Makes a stream wait for what another has so far. For any thread but a loop's."""

    def wait_for(self, stream: int) -> int:
        """Blocks until what it has so far has ended. For any thread but a loop's."""
