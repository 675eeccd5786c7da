import pytest

import aiogpu
from tests.conftest import SELECTORS

_PAIRS = [
    ("opencl", "pyopencl"),
    ("cuda", "torch"),
    ("cuda", "cupy"),
    *((backend, "numpy") for backend in ("opencl", "vulkan", "cuda")),
]


@pytest.fixture(
    params=[
        pytest.param(
            pair,
            id="-".join(pair),
            marks=[pytest.mark.backends(pair[0]), pytest.mark.needs(pair[1])],
        )
        for pair in _PAIRS
    ]
)
def pair(request):
    return request.param


@pytest.fixture
def library(pair):
    return pair[1]


@pytest.fixture
def selector(pair):
    return SELECTORS[pair[0]]


@pytest.fixture
async def other_cuda_gpu(cuda_gpu):
    async with aiogpu.open(cuda_gpu.info) as device:
        yield device
