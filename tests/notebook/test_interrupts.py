"""A device lasts across cells, however a cell is interrupted."""

import pytest

pytestmark = pytest.mark.needs("ipykernel")

INTERRUPTED = ("KeyboardInterrupt", "CancelledError")


@pytest.fixture(autouse=True)
def counter(notebook):
    notebook.ok("add = await kernels.kernel(gpu, 'add')\ny = await gpu.zeros(4, 'i4')")


def test_work_queued_by_a_plain_cell_is_read_by_the_next(notebook):
    notebook.ok("for _ in range(3): add(4, y, 2, 4)")
    assert notebook.ok("print(await y.read())").text == "[6 6 6 6]\n"


def test_an_awaiting_cell(notebook):
    code = """
async with gpu.stream() as stream:
    kernels.hold(stream)
    task = add(4, y, 5, 4)
    print("waiting", flush=True)
    await task
"""
    assert notebook.run(code, interrupt_at="waiting").error in INTERRUPTED
    after = notebook.ok("add(4, y, 1, 4)\nprint(task.status, await y.read())")
    assert after.text == "withdrawn [1 1 1 1]\n"


def test_a_plain_cell_in_a_loop_of_launches(notebook):
    code = """
before, calls = gpu.statistics().launches, 0
while True:
    try:
        add(4, y, 1, 4)
    except aiogpu.OverloadedError:
        continue
    calls += 1
    if calls == 500:
        print("launching", flush=True)
"""
    check = """
total = (await y.read())[0]
now = gpu.statistics()
# The interrupt may fall between a launch and its count.
assert total - calls in (0, 1) and total == now.launches - before, (total, calls, now)
assert now.queued == now.in_flight == 0
y.fill(0)
"""
    for _ in range(3):
        assert notebook.run(code, interrupt_at="launching").error == "KeyboardInterrupt"
        notebook.ok(check)


def test_a_plain_cell_that_follows_unfinished_work(notebook):
    notebook.ok("spin = await kernels.kernel(gpu, 'spin')\nseed = await gpu.zeros(1, 'u4')")
    notebook.ok("for _ in range(2000): spin(1, seed, 1)")
    code = "print('busy', flush=True)\nwhile True: pass"
    assert notebook.run(code, interrupt_at="busy").error == "KeyboardInterrupt"
    assert notebook.ok("await gpu.fence()\nprint(gpu.statistics().queued)").text == "0\n"


def test_a_pipelines_cell(notebook):
    code = """
import itertools, threading
closed, stages = threading.Event(), 0

def endless():
    try:
        yield from itertools.count()
    finally:
        closed.set()

async def stage(item):
    global stages
    stages += 1
    own = await gpu.array(np.full(4, item, "i4"))
    add(4, own, 1, 4)
    return await own.read()

async with aiogpu.pipeline(endless(), stage) as results:
    async for result in results:
        if result[0] == 20:
            print("streaming", flush=True)
"""
    assert notebook.run(code, interrupt_at="streaming").error in INTERRUPTED
    notebook.ok("await gpu.fence()\nseen = stages, gpu.statistics().launches")
    notebook.ok("assert await asyncio.to_thread(closed.wait, 60)")
    after = notebook.ok(
        "for _ in range(20): add(4, y, 1, 4); await y.read()\nprint(await y.read())"
    )
    assert after.text == "[20 20 20 20]\n"
    notebook.ok("assert (stages, gpu.statistics().launches - 20) == seen")


def test_a_cell_that_is_tracing(notebook):
    code = """
async with gpu.trace() as trace, gpu.stream() as stream:
    await add(4, y, 1, 4)
    kernels.hold(stream)
    print("waiting", flush=True)
    await add(4, y, 1, 4)
"""
    assert notebook.run(code, interrupt_at="waiting").error in INTERRUPTED
    assert "withdrawn" in notebook.ok("trace").html


@pytest.mark.parametrize("selector", ["vulkan"])
def test_a_sleeping_loop_is_woken_without_the_extension(fresh_notebook):
    fresh_notebook.ok("import asyncio, aiogpu, threading\ngpu = await aiogpu.open()")
    # The sign comes from a thread that has seen the loop asleep, with nothing to wake it.
    code = """
import sys
def announce():
    while sys._current_frames()[threading.main_thread().ident].f_code.co_name != "select":
        pass
    print("asleep", flush=True)
threading.Thread(target=announce).start()
await asyncio.Event().wait()
"""
    assert fresh_notebook.run(code, interrupt_at="asleep").error in INTERRUPTED
    fresh_notebook.ok("await gpu.aclose()")
