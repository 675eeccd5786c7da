"""Fuzzes the reader of cache entries: `python fuzz/cache_entry.py -max_total_time=120`.

Inputs get a right checksum, as otherwise none would get past it.
"""

import contextlib
import struct
import sys

import atheris

with atheris.instrument_imports(include=["aiogpu._building"]):
    from aiogpu._backends.artifacts import Part
    from aiogpu._building.cache import seal, unseal
    from aiogpu._building.message import MalformedError
    from aiogpu._building.records import Built, pack_built, unpack_built, unpack_manifest
    from aiogpu._languages.signature import Parameter, Signature, StructMember, Type

KEY = "0" * 64
FLOAT = Type("scalar", "float", 4, "f4")
ARRAY = Type("array", "float2", 8, element=FLOAT, count=2, stride=4)
STRUCT = Type("struct", "S", 8, members=(StructMember("a", 0, ARRAY),))
SIGNATURE = Signature("k", (Parameter("x", "buffer", STRUCT, aliases=(FLOAT,)),), (1, 1, 1))
VALID = pack_built(Built(Part((SIGNATURE,), b"", "", ((1, b"\1"),)))).encode()[12 + 4 * 8 :]


def frame(header: bytes) -> bytes:
    """A message with this JSON header and three empty byte strings."""
    return struct.pack("<QI4Q", 32 + len(header), 4, len(header), 0, 0, 0) + header


def check(data: bytes) -> None:
    with contextlib.suppress(MalformedError):
        unseal(KEY, data)
    bodies = [data, frame(data)]
    if len(data) >= 3:  # the rest replaces a piece of a valid header
        start = int.from_bytes(data[:2], "little") % len(VALID)
        bodies.append(frame(VALID[:start] + data[3:] + VALID[start + data[2] % 32 :]))
    for body in bodies:
        for unpack in (unpack_built, unpack_manifest):
            with contextlib.suppress(MalformedError):
                unpack(unseal(KEY, seal(KEY, body)))


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
