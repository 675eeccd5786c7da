"""How errors look in a traceback, and in another process."""

import pickle
import traceback

import pytest

import aiogpu
from tests import kernels
from tests.conformance.core import one_loop

pytestmark = [pytest.mark.anyio, one_loop]


async def behind_a_failed_build(gpu):
    await kernels.broken(gpu)(1, await gpu.zeros(1, "i4"), 1, 1)


async def of_a_failed_build(gpu):
    await kernels.broken(gpu)


async def of_an_unknown_kernel(gpu):
    await gpu.build(kernels.source(gpu.backend, "add")).no_such_kernel


@pytest.mark.parametrize(
    ("fail", "name"),
    [
        (behind_a_failed_build, "DependencyError"),
        (of_a_failed_build, "BuildError"),
        (of_an_unknown_kernel, "ArgumentError"),
    ],
)
async def test_an_error_shows_a_public_name_and_survives_pickling(gpu, fail, name):
    with pytest.raises(getattr(aiogpu, name)) as caught:
        await fail(gpu)
    error = caught.value
    assert traceback.format_exception_only(error)[0].startswith(f"aiogpu.{name}: ")
    twin = pickle.loads(pickle.dumps(error))
    assert (type(twin), str(twin), vars(twin)) == (type(error), str(error), vars(error))
