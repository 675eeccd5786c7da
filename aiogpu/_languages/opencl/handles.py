"""Finds which typedefs stand for images, samplers and the like. A driver gives only their names."""

from collections.abc import Iterable, Sequence

from aiogpu._languages.opencl.declarations import Declarations
from aiogpu._languages.opencl.probe import KERNEL_NAME
from aiogpu._languages.opencl.signatures import (
    BUILTIN_TYPES,
    IMAGES,
    Argument,
    base_name,
    is_handle,
)

_WRITING = ("write_only", "__write_only", "read_write", "__read_write")
_IMAGES = [
    f"{how} {image}" for how in ("read_only", "write_only", "read_write") for image in IMAGES
]
_WRITES_3D = "defined cl_khr_3d_image_writes || defined __opencl_c_3d_image_writes"
_READS_AND_WRITES = "__OPENCL_C_VERSION__ == 200 || defined __opencl_c_read_write_images"


class HandleProbe:
    """`known` has what the text leaves no doubt of. The compiler is asked about the rest.

    As for a `Probe`, `source` goes after the program's own, and fills `count` zeroed ulongs.
    """

    def __init__(self, arguments: Iterable[Argument], found: Declarations) -> None:
        self.known: dict[str, str] = {}
        self._found = found
        self._questions: list[tuple[str, str]] = []  # a typedef, and what it may be
        for name, argument in {base_name(each.type_name): each for each in arguments}.items():
            if is_handle(name) or not (argument.is_image or argument.address == "private"):
                continue
            words = _meanings(name, found)
            handles = sorted(filter(is_handle, words))
            if argument.is_image:
                handles = [each for each in handles if each.startswith("image")]
                # For a typedef of a typedef, clang reports `read_only` whatever was written.
                if len(handles) == 1 and (
                    argument.access != "read_only" or words.isdisjoint(_WRITING)
                ):
                    self.known[name] = handles[0]
                else:
                    self._questions += [(name, each) for each in _IMAGES]
            elif handles and (len(handles) > 1 or not words.isdisjoint(("{", *BUILTIN_TYPES))):
                self._questions += [(name, each) for each in handles if "image" not in each]
            elif handles:
                self.known[name] = handles[0]
        self.count = len(self._questions)

    @property
    def source(self) -> str:
        lines = ["", "", "#ifdef cl_khr_3d_image_writes"]
        lines += "#pragma OPENCL EXTENSION cl_khr_3d_image_writes : enable", "#endif"
        macros = self._found.macros.definitions  # one defined since may have the name of a type
        lines += sorted({f"#undef {name}" for name, _ in self._questions if name in macros})
        lines.append(f"__kernel void {KERNEL_NAME}(__global ulong *aiogpu_out) {{")
        for at, (name, handle) in enumerate(self._questions):
            same = f"__builtin_types_compatible_p({name}, {handle})"
            lines += f"#if {_condition(handle)}", f"aiogpu_out[{at}] = {same};", "#endif"
        return "\n".join([*lines, "}", ""])

    def read(self, answers: Sequence[int]) -> dict[str, str]:
        pairs = zip(self._questions, answers, strict=True)
        return {name: handle for (name, handle), answer in pairs if answer}


def _condition(handle: str) -> str:
    """Under which a device has this type."""
    needs = ["1", *[_READS_AND_WRITES] * handle.startswith("read_write")]
    needs += [_WRITES_3D] * ("write" in handle and "3d" in handle)
    return " && ".join(f"({each})" for each in needs)


def _meanings(name: str, found: Declarations) -> set[str]:
    """The words that a name may stand for in any `#if` branch, with "{" for a struct or array."""
    words, pending = {name}, [name]
    while pending:
        word = pending.pop()
        new = set(found.macros.mentions.get(word, ()))
        for each in found.types.get(word, ()):
            new.update("{" if each.rank or each.members is not None else each.mentions)
        pending += new - words
        words |= new
    return words
