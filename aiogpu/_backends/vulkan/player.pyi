from collections.abc import Callable, Sequence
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
        bindings: Sequence[object],
        pointers: list[tuple[int, int]],
    ) -> Self:
        """Each pointer is the index of its access, and its offset."""

@disjoint_base
class Recorder(Player): ...

@disjoint_base
class Launcher(Recorder): ...

@disjoint_base
class Encoder(Launcher): ...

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
        load_box_copy: Callable[[], object],
        formats: list[int],
        is_cpu: bool,
        polite: bool,
    ) -> None:
        """`allocate` gives host memory, and `load_box_copy` box.comp; or else a result code."""
