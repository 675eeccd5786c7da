"""Makes and checks SPIR-V with Khronos's own tools, and edits it word by word."""

import functools
import struct
import subprocess
import tempfile
from pathlib import Path


def _run(*command, data):
    done = subprocess.run(command, input=data, capture_output=True, check=False)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    return done.stdout


@functools.cache
def glsl(body, version="1.3", extensions="", flags=()):
    head = "".join(f"#extension GL_{name} : require\n" for name in extensions.split())
    vulkan = {"1.0": "1.0", "1.5": "1.2", "1.6": "1.3"}.get(version, "1.1")
    target = ("--target-env", f"vulkan{vulkan}", "--target-env", f"spirv{version}")
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "out.spv")
        command = ("glslangValidator", "--stdin", "-S", "comp", *target, *flags, "-o", output)
        _run(*command, data=f"#version 450\n{head}{body}".encode())
        return output.read_bytes()


@functools.cache
def assemble(text, version="1.3"):
    return _run("spirv-as", "--target-env", f"spv{version}", "-o", "-", "-", data=text.encode())


def disassemble(code):
    return _run("spirv-dis", "-", data=code).decode()


def validate(code, *flags):
    vulkan = {4: "1.1spv1.4", 5: "1.2", 6: "1.3"}.get(code[5], "1.1")
    _run("spirv-val", "--target-env", f"vulkan{vulkan}", *flags, "-", data=code)


def to_words(code):
    return list(struct.unpack(f"<{len(code) // 4}I", code))


def from_words(words, order="<"):
    return struct.pack(f"{order}{len(words)}I", *words)


def without_interface(code):
    """The module as some generators write it: its entry points list no variables."""
    words = to_words(code)
    kept, at = words[:5], 5
    while at < len(words):
        instruction = words[at : at + (words[at] >> 16)]
        at += len(instruction)
        if instruction[0] & 0xFFFF == 15:
            end = next(i for i in range(3, len(instruction)) if instruction[i] >> 24 == 0) + 1
            instruction = [end << 16 | 15, *instruction[1:end]]
        kept += instruction
    return from_words(kept)


def module(capabilities="", entries=None, annotations="", declarations="", body="", functions=""):
    """The text of a module with one kernel, and these pieces put in."""
    if entries is None:
        entries = 'OpEntryPoint GLCompute %main "main"\nOpExecutionMode %main LocalSize 1 1 1'
    return f"""OpCapability Shader
        {capabilities}
        OpMemoryModel Logical GLSL450
        {entries}
        {annotations}
        %void = OpTypeVoid
        %action = OpTypeFunction %void
        %bool = OpTypeBool
        %uint = OpTypeInt 32 0
        %int = OpTypeInt 32 1
        %float = OpTypeFloat 32
        %uvec3 = OpTypeVector %uint 3
        %zero = OpConstant %uint 0
        %one = OpConstant %uint 1
        %half = OpConstant %float 0.5
        {declarations}
        %main = OpFunction %void None %action
        %start = OpLabel
        {body}
        OpReturn
        OpFunctionEnd
        {functions}"""


def _block(name, binding):
    return f"OpDecorate %{name} DescriptorSet 0\nOpDecorate %{name} Binding {binding}"


