import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiogpu._languages.opencl import split
from aiogpu._languages.text import decode
from tests.languages.opencl_driver import build, kernel_names, run

HEADER = "int base(void);\nkernel void included(global int *x) { *x = base(); }\n"
# Every kernel writes a number that tells whether it was built as in the whole source.
SHAPES = """\
// Größe: kernel void in_comment(global int *x) {
/* kernel void in_block(global int *x) { } */
#include "more.h"
int base(void) { return 1; }
#define VALUE 2
kernel void first(global int *x) { *x = VALUE; }
#undef VALUE
int between(int a) { return a + '}' - "}{"[0]; }
#define VALUE 3
__kernel
__attribute__((reqd_work_group_size(1, 1, 1)))
void
broken_up
(global int *x)
{
#pragma unroll
    for (int i = 0; i < 2; i++) *x = between(VALUE);
#define FROM_INSIDE 4
}
void __kernel reversed(global int *x) { *x = FROM_INSIDE; }
#if 0
kernel void dead(global int *x) { isn't code
#elif defined(MISSING)
kernel void absent(global int *x) { *x = -1; }
#else
kernel void present(global int *x) { *x = 5; }
#endif
kernel void optional(
#ifdef MISSING
    global float *x, int y)
#else
    global int *x)
#endif
{ *x = 6; }
#ifdef MISSING
kernel void one_head(global float *x) {
#else
kernel void other_head(global int *x) {
#endif
    *x = 7;
}
int get_eight(void) { return 8; }
int get_nine(void) { return 9; }
#define STAMP(name) kernel void name##_made(global int *x) { *x = get_##name(); }
STAMP(eight)
STAMP(nine);
#define JOIN(a, b) a##b
kernel void JOIN(pas, ted)(global int *x) { *x = 10; }
kernel void callee(global int *x);
kernel void caller(global int *x) { callee(x); *x += 1; }
kernel void callee(global int *x) { *x = 11; }
#ifdef MISSING
#define PICK(n) slow_##n()
#else
#define PICK(n) quick_##n()
#endif
int quick_way(void) { return 13; }
typedef struct { int v; } Box;
struct Pair { int a, b; };
constant int TABLE[] = {14, 15};
struct Pair make_pair(void) { struct Pair p = {TABLE[0], 0}; return p; }
kernel void picked(global int *x) { *x = PICK(way); } kernel void paired(global int *x) {
    *x = make_pair().a; }
kernel void placed(global int *x) { *x = __LINE__; }
"""
RESULTS = {
    "first": 2,
    "broken_up": 3,
    "reversed": 4,
    "present": 5,
    "optional": 6,
    "other_head": 7,
    "eight_made": 8,
    "nine_made": 9,
    "pasted": 10,
    "callee": 11,
    "caller": 12,
    "picked": 13,
    "paired": 14,
    "placed": SHAPES.count("\n"),
}
TWO = "kernel void a(global int *x) { *x = 1; }\nkernel void b(global int *x) { *x = 2; }\n"


def unit_of(plan, name):
    return next(unit for unit in plan.units if name in unit.names)


def part(text, name, **options):
    plan = split(text, **options)
    return plan.render([unit_of(plan, name)])


def fingerprint(text, name):
    plan = split(text)
    return plan.fingerprint([unit_of(plan, name)])


def test_the_driver_finds_the_same_kernels_and_results_in_the_parts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("headers")
    (folder / "more.h").write_text(HEADER)
    text = decode(SHAPES.replace("\n", "\r\n").encode("latin-1"))
    plan = split(text, {"more.h": HEADER})
    assert len(plan.units) == len(RESULTS) + 1  # and `absent`
    assert kernel_names(build(text, f"-I{folder}")) == {*RESULTS, "included"}
    # Two halves show each unit both kept and blanked, and each between unlike neighbours.
    for units in (plan.units[::2], plan.units[1::2]):
        program = build(plan.render(units), f"-I{folder}")
        expected = {name for unit in units for name in unit.names if name in RESULTS}
        called = {"callee"} if "caller" in expected else set()
        assert kernel_names(program) == expected | called | {"included"}
        assert {name: run(program, name) for name in expected} == {n: RESULTS[n] for n in expected}


