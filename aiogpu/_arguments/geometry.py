"""The size of a launch, and what may be wrong with it."""

import operator
from dataclasses import dataclass
from typing import Any

from aiogpu._arguments.hosts import shown
from aiogpu._arguments.views import contiguous, live
from aiogpu._backends.info import Limits
from aiogpu._backends.seam import LoadedKernel
from aiogpu._core import View
from aiogpu._errors import ArgumentError


@dataclass(frozen=True, slots=True)
class Groups:
    """A launch size that counts work-groups, not work-items."""

    x: int
    y: int = 1
    z: int = 1

    def __post_init__(self) -> None:
        for name, size in zip("xyz", _sizes((self.x, self.y, self.z), "Groups"), strict=True):
            object.__setattr__(self, name, size)


@dataclass(frozen=True, slots=True)
class Local:
    """This many bytes for each work-group: OpenCL's `local` pointer, or CUDA's dynamic memory."""

    nbytes: int

    def __post_init__(self) -> None:
        if isinstance(self.nbytes, tuple | list) or not _sizes(self.nbytes, "Local")[0]:
            raise ArgumentError(f"Local takes a positive number of bytes, not {shown(self.nbytes)}")
        object.__setattr__(self, "nbytes", operator.index(self.nbytes))


@dataclass(frozen=True, slots=True)
class Range:
    """A launch of `size` work-items whose indices begin at `offset`."""

    size: int | tuple[int, ...]
    offset: int | tuple[int, ...]

    def __post_init__(self) -> None:
        size, offset = _sizes(self.size, "a Range's size"), _sizes(self.offset, "a Range's offset")
        if len(size) != len(offset):
            raise ArgumentError(f"a Range needs an offset for each size; got {size} and {offset}")
        object.__setattr__(self, "size", size)
        object.__setattr__(self, "offset", offset)


@dataclass(frozen=True, slots=True)
class Indirect:
    """A launch size that is read when the launch's turn comes: three uint32 counts of groups."""

    buffer: View

    def __post_init__(self) -> None:
        if not isinstance(counts := self.buffer, View):
            raise ArgumentError(f"Indirect takes a buffer, not {shown(counts)}")
        contiguous(live(counts), "Indirect")
        if counts._dtype != "u4" or counts._nbytes < 12 or counts._start % 4:
            raise ArgumentError(
                "Indirect takes a buffer that begins with three aligned uint32 counts of groups, "
                f"x first; got one of {counts._dtype} and shape {counts._shape}"
            )


Size = int | tuple[int, ...] | Groups | Range | Indirect
_WRAPPERS = (Groups, Range, Indirect)
_CURES = {  # by the name of a type, as these lie in higher layers
    "Slot": ". Put the whole size in the slot, as in Slot('size', Groups(8))",
    "Buffer": ". For counts that are on the device, use aiogpu.Indirect(buffer)",
    "range": ". For an offset, use aiogpu.Range(size, offset)",
}


def shape_of(size: Any, local: Any) -> tuple[Any, tuple[int, ...] | None]:
    """A launch's `size` and `local`, with plain ones as tuples."""
    return (
        size if type(size) in _WRAPPERS else _sizes(size, "the launch size, which comes first,"),
        None if local is None else _sizes(local, "`local`"),
    )


def explain(
    problem: str, size: Any, local: Any, groups: object, kernel: LoadedKernel, limits: Limits
) -> str:
    """Words what the core has found wrong with a launch's size."""
    size, given = shape_of(size, local)
    fixed = kernel.signature.local_size
    local = (*given, 1, 1)[:3] if given else fixed
    return {
        "fixed": f"its source fixes the local size at {fixed}; drop `local`",
        "zero": "a local size can't be 0",
        "max_local_size": f"the local size {shown(local)} is over this device's max_local_size of "
        f"{limits.max_local_size}; use a smaller one",
        "max_local_items": f"the local size {shown(local)} is over the {kernel.max_local_items} "
        "work-items that this device allows in a group of this kernel; use a smaller one",
        "no_local": f"{type(size).__name__} needs the size of a group; pass `local=`",
        "undivided": f"the local size {shown(given or local)} doesn't divide the size "
        f"{shown(size)}; round the size up and check bounds in the kernel",
        "max_groups": f"{groups} work-groups are over this device's max_groups of "
        f"{limits.max_groups}; use larger groups, more dimensions or several launches",
    }[problem]


def _sizes(value: Any, what: str) -> tuple[int, ...]:
    given = value if isinstance(value, tuple | list) else (value,)
    try:
        sizes = tuple(map(operator.index, given))
    except TypeError:
        sizes = ()
    if not 1 <= len(sizes) <= 3 or min(sizes) < 0 or bool in map(type, given):
        cure = next((_CURES[n] for n in (type(each).__name__ for each in given) if n in _CURES), "")
        raise ArgumentError(
            f"{what} takes one to three ints, none negative; got {shown(value)}{cure}"
        )
    return sizes
