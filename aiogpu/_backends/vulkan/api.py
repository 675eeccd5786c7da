"""Vulkan's C functions through cffi, without the `vulkan` package's wrappers."""

from typing import Any

from aiogpu._backends.vulkan.loader import import_vulkan
from aiogpu._errors import DeviceLostError, Error, OutOfMemoryError, UnsupportedError

__all__ = ["NULL", "Functions", "Structs", "check", "ffi", "lib", "number", "vk"]

vk = import_vulkan()
ffi, lib = vk._vulkan.ffi, vk._vulkan.lib
NULL = ffi.NULL
_NAMES = {
    value: name
    for name, value in vars(vk).items()
    if name.startswith("VK_ERROR_") and isinstance(value, int)
}


class DriverError(Exception):
    """A result code from the driver. Users meet it only as a `__cause__`."""


class Functions:
    """A device's functions, looked up as they are first used."""

    def __init__(self, device: Any) -> None:
        self._device = device

    def __getattr__(self, name: str) -> Any:
        function = self._resolve(name)
        setattr(self, name, function)
        return function

    def address_of(self, name: str, argument_count: int) -> int:
        """For the player. The count serves those who put a wrapper in between."""
        return number(self._find(name))

    def _resolve(self, name: str) -> Any:
        return ffi.cast(f"PFN_{name}", self._find(name))

    def _find(self, name: str) -> Any:
        address = lib.vkGetDeviceProcAddr(self._device, name.encode())
        if address == NULL:
            raise UnsupportedError(f"the Vulkan driver lacks {name}")
        return address


class Structs:
    """Makes structs and arrays, and keeps them alive: cffi's pointers don't."""

    def __init__(self) -> None:
        self._alive: list[Any] = []

    def new(self, name: str, structure_type: str, **fields: Any) -> Any:
        fields["sType"] = getattr(vk, f"VK_STRUCTURE_TYPE_{structure_type}")
        return self.keep(ffi.new(f"{name} *", fields))

    def array(self, name: str, items: Any) -> Any:
        return self.keep(ffi.new(f"{name}[]", items))

    def strings(self, names: list[str]) -> Any:
        return self.array("char *", [self.array("char", name.encode()) for name in names])

    def keep(self, thing: Any) -> Any:
        self._alive.append(thing)
        return thing


def number(handle: Any) -> int:
    return int(ffi.cast("uintptr_t", handle))


def create(function: Any, kind: str, doing: str, owner: Any, info: Any) -> Any:
    """Calls a function of the usual shape `(owner, info, allocator, out)`."""
    out = ffi.new(f"{kind} *")
    check(function(owner, info, NULL, out), doing)
    return out[0]


def enumerate_all(function: Any, kind: str, *arguments: Any) -> Any:
    """Calls a function of the usual shape `(..., count, items)`."""
    count = ffi.new("uint32_t *")
    check(function(*arguments, count, NULL) or 0, "listing devices")
    items = ffi.new(f"{kind}[]", count[0])
    check(function(*arguments, count, items) or 0, "listing devices")
    return items


def text(characters: Any) -> str:
    return str(ffi.string(characters).decode(errors="replace"))


def check(result: int, doing: str) -> None:
    if result < 0:
        raise classify(result, doing)


def classify(result: int, doing: str) -> Error:
    """The one place where a result code becomes one of our errors."""
    name = _NAMES.get(result, f"VkResult {result}")
    error: Error
    if result == vk.VK_ERROR_DEVICE_LOST:
        error = DeviceLostError(
            f"the device was lost while {doing}, often because a kernel ran too long or went out "
            "of bounds. Close it and open it anew"
        )
    elif any(word in name for word in ("OUT_OF", "TOO_MANY", "FRAGMENT", "MAP_FAILED")):
        error = OutOfMemoryError(
            f"the driver ran out of memory while {doing} ({name}); "
            "release buffers, or use smaller ones"
        )
    else:
        error = Error(f"the Vulkan driver failed while {doing} ({name})")
    error.__cause__ = DriverError(name)
    return error
