"""From a captured function to a kernel's text, or to the type of a function's result."""

import contextlib
from collections.abc import Iterator
from functools import cache

from aiogpu._errors import BuildError, UnsupportedError
from aiogpu._languages.diagnostics import format_diagnostic
from aiogpu._languages.python import arrays, dtypes, functions, geometry
from aiogpu._languages.python.capture import Capture
from aiogpu._languages.python.definitions import Definition, RefusalError, Value, first_definition
from aiogpu._languages.python.divergence import may_diverge
from aiogpu._languages.python.expressions import parameters_of
from aiogpu._languages.python.frame import Frame, Unit
from aiogpu._languages.python.library import elementary, floats, integers, memory
from aiogpu._languages.python.request import FAULT_WORDS, Field, Form, Request, Translation
from aiogpu._languages.python.tree import (
    Array,
    Constant,
    Convert,
    Expression,
    Operation,
    Variable,
    integer,
    read,
)
from aiogpu._languages.python.usage import Usage
from aiogpu._languages.python.writers import WRITERS

_Sources = dict[Variable, Field]
_DIVERGENT = (
    "a test of the work-item's index keeps it from a barrier, or returns ahead of one. Unless "
    "whole groups go the same way, results are wrong: guard the loads and stores instead"
)


def translate(request: Request) -> Translation:
    definition = first_definition(request.functions)
    with _worded(definition):
        unit = Unit(request.machine, _from_library, functions.call, entry=definition)
        if request.debug:
            words = (integer(FAULT_WORDS),)
            unit.faults = Array(
                "faults", "int32", "int32", "argument", words, (integer(1),), integer(0)
            )
        functions.check_parameters(definition)
        sources: _Sources = {}
        arguments = {
            name: _argument(name, index, request.forms[index], sources)
            for index, name in enumerate(parameters_of(definition))
        }
        for name, value in arguments.items():
            if not isinstance(value, Array):
                definition.annotation(name)  # raises if the launch couldn't read it
        entry = functions.instance(unit, definition, arguments, [])
        has_barrier = (usage := Usage(entry)).has_barrier
        indices = (v for (name, _), v in unit.geometry.items() if name in ("index", "local_index"))
        is_suspect = has_barrier and may_diverge(usage, indices)
        entry.body[:0] = geometry.opening(unit, has_barrier)
        usage = Usage(entry)
        _check_memory(unit, usage)
    for (name, axis), variable in unit.geometry.items():
        if name.startswith("launch_"):
            sources[variable] = Field("", name.removeprefix("launch_"), 0, axis)  # type: ignore[arg-type]
    places = {a: i for i, a in enumerate(arguments.values()) if isinstance(a, Array)}
    places |= {unit.faults: -1} if unit.faults else {}
    buffers = [array for array in places if array in usage.globals[entry]]
    # The widest first, so that they lie with no gaps in every language.
    values = [variable for variable in sources if variable in usage.globals[entry]]
    values.sort(key=lambda variable: -dtypes.bits(variable.type))
    local = geometry.usual_group(request.machine, unit.dimensions)
    writer = WRITERS[request.machine.language](request.machine, usage, buffers, values, local)
    return Translation(
        text=writer.write(),
        language=writer.language,
        options=writer.options(),
        fields=[sources[each]._replace(name=writer.name(each)) for each in values],
        bound=[places[array] for array in buffers],
        read=[places[array] for array in buffers if array in usage.read],
        written=[places[array] for array in buffers if array in usage.written],
        local=local,
        exact_axes=geometry.exact_axes(unit, has_barrier),
        dimensions=unit.dimensions,
        has_barrier=has_barrier,
        warnings=[_DIVERGENT] * is_suspect,
        sites=[(number, *site) for number, site in unit.sites.items()],
    )


def result_type(request: Request) -> str:
    """Of a function of numbers. It is narrower than 32 bits only if the function casts it so."""
    definition = first_definition(request.functions)
    with _worded(definition):
        unit = Unit(request.machine, _from_library, functions.call)
        given = [read(Variable("", form.type)) for form in request.forms]
        function = functions.prepared(Frame(unit, definition), definition, given, {}).function
        if len(function.results) != 1 or function.gives_tuple:
            raise RefusalError("it must return one number")
    type_ = function.results[0]
    return function.cast_to or (type_ if type_ == "bool" else dtypes.widened(type_))


@contextlib.contextmanager
def _worded(definition: Definition) -> Iterator[None]:
    try:
        try:
            yield
        except RecursionError:
            raise RefusalError("an expression is nested too deeply; split it up") from None
    except RefusalError as refusal:
        headline = f"{definition.name} did not build"
        lines = [headline, *map(format_diagnostic, refusal.places)]
        message = "\n".join(lines) if refusal.places else f"{headline}: {refusal}"
        if refusal.lacks:
            raise UnsupportedError(message) from None
        raise BuildError(message, "\n".join(lines[1:]), refusal.places) from None


@cache
def _from_library(name: str) -> Definition:
    module = next(each for each in (integers, floats, memory, elementary) if name in vars(each))
    (capture := Capture(getattr(module, name))).find_sources()
    captured = capture.describe()
    return Definition(captured[0], lambda index: _from_library(captured[index]["name"]), True)


def _argument(name: str, index: int, form: Form, sources: _Sources) -> Value:
    def given(title: str, type_: str, source: Field) -> Expression:
        variable = Variable(title, type_, True)
        sources[variable] = source
        return read(variable)

    def for_axes(source: str) -> tuple[Expression, ...]:
        return tuple(
            given(f"{name}_{source}{axis}", "int32", Field("", source, index, axis))  # type: ignore[arg-type]
            for axis in range(form.ndim or 0)
        )

    if form.ndim is None:
        value = given(name, dtypes.passed_as(form.type), Field("", "value", index))
        if form.type == "bool":
            return Operation("bool", "!=", (value, Constant("int32", 0)))
        return value if value.type == form.type else Convert(form.type, value)
    return Array(
        name,
        form.type,
        "uint8" if form.is_bytewise else dtypes.in_memory(form.type),
        "argument",
        for_axes("length"),
        for_axes("stride"),
        given(f"{name}_start", "int32", Field("", "start", index)),
        is_bytewise=form.is_bytewise,
    )


def _check_memory(unit: Unit, usage: Usage) -> None:
    limits = {"shared": unit.machine.max_local_memory, "private": arrays.MOST_PRIVATE_BYTES}
    for space, most in limits.items():
        own = usage.arrays(space)
        if (size := sum(map(arrays.size_of, own))) > most:
            raise RefusalError(
                f"its {space} arrays ({', '.join(each.name for each in own)}) have {size:,} bytes, "
                f"over the limit of {most:,}; make them smaller, or pass a buffer"
            )
