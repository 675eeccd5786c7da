"""Builds in a process whose working directory has been deleted."""

import sys

import pytest

from tests.building.faults import faulty_pool, fresh, store, stored

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.parametrize("worker_is_up", [True, False])
async def test_a_deleted_working_directory(gpu, tmp_path, monkeypatch, worker_is_up):
    (folder := tmp_path / "brief").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", [*sys.path, ""])  # as in a REPL
    with faulty_pool(1):
        if worker_is_up:
            await gpu.build(store(gpu.backend, fresh()))
        folder.rmdir()
        program = await gpu.build(store(gpu.backend, value := fresh()))
    monkeypatch.undo()
    assert await stored(gpu, program) == value
