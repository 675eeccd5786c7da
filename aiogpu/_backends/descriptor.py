"""All that the rest of the package knows of a backend before a device is open."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from aiogpu._backends.info import DeviceInfo

if TYPE_CHECKING:  # build workers read descriptors, and have no use for what the seam imports
    from aiogpu._backends.seam import Backend


@dataclass(frozen=True, kw_only=True)
class Toolchain:
    """How programs are compiled for a backend."""

    # What its driver is given: OpenCL C, which it compiles, or else code that is compiled for it.
    driver_language: Literal["opencl", "spirv", "cuda"]
    # These two go into cache keys.
    modules: tuple[str, ...]  # the files in `_backends` whose code shapes a binary
    settings: tuple[str, ...] = ()  # environment variables that change what its compilers make


@dataclass(frozen=True, kw_only=True)
class Checkup:
    """What `aiogpu doctor` needs to try a backend's drivers. None of it loads one."""

    # In the backend's first language. For `(int *y, int offset)`, sets y[i] = y[i] * i + offset.
    kernel: str
    settings: tuple[str, ...]  # prefixes of the environment variables that its drivers read
    # The files and folders in which its loader looks for drivers, and the pattern of a manifest.
    # A backend with one driver and no loader has none.
    manifest_places: Callable[[], list[str]] = list
    manifest_pattern: str = ""
    # For a manifest and a scratch folder: the environment in which only that driver is loaded.
    isolate: Callable[[Path, Path], dict[str, str]] = lambda manifest, scratch: {}
    how_to_isolate: Callable[[Path], str] = lambda manifest: ""  # for a user, from a verb on
    # A sentence with the cure for a known reason why this device may fail, or "".
    known_cure: Callable[[DeviceInfo], str] = lambda info: ""


@dataclass(frozen=True, kw_only=True)
class Descriptor:
    """One backend. `list_devices`, `problem`, `is_device_of` and `open` call drivers, and block."""

    name: str  # in selectors and `DeviceInfo.backend`
    title: str  # for people
    languages: tuple[str, ...]  # a source whose language can't be told is taken for the first
    libraries: tuple[str, ...] = ()  # whose arrays can lie in its memory
    has_dlpack: bool = False
    # Programs look their sources up by a device's backend, so a new one has to be named.
    listed_by_default: bool = True

    rounds_up: bool = False  # a launch's size, to whole groups; else it must be exact
    picks_local: bool = False  # its driver needs a local size, so we choose one if nobody has
    builds_in_local: bool = False  # a kernel's local size is fixed when it is built
    has_trailing_local: bool = False  # one `Local` may follow the arguments that a kernel declares
    has_offsets: bool = True  # a launch can begin at another index than 0
    binds_by_descriptor: bool = False  # so only an argument that is passed by address can be null
    has_push_constants: bool = False  # values lie at their offsets; else they are packed tight

    list_devices: Callable[[], list[DeviceInfo]]
    # Given what was listed: why an installed driver offers less than it could, with the cure.
    problem: Callable[[list[DeviceInfo]], str] = lambda listed: ""
    cure: Callable[[], str]  # what to install where there is no device, beginning with a verb
    # Whether something is a library's context that `open` can join, and then its device.
    is_context: Callable[[object], bool] = lambda thing: False
    is_device_of: Callable[[DeviceInfo, Any], bool] = lambda info, context: False
    open: Callable[[DeviceInfo, Any], "Backend"]  # with such a context, or None

    toolchain: Toolchain
    checkup: Checkup
