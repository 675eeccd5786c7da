"""The functions that were captured: finding the syntax of each, and placing errors in it."""

from __future__ import annotations

import ast
import inspect
import tokenize
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import CodeType
from typing import Any

from aiogpu._errors import Diagnostic
from aiogpu._languages.python.annotations import variables_around
from aiogpu._languages.python.capture import Meaning, no_source, span_of
from aiogpu._languages.python.fingerprints import bytecode, fingerprint
from aiogpu._languages.python.tree import Array, Constant, Expression


class RefusalError(Exception):
    """The language lacks something, or else the device `lacks` it."""

    def __init__(self, message: str, lacks: bool = False) -> None:
        super().__init__(message)
        self.lacks = lacks
        self.places: list[Diagnostic] = []  # where it is, and then the calls that lead there

    def again(self) -> RefusalError:
        twin = RefusalError(str(self), self.lacks)
        twin.places += self.places
        return twin


@dataclass(frozen=True)
class DType:
    name: str


@dataclass(frozen=True)
class Builtin:
    name: str  # such as "min", "math" or "lang.index"


@dataclass(frozen=True, eq=False)
class Foreign:
    """Anything else. Its members may be of use."""

    title: str
    members: dict[str, Value] = field(default_factory=dict)


class Definition:
    """`other` gives the functions that were captured with it, by their numbers."""

    def __init__(
        self, fields: dict[str, Any], other: Callable[[int], Definition], is_ours: bool = False
    ) -> None:
        self.name: str = fields["name"]
        self.is_ours = is_ours
        self._fields = fields
        self._other = other
        self._lines: list[str] = (fields["text"] or "").split("\n")

    @cached_property
    def scope(self) -> dict[str, Value]:
        return {name: self._value(meaning) for name, meaning in self._fields["scope"].items()}

    @cached_property
    def syntax(self) -> ast.FunctionDef:
        if not self._fields["text"]:
            raise RefusalError(no_source(self.name))
        try:
            with warnings.catch_warnings(action="ignore"):
                found = self._lambda() if self.name == "<lambda>" else self._statement()
                if self._is_what_runs(found):
                    return _as_function(found)
        except (SyntaxError, tokenize.TokenError, ValueError, IndexError):
            pass
        raise RefusalError(
            f"{self._fields['file']} has changed since {self.name!r} was defined in it; restart "
            "the program, or reload that module"
        )

    def annotation(self, parameter: str) -> str | None:
        """The NumPy type that a number takes there."""
        found, names = self.scope.get(f"{parameter}:"), self._fields["annotated"].get(parameter, ())
        if isinstance(found, Foreign) or any(name in self._variables_around for name in names):
            raise RefusalError(
                f"the annotation of {parameter!r} in {self.name!r} names something that Python has "
                "not kept; write a type such as `np.float64`, use that name in the body too, or "
                "drop `from __future__ import annotations`"
            )
        return found.name if isinstance(found, DType) else None

    def place(self, node: ast.AST, message: str, severity: str = "error") -> Diagnostic:
        number, offset = getattr(node, "lineno", 1), getattr(node, "col_offset", 0)
        line = self._lines[number - 1]
        column = len(line.encode()[:offset].decode(errors="ignore")) + 1  # Python counts bytes
        return Diagnostic(self._fields["file"], number, column, message, severity, line)

    @cached_property
    def _variables_around(self) -> set[str]:
        return variables_around(self._fields["text"] or "", self._fields["line"])

    def _statement(self) -> ast.AST:
        """Only its own lines are parsed, as `source` does this on the caller's thread."""
        first = self._fields["line"]
        block = inspect.getblock([f"{line}\n" for line in self._lines[first - 1 :]])
        is_indented = block[0][0].isspace()
        before = "\n" * (first - 1 - is_indented) + "if 1:\n" * is_indented
        found = ast.parse(before + "".join(block)).body[0]
        return found.body[0] if isinstance(found, ast.If) else found

    def _lambda(self) -> ast.AST:
        line, span = self._fields["line"], self._fields["span"]
        nodes = ast.walk(ast.parse(self._fields["text"]))
        found = [each for each in nodes if isinstance(each, ast.Lambda) and each.lineno == line]
        if span is not None:
            found = [each for each in found if _contains(each, span)]
        found = [each for each in found if self._is_what_runs(each)]
        if span is None and len({ast.dump(each) for each in found}) > 1:
            raise RefusalError("Python can't tell this line's lambdas apart; give each a line")
        return found[-1]  # the innermost

    def _is_what_runs(self, node: ast.AST) -> bool:
        if not isinstance(node, ast.Lambda | ast.FunctionDef | ast.AsyncFunctionDef):
            return False
        if any(isinstance(each, ast.Assert) for each in ast.walk(node)):
            return True  # which pytest rewrites, and which is about to be refused
        free = self._fields["free"]
        own = (
            f"global {self.name}" if self.name.isidentifier() and self.name not in free else "pass"
        )
        outer = ast.parse(f"def outer({', '.join(free)}): {own}")
        statement = ast.Expr(node) if isinstance(node, ast.Lambda) else node
        outer.body[0].body.append(ast.copy_location(statement, node))  # type: ignore[attr-defined]
        wanted = fingerprint(*self._fields["bytecode"])
        # A cell's statements are compiled one by one. In a module, its imports shape the code.
        return any(
            fingerprint(*bytecode(code)) == wanted
            for source in (outer, self._fields["text"])
            for code in _codes(compile(source, "", "exec", dont_inherit=True))
            if code.co_name == self.name and _is_at(code, node)
        )

    def _value(self, meaning: Meaning) -> Value:
        match meaning:
            case ["number", text, type_]:
                number = float(text) if "float" in type_ else ast.literal_eval(text)
                return Constant(type_, number)
            case ["type", name]:
                return DType(name)
            case ["builtin", name]:
                return Builtin(name)
            case ["function", index]:
                return self._other(index)
            case ["described", functions]:
                return first_definition(functions)
            case ["tuple", items]:
                return tuple(map(self._value, items))
        return Foreign(meaning[1], {name: self._value(each) for name, each in meaning[2]})


