"""What a translation starts from, and what it gives. Plain data, which crosses to a worker."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

FAULT_WORDS = 4  # that a debug kernel notes: the number of the check, the index in two, the length


class Form(NamedTuple):
    """All that a kernel's code depends on of one argument."""

    type: str
    ndim: int | None = None  # None for a value
    is_bytewise: bool = False


class Field(NamedTuple):
    """A value that the generated kernel takes, and what a launch fills it with."""

    name: str
    source: Literal["value", "start", "stride", "length", "size", "first", "folded", "plain"]
    argument: int = 0
    axis: int = 0


@dataclass(frozen=True)
class Machine:
    language: Literal["opencl", "spirv", "cuda"]  # that its driver takes
    name: str
    features: Sequence[str]
    rounds_division: bool  # its `/` and square root are IEEE's
    max_groups: Sequence[int]
    max_local_size: Sequence[int]
    max_local_items: int
    max_local_memory: int
    is_mesa: bool = False

    def lacks(self, feature: str, what: str) -> str:
        return (
            f"{self.name} has no {what} (the feature {feature!r}); use another type, or another "
            "device"
        )

    def feature_for(self, form: Form) -> str | None:
        """One that it lacks, and that such an argument needs."""
        needed = [name for name in ("int64", "float64") if form.type.endswith(name)]
        if form.ndim is not None and self.language == "spirv":
            if form.is_bytewise or form.type == "bool" or form.type.endswith("8"):
                needed.append("storage8")
            elif form.type.endswith("16"):
                needed.append("storage16")
        return next((name for name in needed if name not in self.features), None)


@dataclass(frozen=True)
class Request:
    functions: Sequence[dict[str, Any]]  # from `Capture.describe`
    forms: Sequence[Form]
    machine: Machine
    debug: bool = False


@dataclass(frozen=True)
class Translation:
    text: str
    language: str
    options: Sequence[str]
    fields: Sequence[Field]
    bound: Sequence[int]  # the arguments whose memory it takes, in order; -1 is for the faults
    read: Sequence[int]
    written: Sequence[int]
    local: Sequence[int]  # for a launch that names none
    exact_axes: int  # along the others, a group must divide the size
    dimensions: int  # the most that it asks `lang` about
    has_barrier: bool
    warnings: Sequence[str]
    sites: Sequence[tuple[int, str, str, int]]  # each check's number, place, array and axis


def unpack_request(fields: dict[str, Any]) -> Request:
    forms = [Form(*each) for each in fields["forms"]]
    return Request(fields["functions"], forms, Machine(**fields["machine"]), fields["debug"])


def unpack_translation(fields: dict[str, Any]) -> Translation:
    return Translation(**{**fields, "fields": [Field(*each) for each in fields["fields"]]})
