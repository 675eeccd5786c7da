"""What a kernel that is written in Python can ask and do, beyond Python itself.

These work only inside a function under `@aiogpu.kernel`, or one that it calls.
"""

from typing import Any, Literal, NoReturn, overload

from numpy.typing import DTypeLike, NDArray

from aiogpu._errors import Error

__all__ = [
    "atomic_add",
    "atomic_compare_exchange",
    "atomic_exchange",
    "atomic_max",
    "atomic_min",
    "barrier",
    "group_count",
    "group_index",
    "index",
    "local_index",
    "local_size",
    "private",
    "shared",
    "size",
]

_Index = int | tuple[int, ...]


def _outside(name: str) -> NoReturn:
    raise Error(
        f"`lang.{name}` works only on a device: put `@aiogpu.kernel` on the function, and launch "
        "it with a size and buffers"
    )


@overload
def index(n: Literal[1] = 1) -> int: ...
@overload
def index(n: Literal[2]) -> tuple[int, int]: ...
@overload
def index(n: Literal[3]) -> tuple[int, int, int]: ...
def index(n: int = 1) -> _Index:
    """This work-item's place in the launch. With `n` of 2 or 3, a tuple, x first."""
    _outside("index")


@overload
def local_index(n: Literal[1] = 1) -> int: ...
@overload
def local_index(n: Literal[2]) -> tuple[int, int]: ...
@overload
def local_index(n: Literal[3]) -> tuple[int, int, int]: ...
def local_index(n: int = 1) -> _Index:
    """Its place in its group."""
    _outside("local_index")


@overload
def group_index(n: Literal[1] = 1) -> int: ...
@overload
def group_index(n: Literal[2]) -> tuple[int, int]: ...
@overload
def group_index(n: Literal[3]) -> tuple[int, int, int]: ...
def group_index(n: int = 1) -> _Index:
    """Its group's place among the groups."""
    _outside("group_index")


@overload
def size(n: Literal[1] = 1) -> int: ...
@overload
def size(n: Literal[2]) -> tuple[int, int]: ...
@overload
def size(n: Literal[3]) -> tuple[int, int, int]: ...
def size(n: int = 1) -> _Index:
    """How many work-items the launch has."""
    _outside("size")


@overload
def local_size(n: Literal[1] = 1) -> int: ...
@overload
def local_size(n: Literal[2]) -> tuple[int, int]: ...
@overload
def local_size(n: Literal[3]) -> tuple[int, int, int]: ...
def local_size(n: int = 1) -> _Index:
    """How many work-items a group has."""
    _outside("local_size")


@overload
def group_count(n: Literal[1] = 1) -> int: ...
@overload
def group_count(n: Literal[2]) -> tuple[int, int]: ...
@overload
def group_count(n: Literal[3]) -> tuple[int, int, int]: ...
def group_count(n: int = 1) -> _Index:
    """How many groups the launch has."""
    _outside("group_count")


def shared(shape: _Index, dtype: DTypeLike) -> NDArray[Any]:
    """An array for each group, of a constant shape. It holds anything until it is written."""
    _outside("shared")


def private(shape: _Index, dtype: DTypeLike) -> NDArray[Any]:
    """An array of zeros for each work-item, of a constant shape."""
    _outside("private")


def barrier() -> None:
    """Waits for the whole group, whose writes can then be read. All of it must get here."""
    _outside("barrier")


def atomic_add(array: Any, index: Any, value: Any) -> Any:
    """Adds to an element in one step, and gives its old value. It takes floats too."""
    _outside("atomic_add")


def atomic_min(array: Any, index: Any, value: Any) -> Any:
    """Lowers an integer element to `value` in one step, and gives its old value."""
    _outside("atomic_min")


def atomic_max(array: Any, index: Any, value: Any) -> Any:
    """Raises an integer element to `value` in one step, and gives its old value."""
    _outside("atomic_max")


def atomic_exchange(array: Any, index: Any, value: Any) -> Any:
    """Sets an integer element, and gives its old value."""
    _outside("atomic_exchange")


def atomic_compare_exchange(array: Any, index: Any, expected: Any, value: Any) -> Any:
    """Sets an integer element if it equals `expected`, and gives its old value either way."""
    _outside("atomic_compare_exchange")
