"""What a worker does for an OpenCL device. Each public method answers one kind of request."""

import functools
import re
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from aiogpu._backends.artifacts import Part, Target
from aiogpu._backends.opencl.compiler import RefusedError
from aiogpu._backends.opencl.from_source import compiler_for
from aiogpu._backends.registry import descriptor_of
from aiogpu._building.bundle import Bundle, unpack_bundles
from aiogpu._building.grouping import FEW_KERNELS, group
from aiogpu._building.keys import digest
from aiogpu._building.languages import check_language
from aiogpu._building.message import Message
from aiogpu._building.records import Built, pack_built, to_bytes
from aiogpu._building.staging import restore_places, staged
from aiogpu._errors import BuildError
from aiogpu._languages.diagnostics import build_error, read_log
from aiogpu._languages.opencl import SplitPlan, SplitUnit, leave_out, split
from aiogpu._languages.opencl.hiding import FORBID_VARIABLES, hide_kernels
from aiogpu._languages.opencl.usage import mark_unused
from aiogpu._languages.signature import Signature
from aiogpu._languages.text import guess_language, strip_comments

_UNDEFINED = re.compile(r"undefined reference to '(\w+)'")


@functools.lru_cache(maxsize=4)
def _plan(bundle: Bundle) -> SplitPlan:
    return split(bundle.main.text, [file.text for file in bundle.files[1:]], bundle.defines)


@contextmanager
def _explained(bundle: Bundle, target: Target) -> Iterator[None]:
    """Turns the driver's refusal into an error about the user's own files."""
    try:
        yield
    except RefusedError as refusal:
        if bundle.guessed and (language := guess_language(bundle.main.text)):
            check_language(language, descriptor_of(target.backend))
        log = restore_places(refusal.log, bundle)
        raise build_error(log, bundle.texts(), bundle.main.name) from None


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
        rows, parts = [], [list[SplitUnit]()]
        for indices in group(len(plan.units), how, self._target.kind, request.fields["workers"]):
            units = [plan.units[index] for index in indices]
            code = digest(bundle.main.data) if how is False else plan.fingerprint(units)
            rows.append((indices, [name for unit in units for name in unit.names], code))
            parts.append(units)
        gaps = (b"" if how is False else array("I", plan.gaps(each)).tobytes() for each in parts)
        extra = sorted(set(plan.names).difference(*(unit.names for unit in plan.units)))
        fields = {"groups": rows, "extra": extra, "uses_globals": plan.uses_globals}
        return Message(fields, tuple(gaps))

    def build(self, request: Message) -> Message:
        (bundle,), gaps = unpack_bundles(request)
        types, text = (leave_out(bundle.main.text, array("I", each)) for each in gaps)
        return self._build(bundle, text, types, request.fields["uses_globals"])

    def excerpt(self, request: Message) -> Message:
        """A part with the kernels in `only`, and as few others as can be."""
        (bundle,), _ = unpack_bundles(request)
        plan, only = _plan(bundle), set(request.fields["only"])
        text = plan.render(unit for unit in plan.units if only.intersection(unit.names))
        return self._build(
            bundle, text, plan.render(()), False, only if request.fields["hide"] else None
        )

    def compile(self, request: Message) -> Message:
        (bundle,), _ = unpack_bundles(request)
        with _explained(bundle, self._target):
            program = self._compile(bundle)
            log = restore_places(self._compiler.log(program), bundle)
            binary = self._compiler.object_binary(program)
            return Message({"kernels": _plan(bundle).names}, (binary, to_bytes(log)))

    def link(self, request: Message) -> Message:
        bundles, binaries = unpack_bundles(request)
        compiler, options = self._compiler, request.fields["options"]
        try:
            try:
                objects = [compiler.load_object(binary) for binary in binaries]
                if "only" in request.fields:  # unlike the whole one: see `Quirks.cache_races`
                    objects[0] = self._compile(bundles[0], "\nconstant int aiogpu_excerpt = 0;\n")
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
        shared = any(_plan(bundle).uses_globals for bundle in bundles)
        if only := request.fields.get("only"):
            head, shared = self._hide_others(program, set(only), bundles), False
            objects = [self._compile(bundle, head=head) for bundle in bundles]
            program = compiler.link(objects, options)

        def probe(index: int, extra: str) -> Any:
            others = objects[:index] + objects[index + 1 :]
            return compiler.link([self._compile(bundles[index], extra), *others], options)

        # Two units may give one name to different types, so each is asked of its own kernels.
        owners = {name: _owner(name, bundles) for name in compiler.kernel_names(program)}
        signatures: list[Signature] = []
        for index in sorted(set(owners.values())):
            own, bundle = {name for name in owners if owners[name] == index}, bundles[index]
            ask = functools.partial(probe, index)
            found = self._signatures(program, own, bundle, bundle.main.text, ask, shared)
            signatures += _with_usage(found, bundle, bundle.main.text)
        log = f"{request.fields['log']}\n{compiler.log(program)}".strip()
        return self._reply(program, signatures, (), log)

    def _build(
        self, bundle: Bundle, text: str, types: str, shared: bool, only: set[str] | None = None
    ) -> Message:
        compiler = self._compiler
        with staged(bundle) as stage, _explained(bundle, self._target):
            options = (*bundle.options, *stage.search_options)

            def probe(extra: str) -> Any:
                return compiler.build(stage.source(types) + extra, options)

            program = compiler.build(stage.source(text), options)
            if only and (head := self._hide_others(program, only, [bundle])):
                program = compiler.build(head + stage.source(text), options)
            log = restore_places(compiler.log(program), bundle)
            signatures = self._signatures(program, None, bundle, types, probe, shared)
            signatures = _with_usage(signatures, bundle, text)
            return self._reply(program, signatures, bundle.options, log)

    def _hide_others(self, program: Any, only: set[str], bundles: list[Bundle]) -> str:
        """What to put ahead of the source. Only the driver knows which kernels it really has."""
        names = set(self._compiler.kernel_names(program))
        plans = [_plan(bundle) for bundle in bundles]
        whole = all(len(plan.units) == 1 for plan in plans)
        if only.isdisjoint(names) or (whole and len(names) <= FEW_KERNELS):
            raise BuildError("an excerpt would save no time")
        texts = (text for bundle in bundles for text in bundle.texts().values())
        head = hide_kernels(sorted(names - only), texts)
        if self._compiler.has_variables(program):  # an excerpt would have its own copies
            raise BuildError("the kernels may share variables")
        return FORBID_VARIABLES * any(plan.uses_globals for plan in plans) + head

    def _compile(self, bundle: Bundle, extra: str = "", head: str = "") -> Any:
        with staged(bundle) as stage:
            source = head + stage.source(bundle.main.text) + extra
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
