"""Fuzzes the SPIR-V reader.

    python -m fuzz.spirv_reader -max_total_time=120 -max_len=32 -len_control=0

Random bytes would never get past the header, so an input is also read as a list of edits to one
of a few valid modules. Making those needs glslangValidator and spirv-as.
"""

import struct
import sys

import atheris

with atheris.instrument_imports(include=["aiogpu._languages.spirv"]):
    from aiogpu._errors import Error
    from aiogpu._languages.spirv import Offer, read

from tests.languages.spirv_tools import (
    BUSY,
    RESOURCE_EXTENSIONS,
    RESOURCES,
    THREE_KERNELS,
    assemble,
    from_words,
    glsl,
    to_words,
)

WIDE = """layout(local_size_x_id = 0) in;
layout(constant_id = 1) const int64_t N = 2l;
layout(buffer_reference) buffer R;
layout(buffer_reference) buffer R { R next; float v; };
layout(binding = 0) buffer X { f16vec2 x[(ivec2(int(N), 3).yx * 2).x]; };
layout(binding = 1) buffer Y { R r; };
void main() { x[0] = subgroupAdd(x[1]); }"""
EXTENSIONS = """EXT_shader_explicit_arithmetic_types EXT_buffer_reference
    KHR_shader_subgroup_arithmetic EXT_shader_subgroup_extended_types_float16"""
GUESSED = """layout(binding = 0, r32f) uniform image2D a;
layout(binding = 1, rg32f) uniform image2D b[2];
void main() { imageStore(a, ivec2(0), imageLoad(b[1], ivec2(0))); }"""
OFFERS = (Offer(), Offer(frozenset({"device_addresses"}), {"buffers": 4, "resources": 8}))
CONSTANTS = ({}, {0: 4}, {1: 3}, {"local_size_x": 2, 1: -1})


def split(code: bytes) -> tuple[list[int], list[list[int]]]:
    """The header, and each instruction as its opcode and operands."""
    words, instructions, at = to_words(code), [], 5
    while at < len(words):
        instructions.append([words[at] & 0xFFFF, *words[at + 1 : at + (words[at] >> 16)]])
        at += words[at] >> 16
    return words[:5], instructions


def as_hlsl(code: bytes) -> bytes:
    """With another language in its OpSource, so that its images' formats count as guesses."""
    return code.replace(from_words([3 << 16 | 3, 2]), from_words([3 << 16 | 3, 5]))


SEEDS = [
    split(code)
    for code in (
        glsl(BUSY, "1.6"),
        glsl(WIDE, "1.5", EXTENSIONS),
        assemble(THREE_KERNELS),
        glsl(RESOURCES, "1.5", RESOURCE_EXTENSIONS),
        as_hlsl(glsl(GUESSED)),
    )
]


def edited(choice: int, edits: bytes) -> bytes:
    header, original = SEEDS[choice % len(SEEDS)]
    instructions = [list(instruction) for instruction in original]
    for how, place, operand, value in struct.iter_unpack("<BBBH", edits[: len(edits) // 5 * 5]):
        place %= len(instructions)
        instruction = instructions[place]
        operand %= len(instruction)
        match how % 8:
            case 0:
                instruction[operand] = value
            case 1:
                instruction.append(value % 256)
            case 2:
                del instruction[operand + 1 :]
            case 3:
                instructions.insert(value % len(instructions), instructions.pop(place))
            case 4:
                instructions[place] = list(instructions[value % len(instructions)])
            case 5 if len(instructions) > 1:
                del instructions[place]
            case _:
                instruction[operand] = value % header[3]  # some other id
    words = list(header)
    for opcode, *operands in instructions:
        words += (len(operands) + 1) << 16 | opcode, *operands
    return from_words(words)


def check(data: bytes) -> None:
    if not data:
        return
    constants, offer = CONSTANTS[data[0] >> 6], OFFERS[data[0] >> 5 & 1]
    for code in (data, edited(data[0], data[1:])):
        try:
            shader = read(code, constants, offer)
        except Error:
            continue
        if not constants:  # which may have gone with an unsupported kernel
            again = read(shader.code, offer=offer)
            assert (again.code, again.repaired) == (shader.code, ())


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
