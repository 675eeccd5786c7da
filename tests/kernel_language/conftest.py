import pytest

import aiogpu
from tests.conftest import BACKENDS, SELECTORS


@pytest.fixture
def anyio_backend():
    """What these test is the same on every loop, and each build takes a while."""
    return "asyncio"


@pytest.fixture(scope="module", params=BACKENDS)
def device(request):
    """For plain code, such as hypothesis runs. It keeps its builds from one test to the next."""
    opened = aiogpu.blocking(aiogpu.open(SELECTORS[request.param]))
    yield opened
    aiogpu.blocking(opened.aclose())
