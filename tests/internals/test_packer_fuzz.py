"""No size or argument crashes the core: it is refused in words, or arrives as it was given."""

import contextlib
import enum
import struct

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import aiogpu
from tests import kernels

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]
# On Python 3.15, Hypothesis warns of an object of its own.
pytestmark += [pytest.mark.filterwarnings("ignore:It looks like `register_random`")]

# Each number's name in OpenCL C and in GLSL.
NUMBERS = {
    "b": ("char", None),
    "B": ("uchar", None),
    "h": ("short", None),
    "H": ("ushort", None),
    "i": ("int", "int"),
    "I": ("uint", "uint"),
    "q": ("long", "int64_t"),
    "Q": ("ulong", "uint64_t"),
    "f": ("float", "float"),
    "d": ("double", "double"),
}
_HEAD = "#version 450\n#extension GL_ARB_gpu_shader_int64 : enable\nlayout(local_size_x = 4) in;\n"
_OPENCL = """
typedef struct { int a; float b; } Pair;
kernel void none() {}
kernel void plain(global float *y, global const float *x, float a, uint n) { y[0] = a * x[n]; }
kernel void shared(global float *y, local float *t, long n) { t[0] = n; y[0] = t[0]; }
kernel void records(global float3 *y, Pair p, float4 v, uchar c) { y[0].x = p.b + v.x + c; }
__attribute__((reqd_work_group_size(4, 2, 1)))
kernel void fixed(constant float *x, global float *y) { y[0] = x[0]; }
"""
_CUDA = """
struct Pair { int a; float b; };
__global__ void none() {}
__global__ void plain(float *y, const float *x, float a, unsigned n) { y[0] = a * x[n]; }
__global__ void shared(float *y, long long n) {
    extern __shared__ float t[]; t[threadIdx.x] = n; __syncthreads(); y[0] = t[0]; }
__global__ void records(float4 *y, Pair p, float4 v, unsigned char c) { y[0].x = p.b + v.x + c; }
__global__ void __launch_bounds__(8) fixed(const float *x, float *y) { y[0] = x[0]; }
"""
_GLSL = [
    "void main() {}",
    """layout(binding = 0) buffer Y { float y[]; };
layout(binding = 1) readonly buffer X { float x[]; };
layout(push_constant) uniform P { float a; uint n; };
void main() { y[0] = a * x[n]; }""",
    """layout(binding = 0) buffer Y { float y[]; };
layout(binding = 1) uniform U { float a; int n; } u;
layout(binding = 2) uniform V { float b; } v;
void main() { y[0] = u.a + u.n + v.b; }""",
    """struct Pair { int a; float b; };
layout(binding = 0) buffer Y { vec3 y[]; };
layout(push_constant) uniform P { Pair p; vec4 v; uint c; };
void main() { y[0].x = p.b + v.x + c; }""",
]


class OwnError(Exception):
    """What a hostile object raises."""


class LeaveError(Exception):
    pass


class Level(enum.IntEnum):
    LOW = 4


class Whole(int):
    pass


class Real(float):
    pass


class Sizes(tuple):
    __slots__ = ()


def hostile(base, value, act):
    """A number, or no number, which calls `act` whenever it is converted or shown."""

    def hook(result):
        def method(*_, **__):
            act()
            return result

        return method

    results = {"index": 4, "int": 4, "float": 4.0, "array": np.ones(4, "f4"), "repr": "hostile"}
    methods = {f"__{name}__": hook(result) for name, result in results.items()}
    return type("Hostile", (base,), methods)(*value)


def fuzz(examples, *strategies):
    options = settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    return lambda function: options(given(*strategies)(function))()


EDGES = [sign * 2**bits + by for bits in (7, 8, 15, 16, 24, 31, 32, 53, 62, 63, 64, 128, 1024)
         for sign in (1, -1) for by in (-1, 0, 1)]  # fmt: skip
