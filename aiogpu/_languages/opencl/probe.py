"""Asks the compiler for the layout of types, by a kernel that writes its answers to a buffer.

A driver gives only the name of a typedef, and what it stands for may hang on macros that the
driver alone knows. So we read nothing from the text but which questions to ask. A wrong question
fails to compile, and an answer that doesn't add up makes the type opaque.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from aiogpu._languages.limits import MAX_TYPE_DEPTH, MAX_TYPE_MEMBERS
from aiogpu._languages.opencl.declarations import Condition, Declarations, Declarator
from aiogpu._languages.opencl.signatures import BUILTIN_TYPES
from aiogpu._languages.opencl.tokens import is_word, tokenize
from aiogpu._languages.signature import StructMember, Type

KERNEL_NAME = "aiogpu_probe"

_BUILTINS = [*BUILTIN_TYPES.items(), ("signed char", BUILTIN_TYPES["char"])]
_EXTENSIONS = {"double": "cl_khr_fp64", "half": "cl_khr_fp16"}
_COMPLEX = {8: "cfloat_t", 16: "cdouble_t"}  # pyopencl's, by size: unions that a macro declares
_MAX_STEPS = 16 * MAX_TYPE_MEMBERS  # of all the work on one probe


class _TooLargeError(Exception):
    pass


@dataclass
class _Question:
    """Where the answers about one object are in the buffer. Under a false #if all are 0."""

    name: str
    present: int
    offset: int
    alignment: int
    sizes: list[int]  # its own, then that of its elements, and so on
    builtin: int
    names: list[str]  # what its type may be called
    # What the innermost element may be, each with the answer to whether it is.
    candidates: list[tuple[int, "_Question"]] = field(default_factory=list)
    members: list["_Question"] | None = None
    depth: int = 0
    count: int = 1  # of the questions below it, at every use


class Probe:
    """`source` goes after the program's own. Its kernel fills `count` zeroed ulongs."""

    def __init__(self, names: Iterable[str], found: Declarations, *, members: bool = True) -> None:
        self.count = 0
        self._found = found
        self._lines: list[str] = []
        self._guards: dict[Condition, str] = {}
        self._guard_lines: list[str] = []
        self._words = {KERNEL_NAME, *BUILTIN_TYPES}
        self._asked: dict[Declarator, _Question] = {}
        self._steps = 0
        self._roots: dict[str, _Question] = {}
        for name in names:
            self._add(name, members)

    def _add(self, name: str, members: bool) -> None:
        mark, known = len(self._lines), len(self._asked)
        try:
            root = Declarator(name, None, [name] if members else [])
            self._roots[name] = self._ask(root, self._object(name), "0", 0)
        except _TooLargeError:
            # Not even its size is asked: a compiler may take exponential time over such a type.
            del self._lines[mark:]
            while len(self._asked) > known:
                self._asked.popitem()

    @property
    def is_empty(self) -> bool:
        return not self._roots

    @property
    def source(self) -> str:
        lines = ["", "", *self._guard_lines]
        # A macro defined since may have the name of a type. The driver's own macros stay.
        lines += [f"#undef {w}" for w in sorted(self._words) if w in self._found.macros.definitions]
        lines.append("#define AIOGPU_IS(x, T) __builtin_types_compatible_p(__typeof__(x), T)")
        for scalar, extension in {"": "", **_EXTENSIONS}.items():
            terms = " + ".join(
                f"{code} * AIOGPU_IS(x, {name})"
                for code, (name, _) in enumerate(_BUILTINS, 1)
                if _optional_scalar(name) == scalar
            )
            macro = f"#define AIOGPU_KIND_{scalar}(x)"
            if scalar:
                lines += f"#ifdef {extension}", f"#pragma OPENCL EXTENSION {extension} : enable"
                lines += f"{macro} ({terms})", "#else", f"{macro} 0", "#endif"
            else:
                lines.append(f"{macro} ({terms})")
        lines.append(f"__kernel void {KERNEL_NAME}(__global ulong *aiogpu_out) {{")
        return "\n".join([*lines, *self._lines, "}", ""])

    def _object(self, type_name: str) -> str:
        self._words.update(filter(is_word, tokenize(type_name)))
        return f"(*({type_name} *)0)"

    def _step(self, count: int = 1) -> None:
        self._steps += count
        if self._steps > _MAX_STEPS:
            raise _TooLargeError

    def _guard(self, condition: Condition | None) -> str:
        """A macro that is nonzero where the condition holds, worked out ahead of our #undefs."""
        chain = []
        while condition is not None and condition not in self._guards:
            chain.append(condition)
            condition = condition.parent
        guard = "1" if condition is None else self._guards[condition]
        for link in reversed(chain):
            if self._found.is_stable(link):  # others, such as include guards, are taken to hold
                outer, guard = guard, f"AIOGPU_IF_{len(self._guards)}"
                self._guard_lines += f"#if {outer}", f"#if {link.text}", f"#define {guard} 1"
                self._guard_lines += "#endif", "#endif"
            self._guards[link] = guard
        return guard

    def _slot(self, expression: str) -> int:
        self._step()
        self._lines.append(f"aiogpu_out[{self.count}] = {expression};")
        self.count += 1
        return self.count - 1

    def _reach(self, names: list[str]) -> tuple[list[str], list[Declarator]]:
        """The names that these may stand for, and the structs and arrays among them."""
        seen, shapes = dict.fromkeys(names), []
        pending = list(seen)
        while pending:
            name = pending.pop()
            words = sorted(self._found.macros.mentions.get(name, ()))
            if "struct" in words:
                words += [f"struct {word}" for word in words]
            for declarator in self._found.types.get(name, ()):
                if declarator.rank or declarator.members is not None:
                    shapes.append(declarator)
                else:
                    words += declarator.mentions
            self._step(len(words) + 1)
            for word in words:
                if word not in seen:
                    seen[word] = None
                    pending.append(word)
        return list(seen), shapes

    def _ask(self, declarator: Declarator, value: str, offset: str, depth: int) -> _Question:
        if depth + declarator.rank > 2 * MAX_TYPE_DEPTH:  # each level is a member and its type
            raise _TooLargeError
        # Other types are asked about first, as they are not under this one's #if.
        names, found = self._reach(declarator.mentions)
        shapes = [(shape, self._ask_type(shape, depth + 1)) for shape in found]
        guard = self._guard(declarator.condition)
        element = value + "[0]" * declarator.rank
        members = None
        if declarator.members is not None:
            self._words.update(member.name for member in declarator.members)
            members = [
                self._ask(
                    member,
                    f"{element}.{member.name}",
                    f"__builtin_offsetof(__typeof__({element}), {member.name})",
                    depth + 1,
                )
                for member in declarator.members
            ]
        self._lines.append(f"#if {guard}")
        question = _Question(
            declarator.name,
            present=self._slot("1"),
            offset=self._slot(offset),
            alignment=self._slot(f"__alignof__({value})"),
            sizes=[self._slot(f"sizeof({value}{'[0]' * i})") for i in range(declarator.rank + 1)],
            builtin=self._slot(
                " + ".join(f"AIOGPU_KIND_{s}({element})" for s in ("", *_EXTENSIONS))
            ),
            names=names,
            members=members,
        )
        for shape, answer in shapes:
            self._lines.append(f"#if {self._guard(shape.condition)}")
            question.candidates.append((self._slot(f"AIOGPU_IS({element}, {shape.name})"), answer))
            self._lines.append("#endif")
        self._lines.append("#endif")
        below = [*(members or ()), *(answer for _, answer in shapes)]
        question.depth = 1 + declarator.rank + max((each.depth for each in below), default=0)
        question.count += sum(each.count for each in below)
        if question.depth > 2 * MAX_TYPE_DEPTH + 1 or question.count > 2 * MAX_TYPE_MEMBERS:
            raise _TooLargeError
        return question

    def _ask_type(self, declarator: Declarator, depth: int) -> _Question:
        if declarator not in self._asked:
            value = self._object(declarator.name)
            self._asked[declarator] = self._ask(declarator, value, "0", depth)
        return self._asked[declarator]

    def read(self, answers: Sequence[int]) -> dict[str, Type]:
        """The types by name, from what the kernel wrote."""
        return {
            name: replace(_read(question, answers), name=name)
            for name, question in self._roots.items()
        }


