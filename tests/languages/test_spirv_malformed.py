import contextlib
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiogpu._errors import BuildError, Error, UnsupportedError
from aiogpu._languages.limits import MAX_SOURCE_SIZE
from aiogpu._languages.spirv import binary, read
from tests.languages.spirv_tools import (
    BUSY,
    RESOURCE_EXTENSIONS,
    RESOURCES,
    THREE_KERNELS,
    assemble,
    from_words,
    glsl,
    module,
    to_words,
)

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)


def samples():
    resources = glsl(RESOURCES, "1.5", RESOURCE_EXTENSIONS)
    return [glsl(BUSY), glsl(BUSY, "1.6", flags=("-g0",)), assemble(THREE_KERNELS), resources]


@pytest.mark.parametrize("index", range(4))
def test_a_module_cut_anywhere_is_refused(index):
    code = samples()[index]
    for end in [*range(0, len(code), 4), 1, 21, len(code) - 1]:
        with pytest.raises(BuildError, match="truncated or malformed"):
            read(code[:end])


@pytest.mark.parametrize(
    ("place", "word", "why"),
    [
        (0, 0x12345678, "magic number"),
        (1, 0x00010301, "header"),
        (3, 0xFFFFFFFF, "header"),
        (3, 5, "past the header's bound"),
        (4, 1, "header"),
        (5, 17, "length of zero"),
        (5, 2 << 16 | 9999, "unknown"),
        (5, 0xFFFF << 16 | 17, "past the end"),
        (5, 2 << 16 | 14, "number of operands"),
        (6, 0, "capabilities"),
    ],
)
def test_damaged_words(place, word, why):
    words = to_words(glsl(BUSY))
    words[place] = word
    with pytest.raises(BuildError, match=why):
        read(from_words(words))


def function(name, body=""):
    return f"%{name} = OpFunction %void None %action\n%{name}_0 = OpLabel\n{body}\n" + END


def block(annotations, members, types=""):
    return {
        "annotations": f"OpDecorate %x Binding 0\nOpDecorate %B Block\n{annotations}",
        "declarations": f"""{types}
            %B = OpTypeStruct {members}
            %p = OpTypePointer StorageBuffer %B
            %x = OpVariable %p StorageBuffer""",
    }


END = "OpReturn\nOpFunctionEnd\n"
ENTRY = 'OpEntryPoint GLCompute %main "main"'
FIRST = "OpMemberDecorate %B 0 Offset 0\n"
LOCAL = {"declarations": "%p = OpTypePointer Function %uvec3\n%q = OpTypePointer Function %float"}
VARIABLE = "%v = OpVariable %p Function\n"
BRANCH = """%yes = OpIEqual %bool %one %one
    OpSelectionMerge %join None
    OpBranchConditional %yes %then %join
    %then = OpLabel
    %a = OpIAdd %uint %one %one
    OpBranch %join
    %join = OpLabel
    """
