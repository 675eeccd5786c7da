"""All that the rest of the package may use of the core. Hold `lock` unless a method says not."""

from collections.abc import Callable, Sequence
from contextvars import Context, ContextVar
from typing import Any, Self, TypeVar, final

import numpy as np
from typing_extensions import disjoint_base

from aiogpu._core.player import Allocation, Player

_V = TypeVar("_V", bound=View)
_H = TypeVar("_H", bound=Handle)
_Use = tuple[Memory, int, int, int]  # with a start, an end and flags

# An access follows earlier writes (READS) or earlier reads too (WRITES). It fails if its bytes are
# spoiled (NEEDS), makes them good again (COVERS), or spoils them if it fails (SPOILS).
READS: int
WRITES: int
NEEDS: int
COVERS: int
SPOILS: int
# Their usual combinations.
READ: int
UPDATE: int
OVERWRITE: int

SMALL_TRANSFER: int
STAGING_BYTES: int
WINDOW_SECONDS: tuple[float, float, float, float]
LEFT_OUT: Any  # in place of the argument for a parameter that is never used

@final
class Lock:
    """Reentrant, nearly free unless contended, and one for the whole process."""

    @property
    def held(self) -> bool:
        """By this thread."""

    def after_release(self, action: Callable[[], object]) -> None:
        """Calls it once this thread no longer holds the lock."""

    def reset(self) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, kind: object, error: object, traceback: object) -> None: ...

lock: Lock

# Memory

@final
class ByteSet:
    def add(self, start: int, end: int) -> None: ...
    def meets(self, start: int, end: int) -> bool: ...
    def covers(self, start: int, end: int) -> bool: ...

@final
class Memory:
    """The bytes of one buffer and its views. One that is made by hand only orders work."""

    size: int
    users: int
    block: object
    exposed: bool
    unused: bool  # nothing has been queued on it, and nobody knows its address
    zeroing: Op | None  # queued ahead of the first work on it. It refers back, so clear it
    def __init__(self, size: int, blank: bool = False) -> None: ...
    def expect_fault(self) -> None: ...

@disjoint_base
class View:
    """A typed part of a memory, which `Buffer` and `Image` extend."""

    _engine: Any
    _memory: Memory | None  # None once it is released
    _start: int  # of all that it spans
    _end: int
    _dtype: np.dtype[Any]
    _shape: tuple[int, ...]
    _strides: tuple[int, ...] | None  # None if it is contiguous
    _readonly: bool
    _kind: Any  # of an image; None for a buffer
    _reach: tuple[View, ...] | None  # a launch uses these along with it
    _lease: object
    @property
    def _nbytes(self) -> int: ...
    def _part(
        self,
        start: int,
        end: int,
        dtype: np.dtype[Any],
        shape: tuple[int, ...],
        readonly: bool,
        strides: tuple[int, ...] | None = None,
    ) -> Self: ...
    def _twin(self, readonly: bool = False) -> Self: ...
    def _uses(self, flags: int) -> list[_Use]: ...
    def _address(self) -> tuple[Allocation, int, bool]: ...
    def _device_address(self, is_told: bool) -> int:
        """0 if the device has none. Its memory stays where it is; a temporary's if `is_told`."""

    def _move_to(self, memory: Memory) -> None: ...
    def _take_lease(self) -> object: ...
    def _release(self) -> None: ...

@final
class MemoryPool:
    in_use: int
    returning: int
    pooled: int
    returns: int
    room: int
    largest: int
    most_pooled: int
    waited_for: bool
    def __init__(
        self, player: Player, host: bool, least: int, largest: int, most_pooled: int
    ) -> None: ...
    @property
    def needs_care(self) -> bool: ...
    @property
    def has_idle_slabs(self) -> bool: ...
    def capacity_of(self, size: int) -> int: ...
    def blocks_of(self, capacity: int) -> tuple[int, int]: ...
    def add_slab(self, allocation: Allocation, capacity: int, key: object) -> None: ...
    def trim(self, keep: int) -> list[Allocation]: ...
    def find(self, address: int, size: int) -> View | None: ...

