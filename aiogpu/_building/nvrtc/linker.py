"""nvJitLink, which joins relocatable cubins and needs no driver either."""

from collections.abc import Sequence

from aiogpu._building.nvrtc.compiler import RefusedError, binding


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
            try:
                for name, cubin in units:
                    label = name.encode(errors="replace").decode()
                    library.add_data(handle, library.InputType.CUBIN, cubin, len(cubin), label)
                library.complete(handle)
            except library.nvJitLinkError as error:
                raise RefusedError(self._text(handle, "error_log") or f"error: {error}") from None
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
