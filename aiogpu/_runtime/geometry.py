"""The size of a launch, checked against the kernel and the device."""

import math
import operator
from dataclasses import dataclass
from typing import Any

from aiogpu._backends.info import Limits
from aiogpu._backends.seam import Grid, LoadedKernel, Triple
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
    """Stands for an OpenCL `local` pointer: this many bytes for each work-group."""

    nbytes: int

    def __post_init__(self) -> None:
        if isinstance(self.nbytes, tuple | list) or not _sizes(self.nbytes, "Local")[0]:
            raise ArgumentError(f"Local takes a positive number of bytes, not {self.nbytes!r}")
        object.__setattr__(self, "nbytes", operator.index(self.nbytes))


_INT = frozenset([int])
Size = int | tuple[int, ...] | Groups
Shape = tuple[tuple[int, ...] | Groups, tuple[int, ...] | None]


def shape_of(size: Any, local: Any) -> Shape:
    """A launch's `size` and `local` in one hashable form."""
    return (
        size if type(size) is Groups else _sizes(size, "the launch size, which comes first,"),
        None if local is None else _sizes(local, "`local`"),
    )


def key_of(size: Any) -> object:
    """Equal only for sizes that are equally valid: 2.0 equals 2, but is no size."""
    if type(size) is Groups or (type(size) is tuple and _INT.issuperset(map(type, size))):
        return size
    return _sizes(size, "a size")


def grid_of(shape: Shape, kernel: LoadedKernel, limits: Limits, vulkan: bool) -> Grid | None:
    """None for a launch of nothing."""
    size, given = shape
    name, fixed = kernel.signature.name, kernel.signature.local_size
    local = _triple(given) if given else fixed
    if fixed and local != fixed:
        raise ArgumentError(f"{name}: its source fixes the local size at {fixed}; drop `local`")
    if local and not fixed:
        _check_local(name, local, kernel, limits)
    groups: Triple | None
    if isinstance(size, Groups):
        if local is None:
            raise ArgumentError(f"{name}: Groups needs the size of a group; pass `local=`")
        groups = (size.x, size.y, size.z)
        items = _triple([count * each for count, each in zip(groups, local, strict=True)])
        dimensions = max(3 if items[2] > 1 else 2 if items[1] > 1 else 1, len(given or ()))
    else:
        items, groups, dimensions = _triple(size), None, len(size)
        if local:
            groups = _triple([-(-n // each) for n, each in zip(items, local, strict=True)])
            if not vulkan and all(items) and any(n % k for n, k in zip(items, local, strict=True)):
                raise ArgumentError(
                    f"{name}: the local size {given or local} doesn't divide the size {size}; "
                    "round the size up and check bounds in the kernel"
                )
    if not all(items):
        return None
    least = groups or [-(-n // k) for n, k in zip(items, limits.max_local_size, strict=True)]
    over = any(count > most for count, most in zip(least, limits.max_groups, strict=True))
    if over or (not vulkan and math.prod(least) >= 2**32):
        raise ArgumentError(
            f"{name}: {tuple(least)} work-groups are over this device's max_groups of "
            f"{limits.max_groups}; use larger groups, more dimensions or several launches"
        )
    return Grid(dimensions, items, groups, local)


def _check_local(name: str, local: Triple, kernel: LoadedKernel, limits: Limits) -> None:
    if not all(local):
        raise ArgumentError(f"{name}: a local size can't be 0")
    if any(size > most for size, most in zip(local, limits.max_local_size, strict=True)):
        raise ArgumentError(
            f"{name}: the local size {local} is over this device's max_local_size of "
            f"{limits.max_local_size}; use a smaller one"
        )
    if math.prod(local) > kernel.max_local_items:
        raise ArgumentError(
            f"{name}: the local size {local} is over the {kernel.max_local_items} work-items that "
            "this device allows in a group of this kernel; use a smaller one"
        )


def _sizes(value: Any, what: str) -> tuple[int, ...]:
    given = value if isinstance(value, tuple | list) else (value,)
    try:
        sizes = tuple(map(operator.index, given))
    except TypeError:
        sizes = ()
    if not 1 <= len(sizes) <= 3 or min(sizes) < 0 or bool in map(type, given):
        raise ArgumentError(f"{what} takes one to three ints, none negative; got {value!r:.60}")
    return sizes


def _triple(sizes: Any) -> Triple:
    x, y, z = [*sizes, 1, 1][:3]
    return x, y, z