BAD = {
    "on every path": {"body": BRANCH + "%b = OpIAdd %uint %a %a"},
    "OpPhi .* on every path": {"body": BRANCH + "%b = OpPhi %uint %a %then %a %start"},
    "blocks that lead to it": {"body": BRANCH + "%b = OpPhi %uint %a %then"},
    "head of a loop": {"body": "OpBranch %l\n%l = OpLabel\nOpBranch %l\n%m = OpLabel"},
    "opcode 148 .* do not fit": {"body": "%a = OpDot %float %half %one"},
    "not defined before": {"body": "%a = OpIAdd %uint %b %one\n%b = OpIAdd %uint %one %one"},
    "never defined": {"body": "%a = OpFunctionCall %void %absent"},
    "for a type": {"body": "%a = OpIAdd %one %one %one"},
    "for a value": {"body": "%a = OpIAdd %uint %uint %one"},
    "for a block": {"body": "OpBranch %f_0\n%next = OpLabel", "functions": function("f")},
    "first block": {"body": "OpBranch %start\n%next = OpLabel"},
    "another function": {
        "body": "%a = OpIAdd %uint %one %one",
        "functions": function("f", "%b = OpIAdd %uint %a %a"),
    },
    "a second time": {"declarations": "%one = OpConstant %uint 2"},
    "recursive": {"functions": function("f", "%r = OpFunctionCall %void %f")},
    "calls an entry point": {"functions": function("f", "%r = OpFunctionCall %void %main")},
    "OpLabel .* out of place": {"body": "%next = OpLabel"},
    "OpReturn .* out of place": {"body": "OpReturn"},
    "OpCapability .* out of place": {"declarations": "OpCapability Int64"},
    "OpTypeInt .* between functions": {"functions": "%late = OpTypeInt 8 0"},
    "not complete": {"functions": "%f = OpFunction %void None %action\nOpFunctionEnd"},
    "match its type": {"functions": function("f").replace("%void", "%uint")},
    "no local size": {"entries": ENTRY},
    "repeats the name": {"entries": f"{ENTRY}\n{ENTRY}"},
    "not a global variable": {"entries": f"{ENTRY} %one"},
    "names no function": {"entries": 'OpEntryPoint GLCompute %one "main"'},
    "not an integer constant": {
        "entries": f"{ENTRY}\nOpExecutionModeId %main LocalSizeId %half %one %one"
    },
    "no member 0": {"annotations": "OpMemberDecorate %uint 0 Offset 0"},
    "has a SpecId": {"annotations": "OpDecorate %one SpecId 0"},
    "OpTypeFloat .* valid type": {"declarations": "%odd = OpTypeFloat 48"},
    "OpTypeVector .* valid type": {"declarations": "%v = OpTypeVector %float 5"},
    "OpTypeArray .* valid type": {"declarations": "%v = OpTypeArray %float %half"},
    "opcode 128 .* do not fit": {"body": "%a = OpIAdd %uint %half %one"},
    "OpSelect .* do not fit": {"body": "%a = OpSelect %uint %one %one %one"},
    "OpLoad .* do not fit": {**LOCAL, "body": VARIABLE + "%a = OpLoad %float %v"},
    "OpStore .* do not fit": {"body": "OpStore %one %one"},
    "OpAccessChain .* do not fit": {**LOCAL, "body": VARIABLE + "%a = OpAccessChain %q %v %one"},
    "OpCompositeConstruct .* do not fit": {"body": "%a = OpCompositeConstruct %uvec3 %one %one"},
    "OpFunctionCall .* do not fit": {
        "body": "%a = OpFunctionCall %void %f %one",
        "functions": function("f"),
    },
    "OpTypeImage .* valid type": {"declarations": "%i = OpTypeImage %uvec3 2D 0 0 0 1 Unknown"},
    "OpTypeSampledImage .* valid type": {"declarations": "%i = OpTypeSampledImage %float"},
    "OpImageWrite .* do not fit": {"body": "OpImageWrite %one %one %one"},
    "opcode 5361 .* do not fit": {"body": "%a = OpCooperativeMatrixMulAddNV %uint %one %one %one"},
    "Offset 0": block("", "%uint"),
    "different Offset": block(FIRST + "OpMemberDecorate %B 0 Offset 4", "%uint"),
    "overlap": block(FIRST + "OpMemberDecorate %B 1 Offset 8", "%uvec3 %uint"),
    "ArrayStride": block(FIRST, "%a", "%a = OpTypeRuntimeArray %uint"),
    "MatrixStride": block(FIRST, "%m", "%c = OpTypeVector %float 2\n%m = OpTypeMatrix %c 2"),
    "no layout": block(FIRST, "%bool"),
    "no binding": {**block("", "%uint"), "annotations": ""},
    "not a block": {**block("", "%uint"), "annotations": "OpDecorate %x Binding 0"},
}


@pytest.mark.parametrize("why", BAD)
def test_broken_rules(why):
    # The assembler refuses a second definition, so that one is made by renumbering.
    text = module(**BAD[why]).replace("%one = OpConstant %uint 2", "%two = OpConstant %uint 777")
    words = to_words(assemble(text))
    if 777 in words:
        words[words.index(777) - 1] -= 1
    with pytest.raises(BuildError, match=why):
        read(from_words(words))


