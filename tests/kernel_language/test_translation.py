"""What needs no device: errors with their places, and the text."""

import dataclasses
import re
import subprocess
import sys

import pytest

import aiogpu
from aiogpu._building.python_kernels import usual_machine
from aiogpu._languages.python.capture import Capture
from aiogpu._languages.python.request import Form, Request
from aiogpu._languages.python.translation import translate
from tests.building.cuda_bench import CudaBench
from tests.kernel_language import programs
from tests.kernel_language.test_launching import count, reverse_groups
from tests.kernel_language.test_math import OF_ONE
from tests.kernel_language.test_same_answers import program_of_expressions

FORMS = [Form("float32", 1), Form("int32", 2), Form("uint64"), Form("int32")]
AROUND = """

TABLE = np.ones(3)
def again(n): return again(n)
def maybe(n):
    if n: return 1
def entry(x, grid, big, n):
    i = lang.index()
"""


def translated(function, forms=FORMS, backend="opencl", debug=False, **machine):
    described = dataclasses.replace(usual_machine(backend), **machine)
    (capture := Capture(function)).find_sources()
    return translate(Request(capture.describe(), forms, described, debug))


@pytest.mark.parametrize(
    ("line", "at", "message"),
    [
        ("print(i)", "print", "can't call `print`"),
        ("x[i] = np.sqrt(n)", "np.sqrt", "use `math.sqrt`"),
        ("x[i] = 1 + missing", "missing", "'missing' is not defined"),
        ("größe = [1, 2]", "[1", r"use `lang.private"),
        ("x[i] = TABLE[0]", "TABLE", "pass it as a buffer"),
        ("x[i] = 'a'", "'a'", "only real numbers"),
        ("x[i] = x[1:]", "1:", "pass a view"),
        ("x[i] = x[-1]", "x[-1]", r"write `x.shape\[0\] - 1`"),
        ("x[i] = x[n / 2]", "x[n", "divide with `//`"),
        ("x[i] = grid[i][0]", "grid", "2 dimensions"),
        ("x[i] = x + 1", "x + 1", r"index it, as in `x\[i\]`"),
        ("x[i] = n * 4000000000", "n *", "4000000000 doesn't fit int32"),
        ("x[i] = big * (1 if n else -1)", "big", "-1 doesn't fit uint64"),
        ("return ()", "return", "empty tuple"),
        ("x[i] = big + n", "big", "no type holds both uint64 and int32"),
        ("x[i] = x[i] << 1", "x[i] <", "takes integers"),
        ("x[i] = 1 // 0", "1 //", "by zero"),
        ("x[i] = 9**9**9", "9**9**9", "too large"),
        ("x[i] = later; later = 1", "later;", "read before"),
        ("x[i] = math.factorial(n)", "math", "no `math.factorial`"),
        ("x[i] = lang.index(0)", "lang", "number of dimensions"),
        ("a, b = lang.index()", "a, b", "can't go to 2 names"),
        ("tile = lang.shared(n, np.int32)", "lang", "known when the kernel is built"),
        ("tile = lang.shared(1 << 20, np.int32)", "lang", "4,194,304 bytes"),
        ("lang.atomic_max(x, i, 1)", "lang", "takes integers of 32 or 64 bits"),
        ("lang.atomic_add(x[i], 1)", "lang", r"atomic_add\(array, index, value\)"),
        ("for value in x: pass", "x:", "only over `range`"),
        ("for k in range(0, 4, 0): pass", "range", "can't be 0"),
        ("total: float = 0", "total", "by a cast"),
        ("assert n", "assert", "debug=True"),
        ("x = grid", "x =", "assigned more than once"),
        ("return n", "return", "returns nothing"),
    ],
)
def test_an_error_has_the_file_the_line_and_a_caret(line, at, message, tmp_path):
    module = programs.load(tmp_path, "faulty", f"{AROUND}    {line}\n")
    with pytest.raises(aiogpu.BuildError, match=message) as caught:
        translated(module.entry)
    column = 4 + line.index(at)
    (place,) = caught.value.diagnostics
    assert (place.file, place.line, place.column) == (str(tmp_path / "faulty.py"), 12, column + 1)
    assert f"\n        {line}\n    {' ' * column}^" in str(caught.value)


@pytest.mark.parametrize(
    ("call", "line", "message"), [("again", 7, "no recursion"), ("maybe", 9, "add one")]
)
def test_an_error_in_a_helper_shows_the_call_too(call, line, message, tmp_path):
    module = programs.load(tmp_path, "faulty", f"{AROUND}    x[i] = {call}(n)\n")
    with pytest.raises(aiogpu.BuildError, match=message) as caught:
        translated(module.entry)
    assert [(d.severity, d.line) for d in caught.value.diagnostics] == [
        ("error", line),
        ("note", 12),
    ]


