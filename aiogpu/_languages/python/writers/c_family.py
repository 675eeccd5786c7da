"""What OpenCL C and CUDA C++ share: pointers, and signed integers that mustn't overflow."""

from abc import abstractmethod
from functools import cached_property

from aiogpu._languages.python import dtypes
from aiogpu._languages.python.tree import Array, Expression, Function, Operation, Variable
from aiogpu._languages.python.writers.guards import hidden_values
from aiogpu._languages.python.writers.writer import (
    ATOM,
    UNARY,
    Lines,
    Text,
    Writer,
    bound,
    indented,
)


class CWriter(Writer):
    unroll = "#pragma unroll"
    kernel: str  # what stands before a kernel's name

    @property
    @abstractmethod
    def is_nvidia(self) -> bool: ...

    @abstractmethod
    def space(self, array: Array) -> str:
        """What a pointer to it is qualified with."""

    @abstractmethod
    def shared(self, array: Array) -> str:
        """Its declaration. With the alignment known, neighbouring loads become one."""

    def heading(self) -> Lines:
        for name in sorted({dtypes.in_register(each.type) for each in self._hidden.values()}):
            type_, total = self.types[name], "value + (groups == 0)"
            if dtypes.is_float(name):
                total = f"{self.native('bits', name, ['value'])} + (groups == 0)"
                total = self.native("from_bits", dtypes.unsigned(name), [total])
            yield f"{self.qualifier(self.usage.entry)}{type_} unseen_{name}({type_} value) {{"
            yield "    unsigned groups;  // never 0, which keeps the optimiser exact"
            yield '    asm("mov.u32 %0, %%nctaid.x;" : "=r"(groups));'
            yield f"    return {total};"
            yield "}"

    def pointee(self, array: Array) -> str:
        return self.types[array.stored]

    def entry(self) -> Lines:
        parameters = [*map(self._pointer, self.buffers), *map(self.declared, self.values)]
        yield f"{self.kernel} void {self.name(self.usage.entry)}("
        yield from indented(f"{each}," for each in parameters[:-1])
        yield from indented(parameters[-1:])
        yield ") {"
        yield from indented(map(self.shared, self.usage.arrays("shared")))
        for array in self.usage.arrays("private"):
            yield f"    {self.types[array.stored]} {self.sized(array)};"

    def passed(self, function: Function) -> dict[Variable | Array, str]:
        return {
            each: self._pointer(each) if isinstance(each, Array) else self.declared(each)
            for each in self.usage.globals[function]
        }

    def cast(self, type_: str, value: Text) -> Text:
        return f"({self.types[type_]}){bound(value, UNARY)}", UNARY

    def rare(self, condition: str) -> str:
        return f"__builtin_expect({condition}, 0)" if self.is_nvidia else condition

    def text(self, node: Expression) -> Text:
        text = super().text(node)
        if id(node) in self._hidden:
            return f"unseen_{dtypes.in_register(node.type)}({text[0]})", ATOM
        return text

    @cached_property
    def _hidden(self) -> dict[int, Expression]:
        return hidden_values(self.usage) if self.is_nvidia else {}

    def operation(self, node: Operation) -> Text:
        return (
            self.cast(node.type, self._wrapping(node)) if _wraps(node) else super().operation(node)
        )

    def _wrapping(self, node: Operation) -> Text:
        first, *rest = node.operands
        operands = [self._unsigned(first), *(self._unsigned(each, True) for each in rest)]
        return self.join(node.operator, operands)

    def _unsigned(self, node: Expression, may_stay: bool = False) -> Text:
        """The same bits. C converts an operation's second operand by itself."""
        if isinstance(node, Operation) and _wraps(node) and id(node) not in self._hidden:
            return self._wrapping(node)
        return (
            self.text(node) if may_stay else self.cast(dtypes.unsigned(node.type), self.text(node))
        )

    def _pointer(self, array: Array) -> str:
        const = "const " * (array not in self.usage.written)
        return f"{self.space(array)}{const}{self.pointee(array)} *{self.name(array)}"


def _wraps(node: Operation) -> bool:
    return node.wraps and dtypes.is_signed(node.type) and node.operator in ("+", "-", "*", "<<")
