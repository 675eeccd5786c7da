"""What OpenCL C and CUDA C++ share: pointers, and signed integers that mustn't overflow."""

from abc import abstractmethod

from aiogpu._languages.python import dtypes
from aiogpu._languages.python.tree import Array, Expression, Function, Operation, Variable, walk
from aiogpu._languages.python.writers.writer import (
    ATOM,
    UNARY,
    Lines,
    Text,
    Writer,
    bound,
    indented,
    is_negation,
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
        nodes = walk([each for function in self.usage.functions for each in function.body])
        hidden = {n.type for n in nodes if isinstance(n, Operation) and self._is_hidden(n)}
        for name in sorted({*map(dtypes.in_register, hidden)}):
            type_, kind = self.types[name], "l" if name == "int64" else "r"
            yield f"{self.qualifier(self.usage.entry)}{type_} unseen_{name}({type_} value) {{"
            yield f'    asm("" : "+{kind}"(value));  // keeps the optimiser exact'
            yield "    return value;"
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

    def operation(self, node: Operation) -> Text:
        if not _wraps(node):
            return super().operation(node)
        text = self.cast(node.type, self._wrapping(node))
        if self._is_hidden(node):
            return f"unseen_{dtypes.in_register(node.type)}({text[0]})", ATOM
        return text

    def _is_hidden(self, node: Operation) -> bool:
        """NVIDIA's compiler makes `abs` of a choice with a negation, and takes it as positive."""
        return self.is_nvidia and is_negation(node)

    def _wrapping(self, node: Operation) -> Text:
        first, *rest = node.operands
        operands = [self._unsigned(first), *(self._unsigned(each, True) for each in rest)]
        return self.join(node.operator, operands)

    def _unsigned(self, node: Expression, may_stay: bool = False) -> Text:
        """The same bits. C converts an operation's second operand by itself."""
        if isinstance(node, Operation) and _wraps(node):
            return self._wrapping(node)
        return (
            self.text(node) if may_stay else self.cast(dtypes.unsigned(node.type), self.text(node))
        )

    def _pointer(self, array: Array) -> str:
        const = "const " * (array not in self.usage.written)
        return f"{self.space(array)}{const}{self.pointee(array)} *{self.name(array)}"


def _wraps(node: Operation) -> bool:
    return node.wraps and dtypes.is_signed(node.type) and node.operator in ("+", "-", "*", "<<")
