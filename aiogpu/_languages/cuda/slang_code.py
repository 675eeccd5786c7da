"""Reads and changes the CUDA C++ that Slang writes, which is far more regular than a person's.

Slang keeps global parameters in one `__constant__` variable, which launches that run at once can't
share. Here each function that needs them is handed a pointer instead. Once NVRTC has inlined the
functions, they are as good as the kernel's own parameters.
"""

import re
from dataclasses import dataclass

from aiogpu._errors import BuildError
from aiogpu._languages.text import LITERAL

_LINE_MARK = re.compile(r"^#line .*\n", re.M)
_STRUCT = re.compile(r"^struct (\w++)\n\{\n((?:.++\n|\n)*?)\};", re.M)
_GLOBALS = re.compile(
    r'^extern "C" __constant__ (\w++) SLANG_globalParams;\s++#define (\w++) .*\n', re.M
)
_FUNCTION = re.compile(
    r'^(?P<head>(?:extern "C" |static |__noinline__ )*+__(?:device|global)__ [^\n(=]*?)'
    r"(?P<name>\w++)\((?P<parameters>.*)\)\n++\{\n(?P<body>(?:.*+\n)*?)\}$",
    re.M,
)
_DECLARATION = re.compile(r"(.*?)\s*+\b(\w++)")
_CALL = re.compile(rf"{LITERAL}|\b(\w++)\((\))?")
_FEATURES = {"HALF": "__half", "BF16": "__nv_bfloat16", "FP8": "__nv_fp8"}


@dataclass(frozen=True)
class Declaration:
    type: str
    name: str


class SlangCode:
    def __init__(self, text: str) -> None:
        self._prelude, mark, rest = text.partition("\n#line ")
        code = _LINE_MARK.sub("", mark + rest)
        self.has_column_major = "_MatrixStorage_" in code and "ColMajor" in code
        found = _GLOBALS.search(code)
        self.globals = Declaration(found[1], found[2]) if found else None
        self._code = _GLOBALS.sub("", code)
        self._structs = dict(_STRUCT.findall(code))
        self._functions = {each["name"]: each for each in _FUNCTION.finditer(self._code)}
        self._calls = {
            name: {call[1] for call in _CALL.finditer(each["body"])} & self._functions.keys()
            for name, each in self._functions.items()
        }
        self._takers = {name for name in self._functions if self.globals_used_by(name)}

    def members(self, type_name: str) -> list[Declaration]:
        return _declarations(self._structs.get(type_name.strip(" *"), "").split(";"))

    def innermost(self, type_name: str) -> str:
        """The struct in any arrays, buffers and pointers, or else the type itself."""
        name = next((w for w in re.findall(r"\w++", type_name) if w in self._structs), type_name)
        is_box = name.startswith("_Array_") and len(members := self.members(name)) == 1
        return self.innermost(members[0].type) if is_box else name

    def entry(self, name: str) -> str:
        """The function for an entry point. Slang renames `main`."""
        for each in (name, f"{name}_0"):
            if each in self._functions and "__global__" in self._functions[each]["head"]:
                return each
        raise BuildError(f"Slang wrote no CUDA kernel for {name!r}")

    def parameters(self, function: str) -> list[Declaration]:
        pieces, depth = [""], 0
        for character in self._functions[function]["parameters"]:
            depth += (character == "<") - (character == ">")
            if character == "," and not depth:
                pieces.append("")
            else:
                pieces[-1] += character
        return _declarations(pieces)

    def globals_used_by(self, function: str) -> set[str]:
        """The members of the global parameters that it, or what it calls, names."""
        if self.globals is None:
            return set()
        reached = [function]
        for name in reached:
            reached += self._calls[name].difference(reached)
        pattern = re.compile(rf"\b{self.globals.name}\b(?:->(\w++))?")
        return {each for name in reached for each in pattern.findall(self._functions[name]["body"])}

    def call(self, function: str, globals_: str, arguments: list[str]) -> str:
        first = [f"&{globals_}"] * (function in self._takers)
        return f"{function}({', '.join(first + arguments)});"

    def as_functions(self) -> str:
        """The whole source, with each kernel as a function for a wrapper to call."""
        features = [name for name, sign in _FEATURES.items() if sign in self._code]
        return "\n".join(
            [
                *(f"#define SLANG_CUDA_ENABLE_{name} 1" for name in features),
                self._prelude,
                # It is only for global memory, and only for what no other argument writes.
                "#define __ldg(pointer) (*(pointer))",
                _FUNCTION.sub(self._rewrite, self._code),
            ]
        )

    def _rewrite(self, function: re.Match[str]) -> str:
        head = function["head"].replace('extern "C" __global__', "__device__ __forceinline__")
        parameters, body = function["parameters"], function["body"]
        if self.globals is not None and function["name"] in self._takers:
            pointer = self.globals.name
            parameters = f"{self.globals.type} *{pointer}{', ' * bool(parameters)}{parameters}"

            def hand_on(call: re.Match[str]) -> str:
                return (
                    f"{call[1]}({pointer}{call[2] or ', '}" if call[1] in self._takers else call[0]
                )

            body = _CALL.sub(hand_on, body)
        return f"{head}{function['name']}({parameters})\n{{\n{body}}}"


def _declarations(pieces: list[str]) -> list[Declaration]:
    found = (_DECLARATION.fullmatch(piece.strip()) for piece in pieces)
    return [Declaration(each[1], each[2]) for each in found if each]
