"""Python's expressions. What has an effect becomes a statement, in Python's order of evaluation."""

import ast
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from aiogpu._languages.python import arrays, builtin_calls, dtypes, operators
from aiogpu._languages.python.casts import adopt, cast, own_type, settled, truth
from aiogpu._languages.python.definitions import (
    Builtin,
    Definition,
    DType,
    Foreign,
    RefusalError,
    Value,
    title,
)
from aiogpu._languages.python.frame import Frame, Unit, constant_integer, number
from aiogpu._languages.python.tree import (
    Array,
    Assign,
    Constant,
    Expression,
    If,
    Operation,
    Variable,
    read,
)

SIGNS = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%",
    ast.Pow: "**", ast.LShift: "<<", ast.RShift: ">>", ast.BitAnd: "&", ast.BitOr: "|",
    ast.BitXor: "^", ast.USub: "-", ast.UAdd: "+", ast.Invert: "~", ast.Lt: "<", ast.LtE: "<=",
    ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!=",
}  # fmt: skip
_CURES: dict[type | tuple[type, ...], str] = {
    (ast.List, ast.ListComp, ast.Dict, ast.Set): "use `lang.private(shape, dtype)`, or a tuple",
    (ast.GeneratorExp, ast.DictComp, ast.SetComp): "write a `for` loop",
    ast.Slice: "pass a view of the buffer, or loop over the indices",
    (ast.Lambda, ast.FunctionDef): "define the function outside the kernel",
    (ast.Assert, ast.Raise, ast.Try): "write a flag to a buffer, or use `debug=True` for indices",
    ast.AnnAssign: "give the type by a cast, as in `total = np.float64(0)`",
    (ast.Global, ast.Nonlocal): "only buffers can be changed",
    (ast.Import, ast.ImportFrom): "import outside the kernel",
    ast.Match: "use `if` and `elif`",
    ast.NamedExpr: "assign in a statement of its own",
    (ast.Is, ast.IsNot, ast.In, ast.NotIn): "compare with `==`, `<` and the like",
}
_IN_PLACE_OF = {
    **{name: f"`math.{name}`" for name in dir(math)},
    **dict.fromkeys(("zeros", "empty", "array"), "`lang.private(shape, dtype)`"),
    **dict.fromkeys(("clip", "minimum", "maximum"), "`min` and `max`"),
    **dict.fromkeys(("round", "rint"), "`math.floor(value + 0.5)`"),
    "abs": "`abs`",
    "divmod": "`//` and `%`",
    "where": "`a if test else b`",
    "print": "a buffer for what you want to see",
}
Lazy = Callable[[], Value]


def not_in_the_language(node: ast.AST) -> RefusalError:
    cure = next((f"; {cure}" for kind, cure in _CURES.items() if isinstance(node, kind)), "")
    return RefusalError(f"a kernel can't have this (Python's {type(node).__name__}){cure}")


def sign_of(node: ast.AST) -> str:
    if type(node) not in SIGNS:
        raise not_in_the_language(node)
    return SIGNS[type(node)]


def parameters_of(definition: Definition) -> list[str]:
    arguments = definition.syntax.args
    return [each.arg for each in (*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs)]


