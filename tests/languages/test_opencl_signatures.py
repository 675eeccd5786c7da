import pyopencl as cl
import pytest

from aiogpu._backends.opencl.signatures import read_signatures
from aiogpu._languages.opencl.declarations import Declarations
from aiogpu._languages.opencl.probe import Probe
from aiogpu._languages.opencl.signatures import Argument, base_name, make_signature
from aiogpu._languages.opencl.usage import mark_unused
from aiogpu._languages.signature import ImageType
from tests.languages.opencl_driver import build, context

HEADER = """
#ifndef SHAPES_H
#define SHAPES_H
#define WITH_TAG 1
typedef struct Point { float x, y; } Point;
#endif
"""
TYPES = """
#include "shapes.h"
typedef REAL real;
#if __OPENCL_C_VERSION__ >= 100
typedef short index;
typedef struct { int now; } Versioned;
#else
typedef long index;
typedef struct { float old; char older; } Versioned;
#endif
typedef uchar3 rgb;
typedef half storage;
typedef enum { LEFT = -1, RIGHT } Side;
typedef float Row[3];
typedef Point Place;
typedef sampler_t Sampler;
#define ALIGNED(n) __attribute__((aligned(n)))
#define COUNT (1 + 1)
struct Body {
    char flag;
    float3 velocity;
    Place path[COUNT];
    Row rows[2];
    struct { short low, high; } range;
#if WITH_TAG
    uchar tag;
#endif
#ifdef NOT_DEFINED
    uchar absent;
#endif
    real mass;
};
typedef struct __attribute__((packed)) { char a; int b; } Packed;
typedef struct { char a; int b ALIGNED(16); } ALIGNED(64) Wide;
typedef union { int i; float f; } Either;
#define MORE char hidden;
typedef struct { char a; MORE int b; } Hidden;
#define FLEETING
typedef struct {
    char a;
#ifdef FLEETING
    char b;
#endif
    int c;
} Unstable;
#undef FLEETING
#define MAKE(name) typedef struct { int a; } name;
MAKE(Made)
kernel void scalars(real r, index i, rgb c, Side s, global const real *p, global storage *h,
                    global size_t *z) {}
kernel void structs(struct Body body, Packed packed, global Wide *wide, Versioned versioned) {}
kernel void murky(Either either, Hidden hidden, Unstable unstable, Made made) {}
kernel void sampled(Sampler s) {}
#define real int
"""
PLAIN = """
kernel __attribute__((reqd_work_group_size(4, 2, 1)))
void plain(global const float *a, constant int *b, global unsigned int *restrict c,
           local float4 *d, float3 e, unsigned char f, global void *g, global float *const h,
           global char2 (*i)[3][8]) {}
kernel void pictures(read_only image2d_t picture, sampler_t how) {}
"""


def signatures_of(text, headers=None, options=""):
    probes = []

    def build_probe(extra):
        probes.append(extra)
        return build(text + extra, options)

    program = build(text, options)
    found = read_signatures(context(), program, text, headers or {}, build_probe)
    return {signature.name: signature for signature in found}, probes


@pytest.fixture(scope="module")
def declared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("headers")
    (folder / "shapes.h").write_text(HEADER)
    found, probes = signatures_of(TYPES, {"shapes.h": HEADER}, f"-DREAL=float -I{folder}")
    assert len(probes) == 1
    return found


def types_of(signature):
    return {parameter.name: parameter.type for parameter in signature.parameters}


def layout(struct):
    return [(member.name, member.offset, member.type.size) for member in struct.members]


def test_builtin_types_need_no_probe():
    found, probes = signatures_of(PLAIN)
    assert not probes
    assert found["plain"].local_size == (4, 2, 1)
    assert not found["plain"].unsupported
    assert [(p.kind, p.type.name, p.type.size, p.readonly) for p in found["plain"].parameters] == [
        ("buffer", "float", 4, True),
        ("buffer", "int", 4, True),
        ("buffer", "uint", 4, False),
        ("local", "float4", 16, False),
        ("value", "float3", 16, False),
        ("value", "uchar", 1, False),
        ("buffer", "void", 0, False),
        ("buffer", "float", 4, False),
        ("buffer", "char2[3][8]", 48, False),
    ]
    assert found["pictures"].local_size is None
    assert str(found["pictures"]) == "pictures(image2d_t picture, sampler_t how)"