def test_a_type_that_the_device_lacks_is_named(tmp_path):
    module = programs.load(tmp_path, "wide", f"{AROUND}    x[i] = np.float64(n)\n")
    with pytest.raises(aiogpu.UnsupportedError, match=r"wide.py:12:12: error: .* has no float64"):
        translated(module.entry, features=["int64"])


@pytest.mark.parametrize(
    "edit", [("n - i", "n + i "), ("n - i", "i - n "), ("not n", "n"), ("        n =", "    n =")]
)
def test_a_file_that_has_been_edited_is_not_taken_for_the_function(edit, tmp_path):
    text = "    if not n:\n        x[i] = n - i\n        n = 2\n    x[0] = n\n"
    module, path = programs.load(tmp_path, "edited", AROUND + text), tmp_path / "edited.py"
    path.write_text(path.read_text().replace(text, text.replace(*edit)))
    with pytest.raises(aiogpu.BuildError, match=r"edited.py has changed since 'entry' was defined"):
        translated(module.entry)


def test_only_an_objects_static_methods_can_be_called(tmp_path):
    text = """
class Tools:
    scale = 2
    @staticmethod
    def double(a): return 2 * a
    def add(self, a=1): return a
TOOLS = Tools()
def scale_of(tools): return tools.scale
def static(x): x[0] = TOOLS.double(x[0]) + Tools.double(TOOLS.scale)
def method(x): x[0] = TOOLS.add(x[0])
def passes(x): x[0] = scale_of(TOOLS)
"""
    module = programs.load(tmp_path, "tools", text)
    assert "double_" in translated(module.static, FORMS[:1]).text
    for function, message in [(module.method, "can't call"), (module.passes, "pass that itself")]:
        with pytest.raises(aiogpu.BuildError, match=message):
            translated(function, FORMS[:1])


def test_a_function_with_no_source_is_refused():
    scope = {}
    exec("def entry(x): pass", scope)
    with pytest.raises(aiogpu.BuildError, match="can't find the source of 'entry'"):
        aiogpu.kernel(scope["entry"])


@pytest.mark.processes
def test_the_users_process_translates_nothing(selector, tmp_path):
    (tmp_path / "program.py").write_text(
        "import sys, aiogpu\n"
        "async def main():\n"
        "    async with aiogpu.open(sys.argv[1]) as gpu:\n"
        "        x = await aiogpu.ops.elementwise(lambda a: a + 2, await gpu.zeros(1, 'i4'))\n"
        "        print(await x.read(), 'aiogpu._languages.python.translation' in sys.modules)\n"
        "aiogpu.blocking(main())\n"
    )
    done = subprocess.run(
        [sys.executable, "program.py", selector], cwd=tmp_path, capture_output=True
    )
    assert done.stdout.split() == [b"[2]", b"False"], done.stderr


def test_the_text_keeps_the_users_names_and_loops(tmp_path):
    text = f"{AROUND}    for row in range(4):\n        x[i] += grid[row, i]\n"
    entry = programs.load(tmp_path, "plain", text).entry
    for backend, hint in [
        ("opencl", "#pragma unroll"),
        ("cuda", "#pragma unroll"),
        ("vulkan", "[[unroll]]"),
    ]:
        made = translated(entry, backend=backend)
        assert f"{hint}\n    for (row_ = 0; row_ < 4; row_ += 1) {{" in made.text
        assert (made.bound, made.written) == ([0, 1], [0])


@pytest.mark.needs("glslangValidator", "spirv-dis")
def test_no_float_operation_on_vulkan_may_be_fused_or_reordered(tmp_path):
    """CPU drivers would give the same results if it were."""
    calls = "".join(f"    x[i] += math.{name}(x[n] * 3 + 1)\n" for name in OF_ONE)
    text = f"{AROUND}{calls}    while x[int(x[0] * 2 + 1)] * 2 + 1 > 0: x[0] -= 1\n"
    entry = programs.load(tmp_path, "calls", text).entry
    (tmp_path / "a.comp").write_text(translated(entry, backend="vulkan").text)
    compile_ = ["glslangValidator", "-V", "--target-env", "vulkan1.1", "a.comp", "-o", "a.spv"]
    subprocess.run(compile_, cwd=tmp_path, check=True)
    listing = subprocess.check_output(["spirv-dis", "a.spv"], cwd=tmp_path, text=True)
    operations = set(re.findall(r"(%\w+) = OpF(?:Add|Sub|Mul|Div)", listing))
    assert len(operations) > 100
    assert operations <= set(re.findall(r"(%\w+) NoContraction", listing))


