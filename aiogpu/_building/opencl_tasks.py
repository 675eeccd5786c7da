"""What a worker does for an OpenCL device. Each public method answers one kind of request."""

import functools
import re
import unicodedata
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from aiogpu._backends.artifacts import Part, Target
from aiogpu._backends.opencl.compiler import RefusedError
from aiogpu._backends.opencl.from_source import compiler_for
from aiogpu._building.bundle import Bundle, unpack_bundles, wrong_language
from aiogpu._building.grouping import group
from aiogpu._building.keys import digest
from aiogpu._building.message import Message
from aiogpu._building.records import Built, pack_built, to_bytes
from aiogpu._building.staging import restore_places, staged
from aiogpu._errors import BuildError, UnsupportedError
from aiogpu._languages.diagnostics import build_error, read_log
from aiogpu._languages.opencl import Plan, Unit, leave_out, split
from aiogpu._languages.opencl.usage import mark_unused
from aiogpu._languages.signature import Signature
from aiogpu._languages.text import guess_language, strip_comments

_INVISIBLE = re.compile("[\u00a0\u2000-\u200d\u202f\u2060\u3000]")  # as copied from web pages
_UNDEFINED = re.compile(r"undefined reference to '(\w+)'")


@functools.lru_cache(maxsize=4)
def _plan(bundle: Bundle) -> Plan:
    return split(bundle.main.text, [file.text for file in bundle.files[1:]], bundle.defines)


@contextmanager
def _explained(bundle: Bundle) -> Iterator[None]:
    """Turns the driver's refusal into an error about the user's own files."""
    try:
        yield
    except RefusedError as refusal:
        language = guess_language(bundle.main.text) if bundle.guessed else None
        if language not in (None, "opencl"):
            raise UnsupportedError(wrong_language(str(language), "opencl")) from None
        error = build_error(restore_places(refusal.log, bundle), bundle.texts(), bundle.main.name)
        for each in error.diagnostics:
            if each.severity == "error" and (found := _INVISIBLE.search(each.source_line or "")):
                name = unicodedata.name(found[0]).lower()
                hint = f"note: line {each.line} holds a {name}; replace it with a plain space"
                error = BuildError(f"{error}\n{hint}", error.log, error.diagnostics)
                break
        raise error from None