def _optional_scalar(name: str) -> str:
    scalar = name.rstrip("0123456789")
    # A scalar `half` can be named without the extension, as buffers of it are always allowed.
    return scalar if scalar in _EXTENSIONS and name != "half" else ""


def _read(question: _Question, answers: Sequence[int]) -> Type:
    sizes = [answers[slot] for slot in question.sizes]
    result = _read_element(question, sizes.pop(), answers)
    for size in reversed(sizes):
        if not result.size:
            return Type("opaque", question.name, sizes[0])
        count = size // result.size
        result = Type("array", f"{result.name}[{count}]", size, "", result, count, result.size)
    return result


def _read_element(question: _Question, size: int, answers: Sequence[int]) -> Type:
    opaque = Type("opaque", question.name, size)
    if 0 < (code := answers[question.builtin]) <= len(_BUILTINS):
        builtin = _BUILTINS[code - 1][1]
        return builtin if builtin.size == size else opaque
    if question.members is None:
        if _COMPLEX.get(size) in question.names:
            opaque = replace(opaque, dtype=f"c{size}")
        matches = [
            replace(_read(candidate, answers), name=candidate.name)
            for slot, candidate in question.candidates
            if answers[slot]
        ]
        # Several match if we could not tell which of a name's definitions is the real one.
        agreed = all(replace(each, name=matches[0].name) == matches[0] for each in matches[1:])
        return matches[0] if matches and agreed and matches[0].size == size else opaque
    members, end = [], 0
    for member in question.members:
        if answers[member.present]:
            offset = answers[member.offset]
            if not 0 <= offset - end < answers[member.alignment]:  # more than padding is missing
                return opaque
            members.append(StructMember(member.name, offset, _read(member, answers)))
            end = offset + members[-1].type.size
    if not 0 <= size - end < answers[question.alignment]:
        return opaque
    return Type("struct", question.name, size, members=tuple(members))
