"""What OpenCL C and CUDA C++ share: pointers, and signed integers that mustn't overflow."""

from abc import abstractmethod

from aiogpu._languages.python import dtypes
from aiogpu._languages.python.tree import Array, Expression, Function, Operation, Variable
from aiogpu._languages.python.writers.writer import UNARY, Lines, Text, Writer, bound, indented


class CWriter(Writer):
    unroll = "#pragma unroll"
    kernel: str  # what stands before a kernel's name

    @abstractmethod
    def space(self, array: Array) -> str:
        """What a pointer to it is qualified with."""

    @abstractmethod
    def shared(self, array: Array) -> str:
        """Its declaration. With the alignment known, neighbouring loads become one."""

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
        return (
            self.cast(node.type, self._unsigned(node)) if _wraps(node) else super().operation(node)
        )

    def _unsigned(self, node: Expression, may_stay: bool = False) -> Text:
        """The same bits. C converts an operation's second operand by itself."""
        if isinstance(node, Operation) and _wraps(node):
            first, *rest = node.operands
            operands = [self._unsigned(first), *(self._unsigned(each, True) for each in rest)]
            return self.join(node.operator, operands)
        return (
            self.text(node) if may_stay else self.cast(dtypes.unsigned(node.type), self.text(node))
        )

    def _pointer(self, array: Array) -> str:
        const = "const " * (array not in self.usage.written)
        return f"{self.space(array)}{const}{self.pointee(array)} *{self.name(array)}"


def _wraps(node: Operation) -> bool:
    return node.wraps and dtypes.is_signed(node.type) and node.operator in ("+", "-", "*", "<<")
