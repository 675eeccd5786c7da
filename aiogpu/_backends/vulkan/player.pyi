from collections.abc import Callable
from typing import Self

from typing_extensions import disjoint_base

from aiogpu._core.player import Allocation, Code, Player

@disjoint_base
class VulkanCode(Code):
    def __new__(
        cls,
        handle: int,
        layout: int,
        push_size: int,
        pushes: bool,
        set_layouts: list[int],
        bindings: list[tuple[int, int, int, int]],
    ) -> Self:
        """Each binding is the index of its access, its set, its number and its descriptor type."""

@disjoint_base
class Encoder(Player): ...

@disjoint_base
class VulkanPlayer(Encoder):
    def __init__(
        self,
        look_up: Callable[[str, int], int],
        device: int,
        queues: list[int],
        transfer_queues: tuple[int, int],
        command_pools: tuple[int, int],
        pushes: bool,
        tick_bits: int,
        tick_seconds: float,
        allocate: Callable[[int], Allocation | int],
        polite: bool,
    ) -> None:
        """`allocate` takes a size, and gives host memory or else a result code."""
