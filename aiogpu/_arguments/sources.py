"""Checks the arguments of `build`, `compile` and `link`, without touching a file."""

import math
import os
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from aiogpu._backends.registry import LANGUAGES, descriptor_for_language, descriptor_of
from aiogpu._building.languages import refuse_wgsl
from aiogpu._building.request import Settings, Source
from aiogpu._errors import ArgumentError, UnsupportedError


def make_source(
    backend: str,
    source: Any,
    language: Any,
    defines: Any,
    include_dirs: Any,
    headers: Any,
    options: Any,
    instances: Any = (),
) -> Source:
    refuse_wgsl(language)
    if language is not None and (not isinstance(language, str) or language not in LANGUAGES):
        raise ArgumentError(f"`language` is one of {list(LANGUAGES)} or None, not {language!r}")
    if language is not None and language not in descriptor_of(backend).languages:
        other = descriptor_for_language(language).name
        raise UnsupportedError(
            f"this {backend} device can't run {language}; use aiogpu.open({other!r})"
        )
    if not isinstance(source, str | bytes | bytearray | memoryview | os.PathLike):
        raise ArgumentError(
            f"a source is text, SPIR-V bytes or a pathlib.Path, not {type(source).__name__}"
        )
    if isinstance(include_dirs, str | os.PathLike):
        include_dirs = [include_dirs]
    texts = _mapping(headers, "headers")
    if not all(isinstance(name, str) and isinstance(text, str) for name, text in texts.items()):
        raise ArgumentError("`headers` maps each name, as it is included, to its text")
    try:
        folders = tuple(os.path.abspath(os.fsdecode(folder)) for folder in include_dirs)
    except TypeError:
        raise ArgumentError(f"`include_dirs` is a list of paths, not {include_dirs!r}") from None
    return Source(
        text=source if isinstance(source, str) else None,
        data=bytes(source) if isinstance(source, bytes | bytearray | memoryview) else None,
        path=os.path.abspath(os.fsdecode(source)) if isinstance(source, os.PathLike) else None,
        language=language,
        defines=tuple(_define(*pair) for pair in _mapping(defines, "defines").items()),
        include_dirs=folders,
        headers=tuple(texts.items()),
        options=make_options(options),
        instances=_instances(instances, backend),
    )


def make_settings(constants: Any, options: Any, split: Any, timeout: Any) -> Settings:
    pairs = []
    for key, value in _mapping(constants, "constants").items():
        value = value.item() if isinstance(value, np.generic) else value
        if not isinstance(key, str | int) or not isinstance(value, int | float):
            raise ArgumentError(f"`constants` maps names or ids to numbers; got {key!r}: {value!r}")
        pairs.append((key, value))
    if split is not None and not isinstance(split, bool):
        raise ArgumentError(f"`split` is True, False or None, not {split!r}")
    return Settings(tuple(pairs), make_options(options), split, check_seconds(timeout, "timeout"))


def make_options(options: Any) -> tuple[str, ...]:
    try:
        words = shlex.split(options) if isinstance(options, str) else options
    except ValueError as error:
        raise ArgumentError(f"`options` can't be split into words: {error}") from None
    listed: tuple[Any, ...] = tuple(words) if isinstance(words, Iterable) else (None,)
    if not all(isinstance(word, str) and "\0" not in word for word in listed):
        raise ArgumentError(f"`options` is a list of strings, not {options!r}")
    return listed


def check_seconds(seconds: Any, name: str) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds > 0:
        raise ArgumentError(f"`{name}` is a positive number of seconds, not {seconds!r}")
    return min(float(seconds), 1e6)  # locks and pipes refuse much longer waits


def name_of(source: Source) -> str:
    return "<source>" if source.path is None else os.path.basename(source.path)


def _instances(instances: Any, backend: str) -> tuple[str, ...]:
    names = [instances] if isinstance(instances, str) else instances
    listed: tuple[Any, ...] = tuple(names) if isinstance(names, Iterable) else (None,)
    if not all(isinstance(name, str) and name.strip() and name.isprintable() for name in listed):
        raise ArgumentError(
            f'`instances` is a list of names such as "scale<float>", not {instances!r:.100}'
        )
    if listed and "cuda" not in descriptor_of(backend).languages:
        raise UnsupportedError(
            f"instances= is for templates in CUDA C++, which this {backend} device can't run"
        )
    return tuple(dict.fromkeys(listed))


def _mapping(value: Any, name: str) -> Mapping[Any, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise ArgumentError(f"`{name}` is a dict, not {type(value).__name__}")
    return value or {}


def _define(name: Any, value: Any) -> tuple[str, str]:
    if not isinstance(name, str) or not name.partition("(")[0].isidentifier() or "\n" in name:
        raise ArgumentError(f"{name!r} can't be the name of a define")
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, bool):
        return name, "0" if value is False else "1"
    if (
        not isinstance(value, str | int | float)
        or (isinstance(value, float) and not math.isfinite(value))
        or any(character in str(value) for character in "\r\n\0")
    ):
        raise ArgumentError(f"define {name} takes a number or one line of text, not {value!r:.60}")
    return name, str(value)
