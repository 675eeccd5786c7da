"""All that the rest of the package knows of a backend before a device is open."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from aiogpu._backends.info import DeviceInfo

if TYPE_CHECKING:  # build workers read descriptors, and have no use for what the seam imports
    from aiogpu._backends.seam import Backend


@dataclass(frozen=True, kw_only=True)
class Toolchain:
    """How programs are compiled for a backend."""

    # What its driver is given: OpenCL C, which it compiles, or SPIR-V, which is compiled for it.
    driver_language: Literal["opencl", "spirv"]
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
    manifest_places: Callable[[], list[str]]
    manifest_pattern: str
    # For a manifest and a scratch folder: the environment in which only that driver is loaded.
    isolate: Callable[[Path, Path], dict[str, str]]
    how_to_isolate: Callable[[Path], str]  # the same for a user, beginning with a verb
    # A sentence with the cure for a known reason why this device may fail, or "".
    known_cure: Callable[[DeviceInfo], str] = lambda info: ""


@dataclass(frozen=True, kw_only=True)
class Descriptor:
    """One backend. Only `list_devices`, `problem` and `open` load its drivers, and they block."""

    name: str  # in selectors and `DeviceInfo.backend`
    title: str  # for people
    languages: tuple[str, ...]  # a source whose language can't be told is taken for the first
    # A launch's size is rounded up to whole groups, and its values lie at their push-constant
    # offsets. Otherwise the size is exact, and the values are packed tight.
    rounds_up: bool

    list_devices: Callable[[], list[DeviceInfo]]
    # Given what was listed: why an installed driver offers less than it could, with the cure.
    problem: Callable[[list[DeviceInfo]], str] = lambda listed: ""
    cure: Callable[[], str]  # what to install where there is no device, beginning with a verb
    open: Callable[[DeviceInfo], "Backend"]

    toolchain: Toolchain
    checkup: Checkup
