"""What is known while a kernel is translated, and while one of its functions is."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from aiogpu._languages.python import dtypes
from aiogpu._languages.python.definitions import Definition, RefusalError, Value, title
from aiogpu._languages.python.request import Machine
from aiogpu._languages.python.tree import (
    Array,
    Assign,
    Constant,
    Expression,
    Function,
    If,
    Operation,
    Read,
    Statement,
    Variable,
    read,
)


@dataclass
class Unit:
    """One kernel."""

    machine: Machine
    library: Callable[[str], Definition]
    call: Callable[[Frame, Definition, Sequence[Value], dict[str, Value]], Value]
    faults: Array | None = None  # where a bad index is noted, if indices are checked
    sites: dict[int, tuple[str, str, int]] = field(default_factory=dict)  # as in `Translation`
    functions: dict[object, Function] = field(default_factory=dict)
    refused: dict[object, RefusalError] = field(default_factory=dict)
    calling: list[Definition] = field(default_factory=list)  # that are being translated
    entry: Definition | None = None  # None if only a function's type is wanted
    arrays: dict[object, Array] = field(default_factory=dict)  # shared and private ones
    geometry: dict[tuple[str, int], Variable] = field(default_factory=dict)
    dimensions: int = 0  # the most that it has asked `lang` about

    def require(self, feature: str, what: str) -> None:
        if feature not in self.machine.features:
            raise RefusalError(self.machine.lacks(feature, what), lacks=True)


class Frame:
    """One function, for one set of arguments' types."""

    def __init__(self, unit: Unit, definition: Definition) -> None:
        self.unit = unit
        self.definition = definition
        self.block: list[Statement] = []
        self.node: ast.AST = definition.syntax  # that is being translated

    @property
    def checks_indices(self) -> bool:
        return self.unit.faults is not None and not self.definition.is_ours

    @contextlib.contextmanager
    def at(self, node: ast.AST) -> Iterator[None]:
        """Gives a refusal the place of the innermost node."""
        outer, self.node = self.node, node
        try:
            yield
        except RefusalError as refusal:
            if not refusal.places and not self.definition.is_ours:
                refusal.places.append(self.definition.place(node, str(refusal)))
            raise
        finally:
            self.node = outer

    @contextlib.contextmanager
    def nested(self) -> Iterator[list[Statement]]:
        """Collects the statements that are made inside."""
        outer, self.block = self.block, []
        try:
            yield self.block
        finally:
            self.block = outer

    def copy(self, value: Expression, name: str = "t") -> Expression:
        """Its value as it is now."""
        if isinstance(value, Operation) and value.type in dtypes.LITERALS:  # a choice between them
            condition = self.copy(value.operands[0])
            with self.nested() as first_steps:
                first = self.copy(value.operands[1])
            with self.nested() as second_steps:
                second = self.copy(value.operands[2])
            if first_steps or second_steps:
                self.block.append(If(condition, first_steps, second_steps))
            return Operation(value.type, "?", (condition, first, second))
        if isinstance(value, Constant) or value.type in dtypes.LITERALS:
            return value
        variable = Variable(name, value.type)
        self.block.append(Assign(variable, value))
        return read(variable)

    def once(self, value: Expression, name: str = "t") -> Expression:
        """For a value that is used twice within one of the user's statements."""
        return value if isinstance(value, Read) else self.copy(value, name)

    def library(self, name: str, *arguments: Value) -> Expression:
        """Calls a function of our own, which is written in the language."""
        result = self.unit.call(self, self.unit.library(name), arguments, {})
        return result  # type: ignore[return-value]


def number(value: Value, what: str = "this") -> Expression:
    if isinstance(value, Expression):
        return value
    cure = ""
    if isinstance(value, Array):
        cure = (
            f"; index it, as in `{value.name}[{', '.join('ijklmn'[: len(value.shape)]) or '()'}]`"
        )
    elif title(value).startswith("a value of type"):
        cure = "; a kernel sees only the numbers around it, so pass anything else as a buffer"
    raise RefusalError(f"{what} must be a number, and is {title(value)}{cure}")


def constant_integer(value: Value, what: str) -> int:
    if not isinstance(value, Constant) or dtypes.is_float(value.type):
        raise RefusalError(
            f"{what} must be an integer that is known when the kernel is built: a literal, or a "
            "global or enclosing name, and no argument"
        )
    return int(value.value)