def test_typedefs_are_what_the_compiler_made_of_them(declared):
    types = types_of(declared["scalars"])
    assert [types[name].dtype for name in "risphz"] == ["f4", "i2", "i4", "f4", "f2", "u8"]
    assert types["r"].name == "real"
    assert (types["c"].size, types["c"].count, types["c"].element.dtype) == (4, 3, "u1")
    assert [(p.kind, p.type.name) for p in declared["sampled"].parameters] == [
        ("sampler", "Sampler")
    ]


def test_struct_layouts(declared):
    types = types_of(declared["structs"])
    assert layout(types["body"]) == [
        ("flag", 0, 1),
        ("velocity", 16, 16),
        ("path", 32, 16),
        ("rows", 48, 24),
        ("range", 72, 4),
        ("tag", 76, 1),
        ("mass", 80, 4),
    ]
    assert types["body"].size == 96
    _, _, path, rows, range_, _, mass = (member.type for member in types["body"].members)
    assert (path.count, path.stride, layout(path.element)) == (2, 8, [("x", 0, 4), ("y", 4, 4)])
    assert (rows.count, rows.element.count, rows.element.element.dtype) == (2, 3, "f4")
    assert layout(range_) == [("low", 0, 2), ("high", 2, 2)]
    assert mass.dtype == "f4"
    assert (layout(types["packed"]), types["packed"].size) == ([("a", 0, 1), ("b", 1, 4)], 5)
    assert (layout(types["wide"]), types["wide"].size) == ([("a", 0, 1), ("b", 16, 4)], 64)
    assert layout(types["versioned"]) == [("now", 0, 4)]


def test_what_cannot_be_known_is_opaque_with_its_size(declared):
    found = [(each.kind, each.size) for each in types_of(declared["murky"]).values()]
    assert found == [("opaque", 4), ("opaque", 8), ("opaque", 8), ("opaque", 4)]


def test_a_type_that_cannot_be_probed_costs_no_other():
    text = "typedef int n; struct Never; kernel void k(global struct Never *p, n count) {}"
    types = types_of(signatures_of(text)[0]["k"])
    assert (types["p"].kind, types["count"].dtype) == ("opaque", "i4")


def test_the_probe_builds_as_strict_opencl_c_1_2():
    text = "typedef struct { float2 at; int n[2]; } S; kernel void k(global S *s) {}"
    types = types_of(signatures_of(text, options="-cl-std=CL1.2 -Werror")[0]["k"])
    assert layout(types["s"]) == [("at", 0, 8), ("n", 8, 8)]


@pytest.mark.parametrize("named", [True, False])
def test_a_member_whose_condition_changes_after_its_header_is_not_guessed(named):
    header = "typedef struct { char a;\n#ifndef LATE\nchar b;\n#endif\nint c; } S;"
    found = Declarations('#include "s.h"\n#define LATE\n', {"s.h": header} if named else [header])
    assert [each.members for each in found.types["S"]] == [None]


def test_a_failing_probe_leaves_types_opaque():
    text = "typedef int n; struct Never; kernel void k(global struct Never *p, n count) {}"

    def refuse(extra):
        raise cl.RuntimeError("no")

    (found,) = read_signatures(context(), build(text), text, {}, refuse)
    assert [parameter.type.kind for parameter in found.parameters] == ["opaque", "opaque"]


@pytest.mark.parametrize("levels", [20, 48, 2000])
def test_a_struct_that_doubles_at_each_level_is_not_probed(levels):
    text = "typedef struct {} E0; typedef int fine;" + "".join(
        f"typedef struct {{ E{i} a, b; }} E{i + 1};" for i in range(levels)
    )
    probe = Probe([f"E{levels}", "fine"], Declarations(text))
    assert list(probe.read([0] * probe.count)) == ["fine"]
    assert "E0" not in probe.source


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("unsigned int*", "uint"),
        ("const __global float *", "float"),
        ("signed char", "char"),
        ("float __attribute__((ext_vector_type(4)))*", "float4"),
        ("struct  globals*", "struct globals"),
    ],
)
def test_spellings_of_drivers(spelling, name):
    assert base_name(spelling) == name


