import pytest

from tests.conftest import BACKENDS, SELECTORS
from tests.notebook.kernel import started


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def notebook(backend, tmp_path_factory):
    """A kernel with an open `gpu` and the extension. They start slowly, so a file shares one."""
    with started(SELECTORS[backend], tmp_path_factory.mktemp("kernel")) as kernel:
        kernel.ok("import asyncio, aiogpu, numpy as np")
        kernel.ok("from aiogpu import _testing\nfrom tests import kernels")
        kernel.ok("%load_ext aiogpu")
        kernel.ok("gpu = await aiogpu.open()")
        yield kernel
        kernel.ok("await gpu.aclose()")


@pytest.fixture
def fresh_notebook(selector, tmp_path):
    with started(selector, tmp_path) as kernel:
        yield kernel
