"""Python's statements, and the body of one function."""

import ast
from collections.abc import Sequence
from functools import partial

from aiogpu._languages.python import arrays, dtypes, operators
from aiogpu._languages.python.casts import adopt, cast, own_type, truth
from aiogpu._languages.python.definitions import (
    Builtin,
    Definition,
    DType,
    RefusalError,
    Value,
    title,
)
from aiogpu._languages.python.expressions import Lazy, not_in_the_language, sign_of
from aiogpu._languages.python.frame import Unit, number
from aiogpu._languages.python.tree import (
    Array,
    Constant,
    Convert,
    Count,
    Expression,
    Function,
    If,
    Keyword,
    Load,
    Return,
    Statement,
    Variable,
    While,
    integer,
    read,
)
from aiogpu._languages.python.usage import Usage
from aiogpu._languages.python.variables import Variables

_AT_A_FAULT = Keyword("break")


class Body(Variables):
    def __init__(self, unit: Unit, definition: Definition) -> None:
        super().__init__(unit, definition)
        self._results: list[Variable] | None = None
        self._gives_tuple = False
        self._casts: set[str] = set()  # of what is returned; "" where there is none
        self._refusal: RefusalError | None = None  # the first of this pass

    def translate(self, function: Function, arguments: dict[str, Value]) -> None:
        while True:
            self.block, self.fixed, self.assigned = [], {}, set()
            self.has_changed, self._refusal, self._casts = False, None, set()
            for name, value in arguments.items():
                with self.at(self.definition.syntax):
                    self.bind(name, value, True)
            self._statements(self.definition.syntax.body)
            self.is_first_pass = False
            self.forget_what_is_stale(self._results or [])
            if not self.has_changed:
                self.settle()
            if not self.has_changed:
                break
        if self._refusal is not None:  # one of an earlier pass may have come of too narrow a type
            raise self._refusal
        if self._results and not _leaves(self.block):
            with self.at(self.definition.syntax.body[-1]):
                raise RefusalError("this function may end with no `return` of a value; add one")
        if self._results and not isinstance(self.block[-1], Return):  # a target may not see that
            self.block.append(Return(tuple(Constant(each.type, 0) for each in self._results)))
        function.body, function.gives_tuple = self.block, self._gives_tuple
        function.results = [each.type for each in self._results or ()]
        function.cast_to = self._casts.pop() if len(self._casts) == 1 else ""

    def _statements(self, nodes: Sequence[ast.stmt]) -> None:
        for node in nodes:
            try:
                with self.at(node):
                    self._statement(node)
            except RefusalError as refusal:
                self._refusal = self._refusal or refusal
            if _leaves(self.block):
                break

    def _nested(self, nodes: Sequence[ast.stmt], in_loop: bool = False) -> list[Statement]:
        self.loops += in_loop
        with self.nested() as block:
            self._statements(nodes)
        self.loops -= in_loop
        return block

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Pass() | ast.Expr(ast.Constant()):
                pass
            case ast.Expr(value):
                self.value(value)
            case ast.Assign(targets, given):
                value_ = self.value(given)
                if len(targets) > 1 or isinstance(targets[0], ast.Tuple):
                    value_ = self.copied(value_)
                for target in targets:
                    self._assign(target, value_)
            case ast.AugAssign():
                self._update(node)
            case ast.If(test, then, otherwise):
                if isinstance(condition := self.condition(test), Constant):
                    self._statements(then if condition.value else otherwise)
                else:
                    self.block.append(If(condition, self._nested(then), self._nested(otherwise)))
            case ast.While(orelse=[_, *_]) | ast.For(orelse=[_, *_]):
                raise RefusalError("a loop in a kernel has no `else`; use a flag")
            case ast.While(test, body):
                self._while(test, body)
            case ast.For():
                self._for(node)
            case ast.Break():
                self.block.append(Keyword("break"))
            case ast.Continue():
                self.block.append(Keyword("continue"))
            case ast.Return(result):
                self._return(result)
            case _:
                raise not_in_the_language(node)

    def _assign(self, target: ast.expr, value: Value) -> None:
        with self.at(target):
            match target:
                case ast.Name(name):
                    self.bind(name, value)
                case ast.Tuple(targets):
                    if not isinstance(value, tuple) or len(value) != len(targets):
                        raise RefusalError(
                            f"{title(value)} can't go to {len(targets)} names; `lang` gives that "
                            f"many as in `lang.index({len(targets)})`"
                        )
                    for each, item in zip(targets, value, strict=True):
                        self._assign(each, item)
                case ast.Subscript():
                    with self.nested() as statements:
                        place = self._element(target)
                    value = self.kept(value, self.once) if statements else value
                    self.block += statements
                    arrays.store(self, place, value)
                case _:
                    raise RefusalError("only a name or an array's element can be assigned")

    def _element(self, node: ast.Subscript) -> arrays.Element:
        if not isinstance(array := self.value(node.value), Array):
            raise RefusalError(f"only an array's items can be assigned, and this is {title(array)}")
        return arrays.element(self, array, self.value(node.slice))

    def _update(self, node: ast.AugAssign) -> None:
        target, place = node.target, None
        old: Lazy = partial(self.value, target)
        if isinstance(target, ast.Subscript):
            with self.at(target):
                place = self._element(target).once(self)
            old = partial(arrays.load, self, place)
        both = self.in_order([old, partial(self.number, node.value)])
        new = operators.binary(self, sign_of(node.op), *map(number, both))
        if place is None:
            self._assign(target, new)
        else:
            arrays.store(self, place, new)

    def _while(self, test: ast.expr, nodes: Sequence[ast.stmt]) -> None:
        self.loops += 1
        try:
            with self.nested() as first:
                condition = self.condition(test)
        finally:
            self.loops -= 1
        body = self._nested(nodes, True)
        if self.checks_indices:
            body[:0] = self._leaving_at_a_fault([*first, *body])
        if first:
            body = [*first, If(operators.negation(condition), [Keyword("break")]), *body]
            condition = Constant("bool", True)
        self.block.append(While(condition, body))

    def _leaving_at_a_fault(self, loop: list[Statement]) -> list[Statement]:
        """Past an array's end, a search reads zeros and might never stop."""
        assert self.unit.faults is not None
        if Usage(Function("", [], body=loop)).has_barrier:
            return []
        has_failed = truth(self, Load("int32", self.unit.faults, integer(0)))
        return [If(has_failed, [_AT_A_FAULT])]

    def _for(self, node: ast.For) -> None:
        over = node.iter
        if not isinstance(over, ast.Call) or self.value(over.func) != Builtin("range"):
            with self.at(over):
                raise RefusalError("a kernel loops only over `range`, as in `range(a.shape[0])`")
        if not isinstance(node.target, ast.Name):
            raise RefusalError("a `for` loop takes one name")
        name = node.target.id
        with self.at(over):
            start, stop, step = self._bounds(over)
        variable = self.place_for(name, start)
        with self.nested():  # for its type alone, as an empty range assigns nothing
            self.assign(variable, start)
        assert isinstance(variable, Variable)
        if isinstance(step, Constant) and _cannot_overflow(start, stop, int(step.value)):
            is_own = variable.type == start.type and _is_only_a_counter(self.definition, name)
            counter = variable if is_own else Variable(f"next_{name}", start.type)
            loop = Count(counter, start, self.copy(stop, "stop"), int(step.value), [])
            value: Expression = read(counter)
        else:
            start, step = self.copy(start, "start"), self.copy(step, "step")
            count = self.copy(self.library("range_length", start, stop, step), "count")
            counter = Variable("turn", count.type)
            loop = Count(counter, Constant(count.type, 0), count, 1, [])
            turn, stride = Convert(start.type, read(counter)), cast(self, step, start.type)
            value = operators.binary(self, "+", start, operators.binary(self, "*", turn, stride))
        with self.nested() as first:
            if counter is not variable:
                self.assign(variable, value)
        loop.body = [*first, *self._nested(node.body, True)]
        self.block.append(loop)

    def _bounds(self, call: ast.Call) -> tuple[Expression, Expression, Expression]:
        """A step that is a literal stays one, as it may be negative where the others can't be."""
        if call.keywords or not 1 <= len(call.args) <= 3:
            raise RefusalError("`range` takes one to three integers")
        given = list(map(number, self.in_order([partial(self.number, a) for a in call.args])))
        if any(dtypes.is_float(each.type) for each in given):
            raise RefusalError("`range` takes integers; divide with `//`, or cast with `np.int32`")
        if len(given) == 1:
            given.insert(0, Constant("int", 0))
        start, stop, step = (*given, Constant("int", 1))[:3]
        if not isinstance(step, Constant):
            type_ = operators.operand_type(start, stop, step)
            return adopt(self, start, type_), adopt(self, stop, type_), adopt(self, step, type_)
        if not step.value:
            raise RefusalError("the step of a `range` can't be 0")
        type_ = operators.operand_type(start, stop)
        adopt(self, Constant("int", abs(step.value)), type_)
        return adopt(self, start, type_), adopt(self, stop, type_), Constant("int", step.value)

    def _return(self, node: ast.expr | None) -> None:
        value = None if node is None else self.value(node)
        if value == ():
            raise RefusalError("an empty tuple can't be returned; write `return` alone")
        items = () if value is None else value if isinstance(value, tuple) else (value,)
        values = [number(each, "what is returned") for each in items]
        if values and self.definition is self.unit.entry:
            raise RefusalError("a kernel returns nothing; write the result to a buffer")
        if self._results is None:
            self._results = [Variable("result", "int") for _ in values]
            self._gives_tuple = isinstance(value, tuple)
        if (len(values), isinstance(value, tuple)) != (len(self._results), self._gives_tuple):
            raise RefusalError(f"this returns {title(value)}, unlike an earlier `return`")
        self._casts.add(own_type(values[0]) if self._is_cast(node) else "")
        self.block.append(Return(tuple(map(self.fitted, self._results, values))))

    def _is_cast(self, node: ast.expr | None) -> bool:
        if isinstance(node, ast.IfExp):
            return self._is_cast(node.body) and self._is_cast(node.orelse)
        try:
            return isinstance(node, ast.Call) and isinstance(self.value(node.func), DType)
        except RefusalError:  # in a branch that a constant has left out
            return False


