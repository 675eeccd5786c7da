"""The typed tree that the writers print.

Its operations are those that C and GLSL agree on. Python's rules have been spelled out in them.
Expressions have no side effects, so the order in which a target evaluates them doesn't matter.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal


@dataclass(eq=False)
class Variable:
    name: str
    type: str
    is_global: bool = False  # the kernel's entry sets it, and any function may read it


@dataclass(eq=False)
class Array:
    name: str
    type: str
    stored: str  # the type of what its offsets count
    space: Literal["argument", "shared", "private"]
    shape: tuple[Expression, ...]
    strides: tuple[Expression, ...]
    start: Expression
    count: int = 0  # of elements, unless it is an argument
    is_bytewise: bool = False  # its elements are misaligned, and so are moved a byte at a time


@dataclass(eq=False)
class Function:
    name: str
    parameters: list[Variable]
    results: list[str] = field(default_factory=list)
    body: list[Statement] = field(default_factory=list)
    gives_tuple: bool = False
    has_effects: bool = False
    cast_to: str = ""  # if each `return` is of a cast to this type


@dataclass(frozen=True, eq=False)
class Expression:
    type: str


@dataclass(frozen=True, eq=False)
class Constant(Expression):
    value: float
    is_named: bool = False  # it comes by way of a variable


@dataclass(frozen=True, eq=False)
class Read(Expression):
    variable: Variable


@dataclass(frozen=True, eq=False)
class Load(Expression):
    array: Array
    offset: Expression


@dataclass(frozen=True, eq=False)
class Operation(Expression):
    """One of C's operators, with one, two or three operands. A divisor is never 0."""

    operator: str
    operands: tuple[Expression, ...]
    wraps: bool = True  # if not, a signed integer is known not to overflow


@dataclass(frozen=True, eq=False)
class Convert(Expression):
    """C's cast. A float that becomes an integer is in its range."""

    value: Expression


@dataclass(frozen=True, eq=False)
class Rounded(Convert):
    """What `math.floor` and the like give. As a float it is `whole`, which can't overflow."""

    whole: Expression


@dataclass(frozen=True, eq=False)
class Native(Expression):
    """A function that each target has, under some name."""

    name: str
    operands: tuple[Expression, ...]


@dataclass(frozen=True, eq=False)
class Position(Expression):
    """Where the driver has put the work-item."""

    name: Literal["local_index", "local_size", "group_index", "group_count"]
    axis: int


@dataclass(frozen=True, eq=False)
class Call(Expression):
    function: Function
    arguments: tuple[Expression, ...]


@dataclass
class Assign:
    target: Variable
    value: Expression


@dataclass
class Store:
    array: Array
    offset: Expression
    value: Expression


@dataclass
class Atomic:
    target: Variable
    operation: str  # "add", "min", "max", "exchange" or "compare_exchange"
    array: Array
    offset: Expression
    operands: tuple[Expression, ...]


@dataclass
class Invoke:
    """A call that has effects, or not exactly one result."""

    targets: tuple[Variable, ...]
    call: Call


@dataclass
class If:
    condition: Expression
    then: list[Statement]
    otherwise: list[Statement] = field(default_factory=list)
    is_rare: bool = False


@dataclass
class While:
    condition: Expression
    body: list[Statement]


@dataclass
class Count:
    """A loop whose counter can't overflow, and whose `stop` doesn't change."""

    counter: Variable
    start: Expression
    stop: Expression
    step: int
    body: list[Statement]


@dataclass
class Return:
    values: tuple[Expression, ...] = ()


@dataclass
class Keyword:
    word: Literal["break", "continue", "barrier"]


Statement = Assign | Store | Atomic | Invoke | If | While | Count | Return | Keyword
Node = Statement | Expression | Variable | Array | Function


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    """Each node and all that it refers to, but nothing inside an array or a function."""
    stack = list(nodes)[::-1]
    while stack:
        yield (node := stack.pop())
        if isinstance(node, Rounded):
            stack.append(node.value)
        elif not isinstance(node, Variable | Array | Function):
            for part in reversed(vars(node).values()):
                if isinstance(part, tuple | list):
                    stack.extend(reversed(part))
                elif not isinstance(part, str | int | float):
                    stack.append(part)


def functions_of(entry: Function) -> list[Function]:
    """It and all that it calls, each after those that it calls."""
    found: dict[Function, None] = {}

    def visit(function: Function) -> None:
        for node in walk(function.body):
            if isinstance(node, Function) and node not in found:
                visit(node)
        found[function] = None

    visit(entry)
    return list(found)


def read(variable: Variable) -> Read:
    return Read(variable.type, variable)


def integer(value: int) -> Constant:
    return Constant("int32", value)
