"""CUDA's driver functions, from `cuda-bindings`, which frees the GIL in each. And their errors."""

from typing import Any

from aiogpu._errors import ArgumentError, DeviceLostError, Error, OutOfMemoryError, UnsupportedError

OUT_OF_MEMORY = 2
_UNAVAILABLE = 46
NO_DEVICE = 100
_VERSION = 12000  # of the functions that the player declares
# After these, every call in the process fails, other libraries' too.
_STICKY = {214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 911, 999}
_CAUSES = {
    700: "a kernel went out of bounds",
    702: "a kernel ran for longer than the system allows",
    710: "a kernel's assertion failed",
    716: "a kernel used a misaligned address",
}
_sticky_seen: set[int] = set()


class DriverError(Exception):
    """A status from the driver. Users meet it only as a `__cause__`."""


def bindings() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise UnsupportedError("the package cuda-bindings is not installed") from error
    return driver


class Functions:
    """Each gives a tuple that begins with its status."""

    def __init__(self) -> None:
        self._driver = bindings()

    def address_of(self, name: str, argument_count: int) -> int:
        """For the player. The count serves those who put a wrapper in between."""
        status, address, _ = self._driver.cuGetProcAddress(name.encode(), _VERSION, 0)
        if status or not address:
            raise UnsupportedError(f"the CUDA driver lacks {name}; install a newer one")
        return int(address)

    def __getattr__(self, name: str) -> Any:
        function = self._resolve(name)
        setattr(self, name, function)
        return function

    def _resolve(self, name: str) -> Any:
        return getattr(self._driver, name)


def checked(answer: tuple[Any, ...], doing: str) -> Any:
    """What a function gave after its status: a tuple, if that is several things."""
    if answer[0]:
        raise classify(int(answer[0]), doing)
    return answer[1] if len(answer) == 2 else answer[1:]


def classify(status: int, doing: str) -> Error:
    """The one place where a status becomes one of our errors."""
    name = status_name(status)
    error: Error
    if status in _STICKY:
        return lost(status, doing)
    if status == _UNAVAILABLE and _sticky_seen:  # all that the driver says once the context is gone
        return lost(min(_sticky_seen), doing)
    if status == OUT_OF_MEMORY:
        error = OutOfMemoryError(
            f"the driver ran out of memory while {doing} ({name}); release buffers or use smaller "
            "ones, and empty the caches of other libraries on this card"
        )
    elif status in (1, 701, 912) and doing.startswith("launching"):
        error = ArgumentError(
            f"the driver refused the sizes while {doing} ({name}); try another `local`"
        )
    else:
        error = Error(f"the CUDA driver failed while {doing} ({name})")
    error.__cause__ = DriverError(name)
    return error


def lost(status: int, doing: str) -> DeviceLostError:
    name, cure = status_name(status), "Close it and open it anew"
    if status in _STICKY:
        _sticky_seen.add(status)
        cure = "CUDA does not recover from that, in any library: the process must restart"
    cause = f", as {_CAUSES[status]}" if status in _CAUSES else ""
    error = DeviceLostError(f"the device failed while {doing} ({name}){cause}. {cure}")
    error.__cause__ = DriverError(name)
    return error


def status_name(status: int) -> str:
    try:
        return str(bindings().CUresult(status).name)
    except ValueError:
        return f"CUDA error {status}"