class OpenCLTasks:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._compiler = compiler_for(target)

    def plan(self, request: Message) -> Message:
        """For each part: its units, its kernels, a digest of its code, and its gaps.

        The gaps spare the other workers from splitting the source again. The first are those of
        a part with no kernel, which is all that a probe of types has to compile.
        """
        (bundle,), _ = unpack_bundles(request)
        plan, how = _plan(bundle), request.fields["split"]
        rows, parts = [], [list[Unit]()]
        for indices in group(len(plan.units), how, self._target.kind, request.fields["workers"]):
            units = [plan.units[index] for index in indices]
            code = digest(bundle.main.data) if how is False else plan.fingerprint(units)
            rows.append((indices, [name for unit in units for name in unit.names], code))
            parts.append(units)
        gaps = (b"" if how is False else array("I", plan.gaps(each)).tobytes() for each in parts)
        return Message({"groups": rows, "uses_globals": plan.uses_globals}, tuple(gaps))

    def build(self, request: Message) -> Message:
        (bundle,), gaps = unpack_bundles(request)
        types, text = (leave_out(bundle.main.text, array("I", each)) for each in gaps)
        compiler, shared = self._compiler, request.fields["uses_globals"]
        with staged(bundle) as stage, _explained(bundle):
            options = (*bundle.options, *stage.search_options)

            def probe(extra: str) -> Any:
                return compiler.build(stage.source(types) + extra, options)

            program = compiler.build(stage.source(text), options)
            log = restore_places(compiler.log(program), bundle)
            signatures = self._signatures(program, None, bundle, types, probe, shared)
            signatures = _with_usage(signatures, bundle, text)
            return self._reply(program, signatures, bundle.options, log)

    def compile(self, request: Message) -> Message:
        (bundle,), _ = unpack_bundles(request)
        with _explained(bundle):
            program = self._compile(bundle)
            log = restore_places(self._compiler.log(program), bundle)
            return Message({}, (self._compiler.object_binary(program), to_bytes(log)))

    def link(self, request: Message) -> Message:
        bundles, binaries = unpack_bundles(request)
        compiler, options = self._compiler, request.fields["options"]
        try:
            try:
                objects = [compiler.load_object(binary) for binary in binaries]
                program = compiler.link(objects, options)
            except RefusedError:
                # Not every driver takes an object back from its binary, with all that it held.
                objects = [self._compile(bundle) for bundle in bundles]
                program = compiler.link(objects, options)
        except RefusedError as refusal:
            log = refusal.log if refusal.explained else self._why_no_link(bundles) + refusal.log
            texts = {name: text for bundle in bundles for name, text in bundle.texts().items()}
            names = ", ".join(dict.fromkeys(bundle.main.name for bundle in bundles))
            headline = f"{names} did not link"
            raise build_error(log, texts, bundles[0].main.name, headline=headline) from None

        def probe(index: int, extra: str) -> Any:
            others = objects[:index] + objects[index + 1 :]
            return compiler.link([self._compile(bundles[index], extra), *others], options)

        # Two units may give one name to different types, so each is asked of its own kernels.
        owners = {name: _owner(name, bundles) for name in compiler.kernel_names(program)}
        shared = any(_plan(bundle).uses_globals for bundle in bundles)
        signatures: list[Signature] = []
        for index in sorted(set(owners.values())):
            own, bundle = {name for name in owners if owners[name] == index}, bundles[index]
            ask = functools.partial(probe, index)
            found = self._signatures(program, own, bundle, bundle.main.text, ask, shared)
            signatures += _with_usage(found, bundle, bundle.main.text)
        log = f"{request.fields['log']}\n{compiler.log(program)}".strip()
        return self._reply(program, signatures, (), log)

    def _compile(self, bundle: Bundle, extra: str = "") -> Any:
        with staged(bundle) as stage:
            source = stage.source(bundle.main.text) + extra
            return self._compiler.compile(source, (*bundle.options, *stage.search_options))

    def _signatures(
        self,
        program: Any,
        only: set[str] | None,
        bundle: Bundle,
        text: str,
        build_probe: Any,
        uses_globals: bool,
    ) -> tuple[Signature, ...]:
        return self._compiler.signatures(
            program,
            only,
            text,
            [file.text for file in bundle.files[1:]],
            build_probe,
            defines=bundle.defines,
            uses_globals=uses_globals,
        )

    def _reply(
        self, program: Any, signatures: Sequence[Signature], options: Sequence[str], log: str
    ) -> Message:
        binary, again = self._compiler.binary(program, options) if signatures else (b"", "")
        return pack_built(Built(Part(tuple(signatures), binary, again), log))

    def _why_no_link(self, bundles: list[Bundle]) -> str:
        """PoCL's linker gives no log, but its builds do: each unit alone shows what it lacks."""
        codes = ["\n".join(map(strip_comments, bundle.texts().values())) for bundle in bundles]
        lacking: dict[str, None] = {}
        for bundle in bundles:
            with staged(bundle) as stage:
                try:
                    options = (*bundle.options, *stage.search_options)
                    self._compiler.build(stage.source(bundle.main.text), options)
                except RefusedError as refusal:
                    found = read_log(refusal.log, {}, bundle.main.name)
                    lacking |= dict.fromkeys(_UNDEFINED.findall(str([d.message for d in found])))
        defined = [_definitions(code) for code in codes]
        lines = [
            f"error: undefined reference to '{name}'\n"
            for name in lacking
            if not any(name in each for each in defined)
        ]
        twice = {
            name for i, each in enumerate(defined) for name in each & set().union(*defined[:i])
        }
        lines += [f"error: '{name}' is defined in more than one module\n" for name in sorted(twice)]
        return "".join(lines)


def _with_usage(found: Sequence[Signature], bundle: Bundle, text: str) -> tuple[Signature, ...]:
    if any(option.startswith(("-i", "--i")) for option in bundle.options):  # as -include
        return tuple(found)  # macros that we have not seen may name a parameter
    return mark_unused(found, text, [file.text for file in bundle.files[1:]], bundle.defines)


def _definitions(code: str) -> set[str]:
    """The functions that a unit seems to offer to others. For wording errors only."""
    names, depth, start = set(), 0, 0
    code = re.sub(r"(?m)^[ \t]*+#.*", "", code)
    for mark in re.finditer(r"[{};]", code):
        head = code[start : mark.start()]
        if mark[0] == "{" and not depth and not re.search(r"\b(?:static|inline)\b|=", head):
            calls = re.findall(r"\b(\w++)\s*+\((?!\()", head)
            names.update([name for name in calls if not name.endswith(("_size", "_hint"))][:1])
        depth += (mark[0] == "{") - (mark[0] == "}")
        start = mark.end()
    return names


def _owner(kernel: str, bundles: list[Bundle]) -> int:
    """Which unit defines the kernel."""
    for index, bundle in enumerate(bundles):
        with suppress(BuildError):
            if any(kernel in unit.names for unit in _plan(bundle).units):
                return index
    mentions = (any(kernel in text for text in bundle.texts().values()) for bundle in bundles)
    return next((index for index, found in enumerate(mentions) if found), 0)
