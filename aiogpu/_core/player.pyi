from collections.abc import Callable
from typing import Any, Self

from typing_extensions import disjoint_base

__pyx_capi__: dict[str, object]  # the functions that the backends' players call
LONGEST_ROW: int  # of an image, in bytes
STOPPED_STATUS: int
WORK_QUEUE_COUNT: int

def clock() -> float:
    """Seconds on the clock of a submission's times."""

@disjoint_base
class Allocation:
    """One allocation of the driver's, which a backend makes and frees."""

    def __init__(
        self, size: int, handle: int, address: int = 0, device_address: int = 0
    ) -> None: ...
    def hold_image(self, form: Any, any_queue: bool, views: tuple[int, int, int]) -> None:
        """With `any_queue`, those for transfers can copy its rows. `views` are the backend's."""

    @property
    def size(self) -> int: ...
    @property
    def address(self) -> int:
        """Where the host sees it; 0 for device memory."""

@disjoint_base
class Code:
    """A loaded kernel, in the form that its backend's player takes."""

@disjoint_base
class Signal:
    """News for threads that wait without the GIL. `count` is how often it has been sent."""

    def __new__(cls, polite: bool) -> Self: ...
    @property
    def count(self) -> int: ...
    def send(self) -> None: ...
    def spin(self, count: int, seconds: float) -> bool:
        """Whether it is sent beyond `count` within that time."""

    def wait(self, count: int) -> None:
        """Until it is sent beyond `count`. Spins for a moment, and then sleeps."""

    def rouse(self) -> None:
        """Has the thread that waits spin again, as news is near."""

@disjoint_base
class Player:
    """Plays batches into a driver, and watches for their end, without the GIL."""

    queues: int
    shares_allocations: bool
    polite: bool
    in_flight: list[Any]
    def __init__(
        self, queues: int, capacity: int, shares_allocations: bool, polite: bool
    ) -> None: ...
    def play(self) -> None:
        """The body of its thread. Returns after `stop`, once all that can be is submitted."""

    def stop(self) -> None: ...
    def close(self) -> None:
        """Ends what was running. Call it after `play` has returned and the device is idle."""

    def copy(
        self,
        source: Allocation,
        start: int,
        target: Allocation,
        to: int,
        size: int,
        entire: bool,
        strided: tuple[Any, ...] | None = None,
    ) -> int:
        """Copies to or from host memory beside other work, and waits. Returns the status."""

    def gather_by(self, load: Callable[[], int]) -> None:
        """For a driver that is slow at narrow rows. `load` gives a kernel's handle, or 0."""

    def prepare(self, image: Allocation) -> int:
        """Makes a new image ready for every use, and waits. Returns the status."""

    def note_lost(self, status: int) -> None: ...
    @property
    def lost_status(self) -> int: ...
    @property
    def has_trouble(self) -> bool:
        """Whether the device is lost, or the driver has refused something."""

    def alert(self) -> None:
        """Wakes the keeper. Safe from a destructor."""

    def wait_for_news(self) -> bool:
        """For the keeper: sleeps until an alert, or until a loop's turn is overdue (then True)."""