@final
class Lender:
    """Shares a pool's memory with other libraries, and theirs with us."""

    def __init__(self, pool: MemoryPool) -> None: ...
    def expose(self, memory: Memory) -> None:
        """From now on it stays where it is. A command or a buffer must have it."""

    def borrow(self, allocation: Allocation, memory: Memory | None = None) -> Memory:
        """`memory` is one that was made by hand, and lies there from now on."""

    def stand_in(self, engine: object, memory: Memory) -> View:
        """A bare view of memory that is in no pool."""

    def lend(self, memory: Memory) -> object:
        """Keeps exposed memory from reuse until `take_back`, and in use while the result lives."""

    def take_back(self, memory: Memory) -> None: ...
    def view(self, buffer: type[_V], engine: object, memory: Memory) -> _V:
        """Of exposed memory, as bytes. It may have been dropped."""

    def is_busy(self, view: View) -> bool: ...
    def fault_in(self, view: View) -> Any: ...

# Operations. Making one needs no lock.

@final
class Cost:
    seconds: float
    known: bool
    def __init__(self, seconds: float, known: bool = False) -> None: ...

@final
class Op:
    """What a command does, in the form that the player takes."""

    launches: int
    @property
    def name(self) -> str: ...
    @property
    def kind(self) -> str: ...
    @property
    def is_guess(self) -> bool: ...
    @property
    def kernel(self) -> Any: ...
    def sizes(self) -> list[int]: ...
    def uses(self) -> list[_Use]: ...

def outline(name: str, kind: str, uses: Sequence[tuple[Memory | None, int, int, int]]) -> Op:
    """An operation that only takes a place in the order, until it is given steps."""

def stand_in(uses: list[_Use], cost: Cost, weight: int = 1) -> Op:
    """A launch for a scheduler that has no player."""

