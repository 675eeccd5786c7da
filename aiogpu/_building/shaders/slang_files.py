"""A file system for Slang that decodes what it reads.

Slang takes a Latin-1 letter for the start of a UTF-8 sequence. At the end of a comment that
swallows the line feed, and the next line silently becomes part of the comment.
"""

import ctypes
import os
from collections.abc import Iterable
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any

from aiogpu._errors import BuildError
from aiogpu._languages.text import decode

_NO_INTERFACE = 0x80004002
_NOT_FOUND = 0x82000005


def need_decoding(names: Iterable[str]) -> bool:
    """Whether some of these are files on disk that are not plain UTF-8."""
    try:
        return any("\0" in Path(name).read_text("utf-8") for name in names if os.path.isabs(name))
    except UnicodeDecodeError:
        return True
    except OSError:
        return False  # the compiler will say so


class DecodingFiles:
    """An `ISlangFileSystem` at `address`. It must outlive the request that is given it."""

    def __init__(self, library: ctypes.CDLL) -> None:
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
        path = Path(os.fsdecode(name))
        try:
            if not path.is_file():
                return _NOT_FOUND
            # Slang tells these files apart by name and text, which two folders may have alike.
            data = f"{decode(path.read_bytes())}\n\n// {path.resolve().as_uri()}\n".encode()
        except (OSError, BuildError):
            return _NOT_FOUND
        out[0] = self._blob(data, len(data))
        return 0
