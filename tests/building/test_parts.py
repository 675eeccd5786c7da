"""What a worker does, and does not do, for one part of an OpenCL source."""

from dataclasses import replace

import pytest

from aiogpu._backends.discovery import select
from aiogpu._building import opencl_tasks
from aiogpu._building.bundle import pack_bundles
from aiogpu._building.records import unpack_built
from aiogpu._building.request import Source
from aiogpu._building.sources import read_bundle
from aiogpu._errors import BuildError
from tests.conformance.core import python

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


MANY = "enum { WHOLE = __COUNTER__ };\n" + "".join(
    f"kernel void k{n}(global int *y) {{ *y = {n}; }}\n" for n in range(9)
)


def only_on_pocl():
    target = select("opencl")._target
    if "Portable Computing Language" not in target.driver:
        pytest.skip("this is about PoCL")
    return target


def excerpt(text, name, options=()):
    target = only_on_pocl()
    bundles = [read_bundle(Source(text, options=options), "opencl")]
    reply = opencl_tasks.OpenCLTasks(target).excerpt(pack_bundles(bundles, only=[name], hide=True))
    return {signature.name for signature in unpack_built(reply).part.signatures}


def test_an_excerpt_keeps_the_kernels_that_are_called_or_asked_about():
    text = MANY + "#ifndef k2\nkernel void outer(global int *y) { k1(y); }\n#endif\n"
    assert excerpt(text, "outer", ("-Werror",)) == {"outer", "k1", "k2"}


def test_an_excerpt_keeps_the_kernels_that_macros_look_at():
    text = MANY + "#define HAVE defined(k3)\n#define TEXT(x) #x\nenum { N = sizeof(TEXT(k4())) };"
    assert excerpt(text, "k0") == {"k0", "k3", "k4"}


def test_no_two_workers_share_an_entry_of_pocls_cache(tmp_path):
    """They would rewrite each other's files, and one could give a damaged binary."""
    script = f"""
        from aiogpu._backends.discovery import select
        from aiogpu._backends.opencl.compiler import Compiler
        for _ in range(2):
            Compiler(select("opencl:portable")._target).build({SOURCE!r}, ())
    """
    only_on_pocl()
    python(script, POCL_CACHE_DIR=str(tmp_path))
    assert len(list(tmp_path.rglob("program.bc"))) == 2


def test_kernels_that_share_a_variable_get_no_excerpt():
    text = f"global int total;\n{MANY}kernel void add(global int *y) {{ *y = total++; }}"
    old = "Language 3." in select("opencl").driver  # later ones have variables, but no OpenCL C 2.0
    with pytest.raises(BuildError, match="may share variables"):
        excerpt(text, "add", ("-cl-std=CL2.0",) * old)


PICTURES = """constant sampler_t linear = CLK_FILTER_LINEAR | CLK_NORMALIZED_COORDS_TRUE;
const sampler_t nearest = CLK_FILTER_NEAREST;
typedef write_only image2d_t Target;
float4 fetch(read_only image2d_t image) { return read_imagef(image, nearest, (int2)(0)); }
""" + "".join(
    f"""kernel void k{n}(read_only image2d_t in, Target out, sampler_t spare) {{
        write_imagef(out, (int2)({n}), fetch(in) + read_imagef(in, linear, (float2)(0))); }}\n"""
    for n in range(9)
)


@pytest.mark.parametrize("takes_binaries", [True, False])
@pytest.mark.parametrize("head", ["", "enum { WHOLE = __COUNTER__ };\n"], ids=["split", "hidden"])
def test_a_kernel_with_images_and_program_scope_samplers_is_built_alone(head, takes_binaries):
    tasks = opencl_tasks.OpenCLTasks(replace(only_on_pocl(), takes_binaries=takes_binaries))
    bundles = [read_bundle(Source(head + PICTURES), "opencl")]
    assert not tasks.plan(pack_bundles(bundles, split=True, workers=2)).fields["uses_globals"]
    reply = tasks.excerpt(pack_bundles(bundles, only=["k3"], hide=True))
    (signature,) = unpack_built(reply).part.signatures
    assert str(signature) == "k3(image2d_t in, Target out, sampler_t spare)"
    assert [(p.kind, p.readonly, p.unused) for p in signature.parameters] == [
        ("image", True, False),
        ("image", False, False),
        ("sampler", True, False),
    ]