FLOAT_EDGES = [3.4028234e38, 3.40282356e38, 3.4028236e38, 1e-46, -0.0, float("nan"), float("inf")]
INTS = st.sampled_from(EDGES) | st.integers(-2, 9) | st.integers()
NUMPY = st.sampled_from("?bBhHiIqQefd").flatmap(
    lambda code: st.binary(min_size=8, max_size=8).map(lambda raw: np.frombuffer(raw, code)[0])
)
NUMBER = st.one_of(
    INTS,
    st.floats() | st.sampled_from(FLOAT_EDGES),
    st.booleans() | st.just(Level.LOW) | INTS.map(Whole) | st.floats().map(Real),
    NUMPY | NUMPY.map(np.array),
)
ODDITIES = st.sampled_from(
    [None, "4", b"\0" * 8, 1j, {}, {"a": 1, "b": 2}, np.ones(4, "f4"), np.ones((2, 2)), 10**5000,
     np.array(None), np.zeros((), "i4,f4")[()], np.datetime64(1, "s"), int, aiogpu.Local(16),
     aiogpu.Local(1 << 80), aiogpu.Groups(1 << 70, 0), aiogpu.Groups(1 << 31, 1 << 31, 1 << 31)]
)  # fmt: skip


class Scene:
    """The kernels and buffers that examples choose among, and their hostile acts."""

    async def set_up(self, gpu, other):
        self.trailing = {"shared": [aiogpu.Local(64)]} if gpu.backend == "cuda" else {}
        if gpu.backend != "vulkan":
            program = await gpu.build(_OPENCL if gpu.backend == "opencl" else _CUDA)
            names = ["none", "plain", "shared", "records", "fixed"]
            self.kernels = [await program[name] for name in names]
        else:
            self.kernels = [await gpu.build(_HEAD + source)["main"] for source in _GLSL]
        self.x = x = await gpu.zeros(1024, "f4")
        gone = await gpu.empty(4, "f4")
        view_of_gone = gone[:2]
        gone.release()
        self.spares = [await gpu.empty(16, "f4") for _ in range(200)]
        self.buffers = [x, x[:0], x[1:], x[512:], x[:3], x.readonly(), x.view("u1"), gone]
        self.buffers += [view_of_gone, await gpu.empty(0, "f4"), await other.empty(4, "f4")]
        self.buffers += [await gpu.pinned(4, "f4")]
        self.in_call = []
        return self

    def refuse(self):
        raise OwnError

    def release(self):
        for buffer in self.in_call:
            buffer.release()

    def reenter(self):
        self.kernels[1](4, self.x, self.x, 1.0, 0)

    def fitting(self, name, parameter):
        if parameter.kind == "buffer":
            if self.spares and name == "y" and not self.in_call:
                self.in_call.append(self.spares[-1])
                return self.spares[-1]
            return self.x
        return {"t": aiogpu.Local(16), "p": (1, 2.0), "u": (1.0, 2), "v": (1.0,) * 4}.get(name, 1)

    def strategies(self):
        acts = st.sampled_from([self.refuse, self.release, self.reenter])
        bases = st.sampled_from([(object, ()), (int, (4,)), (float, (4,))])
        actor = st.builds(lambda base, act: hostile(*base, act), bases, acts)
        one = st.one_of(NUMBER, ODDITIES, actor, st.sampled_from(self.buffers))
        anything = one | actor | st.lists(one, max_size=5).map(tuple) | st.lists(one, max_size=4)
        count = st.sampled_from([0, 1, 2, 4, 8]) | INTS | actor
        sizes = st.lists(count, max_size=4)
        size = st.one_of(count, sizes.map(tuple), sizes.map(Sizes), sizes, anything)
        return anything, size

    def launch(self, data, anything, size):
        """Returns whether it was accepted. Most of each call fits, so that it gets far."""
        kernel, self.in_call = data.draw(st.sampled_from(self.kernels)), []
        values = {name: self.fitting(name, each) for name, each in kernel.parameters.items()}
        if kernel.parameters.get("u"):
            values["v"] = (1.0,)
        values |= {"size": (8, 2), "local": None}
        for name in data.draw(st.lists(st.sampled_from([*values, "other"]), max_size=2)):
            values[name] = data.draw(size if name in ("size", "local") else anything)
        if data.draw(st.integers(0, 15)) == 15:
            del values[next(name for name in values if name != "size")]
        given_size = values.pop("size")
        names = [name for name in values if name != "local"][: data.draw(st.integers(0, 6))]
        args = [values.pop(name) for name in names]
        try:
            kernel(given_size, *args, *self.trailing.get(kernel.name, ()), **values)
        except (aiogpu.Error, OwnError):
            return False
        finally:
            for buffer in self.in_call:
                try:
                    buffer[:0]
                except aiogpu.Error:
                    self.spares.pop()
        return True