def _leaves(block: Sequence[Statement]) -> bool:
    """Whether nothing after it can be reached."""
    match block:
        case [*_, Return() | Keyword("break" | "continue")]:
            return True
        case [*_, If(_, then, otherwise)]:
            return _leaves(then) and _leaves(otherwise)
        case [*_, While(Constant(value=True), body)]:
            return not _breaks(body)
    return False


def _breaks(block: Sequence[Statement]) -> bool:
    """Out of the loop whose body it is."""
    return any(
        _breaks(each.then + each.otherwise)
        if isinstance(each, If)
        else each == Keyword("break") and each is not _AT_A_FAULT
        for each in block
    )


def _cannot_overflow(start: Expression, stop: Expression, step: int) -> bool:
    if abs(step) == 1:
        return True
    return isinstance(stop, Constant) and dtypes.holds(start.type, stop.value + step)


def _is_only_a_counter(definition: Definition, name: str) -> bool:
    """Whether it is used only inside the loops over it, and none of those assigns it."""

    def uses(nodes: Sequence[ast.AST]) -> list[ast.Name]:
        found = (each for node in nodes for each in ast.walk(node))
        return [each for each in found if isinstance(each, ast.Name) and each.id == name]

    loops = [each for each in ast.walk(definition.syntax) if isinstance(each, ast.For)]
    loops = [each for each in loops if uses([each.target])]
    inside = uses([line for loop in loops for line in loop.body])
    is_read_only = all(isinstance(each.ctx, ast.Load) for each in inside)
    return is_read_only and len(inside) + len(loops) == len(uses(definition.syntax.body))