@pytest.mark.needs("cuda")
def test_nvrtc_takes_the_text(tmp_path):
    _, _, expressions = program_of_expressions(0, programs.DTYPES)
    arrays = [Form(each.name, 2) for each in programs.DTYPES]
    calls = "".join(
        f"    x[i] += math.{name}(x[n]) + math.{name}(np.float64(n))\n" for name in OF_ONE
    )
    cases = [
        (
            programs.load(tmp_path, "drawn", expressions).entry,
            [*arrays, *arrays, Form("float32", 1)],
        ),
        (programs.load(tmp_path, "calls", AROUND + calls).entry, FORMS),
        (count.__wrapped__, [Form("int64", 3), Form("int32", 1)]),
        (reverse_groups.__wrapped__, [Form("float64", 1, True)]),
    ]
    with CudaBench(tmp_path) as bench:
        for function, forms in cases:
            made = translated(function, forms, "cuda")
            (signature,) = bench.build(made.text, options=made.options).signatures.values()
            values = [each.name for each in signature.parameters if each.kind == "value"]
            assert values == [field.name for field in made.fields]


@pytest.mark.parametrize(
    ("line", "inputs"),
    [
        ("x[i] = grid[i, len(grid) - 1] + grid.size  # not grid", {"grid"}),
        ("x[i] += grid[i, 0]", {"grid"}),
        ("n, grid[0, int(x[i])] = 1, 2", {"x"}),
        ("x[i], grid[\n0, 0\n] = 1, 2", set()),
        ("(grid)[0, 0] = x[0]", {"x"}),
        ("other = x; other[0] = grid[0, 0]", {"grid"}),
        ("lang.atomic_add(\nx, 0, grid[0, 0])", {"grid"}),
        ("größe = 1; x[0] = 1", set()),
    ],
)
def test_inputs_are_told_before_the_translation(line, inputs, tmp_path):
    entry = programs.load(tmp_path, "glance", f"{AROUND}    {line}\n").entry
    (capture := Capture(entry)).find_sources()
    assert capture.inputs() & {"x", "grid"} == inputs


@pytest.mark.parametrize(
    ("lines", "is_suspect"),
    [
        (["if x[i] > 0: lang.barrier()"], True),
        (["for k in range(n):", "    lang.barrier()", "    if k > i: return"], True),
        (["if lang.group_index() > n: return", "lang.barrier()"], False),
        (["lang.barrier()", "if i > n: return", "x[i] = 0"], False),
    ],
)
def test_a_barrier_that_some_may_miss(lines, is_suspect, tmp_path):
    module = programs.load(tmp_path, "missed", AROUND + "".join(f"    {each}\n" for each in lines))
    assert bool(translated(module.entry).warnings) == is_suspect


@pytest.mark.parametrize(
    ("lines", "fences"),
    [
        ("x[i] = 1; lang.barrier(); lang.barrier()", [True, False]),
        ("v = x[i]; lang.barrier(); x[n] = v", [True]),
        ("v = grid[i, i]; lang.barrier(); x[i] += v", [False]),
        ("for k in range(n): lang.barrier(); x[k] = 1", [True]),
        ("x[i] = 1|if n: lang.barrier()|lang.barrier()", [True, True]),
        ("x[i] = 1; wait()", [True]),
        ("put(x); lang.barrier()", [True]),
    ],
)
def test_a_barrier_on_vulkan_orders_buffers_only_where_it_must(lines, fences, tmp_path):
    body = "".join(f"    {line}\n" for line in lines.split("|"))
    helpers = "def wait(): lang.barrier()\ndef put(x): x[0] = 1\n"
    module = programs.load(tmp_path, "fenced", AROUND + body + helpers)
    text = translated(module.entry, backend="vulkan").text
    assert ["Memory" in line for line in text.splitlines() if "barrier();" in line] == fences


def test_a_load_in_a_nested_choice_stays_behind_its_guard(tmp_path):
    line = "    a, b = (0 if n >= x.size else 1 if x[n] > 0 else 2), 5\n    x[0] = a + b\n"
    text = translated(programs.load(tmp_path, "guarded", AROUND + line).entry).text
    assert re.search(r"} else {\n +t_\w* = x_\[", text)


def test_a_function_whose_code_depends_on_the_modules_imports_is_found(tmp_path):
    """From Python 3.13 on, its last line is copied into each branch unless `lang` is imported."""
    helper = "def h(n):\n    if n: n = 1\n    else: n = 2\n    return lang.index()\n"
    module = programs.load(tmp_path, "imports", f"{AROUND}    x[i] = h(n)\n{helper}")
    assert "h_(" in translated(module.entry).text
