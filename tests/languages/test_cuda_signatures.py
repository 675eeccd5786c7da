"""What is read from NVRTC's output: kernels, their parameters, and the layout of types."""

import functools

import numpy as np
import pytest

from aiogpu._arguments import values
from aiogpu._arguments.parameters import describe
from aiogpu._building.nvrtc.compiler import Compiler
from aiogpu._building.nvrtc.program import compile_program
from aiogpu._building.request import Source
from aiogpu._building.sources import read_bundle
from aiogpu._errors import BuildError
from aiogpu._languages.cuda.signatures import read_program
from tests.building.cuda_bench import target

pytestmark = pytest.mark.needs("cuda")


@functools.cache
def compiler():
    return Compiler(target())


def kernels(text, *instances, architecture="90"):
    bundle = read_bundle(Source(text, instances=instances), "cuda")
    _, program = compile_program(compiler(), bundle, architecture, [], relocatable=False)
    return {each.name: each for each in program.signatures}


def dtypes(kernel):
    return {name: each.dtype for name, each in describe(kernel.parameters).items()}


def test_kernels_are_found_however_they_are_declared():
    found = kernels(
        """#define MAKE(name) __global__ void name##_made() {}
        MAKE(macro)
        extern "C" { __global__ void plain(int n) {} }
        namespace outer { namespace inner { __global__ void k() {} } __global__ void k() {} }
        namespace { __global__ void hidden() {} }
        static __global__ void own() {}
        __global__ void declared();
        __device__ __noinline__ int helper() { return 1; }
        // __global__ void comment() {}
        __global__ void __launch_bounds__(64) twin(float *y) {}
        __global__ void twin(const int *y, int n) {}
        template <class T> __global__ void idle(T) {}
        template <int N> __global__ void fixed() {}
        template __global__ void fixed<3>();"""
    )
    assert set(found) == {
        *("macro_made", "plain", "outer::inner::k", "outer::k", "hidden", "own", "fixed<3>"),
        *("twin(float*)", "twin(const int*, int)"),
    }
    assert found["plain"].symbol == "plain"
    assert found["outer::inner::k"].symbol == "_ZN5outer5inner1kEv"


def test_instances_keep_the_users_spelling():
    names = ("ns::scale<float>", "ns::scale< real >", "ns::scale<int, 2>", "pack<int, float *>")
    found = kernels(
        """typedef float real;
        namespace ns { template <class T, int N = 1> __global__ void scale(T *y, T a) {} }
        template <class... T> __global__ void pack(int, int local, T... rest) {}""",
        *names,
    )
    assert tuple(found) == names
    assert found[names[0]].symbol == found[names[1]].symbol != found[names[2]].symbol
    assert str(found[names[2]]) == "ns::scale<int, 2>(int *y, int a)"
    assert list(dtypes(found[names[3]])) == ["arg0", "local_2", "rest0", "rest1"]


def test_only_a_pointer_to_const_is_readonly():
    (kernel,) = kernels(
        """typedef const float *Input; typedef float *Output; typedef const int Fixed;
        __global__ void k(const float *__restrict__ a, Input b, Fixed *c, const float (*d)[3],
            const void *e, float *const f, const Output g, volatile int *h, void *i) {}"""
    ).values()
    assert {p.kind for p in kernel.parameters} == {"buffer"}
    assert "".join(p.name for p in kernel.parameters if p.readonly) == "abcde"
    assert (dtypes(kernel)["d"], dtypes(kernel)["e"]) == (np.dtype(("f4", 3)), np.dtype("u1"))


