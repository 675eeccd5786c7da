"""Calls of Python functions. Each is translated once for each set of arguments' types.

Literals, arrays, dtypes and functions are built into that copy, and only other numbers are passed.
"""

from collections.abc import Sequence
from dataclasses import replace

from aiogpu._languages.python.casts import cast, settled
from aiogpu._languages.python.definitions import Definition, RefusalError, Value
from aiogpu._languages.python.dtypes import LITERALS
from aiogpu._languages.python.expressions import parameters_of
from aiogpu._languages.python.frame import Frame, Unit
from aiogpu._languages.python.statements import Body
from aiogpu._languages.python.tree import (
    Atomic,
    Call,
    Constant,
    Expression,
    Function,
    Invoke,
    Keyword,
    Store,
    Variable,
    read,
    walk,
)

_DEEPEST = 24  # calls within calls


def call(
    frame: Frame, definition: Definition, given: Sequence[Value], named: dict[str, Value]
) -> Value:
    try:
        made = prepared(frame, definition, given, named)
    except RefusalError as refusal:
        if refusal.places and not frame.definition.is_ours:
            refusal.places.append(frame.definition.place(frame.node, "called from here", "note"))
        raise
    function = made.function
    if len(function.results) == 1 and not (function.has_effects or function.gives_tuple):
        return made
    targets = tuple(Variable("result", each) for each in function.results)
    frame.block.append(Invoke(targets, made))
    results = tuple(map(read, targets))
    return results if function.gives_tuple else results[0] if results else None


def prepared(
    frame: Frame, definition: Definition, given: Sequence[Value], named: dict[str, Value]
) -> Call:
    passed: list[Expression] = []
    parameters: list[Variable] = []

    def parameter(name: str, value: Value) -> Value:
        if isinstance(value, tuple):
            return tuple(parameter(f"{name}{at}", each) for at, each in enumerate(value))
        if not isinstance(value, Expression):
            return value
        if isinstance(value, Constant) and value.type in LITERALS:
            return replace(value, is_named=True)
        passed.append(settled(frame, value))
        parameters.append(Variable(name, passed[-1].type))
        return read(parameters[-1])

    arguments = _arranged(definition, given, named)
    for name, value in arguments.items():
        if isinstance(value, Expression) and (type_ := definition.annotation(name)):
            value = cast(frame, value, type_)
        arguments[name] = parameter(name, value)
    function = instance(frame.unit, definition, arguments, parameters)
    return Call(function.results[0] if function.results else "", function, tuple(passed))


def instance(
    unit: Unit, definition: Definition, arguments: dict[str, Value], parameters: list[Variable]
) -> Function:
    key = (definition, *map(_identity, arguments.values()))
    if (known := unit.functions.get(key)) is not None:
        return known
    if (definition in unit.calling and not definition.is_ours) or len(unit.calling) > _DEEPEST:
        raise RefusalError(f"a kernel has no recursion, nor calls over {_DEEPEST} deep; use a loop")
    if key in unit.refused:  # or each pass of each caller would try again
        raise unit.refused[key].again()
    check_parameters(definition)
    function = Function(definition.name, parameters)
    unit.calling.append(definition)
    try:
        Body(unit, definition).translate(function, arguments)
    except RefusalError as refusal:
        unit.refused[key] = refusal.again()
        raise
    finally:
        unit.calling.pop()
    function.has_effects = any(
        isinstance(node, Store | Atomic)
        or (isinstance(node, Keyword) and node.word == "barrier")
        or (isinstance(node, Function) and node.has_effects)
        for node in walk(function.body)
    )
    unit.functions[key] = function
    return function


def check_parameters(definition: Definition) -> None:
    if starred := definition.syntax.args.vararg or definition.syntax.args.kwarg:
        refusal = RefusalError("a kernel's functions take no `*` or `**` parameters; name each")
        refusal.places.append(definition.place(starred, str(refusal)))
        raise refusal


def _arranged(
    definition: Definition, given: Sequence[Value], named: dict[str, Value]
) -> dict[str, Value]:
    check_parameters(definition)
    names = parameters_of(definition)
    defaults = {n: definition.scope[f"{n}="] for n in names if f"{n}=" in definition.scope}
    found = {**defaults, **dict(zip(names, given, strict=False)), **named}
    most = len(names) - len(definition.syntax.args.kwonlyargs)
    if len(given) > most or found.keys() != set(names) or named.keys() & names[: len(given)]:
        raise RefusalError(f"call it as `{definition.name}({', '.join(names)})`")
    return {name: found[name] for name in names}


def _identity(value: Value) -> object:
    if isinstance(value, tuple):
        return tuple(map(_identity, value))
    if isinstance(value, Constant):
        return repr(value.value)
    return value.type if isinstance(value, Expression) else value