def test_a_part_carries_only_the_helpers_that_it_needs():
    helpers = ["between", "get_eight", "get_nine", "quick_way", "make_pair"]
    for kernel, needed in zip(
        ["broken_up", "eight_made", "nine_made", "picked", "paired"], helpers, strict=True
    ):
        text = part(SHAPES, kernel, headers=[HEADER])
        assert [name for name in helpers if f" {name}(" in text] == [needed]
        assert "int base(void) {" in text  # the header calls it


def test_a_variable_does_not_bring_in_the_kernel_of_its_name():
    text = TWO + "kernel void c(global int *a, int b) { a[b] = b; }"
    assert part(text, "c").count("kernel") == 1


@pytest.mark.parametrize(
    ("macros", "call"),
    [
        ("", "(f)(1)"),
        ("", "f\n#if A\n(1)\n#else\n(2)\n#endif\n"),
        ("#define APPLY(g, v) g(v)", "APPLY(f, 1)"),
        ("#define ONE (1)", "f ONE"),
        ("#define APPLY(g, v) g(v)\n#define ALIAS APPLY", "ALIAS(f, 1)"),
    ],
)
def test_roundabout_calls_bring_in_their_helper(macros, call):
    text = f"{macros}\nint f(int v) {{ return v; }}\n{TWO}kernel void c() {{ {call}; }}"
    assert "int f(" in part(text, "c")


def test_unused_helpers_are_compiled_by_one_part():
    plan = split("int unused(void) { return oops; }\n" + TWO)
    assert ["oops" in plan.render([unit]) for unit in plan.units] == [True, False]


def test_neighbours_that_are_left_out_make_one_gap():
    plan = split("".join(f"// number {n}\nkernel void k{n}() {{}}\n" for n in range(50)))
    assert len(plan.gaps([plan.units[20]])) == 4


def test_columns_are_kept_in_bytes():
    text = "kernel void a() { /* é */ } kernel void b() {}"
    assert part(text, "b").encode().index(b"kernel") == text.encode().rindex(b"kernel")


def test_generated_modules_with_repeated_preambles_build_together_and_apart():
    text = "".join(
        f"// Function: {name}\n"
        "constant int BIAS = 40;\n"
        "inline int biased(int v) { return v + BIAS; }\n"
        f"__kernel void {name}(__global int* restrict x);\n"
        f"__kernel void {name}(__global int* restrict x) {{ *x = biased(2); }}\n\n"
        for name in ("add_kernel", "mul_kernel")
    )
    plan = split(text)
    assert kernel_names(build(plan.render(plan.units))) == {"add_kernel", "mul_kernel"}
    assert kernel_names(build(plan.render(plan.units[1:]))) == {"mul_kernel"}


@pytest.mark.parametrize(
    "declaration",
    [
        "global int counter;",
        "volatile __global atomic_int counter = ATOMIC_VAR_INIT(0);",
        "int counter[4];",
        "struct S { int a; } state;",
        "struct S state;",
        "constant int *cursor;",
        "global const int *global cursor;",
        "int (*rows)[4];",
        "int next(void) { static global int n; return n++; }",
        "#define STATE(n) global int n;\nSTATE(counter)",
        "#define STATE(n) global int n\nSTATE(counter);",
        "#if A\n#define STATE(n) global int n;\n#else\n#define STATE(n) long n;\n#endif\nSTATE(c)",
        "#if A\n#define SPACE constant\n#else\n#define SPACE global\n#endif\nSPACE int n = 0;",
        "#ifdef A\nglobal int counter;\n#endif",
    ],
)
def test_program_scope_variables_keep_the_source_whole(declaration):
    for plan in (split(f"{declaration}\n{TWO}"), split(TWO, [declaration])):
        assert plan.uses_globals
        assert len(plan.units) == 1


