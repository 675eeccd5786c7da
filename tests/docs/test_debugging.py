"""Kernels print as the page on debugging says."""

import re

import pytest

from tests import absent
from tests.conformance.core import python
from tests.conftest import SELECTORS
from tests.docs.pages import ROOT, programs

pytestmark = pytest.mark.processes

PAGE = ROOT / "docs" / "debugging.md"
SLANG = """RWStructuredBuffer<int> y;
[shader("compute")] [numthreads(4, 1, 1)] void main(uint i : SV_DispatchThreadID) {
    if (i == 2) printf("y[%u] = %d\\n", i, y[i]);
}"""


def block(language):
    return re.search(f"```{language}\n(.*?)```", PAGE.read_text("utf-8"), re.S)[1]


@pytest.mark.backends("opencl")
def test_opencl_prints():
    script = programs(PAGE)[0].replace('"opencl"', repr(SELECTORS["opencl"]))
    assert python(script) == "y[2] = 0\n"


@pytest.mark.backends("cuda")
def test_cuda_prints():
    script = programs(PAGE)[0].replace('"opencl"', repr(SELECTORS["cuda"]))
    script = script.replace("build(SOURCE)", f"build({block('cuda')!r})")
    assert python(script) == "y[2] = 0\n"


@pytest.mark.backends("vulkan")
@pytest.mark.needs(absent.VALIDATION_LAYER)
@pytest.mark.parametrize(
    "source",
    [block("glsl"), pytest.param(SLANG, marks=pytest.mark.needs("slangpy"))],
    ids=["glsl", "slang"],
)
def test_vulkan_prints_with_the_settings_given(source):
    script = f"""
        import anyio, aiogpu
        async def main():
            async with aiogpu.open({SELECTORS["vulkan"]!r}) as gpu:
                await gpu.build({source!r}).main(4, await gpu.zeros(4, "i4"))
        anyio.run(main)
    """
    assert "y[2] = 0\n" in python(script, **dict(re.findall(r"(\w+)=(\w+)", block("sh"))))