Value = Expression | Array | DType | Builtin | Foreign | Definition | tuple["Value", ...] | None


def first_definition(captured: Sequence[dict[str, Any]]) -> Definition:
    found: list[Definition] = []
    found += [Definition(fields, found.__getitem__) for fields in captured]
    return found[0]


def title(value: Value) -> str:
    match value:
        case Expression(type_):
            return f"a number of type {type_}"
        case Array():
            return "an array"
        case DType(name):
            return f"the type {name}"
        case Builtin(name):
            return f"`{name}`"
        case Foreign(words):
            return words
        case Definition():
            return f"the function {value.name}"
        case tuple():
            return f"a tuple of {len(value)}"
    return "None"


def _as_function(node: ast.AST) -> ast.FunctionDef:
    if isinstance(node, ast.Lambda):
        function = ast.parse("def function(): pass").body[0]
        assert isinstance(function, ast.FunctionDef)
        function.args = node.args
        function.body = [ast.copy_location(ast.Return(node.body), node.body)]
        return ast.copy_location(function, node)
    if not isinstance(node, ast.FunctionDef):
        raise RefusalError("a kernel and what it calls are plain functions; drop `async`")
    return node


def _contains(node: ast.expr | ast.stmt, span: Sequence[int]) -> bool:
    end = node.end_lineno or 0, node.end_col_offset or 0
    return (node.lineno, node.col_offset) <= tuple(span[:2]) and tuple(span[2:]) <= end


def _is_at(code: CodeType, node: ast.Lambda | ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    first = [*getattr(node, "decorator_list", ()), node][0]
    span = span_of(code) if isinstance(node, ast.Lambda) else None
    return code.co_firstlineno == first.lineno and (span is None or _contains(node, span))


def _codes(code: CodeType) -> Iterator[CodeType]:
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield each
            yield from _codes(each)
