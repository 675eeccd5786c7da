"""nvJitLink, which joins relocatable cubins and needs no driver either."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO

from aiogpu._building.nvrtc.compiler import RefusedError, binding


@contextlib.contextmanager
def _captured_stderr() -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as file:
        saved = os.dup(2)
        try:
            os.dup2(file.fileno(), 2)
            yield file
        finally:
            os.dup2(saved, 2)
            os.close(saved)


class Linker:
    def __init__(self) -> None:
        self._library, self.is_covered = binding("nvjitlink", "nvJitLink", lambda it: it.version())

    def link(self, units: Sequence[tuple[str, bytes]], options: Sequence[str]) -> tuple[bytes, str]:
        """Takes each unit's name and cubin. Gives the program's cubin and the log."""
        library = self._library
        words = [*options, "-no-cache"]  # its own cache would start the driver
        try:
            handle = library.create(len(words), words)
        except library.nvJitLinkError as error:
            listed = " ".join(options)
            raise RefusedError(f"error: nvJitLink refused the options {listed}: {error}") from None
        try:
            # In CUDA 12.6 it prints what is wrong, and keeps that out of its log.
            with _captured_stderr() as printed:
                try:
                    for name, cubin in units:
                        label = name.encode(errors="replace").decode()
                        library.add_data(handle, library.InputType.CUBIN, cubin, len(cubin), label)
                    library.complete(handle)
                except library.nvJitLinkError as error:
                    printed.seek(0)
                    log = printed.read().decode(errors="replace") + self._text(handle, "error_log")
                    raise RefusedError(log or f"error: {error}") from None
            return self._fetch(handle, "linked_cubin"), self._text(handle, "error_log")
        finally:
            library.destroy(handle)

    def _fetch(self, handle: int, what: str) -> bytes:
        data = bytearray(getattr(self._library, f"get_{what}_size")(handle))
        if data:
            getattr(self._library, f"get_{what}")(handle, data)
        return bytes(data)

    def _text(self, handle: int, what: str) -> str:
        return self._fetch(handle, what).rstrip(b"\0").decode(errors="replace").strip()
