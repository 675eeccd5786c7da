"""Lays out an OpenCL unit for a driver's compiler. Runs in a worker.

The driver never opens the user's own files. It reads UTF-8 copies of the very bytes that the cache
key covers, each named in full by the `#include` that wants it, and `#line` gives them their names
back. That also avoids `-I`, which PoCL can't quote.
"""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

from aiogpu._building.bundle import Bundle, File
from aiogpu._languages.text import scan_includes

_INCLUDE = re.compile(r"""^([ \t]*+#[ \t]*+include[ \t]*+)(?:"([^"\n]*+)"|<([^<>\n]*+)>)""", re.M)
_READS_DIRECTLY = re.compile(r"include_next\b|#[ \t]*+embed\b")
_STAGED_PLACE = re.compile(r"^(?:<kernel>|[^\n]{0,1000}/aiogpu-file-(\d{1,9})\.h):(\d{1,9}):", re.M)


@dataclass(frozen=True)
class StagedSource:
    bundle: Bundle
    folder: str
    search_options: tuple[str, ...]

    def source(self, text: str) -> str:
        """What to compile for `text`, which is the main file or a part of it."""
        # As text, a value may hold spaces and quotes.
        defines = "".join(f"#define {name} {value}\n" for name, value in self.bundle.defines)
        defines = _redirect_macros(self.bundle, defines, self.folder)
        head = f"{_line_mark('<defines>')}{defines}" if defines else ""
        return head + _rewrite(self.bundle, self.bundle.main, text, self.folder)


def restore_places(log: str, bundle: Bundle) -> str:
    """Gives the user's own files and lines back to a log that ignores `#line`, as NVIDIA's does."""
    ahead = len(bundle.defines) + 1 if bundle.defines else 0

    def place(match: re.Match[str]) -> str:
        line = int(match[2]) - 1  # each file begins with its mark
        if match[1] is not None and int(match[1]) < len(bundle.files):
            return f"{bundle.files[int(match[1])].name}:{line}:"
        return f"<defines>:{line}:" if line < ahead else f"{bundle.main.name}:{line - ahead}:"

    return _STAGED_PLACE.sub(place, log)


@contextlib.contextmanager
def staged(bundle: Bundle) -> Iterator[StagedSource]:
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        contextlib.chdir(folder),  # some compilers search the working directory
    ):
        included = {index for file in bundle.files for _, index in file.includes}
        for index in included:
            file = bundle.files[index]
            _write(_copy_path(folder, index), _rewrite(bundle, file, file.text, folder))
        options = () if _all_rewritten(bundle) else _search_options(bundle, folder)
        yield StagedSource(bundle, folder, options)


def _copy_path(folder: str, index: int) -> str:
    return os.path.join(folder, str(index), f"aiogpu-file-{index}.h").replace(os.sep, "/")


def _line_mark(name: str) -> str:
    quoted = name.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return f'#line 1 "{quoted}"\n'


def _redirect_macros(bundle: Bundle, text: str, folder: str) -> str:
    """No search path leads an absolute name to our copy, so a macro that holds one is changed."""
    for file in () if bundle.complete else bundle.files:
        for name, index in file.includes:
            if os.path.isabs(name):
                text = text.replace(f'"{name}"', f'"{_copy_path(folder, index)}"')
    return text


def _rewrite(bundle: Bundle, file: File, text: str, folder: str) -> str:
    includes = dict(file.includes)
    text = _redirect_macros(bundle, text, folder)

    def redirect(match: re.Match[str]) -> str:
        index = includes.get(match[2] or match[3])
        return match[0] if index is None else f'{match[1]}"{_copy_path(folder, index)}"'

    return f"{_line_mark(file.name)}{_INCLUDE.sub(redirect, text) if includes else text}\n"


def _all_rewritten(bundle: Bundle) -> bool:
    """False if a name comes from a macro, or stands in `__has_include` or an odd directive."""
    return bundle.complete and not any(map(_left_to_compiler, bundle.files))


def _left_to_compiler(file: File) -> dict[str, int]:
    """The relative names that it may search for itself, and the files that it should find."""
    if not file.includes:
        return {}
    scan = scan_includes(_INCLUDE.sub("", file.text), "opencl")
    left = (each for each in file.includes if each[0] in scan.names or not scan.certain)
    return {name: index for name, index in left if not os.path.isabs(name)}


def _search_options(bundle: Bundle, folder: str) -> tuple[str, ...]:
    """Lets the compiler search for itself, through short relative names."""
    copies: dict[str, int] = {}
    for index, file in enumerate(bundle.files[1:], 1):
        if not os.path.isabs(file.name):
            _write(_copy_path(folder, index), _rewrite(bundle, file, file.text, folder))
            copies[file.name] = index
    # `#include_next` must go on to another file of the same name, and `#embed` wants the bytes.
    direct = any(_READS_DIRECTLY.search(file.text) for file in bundle.files)
    for owner in () if direct else reversed(range(len(bundle.files))):
        own = _left_to_compiler(bundle.files[owner])
        copies |= own
        # Another header may mean another file by the same name, so each finds its own first.
        _lay_stubs(folder, str(owner), {name: own[name] for name in own if ".." not in name})
    # Deep enough that no `..` leads out.
    root = "/".join(["headers", *["up"] * max((name.count("..") for name in copies), default=0)])
    os.makedirs(root)
    _lay_stubs(folder, root, copies)
    options = [f"-I{root}"]
    if bundle.complete and not direct:
        return tuple(options)
    beside = (os.path.dirname(file.name) for file in bundle.files if os.path.isabs(file.name))
    for index, path in enumerate(dict.fromkeys((*bundle.search, *beside))):
        try:
            os.symlink(path, f"search{index}", target_is_directory=True)
            options.append(f"-Isearch{index}")
        except OSError:  # Windows, whose drivers take quotes
            options.append(f'-I"{path}"')
    return tuple(options)


def _lay_stubs(folder: str, root: str, copies: dict[str, int]) -> None:
    for name, index in copies.items():
        # One header's name may be another's folder.
        with contextlib.suppress(FileExistsError, IsADirectoryError, NotADirectoryError):
            _write(os.path.join(root, name), f'#include "{_copy_path(folder, index)}"\n')


def _write(path: str, text: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "wb") as file:
        file.write(text.encode(errors="replace"))
