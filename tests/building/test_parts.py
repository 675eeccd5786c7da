"""What a worker does, and does not do, for one part of an OpenCL source."""

from aiogpu._backends.discovery import select
from aiogpu._building import opencl_tasks
from aiogpu._building.bundle import pack_bundles
from aiogpu._building.records import unpack_built
from aiogpu._building.request import Source
from aiogpu._building.sources import read_bundle

SOURCE = """typedef struct { char c; int i; } Pair;
kernel void first(global int *y) { *y = 1; }
kernel void second(global int *y, Pair pair) { *y = pair.i; }"""


def test_a_part_is_not_split_again_and_its_kernel_is_compiled_once(monkeypatch):
    tasks = opencl_tasks.OpenCLTasks(select("opencl")._target)
    bundles = [read_bundle(Source(SOURCE), "opencl")]
    bare, _, own = tasks.plan(pack_bundles(bundles, split=True, workers=2)).blobs
    sources, build = [], tasks._compiler.build
    monkeypatch.setattr(opencl_tasks, "_plan", None)
    monkeypatch.setattr(tasks._compiler, "build", lambda *a: sources.append(a[0]) or build(*a))
    reply = tasks.build(pack_bundles(bundles, bare, own, uses_globals=False))
    (signature,) = unpack_built(reply).part.signatures
    assert [member.offset for member in signature.parameters[1].type.members] == [0, 4]
    assert [("first" in each, "second" in each) for each in sources] == [
        (False, True),
        (False, False),
    ]
