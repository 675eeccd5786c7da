"""A unit of source with every file that it includes: all that a worker may read."""

from dataclasses import dataclass
from typing import Any

from aiogpu._building.message import Message
from aiogpu._building.records import to_text


@dataclass(frozen=True)
class File:
    name: str  # for messages: an absolute path, the name of a header in memory, or "<source>"
    data: bytes  # normalised text as UTF-8, or SPIR-V
    includes: tuple[tuple[str, int], ...] = ()  # each name as written, and which file it is

    @property
    def text(self) -> str:
        return to_text(self.data)


@dataclass(frozen=True)
class Bundle:
    language: str
    files: tuple[File, ...]  # the first is the one to compile
    defines: tuple[tuple[str, str], ...] = ()
    options: tuple[str, ...] = ()  # with no -I or -D left
    search: tuple[str, ...] = ()  # the folders that includes are looked for in
    complete: bool = True  # False if a macro names an include, so that there may be more files
    guessed: bool = False  # the user named no language
    paths: tuple[tuple[str, int | None], ...] = ()  # each that was tried, and which file was there
    instances: tuple[str, ...] = ()

    @property
    def main(self) -> File:
        return self.files[0]

    def texts(self) -> dict[str, str]:
        return {file.name: file.text for file in self.files}


def pack_bundles(bundles: list[Bundle], *extra: bytes, **fields: Any) -> Message:
    rows = [
        {**vars(bundle), "files": [(file.name, file.includes) for file in bundle.files]}
        for bundle in bundles
    ]
    blobs = (file.data for bundle in bundles for file in bundle.files)
    return Message({**fields, "bundles": rows}, (*blobs, *extra))


def unpack_bundles(message: Message) -> tuple[list[Bundle], list[bytes]]:
    """The bundles, and the extra byte strings."""
    blobs = iter(message.blobs)
    bundles = [
        Bundle(
            row["language"],
            tuple(File(name, next(blobs), _pairs(includes)) for name, includes in row["files"]),
            _pairs(row["defines"]),
            tuple(row["options"]),
            tuple(row["search"]),
            row["complete"],
            row["guessed"],
            _pairs(row["paths"]),
            tuple(row["instances"]),
        )
        for row in message.fields["bundles"]
    ]
    return bundles, list(blobs)


def _pairs(rows: list[list[Any]]) -> tuple[tuple[Any, Any], ...]:
    return tuple((first, second) for first, second in rows)
