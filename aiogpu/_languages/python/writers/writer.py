"""What the three languages have in common, which is nearly all of C."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

import numpy as np

from aiogpu._languages.python import dtypes
from aiogpu._languages.python.dtypes import in_register
from aiogpu._languages.python.request import Machine
from aiogpu._languages.python.tree import (
    Array,
    Assign,
    Atomic,
    Call,
    Constant,
    Convert,
    Count,
    Expression,
    Function,
    If,
    Invoke,
    Keyword,
    Load,
    Native,
    Operation,
    Position,
    Read,
    Return,
    Statement,
    Store,
    Variable,
    While,
)
from aiogpu._languages.python.usage import Usage
from aiogpu._languages.python.writers.names import Names

Lines = Iterator[str]
Text = tuple[str, int]  # and how tightly it binds

_LEVELS = ("?", "||", "&&", "|", "^", "&", "== !=", "< <= > >=", "<< >>", "+ -", "* / %")
_BINDING = {sign: level for level, signs in enumerate(_LEVELS) for sign in signs.split()}
_SUM = _BINDING["+"]
UNARY, ATOM = len(_LEVELS), len(_LEVELS) + 1
_MOST_UNROLLED_TURNS = 64
_MOST_UNROLLED_STATEMENTS = 2048


class Writer(ABC):
    language: ClassVar[str]
    types: ClassVar[dict[str, str]]
    suffixes: ClassVar[dict[str, str]]  # of literals
    unroll: ClassVar[str]

    def __init__(
        self,
        machine: Machine,
        usage: Usage,
        buffers: Sequence[Array],
        values: Sequence[Variable],
        local: Sequence[int],
    ) -> None:
        self.machine, self.usage = machine, usage
        self.buffers, self.values, self.local = buffers, values, local
        self._names = self._shared_names = Names()
        self.name(usage.entry)
        for thing in (*buffers, *values, *usage.globals[usage.entry], *usage.functions):
            self.name(thing)

    def write(self) -> str:
        parts = [self._function(each) for each in self.usage.functions]
        return "\n\n".join(filter(None, ["\n".join(self.heading()), *parts])) + "\n"

    def name(self, thing: Variable | Array | Function) -> str:
        return self._names.of(thing, thing.name)

    def options(self) -> list[str]:
        return []

    # What each language words in its own way

    @abstractmethod
    def heading(self) -> Lines: ...

    @abstractmethod
    def entry(self) -> Lines:
        """The kernel's head, and the declarations of its own arrays."""

    @abstractmethod
    def qualifier(self, function: Function) -> str: ...

    @abstractmethod
    def position(self, name: str, axis: int) -> Text: ...

    @abstractmethod
    def native(self, name: str, type_: str, operands: Sequence[str]) -> str:
        """`type_` is that of the operands."""

    @abstractmethod
    def barrier(self, node: Keyword) -> str: ...

    @abstractmethod
    def atomic(self, node: Atomic, element: str, old: str, operands: Sequence[str]) -> Lines: ...

    @abstractmethod
    def cast(self, type_: str, value: Text) -> Text: ...

    @abstractmethod
    def passed(self, function: Function) -> dict[Variable | Array, str]:
        """The globals that it takes as further parameters, each with its declaration."""

    def load(self, array: Array, element: str) -> Text:
        if dtypes.bits(array.stored) < 32:
            return self.cast("int32", (element, ATOM))
        return element, ATOM

    def stored(self, array: Array, value: Text) -> str:
        return (self.cast(array.stored, value) if dtypes.bits(array.stored) < 32 else value)[0]

    def rare(self, condition: str) -> str:
        """With a hint that it seldom holds."""
        return condition

    def operation(self, node: Operation) -> Text:
        return self.join(node.operator, [self.text(each) for each in node.operands])

    # Functions and statements

    def type(self, type_: str) -> str:
        return self.types[in_register(type_)]

    def declared(self, variable: Variable) -> str:
        return f"{self.type(variable.type)} {self.name(variable)}"

    def sized(self, array: Array) -> str:
        return f"{self.name(array)}[{array.count}]"

    def _function(self, function: Function) -> str:
        self._names, self._present = Names(self._shared_names), function
        own = [*self.usage.locals[function]]
        if function is self.usage.entry:
            lines = list(self.entry())
            found = self.usage.globals[function]
            own[:0] = [v for v in found if isinstance(v, Variable) and v not in self.values]
        else:
            parameters = [*map(self.declared, function.parameters), *self.passed(function).values()]
            head = f"{self._result(function)} {self.name(function)}({', '.join(parameters)})"
            lines = [f"{self.qualifier(function)}{head} {{"]
        if function.gives_tuple:
            members = (f"{self.type(each)} item{at};" for at, each in enumerate(function.results))
            lines.insert(0, self.struct(self._result(function), " ".join(members)))
        declarations = list(self._declarations(own))
        body = "\n".join([*self._block(function.body), "}"])
        return "\n".join([*lines, *indented([*declarations, *self.scratch(body)]), body])

    def scratch(self, body: str) -> Iterable[str]:
        """Further declarations that a function with this text needs."""
        return ()

    def struct(self, name: str, members: str) -> str:
        return f"typedef struct {{ {members} }} {name};"

    def _declarations(self, variables: Sequence[Variable]) -> Lines:
        """All begin as 0, so that one which may not have been assigned is the same everywhere."""
        for type_ in dict.fromkeys(in_register(each.type) for each in variables):
            zero = self.constant(Constant(type_, 0))[0]
            each = [f"{self.name(v)} = {zero}" for v in variables if in_register(v.type) == type_]
            for first in range(0, len(each), 6):
                yield f"{self.types[type_]} {', '.join(each[first : first + 6])};"

    def _result(self, function: Function) -> str:
        if function.gives_tuple:
            return f"{self.name(function)}result"
        return self.type(function.results[0]) if function.results else "void"

    def _block(self, statements: Sequence[Statement]) -> Lines:
        return indented(line for each in statements for line in self._statement(each))

    def _statement(self, node: Statement) -> Lines:
        match node:
            case Assign(target, value):
                yield f"{self.name(target)} = {self.code(value)};"
            case Store(array, offset, value):
                yield f"{self._element(array, offset)} = {self.stored(array, self.text(value))};"
            case Atomic(target, _, array, offset, operands):
                element, given = self._element(array, offset), [self.code(o) for o in operands]
                yield from self.atomic(node, element, self.name(target), given)
            case Invoke(targets, call) if call.function.gives_tuple:
                yield f"{{ {self._result(call.function)} got = {self.code(call)};"
                yield from (f"  {self.name(v)} = got.item{at};" for at, v in enumerate(targets))
                yield "}"
            case Invoke(targets, call):
                yield f"{''.join(f'{self.name(each)} = ' for each in targets)}{self.code(call)};"
            case If(condition, then, otherwise):
                test = self.code(condition)
                yield f"if ({self.rare(test) if node.is_rare else test}) {{"
                yield from self._block(then)
                if otherwise:
                    yield "} else {"
                    yield from self._block(otherwise)
                yield "}"
            case While(condition, body):
                yield f"while ({self.code(condition)}) {{"
                yield from (*self._block(body), "}")
            case Count():
                yield from self._count(node)
            case Return(values) if self._present.gives_tuple:
                yield f"{{ {self._result(self._present)} made;"
                yield from (f"  made.item{at} = {self.code(v)};" for at, v in enumerate(values))
                yield "  return made; }"
            case Return(values):
                yield f"return{''.join(f' {self.code(each)}' for each in values)};"
            case Keyword(word):
                yield self.barrier(node) if word == "barrier" else f"{word};"

    def _count(self, loop: Count) -> Lines:
        # Only in unrolled loops can a private array live in registers.
        if _is_unrolled(loop):
            yield self.unroll
        counter, is_up = self.name(loop.counter), loop.step > 0
        test = self.join("<" if is_up else ">", [(counter, ATOM), self.text(loop.stop)])[0]
        step = f"{'-+'[is_up]}= {self.code(Constant(loop.counter.type, abs(loop.step)))}"
        yield f"for ({counter} = {self.code(loop.start)}; {test}; {counter} {step}) {{"
        yield from (*self._block(loop.body), "}")

    # Expressions

    def code(self, node: Expression) -> str:
        return self.text(node)[0]

    def text(self, node: Expression) -> Text:
        match node:
            case Constant():
                return self.constant(node)
            case Read(_, variable):
                return self.name(variable), ATOM
            case Load(_, array, offset):
                return self.load(array, self._element(array, offset))
            case Operation():
                return self.operation(node)
            case Convert(type_, value) if in_register(type_) == in_register(value.type):
                return self.text(value)
            case Convert(type_, value):
                return self.cast(in_register(type_), self.text(value))
            case Native(_, name, operands):
                given = [self.code(each) for each in operands]
                return self.native(name, in_register(operands[0].type), given), ATOM
            case Position(_, name, axis):
                return self.position(name, axis)
        assert isinstance(node, Call)
        given = [*map(self.code, node.arguments), *map(self.name, self.passed(node.function))]
        return f"{self.name(node.function)}({', '.join(given)})", ATOM

    def constant(self, node: Constant) -> Text:
        type_, value = in_register(node.type), node.value
        if type_ == "bool":
            return str(bool(value)).lower(), ATOM
        suffix = self.suffixes[type_]
        if dtypes.is_float(type_):
            if not math.isfinite(value):
                word = f"0x{np.float32(value).view('u4'):X}u"
                text = self.native("from_bits", "uint32", [word]), ATOM
                return text if type_ == "float32" else self.cast(type_, text)
            digits = str(np.dtype(type_).type(value))
        elif value == dtypes.limits(type_)[0] < 0:  # as a literal, it would be of a wider type
            return f"{int(value) + 1}{suffix} - 1{suffix}", _SUM
        else:
            digits = str(int(value))
        return digits + suffix, UNARY if digits[0] == "-" else ATOM

    def join(self, sign: str, operands: Sequence[Text]) -> Text:
        if len(operands) == 1:
            return sign + bound(operands[0], ATOM), UNARY
        level = _BINDING[sign]
        if sign == "?":
            return "{} ? {} : {}".format(*(bound(each, level + 1) for each in operands)), level
        # Around bits and logic, compilers and readers both want more brackets than C needs.
        least = _SUM if sign in ("==", "!=") else UNARY if sign in ("<<", ">>", *"&|^") else level
        least = _BINDING["|"] if sign == "||" else least
        left, right = bound(operands[0], least), bound(operands[1], max(least, level + 1))
        return f"{left} {sign} {right}", level

    def _element(self, array: Array, offset: Expression) -> str:
        return f"{self.name(array)}[{self.code(offset)}]"


def bound(text: Text, least: int) -> str:
    return text[0] if text[1] >= least else f"({text[0]})"


def indented(lines: Iterable[str]) -> Lines:
    return (f"    {line}" for line in lines)


def _turns(loop: Count) -> int | None:
    if isinstance(loop.start, Constant) and isinstance(loop.stop, Constant):
        return max(0, -((int(loop.start.value) - int(loop.stop.value)) // loop.step))
    return None


def _is_unrolled(loop: Count) -> bool:
    turns = _turns(loop)
    if turns is None or turns > _MOST_UNROLLED_TURNS:
        return False
    return turns * _length(loop.body) <= _MOST_UNROLLED_STATEMENTS


def _length(statements: Sequence[Statement]) -> int:
    """Once unrolled."""
    total = 0
    for node in statements:
        if isinstance(node, Count):
            total += _length(node.body) * ((_turns(node) or 0) if _is_unrolled(node) else 1)
        elif isinstance(node, If | While):
            total += 1 + _length(
                node.body if isinstance(node, While) else node.then + node.otherwise
            )
        else:
            total += 1
    return total
