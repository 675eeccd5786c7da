"""A service's stderr may be missing or closed."""

import io
import sys

import pytest

import aiogpu
from aiogpu import _testing

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("missing", [True, False])
async def test_a_loss_is_handled_with_nowhere_to_log_it(opencl_gpu, missing, monkeypatch, capfd):
    closed = io.StringIO()
    closed.close()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", None if missing else closed)
        _testing.lose(opencl_gpu)
    with pytest.raises(aiogpu.DeviceLostError):
        opencl_gpu.fence()
    assert capfd.readouterr().out == ""
