from collections.abc import Callable
from typing import Self

from typing_extensions import disjoint_base

from aiogpu._backends.opencl.quirks import Quirks
from aiogpu._core.player import Allocation, Code, Player

NO_COMMAND_BUFFER_STATUS: int

@disjoint_base
class OpenCLCode(Code):
    def __new__(
        cls, handle: int, program: int, name: bytes, parameters: list[tuple[int, int] | None]
    ) -> Self:
        """Each parameter is a value's offset and size, or None."""

@disjoint_base
class Copier(Player): ...

@disjoint_base
class Launcher(Copier): ...

@disjoint_base
class OpenCLPlayer(Launcher):
    def __init__(
        self,
        look_up: Callable[[str, int], int],
        context: int,
        device: int,
        first_uses: int,
        max_pattern: int,
        quirks: Quirks,
        extension: tuple[int, int, int] | None,
        formats: list[tuple[int, int, int]],
        polite: bool,
    ) -> None:
        """`extension` is the version of `cl_khr_command_buffer`, if it is to be used."""

    @property
    def queue_handles(self) -> list[int]:
        """Those that were made, at first use. For when the thread has left."""

    def release_sub_buffers(self, allocation: Allocation) -> None: ...
    def keep_sub_buffer(self, allocation: Allocation, offset: int, size: int) -> tuple[int, int]:
        """The status and the handle of one that goes with its allocation. For any thread."""