def test_other_dialects_are_named():
    with pytest.raises(UnsupportedError, match="made for OpenCL"):
        read(assemble(module(capabilities="OpCapability Kernel")))
    query = module(capabilities="OpCapability RayQueryKHR", declarations="%q = OpTypeRayQueryKHR")
    with pytest.raises(UnsupportedError, match="acceleration_structures"):
        read(assemble(query))
    assert read(assemble(module(capabilities="OpCapability !7777"))).needs == {
        "spirv_capability_7777"
    }


def doubling(levels, storage):
    """A type of 2 ** levels numbers."""
    marks = [f"OpDecorate %t{levels} Block", "OpDecorate %x Binding 0"] * (storage != "Workgroup")
    types = ["%t0 = OpTypeVector %uint 4"]
    for n in range(1, levels + 1):
        types.append(f"%t{n} = OpTypeStruct %t{n - 1} %t{n - 1}")
        marks.append(f"OpMemberDecorate %t{n} 0 Offset 0")
        marks.append(f"OpMemberDecorate %t{n} 1 Offset {(8 << n) % 2**32}")
    types += [f"%p = OpTypePointer {storage} %t{levels}", f"%x = OpVariable %p {storage}"]
    body = "%copy = OpCopyObject %p %x"
    return assemble(module("", None, "\n".join(marks), "\n".join(types), body))


def test_types_that_double_are_never_walked():
    assert read(doubling(10, "StorageBuffer")).signatures[0].parameters[0].type.size == 16 << 10
    with pytest.raises(BuildError, match="more parts than the limit"):
        read(doubling(30, "StorageBuffer"))
    assert read(doubling(30, "Workgroup")).local_memory == {"main": 16 << 30}
    with pytest.raises(BuildError, match="deeper than the limit of 32"):
        read(doubling(2000, "Workgroup"))


def chain(kernels, length):
    entries = [f'OpEntryPoint GLCompute %main "k{n}"' for n in range(kernels)]
    calls = (function(f"f{n}", f"%r{n} = OpFunctionCall %void %f{n + 1}") for n in range(length))
    text = module(
        entries="\n".join([*entries, "OpExecutionMode %main LocalSize 1 1 1"]),
        body="%r = OpFunctionCall %void %f0",
        functions="".join(calls) + function(f"f{length}"),
    )
    return assemble(text)


def test_long_chains_of_calls():
    assert len(read(chain(2, 3000)).signatures) == 2
    with pytest.raises(BuildError, match="Taken together"):
        read(chain(3000, 3000))


def test_long_chains_of_branches():
    body = "".join(re.sub(r"%(yes|then|a|join)\b", rf"\g<0>{n}", BRANCH) for n in range(3000))
    phi = "%b = OpPhi %uint %a2999 %then2999 %one %join2998\n%c = OpLogicalNot %bool %yes1"
    assert read(assemble(module(body=body + phi))).signatures
    with pytest.raises(BuildError, match="on every path"):
        read(assemble(module(body=body + "%b = OpIAdd %uint %a1500 %one")))


def test_size_limits(monkeypatch):
    with pytest.raises(BuildError, match="the limit is"):
        read(bytes(MAX_SOURCE_SIZE + 4))
    monkeypatch.setattr(binary, "MAX_INSTRUCTIONS", 100)
    with pytest.raises(BuildError, match="limit of 100 instructions"):
        read(glsl(BUSY))


WORDS = st.one_of(st.integers(0, 130), st.integers(0, 2**32 - 1))


@seeded
@given(st.integers(0, 3), st.lists(st.tuples(st.integers(0, 2**16), WORDS), min_size=1, max_size=3))
def test_changed_words_give_our_error_or_a_module_that_reads_the_same(index, changes):
    words = to_words(samples()[index])
    for place, word in changes:
        words[place % len(words)] = word
    shader = None
    with contextlib.suppress(Error):
        shader = read(from_words(words))
    if shader is not None:
        again = read(shader.code)
        assert (again.code, again.repaired) == (shader.code, ())


@seeded
@given(st.lists(WORDS, max_size=40))
def test_noise_after_a_header_is_refused(words):
    with pytest.raises(BuildError):
        read(from_words([0x07230203, 0x10300, 0, 200, 0, *words]))
