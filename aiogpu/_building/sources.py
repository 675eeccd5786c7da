"""Makes a `Bundle` of a `Source`. This runs in the user's process."""

import functools
import importlib.util
import os
import re

from aiogpu._backends.descriptor import Descriptor
from aiogpu._backends.registry import descriptor_of
from aiogpu._building.bundle import Bundle, File
from aiogpu._building.flows import Promise
from aiogpu._building.includes import Walk, read_file, slices, text_of
from aiogpu._building.languages import TITLES, check_language
from aiogpu._building.options import read_options
from aiogpu._building.request import Source
from aiogpu._errors import ArgumentError, BuildError, UnsupportedError
from aiogpu._languages.text import CUDA_SIGN, SPIRV_MAGIC, guess_language, strip_comments

_PATH = re.compile(
    r"[^\n;{#]*\.(?:cl|clh|ocl|cu|cuh|c|h|comp|glsl|slang|hlsli?|fxh?|wgsl|spv)", re.I
)


def snapshot(source: Source, backend: str) -> Promise[Bundle]:
    """Reads the source now, as the caller may be about to change it. An error waits its turn."""
    read: Promise[Bundle] = Promise()
    try:
        read.resolve(read_bundle(source, backend))
    except Exception as error:
        read.reject(error)
    return read


def read_bundle(source: Source, backend_name: str) -> Bundle:
    backend = descriptor_of(backend_name)
    options = read_options(source.options, source.defines, backend.toolchain.driver_language)
    name = source.path or "<source>"
    data = source.data if source.path is None else read_file(source.path)
    if data is not None and _is_spirv(data, source):
        check_language("spirv", backend)
        if options.defines:
            raise ArgumentError("SPIR-V is compiled already: pass constants= in place of defines=")
        return Bundle("spirv", (File(name, data),))
    if source.language == "spirv":
        raise ArgumentError("SPIR-V must be given as bytes or a pathlib.Path, not as text")

    text = text_of(name, (source.text or "") if data is None else data)
    if not text or text.isspace():
        raise BuildError(f"{source.path or 'the source'} is empty")
    if data is None and len(text) < 4096 and _is_path(text.strip()):
        raise BuildError(
            f"the source {text.strip()!r} looks like a path, but a str is taken as source text: "
            f"pass pathlib.Path({text.strip()!r})"
        )
    language = source.language or _guess(text, source.path, backend)
    check_language(language, backend)
    if source.instances and language != "cuda":
        raise UnsupportedError(f"instances= is for templates in CUDA C++, not {TITLES[language]}")
    beside = [os.path.dirname(source.path)] if source.path else []
    folders = [*beside, *source.include_dirs, *options.folders]
    extra = _pyopencl_headers() if language == "opencl" else []
    walk = Walk(language, folders + extra, source.headers, options.defines)
    files = walk.run(name, text)
    return Bundle(
        language,
        files,
        options.defines,
        options.rest,
        tuple(folders if walk.complete else folders + extra),
        walk.complete,
        source.language is None,
        tuple(walk.paths.items()),
        source.instances,
    )


@functools.cache
def _pyopencl_headers() -> list[str]:
    """pyopencl puts this folder on every include path, and kernels written for it rely on that."""
    spec = importlib.util.find_spec("pyopencl")
    folders = (spec and spec.submodule_search_locations) or ()
    return [os.path.abspath(os.path.join(folder, "cl")) for folder in folders]


def _is_spirv(data: bytes, source: Source) -> bool:
    if data.startswith(SPIRV_MAGIC) or source.language == "spirv":
        return True
    return source.language is None and (source.path or "").lower().endswith(".spv")


def _is_path(text: str) -> bool:
    return bool(_PATH.fullmatch(text)) or (";" not in text and os.path.isfile(text))


def _guess(text: str, path: str | None, backend: Descriptor) -> str:
    usual = backend.languages[0]
    if usual == "opencl":
        # OpenCL C may well have a `vec3`, so the code is judged only if it fails to compile.
        return guess_language("", path) or usual
    if usual == "cuda" and not guess_language("", path):
        # As with OpenCL C, any other language is suspected only if the code fails to compile.
        if any(CUDA_SIGN.search(strip_comments(each)) for each in slices(text) if "__" in each):
            return usual
        found = {guess_language(each) for each in slices(text)}
        return next((each for each in ("hlsl", "slang") if each in found), usual)
    # What tells is at the top or among the kernels, which come after any long tables.
    first, *rest = slices(text)
    guesses = (guess_language(each, path) for each in (first, *reversed(rest)))
    return next(filter(None, guesses), usual)