@pytest.mark.parametrize(
    "declaration",
    [
        "constant float PI = 3.14f;",
        "const sampler_t s = CLK_FILTER_NEAREST | CLK_ADDRESS_NONE;",
        "constant char *constant NAME = 0;",
        "typedef global float *Floats;",
        "struct S; struct S { global int *p; } __attribute__((packed));",
        "enum E { A = 1, B };",
        '#ifdef __cplusplus\nextern "C" {\n#endif\nint f();\n#ifdef __cplusplus\n} // C\n#endif',
        "global int *find(global int *p);",
        "static inline int f(void) { static constant int t[] = {1}; return t[0]; }",
        "#define SWAP(a, b) int t = a; a = b; b = t;",
        "#ifndef SPACE\n#define SPACE __constant\n#endif\nSPACE int n = 0;",
    ],
)
def test_constants_and_types_do_not(declaration):
    for plan in (split(f"{declaration}\n{TWO}"), split(TWO, [declaration])):
        assert not plan.uses_globals
        assert len(plan.units) == 2


@pytest.mark.parametrize(
    "code",
    [
        "#define END }\nvoid f() { END",
        "#ifdef A\nvoid f() {\n#endif\n#ifdef A\n}\n#endif",
        "#include NAME",
        "void f() <% %>",
        "ker\\\nnel void c() {}",
        "// ??/\nkernel void c() {}",
        "constant int id = __COUNTER__;",
        "void f() {",
        "#endif",
    ],
)
def test_what_cannot_be_followed_stays_whole(code):
    plan = split(text := f"{code}\n{TWO}")
    assert plan.reason
    assert [plan.render([unit]) for unit in plan.units] == [text]


@pytest.mark.parametrize(
    "code",
    [
        "#if A\n#define NAME c\n#else\n#define NAME d\n#endif\nkernel void NAME() {}",
        'kernel void c() {\n#include "body.h"\n}',
        'void f() { _Pragma("OPENCL EXTENSION cl_khr_fp64 : enable") }',
    ],
)
def test_a_function_that_cannot_be_told_apart_is_in_every_part(code):
    assert all(code in part(f"{code}\n{TWO}", name) for name in "ab")


def test_defines_name_kernels_and_call_helpers():
    text = f"int f(void) {{ return 1; }}\n{TWO}ENTRY void NAME(global int *x) {{ *x = OP(); }}"
    assert "int f(" in part(text, "c", defines={"ENTRY": "kernel", "NAME": "c", "OP": "f"})


def test_a_fingerprint_follows_the_code_and_not_its_place():
    text = "#define N 1\nint f(void) { return N; }\n" + TWO.replace("= 2", "= f()")
    before = fingerprint(text, "b")
    assert fingerprint(text.replace("*x = 1;", "\n#pragma unroll\nfor (;;);\n"), "b") == before
    assert fingerprint(f"// note\nkernel void c() {{}}\n{text}", "b") == before
    for old, new in [("N 1", "N 2"), ("return N", "return -N"), ("= f()", "= -f()")]:
        assert fingerprint(text.replace(old, new), "b") != before


def test_a_fingerprint_follows_the_place_of_code_that_uses_its_line():
    text = "#define HERE __LINE__\n" + TWO.replace("= 2", "= HERE")
    assert fingerprint("\n" + text, "b") != fingerprint(text, "b")
    assert fingerprint("\n" + text, "a") == fingerprint(text, "a")


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.booleans(), st.sets(st.integers(0, 9), max_size=3)), max_size=10))
def test_a_part_defines_all_that_it_calls(functions):
    lines = []
    for index, (is_kernel, callees) in enumerate(functions):
        calls = " ".join(f"CALL({n});" if n % 2 else f"f{n}();" for n in callees if n < index)
        lines.append(f"{'kernel ' * is_kernel}void f{index}() {{ {calls} }}")
    text = "\n".join(["#define CALL(n) f##n()", *lines])
    plan = split(text)
    assert sum(len(unit.names) for unit in plan.units) == text.count("kernel")
    assert plan.render(plan.units) == text
    for unit in plan.units:
        source = plan.render([unit])
        for kept, line in zip(source.split("\n"), text.split("\n"), strict=True):
            assert kept == line or not kept.strip()
        defined = set(re.findall(r"void f(\d)", source))
        assert set(re.findall(r"(?:CALL\(|\bf)(\d)", source)) == defined
        assert {name[1:] for name in unit.names} <= defined