def test_numbers_and_vectors():
    table = {
        "bool": "u1",
        "signed char": "i1",
        "unsigned short": "u2",
        "int": "i4",
        "unsigned": "u4",
        "long long": "i8",
        "size_t": "u8",
        "float": "f4",
        "const double": "f8",
        "half": "f2",
        "__nv_bfloat16": "V2",
        "Plain": "i4",
        "Small": "u1",
        "Signed": "i2",
        "Wide": "u4",
        "float3": ("f4", 3),
        "uchar4": ("u1", 4),
        "double2": ("f8", 2),
        "half2": ("f2", 2),
        "cuFloatComplex": "c8",
        "cuDoubleComplex": "c16",
    }
    listed = ", ".join(f"{name} v{at}, {name} *p{at}" for at, name in enumerate(table))
    (kernel,) = kernels(
        f"""#include <cuda_fp16.h>\n#include <cuda_bf16.h>\n#include <cuComplex.h>
        enum Plain {{ A }}; enum class Small : unsigned char {{ B = 200 }};
        enum class Signed : short {{ C = -1 }}; enum Wide : unsigned {{ D = 0x80000000 }};
        __global__ void k({listed}) {{}}"""
    ).values()
    assert list(dtypes(kernel).values()) == [
        np.dtype(each) for each in table.values() for _ in "vp"
    ]
    assert [p.kind for p in kernel.parameters] == ["value", "buffer"] * len(table)


def test_the_standard_librarys_complex_numbers():
    (kernel,) = kernels(
        """#include <cuda/std/complex>
        __global__ void k(cuda::std::complex<float> *y, cuda::std::complex<double> a) {}"""
    ).values()
    assert dtypes(kernel) == {"y": np.dtype("c8"), "a": np.dtype("c16")}
    assert values.pack(1 + 2j, kernel.parameters[1].type) == np.complex128(1 + 2j).tobytes()


@pytest.mark.parametrize("generation", ["oldest", "newest"])
def test_structs_have_the_compilers_layout(generation):
    from cuda.bindings import nvrtc

    known = nvrtc.nvrtcGetSupportedArchs()[1]
    (kernel,) = kernels(
        """struct Base { char tag; }; struct Empty {};
        template <class T, int N> struct Row { T items[N]; static const int count = N; };
        typedef struct Body : Base, Empty {
            float3 at; float4 speed; double m[2][3]; Row<short, 3> row; struct { bool on; } flags;
            union { int bits; float real; }; Body *next;
          private:
            int secret;
        } Body;
        #pragma pack(1)
        struct Packed { char c; int n; };
        __global__ void k(Body *bodies, Packed packed) {}""",
        architecture=str(min(known) if generation == "oldest" else max(known)),
    ).values()
    body, packed = dtypes(kernel).values()
    assert body == np.dtype(
        {
            "names": ["tag", "at", "speed", "m", "row", "flags", "bits", "next", "secret"],
            "formats": [
                *(body["tag"], ("f4", 3), ("f4", 4), ("f8", (2, 3))),
                *([("items", "i2", 3)], [("on", "u1")], "V4", "u8", "i4"),
            ],
            "offsets": [0, 4, 16, 32, 80, 86, 88, 96, 104],
            "itemsize": 112,
        }
    )
    assert (packed.itemsize, packed.fields["n"][1]) == (5, 1)


def test_what_has_no_plain_layout_is_opaque():
    (kernel,) = kernels(
        """struct Bits { int a : 3, b : 5; }; union Either { int n; double x; }; struct Unknown;
        struct A { int n; }; struct Shadow : A { int n; }; struct Empty {};
        __global__ void k(Bits bits, Either either, Shadow shadow, Empty empty, Unknown *p) {}"""
    ).values()
    assert [(p.type.kind, p.type.size) for p in kernel.parameters] == [
        ("opaque", size) for size in (4, 8, 8, 1, 0)
    ]


def test_a_type_that_doubles_at_each_level_is_cut_short():
    levels = "".join(f"struct S{i + 1} {{ S{i} a, b; }};" for i in range(18))
    (kernel,) = kernels(
        f"struct S0 {{ char c; }}; {levels} __global__ void k(S18 *y) {{}}"
    ).values()
    assert dtypes(kernel)["y"].itemsize == 1 << 18
    assert repr(dtypes(kernel)["y"]).count("'c'") <= 1 << 16


