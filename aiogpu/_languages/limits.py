"""How much our own readers accept. Each limit is far above real use, and checked first."""

from aiogpu._errors import BuildError

MAX_SOURCE_SIZE = 32 * 1024 * 1024  # bytes or characters in one file
MAX_INCLUDE_DEPTH = 128
MAX_TYPE_DEPTH = 32  # structs and arrays inside each other
MAX_TYPE_MEMBERS = 16384  # in one type, counting those of nested structs at every use
MAX_DIAGNOSTICS = 200  # read from one log


def check_source_size(size: int, name: str = "the source") -> None:
    if size > MAX_SOURCE_SIZE:
        raise BuildError(f"{name} is {size:,} bytes long; the limit is {MAX_SOURCE_SIZE:,}")


def check_include_depth(depth: int, name: str = "a header") -> None:
    if depth > MAX_INCLUDE_DEPTH:
        raise BuildError(f"{name} is included more than {MAX_INCLUDE_DEPTH} levels deep")