@pytest.mark.parametrize("where", ["gated", "recorded"])
async def test_a_hostile_launch_is_refused_in_words_or_accepted(gpu, selector, where):
    async with aiogpu.open(selector) as other:
        scene, outcomes = await Scene().set_up(gpu, other), []
        strategies = scene.strategies()

        def launch(data):
            outcomes.append(scene.launch(data, *strategies))

        with contextlib.suppress(LeaveError):
            async with gpu.stream() as stream:
                kernels.hold(stream)
                with gpu.record() if where == "recorded" else contextlib.nullcontext():
                    fuzz(300, st.data())(launch)
                raise LeaveError
    assert min(outcomes.count(True), outcomes.count(False)) > 40
    assert not (await scene.x.read()).any()
    assert gpu.statistics().launches == 0


async def test_a_buffer_that_a_later_argument_releases_is_refused(gpu):
    axpy = await kernels.kernel(gpu, "axpy")
    x, y = await gpu.zeros(4, "f4"), await gpu.zeros(4, "f4")
    with pytest.raises(aiogpu.ClosedError):
        axpy(4, x, y, hostile(float, (1,), y.release), 4)
    await gpu.fence()
    assert gpu.statistics().bytes_in_use == x.nbytes


def converted(value, code):
    """The bytes that should arrive, or None if it should be refused."""
    value = value[()] if isinstance(value, np.ndarray) else value
    if code not in "fd" and isinstance(value, float | np.floating):
        return None
    try:
        return struct.pack("=" + code, float(value) if code in "fd" else int(value))
    except (struct.error, OverflowError):
        return None


def echo(gpu, code):
    opencl, glsl = NUMBERS[code]
    if gpu.backend == "opencl":
        source = f"kernel void echo(global {opencl} *y, uint i, {opencl} v) {{ y[i] = v; }}"
        return gpu.build(source)["echo"]
    if gpu.backend == "cuda":
        name = {"b": "signed char", "q": "long long", "Q": "ulong long"}.get(code, opencl)
        name = name.replace("u", "unsigned ", name.startswith("u"))
        source = f"__global__ void echo({name} *y, unsigned i, {name} v) {{ y[i] = v; }}"
        return gpu.build(source)["echo"]
    return gpu.build(
        f"{_HEAD}layout(binding = 0) buffer Y {{ {glsl} y[]; }};\n"
        f"layout(push_constant) uniform P {{ uint i; {glsl} v; }};\n"
        "void main() { y[i] = v; }"
    )["main"]


async def test_numbers_arrive_as_struct_would_convert_them(gpu):
    values = [*EDGES, *FLOAT_EDGES, 0, 2**24 + 1, 2**60 + 2**36 + 1]
    fuzz(200, NUMBER)(lambda value: values.append(value))
    codes = [code for code, names in NUMBERS.items() if names[gpu.backend == "vulkan"]]
    for code, building in [(code, echo(gpu, code)) for code in codes]:
        try:
            kernel = await building
        except aiogpu.Error:
            assert code in "qQd"  # a device may lack these
            continue
        y, expected = await gpu.zeros(len(values), code), []
        for value in values:
            if (packed := converted(value, code)) is None:
                with pytest.raises(aiogpu.ArgumentError):
                    kernel(1, y, 0, value)
            else:
                kernel(1, y, len(expected), value)
                expected.append(packed)
        wanted = np.frombuffer(b"".join(expected), code)
        got = (await y.read())[: len(wanted)]
        np.testing.assert_array_equal(got, wanted, err_msg=code)
        assert np.array_equal(np.signbit(got[got == 0]), np.signbit(wanted[got == 0]))
