"""Whatever is public stays. After adding a name on purpose, update the list:

python -m tests.packaging.surface > tests/packaging/public_names.txt
"""

import subprocess
import sys
from pathlib import Path

import pytest

import aiogpu
from tests import kernels
from tests.packaging.surface import describe, public_members


def test_the_public_interface_is_the_listed_one():
    listed = Path(__file__).with_name("public_names.txt").read_text("utf-8").splitlines()
    assert list(describe()) == listed


def test_all_has_every_name_but_ipythons_hook():
    public = {name for name in vars(aiogpu) if name[0] != "_"}
    assert sorted(aiogpu.__all__) == sorted(public - {"load_ipython_extension"})


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_objects_have_no_public_attribute_that_their_class_lacks(vulkan_gpu):
    gpu = vulkan_gpu
    module = gpu.compile(kernels.source("vulkan", "add"))
    program = await gpu.link(module)
    buffer = await gpu.zeros(1, "i4")
    things = [gpu, gpu.info, gpu.stream(), gpu.record(), gpu.trace(), gpu.fence(), buffer]
    things += [module, program, program["main"], aiogpu.Gate(), aiogpu.Batcher(print, max_size=1)]
    async with aiogpu.open_pool(lambda gpu: gpu.drain(), [gpu.info]) as pool:
        for thing in [*things, pool]:
            own = {name for name in getattr(thing, "__dict__", ()) if name[0] != "_"}
            assert own <= set(public_members(type(thing))), thing


def test_importing_loads_no_driver_and_no_optional_package():
    code = "import sys, aiogpu; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "aiogpu" in loaded
    assert not {"pyopencl", "vulkan", "slangpy", "trio", "uvloop", "IPython"} & set(loaded)