# Three kernels: `main` numbers `a`, `double` sets b = 2 * a through a call, and `paint` writes an
# image that has no format.
THREE_KERNELS = module(
    capabilities="OpCapability StorageImageWriteWithoutFormat",
    entries="""OpEntryPoint GLCompute %main "number" %id
        OpEntryPoint GLCompute %double "double" %id
        OpEntryPoint GLCompute %paint "paint"
        OpExecutionMode %main LocalSize 4 1 1
        OpExecutionMode %double LocalSize 2 1 1
        OpExecutionMode %paint LocalSize 1 1 1""",
    annotations=f"""OpName %a "a"
        OpName %b "b"
        OpName %canvas "canvas"
        OpDecorate %id BuiltIn GlobalInvocationId
        OpDecorate %uints ArrayStride 4
        OpDecorate %Block Block
        OpMemberDecorate %Block 0 Offset 0
        OpDecorate %canvas NonReadable
        {_block("a", 0)}
        {_block("b", 1)}
        {_block("canvas", 2)}""",
    declarations="""%uints = OpTypeRuntimeArray %uint
        %Block = OpTypeStruct %uints
        %to_block = OpTypePointer StorageBuffer %Block
        %to_item = OpTypePointer StorageBuffer %uint
        %to_id = OpTypePointer Input %uvec3
        %image = OpTypeImage %float 1D 0 0 0 2 Unknown
        %to_image = OpTypePointer UniformConstant %image
        %vec4 = OpTypeVector %float 4
        %black = OpConstantNull %vec4
        %id = OpVariable %to_id Input
        %a = OpVariable %to_block StorageBuffer
        %b = OpVariable %to_block StorageBuffer
        %canvas = OpVariable %to_image UniformConstant""",
    body="""%xyz = OpLoad %uvec3 %id
        %x = OpCompositeExtract %uint %xyz 0
        %a_x = OpAccessChain %to_item %a %zero %x
        OpStore %a_x %x""",
    functions="""%double = OpFunction %void None %action
        %double_start = OpLabel
        %nothing = OpFunctionCall %void %work
        OpReturn
        OpFunctionEnd
        %paint = OpFunction %void None %action
        %paint_start = OpLabel
        %loaded = OpLoad %image %canvas
        OpImageWrite %loaded %zero %black
        OpReturn
        OpFunctionEnd
        %work = OpFunction %void None %action
        %work_start = OpLabel
        %ijk = OpLoad %uvec3 %id
        %i = OpCompositeExtract %uint %ijk 0
        %a_i = OpAccessChain %to_item %a %zero %i
        %b_i = OpAccessChain %to_item %b %zero %i
        %value = OpLoad %uint %a_i
        %twice = OpIAdd %uint %value %value
        OpStore %b_i %twice
        OpReturn
        OpFunctionEnd""",
).replace("OpCapability Shader", "OpCapability Shader\nOpCapability Image1D")

# Something of everything, for the tests that damage a module.
BUSY = """
layout(local_size_x_id = 0, local_size_y = 2) in;
layout(constant_id = 1) const int N = 4;
layout(constant_id = 2) const bool FLIP = false;
struct Item { vec3 at; float mass[2]; };
layout(binding = 0) readonly buffer Items { uint count; Item items[]; };
layout(set = 1, binding = 2) buffer Out { uint sums[]; };
layout(binding = 3) uniform View { layout(row_major) mat3x2 m; } view;
layout(push_constant) uniform Push { float gain; ivec2 shift; };
shared float tile[N * 2 + (FLIP ? 1 : 0)];
float weigh(Item item, int i) { return max(item.mass[i & 1], length(view.m * item.at)); }
void main() {
    float sum = 0;
    for (int i = 0; i < items.length() && i < count; i++) sum += weigh(items[i], i);
    switch (shift.yx.x) { case 1: sum *= gain; break; default: sum = -sum; }
    tile[gl_LocalInvocationIndex] = sum;
    barrier();
    atomicAdd(sums[gl_WorkGroupID.x], uint(tile[0]));
}"""


# The same, of images, arrays of descriptors, device addresses and cooperative matrices.
RESOURCES = """
layout(buffer_reference) buffer Node;
layout(buffer_reference) buffer Node { Node next; float v; };
layout(binding = 0) uniform image2D canvas;
layout(binding = 1, r32ui) uniform uimage1D counts[2];
layout(binding = 2) uniform texture2D layers[];
layout(binding = 3) uniform sampler plain;
layout(binding = 4) buffer Rows { float v[]; } rows[];
layout(push_constant) uniform Push { Node head; int n; };
void put(image2D to, vec4 v) { imageStore(to, ivec2(n), v); }
void main() {
    put(canvas, textureLod(sampler2D(layers[nonuniformEXT(n)], plain), vec2(head.next.v), 0));
    fcoopmatNV<32, gl_ScopeSubgroup, 8, 8> m;
    coopMatLoadNV(m, rows[n].v, 0, 8, false);
    coopMatStoreNV(coopMatMulAddNV(m, m, m) * m[0], rows[0].v, 0, 8, false);
    imageAtomicAdd(counts[1], 0, m.length());
}"""
RESOURCE_EXTENSIONS = """EXT_buffer_reference EXT_nonuniform_qualifier NV_cooperative_matrix
    EXT_shader_image_load_formatted KHR_memory_scope_semantics"""
