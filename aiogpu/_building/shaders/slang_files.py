"""A file system for Slang, which gives it the files as they were at the call, in UTF-8.

Slang takes a Latin-1 letter for the start of a UTF-8 sequence. At the end of a comment that
swallows the line feed, and the next line silently becomes part of the comment.
"""

import ctypes
import os
from collections.abc import Container
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any

from aiogpu._building.shaders.unit import ShaderUnit
from aiogpu._errors import BuildError

_NO_INTERFACE = 0x80004002
_NOT_FOUND = 0x82000005


class UnitFiles:
    """An `ISlangFileSystem` at `address`. It must outlive the request that is given it."""

    def __init__(self, library: ctypes.CDLL, unit: ShaderUnit, written: Container[Path]) -> None:
        self._unit, self._written = unit, written
        self._blob = CFUNCTYPE(c_void_p, c_char_p, c_size_t)(("slang_createBlob", library))
        count = CFUNCTYPE(c_uint32, c_void_p)(lambda _: 1)
        self._methods = (
            CFUNCTYPE(c_uint32, c_void_p, c_void_p, c_void_p)(lambda *_: _NO_INTERFACE),
            count,  # addRef
            count,  # release
            CFUNCTYPE(c_void_p, c_void_p, c_void_p)(lambda *_: None),  # castAs
            CFUNCTYPE(c_uint32, c_void_p, c_char_p, POINTER(c_void_p))(self._load),
        )
        self._table = (c_void_p * 5)(*(ctypes.cast(each, c_void_p) for each in self._methods))
        self._object = c_void_p(ctypes.addressof(self._table))
        self.address = ctypes.addressof(self._object)

    def _load(self, _: int, name: bytes, out: Any) -> int:
        try:
            data = self._read(os.fsdecode(name))
        except (OSError, BuildError):
            data = None
        if data is None:
            return _NOT_FOUND
        out[0] = self._blob(data, len(data))
        return 0

    def _read(self, name: str) -> bytes | None:
        found: tuple[str, str] | None
        if (path := Path(os.path.abspath(name))) in self._written:
            found = str(path), path.read_bytes().decode()
        elif path.suffix == ".slang-module":  # compiled already
            data = Path(name).read_bytes()
            self._unit.read_late.append(name)
            return data
        elif (found := self._unit.file(name)) is None:
            return None
        # Slang tells these files apart by name and text, which two folders may have alike.
        return f"{found[1]}\n\n// {Path(found[0]).as_uri()}\n".encode()