def test_images_have_a_shape_and_an_access():
    text = """#define TARGET __write_only image2d_array_t
        kernel void k(image1d_t a, read_only image1d_array_t b, write_only image1d_buffer_t c,
                      read_write image2d_t d, TARGET e, __read_only image3d_t f, sampler_t g) {}"""
    found, probes = signatures_of(text, options="-cl-std=CL3.0")
    assert not probes
    assert not found["k"].unsupported
    assert [(p.kind, p.readonly, p.image) for p in found["k"].parameters] == [
        ("image", True, ImageType("1d")),
        ("image", True, ImageType("1d", layered=True)),
        ("image", False, ImageType("texels", storage=True, writes=True)),
        ("image", False, ImageType("2d", storage=True, reads=True)),
        ("image", False, ImageType("2d", layered=True, storage=True, writes=True)),
        ("image", True, ImageType("3d")),
        ("sampler", True, None),
    ]
    (marked,) = mark_unused([found["k"]], text, [], [])
    assert not any(p.unused for p in marked.parameters)


def test_a_plain_typedef_of_an_image_needs_no_probe():
    text = """#define VOLUME image3d_t
        typedef VOLUME In; typedef write_only image2d_t Out;
        kernel void k(In a, Out b) {}"""
    found, probes = signatures_of(text)
    assert not probes
    assert [(p.type.name, p.image) for p in found["k"].parameters] == [
        ("In", ImageType("3d")),
        ("Out", ImageType("2d", storage=True, writes=True)),
    ]


def test_a_typedef_of_a_typedef_keeps_its_access():
    text = """typedef write_only image2d_t A; typedef read_write image2d_t B;
        typedef A Out; typedef B Both; kernel void k(Out a, Both b) {}"""
    found = signatures_of(text, options="-cl-std=CL3.0")[0]["k"].parameters
    assert [(p.image.reads, p.image.writes) for p in found] == [(False, True), (True, False)]


@pytest.mark.parametrize("flat", [0, 1])
def test_the_compiler_says_which_branch_a_typedef_is_from(flat):
    text = """#pragma OPENCL EXTENSION cl_khr_3d_image_writes : enable
        #if FLAT
        typedef image2d_t In; typedef global float *Out; typedef int How;
        #else
        typedef image1d_t In; typedef write_only image3d_t Out; typedef sampler_t How;
        #endif
        #define MAKE(n) typedef write_only image##n##d_t Made##n;
        MAKE(3)
        kernel void k(In a, Out b, How c, Made3 d) {}"""
    found = signatures_of(text, options=f"-DFLAT={flat}")[0]["k"].parameters
    assert [p.image.shape if p.image else p.kind for p in found] == (
        ["2d", "buffer", "value", "3d"] if flat else ["1d", "3d", "sampler", "3d"]
    )


@pytest.mark.parametrize(
    ("argument", "kind"),
    [
        (Argument("p", "__write_only image2d_t", "global", access="write_only"), "image"),
        (Argument("p", "image2d_t", "private", access="read_only"), "image"),
        (Argument("p", "const sampler_t", "constant"), "sampler"),
        (Argument("p", "float*", "global", access="read_write"), "buffer"),
        (Argument("p", "int", "private", access="read_only"), "value"),
    ],
)
def test_other_ways_in_which_a_driver_may_describe_an_argument(argument, kind):
    assert make_signature("k", [argument], {}, {}).parameters[0].kind == kind


@pytest.mark.parametrize(
    ("argument", "what"),
    [
        (Argument("p", "int", "global", pipe=True, access="read_only"), "a pipe"),
        (Argument("p", "queue_t"), "a queue_t"),
        (Argument("p", "image2d_depth_t", "global", access="read_only"), "a depth image"),
        (Argument("p", "image2d_msaa_t", "global", access="read_only"), "a multisampled image"),
        (Argument("p", "imagery", "global", access="read_only"), "an image of an unknown kind"),
    ],
)
def test_what_is_unsupported(argument, what):
    assert make_signature("k", [argument], {}, {}).unsupported == f"argument 'p' is {what}"


def test_an_atomic_has_the_type_that_it_holds():
    found = make_signature("k", [Argument("n", "atomic_uint*", "global")], {}, {})
    assert found.parameters[0].type.dtype == "u4"