@pytest.mark.parametrize(
    ("declaration", "what"),
    [
        ("void (*p)(int)", "a pointer to a function"),
        ("const int &p", "a reference"),
        ("Views p", "a struct that holds a pointer"),
        ("Derived p", "a struct that holds a pointer"),
        ("cudaTextureObject_t p", "a texture image"),
        ("cudaSurfaceObject_t p", "a surface image"),
    ],
)
def test_addresses_and_handles_are_refused(declaration, what):
    found = kernels(
        f"""struct View {{ int n; float *data; }}; struct Views {{ View each[2]; }};
        struct Derived : View {{ int more; }};
        __global__ void k(int n, {declaration}) {{}} __global__ void other(int n) {{}}"""
    )
    assert found["k"].unsupported == f"argument 'p' is {what}"
    assert [p.kind for p in found["k"].parameters] == ["value", "unsupported"]
    assert found["other"].unsupported == ""


def test_pointers_in_a_buffer_are_addresses():
    found = kernels(
        """struct Node { int n; const Node *next; };
        __global__ void k(float **rows, const float *const *fixed, Node *nodes) {}
        __global__ void plain(float *y) {}"""
    )
    rows, fixed, nodes = found["k"].parameters
    assert [(p.kind, p.readonly, p.type.dtype, p.type.address) for p in (rows, fixed)] == [
        ("buffer", False, "u8", "writable"),
        ("buffer", True, "u8", "readonly"),
    ]
    assert nodes.type.members[1].type.address == "readonly"
    assert dtypes(found["k"])["nodes"]["next"] == "u8"
    assert (found["k"].uses_addresses, found["plain"].uses_addresses) == (True, False)


def test_unused_parameters():
    listed = ", ".join(f"int n{at}" for at in range(1, 12))
    (kernel,) = kernels(
        f"""struct S {{ int a[9]; }};
        __global__ void k(int *y, {listed}, S s, const int *x) {{ y[0] = s.a[n10]; }}"""
    ).values()
    assert [p.name for p in kernel.parameters if not p.unused] == ["y", "n10", "s"]


def test_dynamic_shared_memory_is_needed_where_it_is_reached():
    found = kernels(
        """#include <cuda_fp16.h>
        extern __shared__ int pool[];
        __global__ void halves(half *y) { half v = y[0] + y[1]; y[0] = v + half(pool[int(v)]); }
        __device__ __noinline__ int peek(int i) { return pool[i]; }
        __global__ void direct(int *y) { extern __shared__ int own[]; y[0] = own[y[1]]; }
        __global__ void through(int *y) { y[0] = peek(y[1]); }
        __global__ void fixed(int *y) { __shared__ int s[4]; s[y[0]] = 1; y[0] = s[y[1]]; }"""
    )
    needing = {name for name, each in found.items() if each.needs_local}
    assert needing == {"direct", "through", "halves"}


@pytest.mark.parametrize(
    ("outside", "inside", "shared"),
    [
        ("__device__ int v[2];", "", True),
        ("__managed__ int v[2];", "", True),
        ("namespace { __device__ int v[2]; }", "v[y[1]]++;", True),
        ("", "static int v[2]; v[y[1]]++;", True),
        (
            "__device__ int f(int i) { static const int v[3] = {1, 2, 5}; return v[i]; }",
            "static int m = 0, v[2]; v[f(y[1])]++;",
            True,
        ),
        ("__device__ const int v[2] = {1, 2};", "", False),
        ("__constant__ int v[2] = {1, 2};", "", False),
        ("", "static const int v[3] = {1, 2, 5};", False),
        ("", '__shared__ int v[2]; printf("%f", sinf(y[1]) + sin(1.0 * y[2])); assert(y);', False),
    ],
)
def test_only_writable_variables_are_shared(outside, inside, shared):
    found = kernels(f"{outside} __global__ void k(int *y) {{ {inside} y[0] = v[y[0]]; }}")
    assert found["k"].uses_globals == shared


def test_descriptions_that_disagree_with_the_code_are_refused():
    def ptx(member, *options):
        text = f'struct S {{ {member} a; }}; extern "C" __global__ void k(S s) {{}}'
        return compiler().compile(text, ["-arch=compute_90", *options]).ptx

    assert read_program(ptx("int"), ptx("int", "-G"), {}).signatures[0].name == "k"
    with pytest.raises(BuildError, match=r"their sizes are \[4\]"):
        read_program(ptx("int"), ptx("double", "-G"), {})
    with pytest.raises(BuildError, match="did not describe"):
        read_program(ptx("int"), ptx("int"), {})