@disjoint_base
class Packer:
    """Checks and packs one kernel's arguments, by a table that is made once."""

    def __new__(
        cls,
        checks: object,
        engine: object,
        kernel: object,
        variables: Memory | None,
        rules: Sequence[tuple[Any, ...]],
        values_size: int,
        backend: object,
        trailing: type | None,
        sampler_type: type,
    ) -> Self: ...
    def pack(self, size: Any, local: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Op: ...

@final
class ArrayPacker(Packer):
    """For a kernel that is written in Python."""

    def lay_out(
        self,
        forms: Sequence[tuple[object, int | None, bool]],
        fields: Sequence[tuple[Any, ...]],
        bound: Sequence[tuple[int, int]],
        translation: object,
        local: object,
        has_block: bool,
    ) -> None: ...

@disjoint_base
class Dispatcher:
    """Launches by one of `array_packers[_key]` of the buffers' engine. A subclass has the methods
    `_arranged` and `_launch`, for calls that take more care."""

    _key: object
    def __init__(self, task: type[Handle], count: int) -> None: ...
    def __call__(self, size: Any, /, *args: Any, local: Any = None, **named: Any) -> Any: ...

@final
class Copies:
    def fill(self, view: View, pattern: bytes) -> Op: ...
    def copy(self, source: View, target: View) -> Op: ...

@final
class Planner:
    """Orders a graph's operations once."""

    def add(self, op: Op, replaceable: bool = False) -> int: ...
    def finish(
        self, whole: Op, player: Player, native: bool, insists: bool, in_one: bool
    ) -> None: ...

def twin_of(whole: Op) -> Op:
    """A graph's operation once more, with no steps yet."""

def replace_steps(twin: Op, whole: Op, changes: dict[Op, Op], cuts: dict[Op, list[Op]]) -> None:
    """Gives the twin the steps of `whole`, with each key's replaced by its value's."""

# Order

@final
class Command:
    op: Op | None
    stream: StreamState
    failure: Any
    seq: int
    priority: int
    dependants: int
    holds: int
    @property
    def status(self) -> str: ...
    @property
    def pending(self) -> bool: ...
    @property
    def succeeded(self) -> bool: ...
    @property
    def context(self) -> Context | None: ...
    def has_ended(self) -> bool: ...

@disjoint_base
class Handle:
    """A command and its device, which `Task` extends."""

    _engine: Any
    _command: Command
    def __init__(self, engine: Any, command: Command) -> None: ...

@disjoint_base
class CommandList:
    count: int

@disjoint_base
class Ledger(CommandList): ...

@disjoint_base
class StreamState(Ledger):
    priority: int
    parent: StreamState | None
    redirects: bool
    context: Context | None
    failures: dict[Any, tuple[int, int]] | None
    marker: Command | None
    cut_short: int
    def __init__(self, priority: int = 0) -> None: ...
    def nearest_open(self) -> StreamState: ...

@final
class Turn(CommandList):
    """What one loop has queued since it last turned. That stays pending until it is released."""

    loop: Any
    callbacks: list[Callable[[], object]]
    ended: bool

@disjoint_base
class Order:
    seq: int
    ledger: Ledger
    running: int
    ready: int
    failed: set[StreamState]
    raised: list[Command]
    def add_fence(self, stream: StreamState, of_device: bool = False) -> Command: ...
    def add_marker(
        self, stream: StreamState, deps: list[Command], turn: Turn | None = None
    ) -> Command: ...
    def end_marker(self, marker: Command, failure: object = None) -> None: ...
    def resolve(self, command: Command, op: Op | None = None, failure: object = None) -> None: ...
    def share(self, command: Command, variables: Memory) -> None: ...
    def callbacks_of(self, command: Command) -> dict[Callable[[Any], None], None]:
        """Needs no lock."""

    def blocker_of(self, command: Command) -> Command | None: ...
    def keep(self, command: Command) -> None: ...
    def start_host(self, command: Command) -> None: ...
    def end_host(self, command: Command, failure: object = None) -> None: ...

class Withdrawals(Order):
    def withdraw(self, command: Command) -> bool: ...
    def withdraw_tail(self, stream: StreamState, most: int) -> bool: ...
    def end_all(self, failure: object, running: bool, most: int) -> bool: ...

@final
class Batch:
    @property
    def queue(self) -> int: ...
    @property
    def seconds(self) -> float: ...
    @property
    def waits_for(self) -> list[Batch]: ...
    @property
    def entries(self) -> list[tuple[Command, int, Op]]: ...

@final
class Window:
    capacity: int
    batch_capacity: int
    batches: list[Batch]
    weight: int
    budget: float
    def __init__(self, capacity: int, batch_capacity: int) -> None: ...
    def expect_priorities(self, now: float) -> None: ...
    def learn(self, batch: Batch, seconds: float, now: float) -> None: ...

@disjoint_base
class Scheduler(Withdrawals):
    """It needs no driver: a test can `queue`, `take` and `retire`."""

    window: Window
    launches: int
    submissions: int
    barriers: int
    def __init__(
        self, owner: object, window: Window, queues: int, shares_allocations: bool
    ) -> None: ...
    @property
    def has_lifts(self) -> bool: ...
    def queue(
        self, op: Op, stream: StreamState, held: bool = False, fresh: bool = False
    ) -> Command: ...
    def take(self) -> Batch | None: ...
    def reject(
        self, batch: Batch, start: int, count: int, fail: Callable[[Command, Op], object]
    ) -> None: ...
    def retire(self, batch: Batch) -> None: ...

@final
class Core(Scheduler):
    """One device's scheduler, joined to its pools, its player and its callers' turns."""

    player: Player
    pool: MemoryPool
    pinned: MemoryPool
    observers: list[Any]
    turns: dict[Any, Turn]
    max_queued: int
    spin_seconds: float
    def __init__(
        self,
        owner: object,
        player: Player,
        window: Window,
        pool: MemoryPool,
        pinned: MemoryPool,
        staging: Allocation,
        current: ContextVar[StreamState],
        stage: ContextVar[Any],
        max_queued: int,
    ) -> None: ...

    # Every request comes by these, so they take the lock themselves.
    def launch(
        self,
        task: type[_H],
        packer: Packer | None,
        size: Any,
        local: Any,
        args: tuple[Any, ...],
        named: dict[str, Any],
    ) -> _H | None: ...
    def queue(
        self,
        op: Op,
        stream: StreamState,
        held: bool = False,
        fresh: bool = False,
        kept: bool = False,
    ) -> Command: ...
    def allocate(
        self,
        buffer: type[_V],
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        size: int,
        host: bool = False,
        granted: bool = False,
        form: object = None,
    ) -> _V | None: ...
    def upload(
        self, view: View, array: np.ndarray, stream: StreamState, fresh: bool, or_inline: bool
    ) -> Command | None: ...
    def download_op(self, view: View) -> Op | None: ...
    def copy_out(self, op: Op, array: np.ndarray) -> bool: ...
    def must_yield(self) -> bool: ...
    def submit_awaited(self, command: Command) -> bool: ...

    # For the pump.
    def open_turn(self, loop: object) -> Turn: ...
    def end_turn(self, turn: Turn) -> None: ...
    def release_other_turns(self) -> None: ...
    def advance(self) -> int: ...
    def reap(self) -> int: ...
    def collect(self) -> int: ...
    def mend_refusal(self, fail: Callable[[int, Command, Op], object]) -> None: ...
    def should_poll(self) -> bool: ...
    def hold_completions(self, on: bool) -> None: ...
    def watch_brief_work(self) -> None: ...
    def stop_polling(self) -> None: ...
    def stop(self, keeps_reads: bool) -> None: ...