class Expressions(Frame):
    def __init__(self, unit: Unit, definition: Definition) -> None:
        super().__init__(unit, definition)
        names = (each for line in definition.syntax.body for each in ast.walk(line))
        # How often each of the function's own names is bound.
        self.stores = Counter(
            each.id for each in names if isinstance(each, ast.Name) and type(each.ctx) is ast.Store
        )
        self.stores.update(parameters_of(definition))

    def own(self, name: str) -> Value:
        """The value of a parameter or a variable. Raises KeyError for any other name."""
        raise NotImplementedError

    def value(self, node: ast.expr) -> Value:
        with self.at(node):
            return self._value(node)

    def number(self, node: ast.expr) -> Expression:
        with self.at(node):
            return number(self._value(node))

    def condition(self, node: ast.expr) -> Expression:
        if isinstance(node, ast.BoolOp):
            tests = [partial(self.condition, each) for each in node.values]
            return self._joined(isinstance(node.op, ast.And), tests)
        return truth(self, self.number(node))

    def in_order(self, parts: Sequence[Lazy]) -> list[Value]:
        """A part that makes statements may change what an earlier one has read."""
        values: list[Value] = []
        for part in parts:
            with self.nested() as statements:
                value = part()
            if statements:
                values = [self.kept(each, self.once) for each in values]
                self.block += statements
            values.append(value)
        return values

    def kept(self, value: Value, keep: Callable[[Expression], Expression]) -> Value:
        if isinstance(value, tuple):
            return tuple(self.kept(each, keep) for each in value)
        return keep(value) if isinstance(value, Expression) else value

    def _values(self, nodes: Sequence[ast.expr]) -> list[Value]:
        return self.in_order([partial(self.value, node) for node in nodes])

    def _value(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant(bool() | int() | float() as value):
                return Constant(type(value).__name__, value)
            case ast.Constant(None):
                return None
            case ast.Constant(str() as text) if text in dtypes.SPELLINGS:
                return DType(dtypes.SPELLINGS[text])
            case ast.Constant(other):
                cure = f"; write `math.{other!s}`" * (other in ("inf", "nan"))
                raise RefusalError(
                    f"a kernel has only real numbers, and no {type(other).__name__}{cure}"
                )
            case ast.Name(name):
                return self._named(name)
            case ast.Tuple(items):
                return tuple(self._values(items))
            case ast.Attribute(owner, name):
                return self._attribute(self.value(owner), name)
            case ast.Subscript(owner, index):
                return self._item(*self._values([owner, index]))
            case ast.UnaryOp(ast.Not(), operand):
                return operators.negation(self.condition(operand))
            case ast.UnaryOp(sign, operand):
                return operators.unary(self, sign_of(sign), self.number(operand))
            case ast.BinOp(left, sign, right):
                both = self.in_order([partial(self.number, each) for each in (left, right)])
                return operators.binary(self, sign_of(sign), *map(number, both))
            case ast.Compare(left, signs, rights):
                return self._chain(self.number(left), list(zip(signs, rights, strict=True)))
            case ast.BoolOp(sign, operands):
                return self._either(isinstance(sign, ast.And), operands)
            case ast.IfExp(test, then, otherwise):
                choices = partial(self.value, then), partial(self.value, otherwise)
                return self._choice(self.condition(test), *choices)
            case ast.Call():
                return self._call(node)
        raise not_in_the_language(node)

    def _named(self, name: str) -> Value:
        try:
            return self.own(name)
        except KeyError:
            if name not in self.definition.scope:
                raise RefusalError(f"the name {name!r} is not defined") from None
        value = self.definition.scope[name]
        if isinstance(value, Constant) and value.type not in dtypes.LITERALS:
            cast(self, Constant("int", 0), value.type)  # which the device may lack
        return value

    def _attribute(self, owner: Value, name: str) -> Value:
        match owner, name:
            case Builtin("math"), "pi" | "e" | "tau" | "inf" | "nan":
                return Constant("float", getattr(math, name))
            case Builtin("math" | "lang" | "raw" as module), _:
                return Builtin(f"{module}.{name}")
            case Foreign(_, members), _ if name in members:
                return members[name]
            case Array(), "shape":
                return owner.shape
            case Array(), "ndim":
                return Constant("int", len(owner.shape))
            case Array(), "size":
                size, *others = owner.shape or (Constant("int", 1),)
                for length in others:
                    size = operators.binary(self, "*", size, length)
                return size
            case Array(), "dtype":
                return DType(owner.type)
            case Expression(), "dtype":
                return DType(own_type(owner))
            case DType(), "type":
                return owner
            case Array(), _:
                raise RefusalError(
                    f"an array has `shape`, `size`, `ndim` and `dtype`, not {name!r}"
                )
            case Builtin("lang.atomic"), _:
                raise RefusalError(f"write it as `lang.atomic_{name}`")
            case Expression(), "astype":
                raise RefusalError("cast a number by calling the type, as in `np.int32(value)`")
            case Foreign(), _ if owner in map(self.own, parameters_of(self.definition)):
                raise RefusalError(f"an object can't be passed for its {name!r}; pass that itself")
        raise RefusalError(f"{title(owner)} has no {name!r} that a kernel can use")

    def _item(self, owner: Value, index: Value) -> Value:
        if isinstance(owner, Array):
            return arrays.load(self, arrays.element(self, owner, index))
        if not isinstance(owner, tuple):
            raise RefusalError(f"{title(owner)} can't be indexed; pass it as a buffer")
        if isinstance(index, Expression) and not isinstance(index, Constant) and owner:
            if dtypes.is_float(index.type):
                raise RefusalError("an index must be an integer; divide with `//`, or cast it")
            index = self.once(settled(self, index))
            if self.checks_indices:
                assert isinstance(self.node, ast.Subscript)
                name = ast.unparse(self.node.value)
                arrays.checked(self, name, 0, index, Constant("int", len(owner)))
            return self._picked(owner, index, 0)
        at = constant_integer(index, "an index into a tuple")
        if not -len(owner) <= at < len(owner):
            raise RefusalError(f"index {at} is outside this tuple of {len(owner)}")
        return owner[at]

    def _picked(self, items: tuple[Value, ...], index: Expression, first: int) -> Value:
        """By bisection, which vanishes where a loop is unrolled."""
        if (half := len(items) // 2) == 0:
            return items[0]
        return self._choice(
            operators.compare(self, "<", index, Constant("int", first + half)),
            partial(self._picked, items[:half], index, first),
            partial(self._picked, items[half:], index, first + half),
        )

    def _call(self, node: ast.Call) -> Value:
        function = self.value(node.func)
        if any(each.arg is None for each in node.keywords):
            raise RefusalError("a kernel can't unpack arguments with `**`")
        if not isinstance(function, Builtin | Definition | DType):
            name = ast.unparse(node.func)
            cure = "use " + _IN_PLACE_OF.get(
                name.rpartition(".")[2],
                "`math`, `lang`, `abs`, `min`, `max`, NumPy's types or a plain Python function",
            )
            raise RefusalError(f"a kernel can't call `{name}`; {cure}")
        values = self._values([*node.args, *(each.value for each in node.keywords)])
        given = values[: len(node.args)]
        names = (str(each.arg) for each in node.keywords)
        named = dict(zip(names, values[len(given) :], strict=True))
        if isinstance(function, Builtin):
            return builtin_calls.call(self, function.name, given, named)
        if isinstance(function, DType):
            return builtin_calls.cast_by_hand(self, function, values)
        return self.unit.call(self, function, given, named)

    def _chain(self, left: Expression, rest: list[tuple[ast.cmpop, ast.expr]]) -> Expression:
        (sign, node), *rest = rest
        sign_of(sign)
        left, right = map(number, self.in_order([lambda: left, partial(self.number, node)]))
        if not rest:
            return operators.compare(self, sign_of(sign), left, right)
        right = self.once(right)
        first = operators.compare(self, sign_of(sign), left, right)
        return self._joined(True, [lambda: first, partial(self._chain, right, rest)])

    def _joined(self, needs_all: bool, tests: Sequence[Callable[[], Expression]]) -> Expression:
        result = tests[0]()
        for test in tests[1:]:
            if isinstance(result, Constant):
                result = test() if bool(result.value) == needs_all else result
                continue
            with self.nested() as statements:
                other = test()
            if statements:
                flag = Variable("flag", "bool")
                goes_on = read(flag) if needs_all else operators.negation(read(flag))
                self.block += [
                    Assign(flag, result),
                    If(goes_on, [*statements, Assign(flag, other)]),
                ]
                result = read(flag)
            else:
                result = Operation("bool", "&&" if needs_all else "||", (result, other))
        return result

    def _either(self, needs_all: bool, nodes: Sequence[ast.expr]) -> Value:
        """`and` or `or`, whose value is one of the operands."""
        first = self.number(nodes[0])
        if len(nodes) == 1:
            return first
        first = first if first.type == "bool" else self.once(first)
        # A condition that has decided the matter is known, and needn't be worked out twice.
        decided = Constant("bool", not needs_all) if first.type == "bool" else first
        choices = partial(self._either, needs_all, nodes[1:]), lambda: decided
        return self._choice(truth(self, first), *(choices if needs_all else choices[::-1]))

    def _choice(self, condition: Expression, then: Lazy, otherwise: Lazy) -> Value:
        if isinstance(condition, Constant):
            return then() if condition.value else otherwise()
        with self.nested() as first_steps:
            first = then()
        with self.nested() as second_steps:
            second = otherwise()
        has_steps = bool(first_steps or second_steps)
        if has_steps:
            condition = self.once(condition)

        def choose(one: Value, other: Value) -> Value:
            if isinstance(one, tuple) and isinstance(other, tuple) and len(one) == len(other):
                return tuple(map(choose, one, other))
            pair = [number(each, "each side of this choice") for each in (one, other)]
            if pending := operators.undecided(*pair):
                return pending
            type_ = operators.choice_type(*pair)
            pair = [adopt(self, each, type_) for each in pair]
            if not has_steps or type_ in dtypes.LITERALS:  # which no variable can hold
                return Operation(type_, "?", (condition, *pair))
            chosen = Variable("chosen", type_)
            first_steps.append(Assign(chosen, pair[0]))
            second_steps.append(Assign(chosen, pair[1]))
            return read(chosen)

        result = choose(first, second)
        if has_steps:
            self.block.append(If(condition, first_steps, second_steps))
        return result
