"""`aiogpu.ops` against CuPy, on random data. Both allocate their results, and both are checked."""

import math
from collections.abc import AsyncIterator, Callable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

import aiogpu
from aiogpu import ops
from benchmarks.measure import Row, Work, against, carrying_on, interleave
from benchmarks.peers import Peers


class Case(NamedTuple):
    ours: Callable[[Any], Any]
    theirs: Callable[[Any, Any], Any]  # of the module, which is CuPy or NumPy, and the array
    at_least: float | None = None  # of CuPy's rate
    shape: tuple[int, ...] = (8192, 8192)
    dtype: str = "f4"
    calls: int = 16  # in a row, and then one wait


def softmax(xp: Any, x: Any) -> Any:
    powers = xp.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


SORTED = (16_000_000,)
CASES = {
    "elementwise": Case(lambda x: ops.elementwise(lambda a: a * 3, x), lambda xp, x: x * 3, 0.85),
    "a chain of five": Case(
        lambda x: ops.elementwise(lambda a: math.sqrt(abs(a * 3 - 1)) + 2, x),
        lambda xp, x: xp.sqrt(abs(x * 3 - 1)) + 2,
        3,
    ),
    "astype to float16": Case(lambda x: ops.astype(x, "f2"), lambda xp, x: x.astype("f2"), 0.85),
    "astype to float64": Case(lambda x: ops.astype(x, "f8"), lambda xp, x: x.astype("f8"), 0.85),
    "transpose": Case(ops.transpose, lambda xp, x: xp.ascontiguousarray(x.T), 0.85),
    "sum": Case(ops.sum, lambda xp, x: x.sum(), 0.85),
    # The device starts when the loop turns, and a sum is brief enough for that to show.
    "sum, 128 in a row": Case(ops.sum, lambda xp, x: x.sum(), 0.85, calls=128),
    "sum of rows": Case(lambda x: ops.sum(x, 1), lambda xp, x: x.sum(1), 0.85),
    "sum of columns": Case(lambda x: ops.sum(x, 0), lambda xp, x: x.sum(0), 0.85),
    "argmax": Case(ops.argmax, lambda xp, x: x.argmax()),
    "softmax": Case(ops.softmax, softmax, 0.85),
    "cumsum": Case(ops.cumsum, lambda xp, x: x.cumsum(), 0.6),
    "histogram": Case(
        lambda x: ops.histogram(x, 256, (0, 1)), lambda xp, x: xp.histogram(x, 256, (0, 1))[0], 0.6
    ),
    "sort": Case(ops.sort, lambda xp, x: xp.sort(x), 0.35, SORTED),
    "sort of int32": Case(ops.sort, lambda xp, x: xp.sort(x), 0.35, SORTED, "i4"),
    "argsort": Case(ops.argsort, lambda xp, x: xp.argsort(x, kind="stable"), None, SORTED),
    "matmul": Case(lambda x: ops.matmul(x, x), lambda xp, x: x @ x, 0.55, (4096, 4096)),
}
SMALL = ("elementwise", "astype to float16", "transpose", "sum", "argmax", "softmax", "cumsum")
SMALL += ("histogram", "sort", "matmul")


@cache
def data(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    generator = np.random.default_rng(0)
    if dtype == "f4":
        return generator.random(shape, "f4")
    return generator.integers(-(2**31), 2**31, shape, dtype)


async def compare(
    gpu: aiogpu.Device, peers: Peers, case: Case, shape: tuple[int, ...], count: int
) -> dict[str, float]:
    """Seconds for each of `count` calls in a row. Without CuPy, NumPy checks the result."""
    host = data(shape, case.dtype)
    x, xp = await gpu.array(host), import_module("cupy") if peers.cupy else np
    theirs = xp.asarray(host)
    got, wanted = await case.ours(x), case.theirs(xp, theirs)
    every = max(got.size >> 20, 1) | 1
    got = await got.reshape(-1)[::every].read()
    wanted = wanted.reshape(-1)[::every]
    tolerance = 1e-3 if got.dtype.kind == "f" else 0
    np.testing.assert_allclose(got, wanted if xp is np else wanted.get(), rtol=tolerance)

    async def run_ours() -> None:
        for _ in range(count):
            result = await case.ours(x)
        await result.fence()

    async def run_theirs() -> None:
        for _ in range(count):
            case.theirs(xp, theirs)
        xp.cuda.get_current_stream().synchronize()

    peer: dict[str, Work] = {} if xp is np else {"CuPy": run_theirs}
    seconds = await interleave(5, ours=run_ours, **peer)
    return {name: each / count for name, each in seconds.items()}


async def operations(gpu: aiogpu.Device, peers: Peers) -> AsyncIterator[Row]:
    is_small = gpu.info.kind == "cpu"
    for name, case in CASES.items():
        shape = tuple(n // (256 if len(case.shape) == 1 else 16) for n in case.shape)
        shape = shape if is_small else case.shape
        with carrying_on(f"{gpu.backend} {name}"):
            seconds = await compare(gpu, peers, case, shape, 2 if is_small else case.calls)
            rates = {who: 1 / each for who, each in seconds.items()}
            least = {"CuPy": case.at_least} if case.at_least else None
            for row in against(gpu.backend, f"{name}, {shape}", "a second", rates, at_least=least):
                yield row


async def small_operations(gpu: aiogpu.Device, peers: Peers) -> AsyncIterator[Row]:
    for name in SMALL:
        shape = (32, 32) if name in ("transpose", "matmul") else (1024,)
        with carrying_on(f"{gpu.backend} {name}"):
            seconds = await compare(gpu, peers, CASES[name], shape, 300)
            work = f"{name} of 1,024 elements"
            for row in against(gpu.backend, work, "µs", seconds, 1e6, {"CuPy": 1}):
                yield row
