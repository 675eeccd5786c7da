from typing import Self, final

@final
class Tensor:
    """Consumes a capsule, and keeps its memory until this is dropped."""

    address: int
    device: tuple[int, int]  # its type and number
    kind: tuple[int, int, int]  # of its elements: a code, bits and lanes
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in elements; None for C order
    readonly: bool
    def __new__(cls, capsule: object) -> Self: ...

def export(
    owner: object,
    address: int,
    device: int,
    kind: tuple[int, int, int],
    shape: tuple[int, ...],
    versioned: bool,
    readonly: bool,
) -> object:
    """A capsule for an array in C order, which keeps `owner` until its consumer is done."""
