"""The commands on CUDA, and on a machine without it."""

import json
from dataclasses import replace
from pathlib import Path

import anyio
import pytest

import aiogpu
from aiogpu._backends import discovery
from aiogpu._building.nvrtc import compiler
from aiogpu._cli import nvrtc

pytestmark = pytest.mark.processes

TEMPLATE = """__global__ void plain(const float *x, int *y) { *y = *x; }
template <class T> __global__ void scale(T *y, T factor) { *y *= factor; }"""
NO_EXTRA = "sys.modules['cuda.bindings'] = None"
NO_NVRTC = "sys.modules['cuda.bindings.nvrtc'] = None"


@pytest.fixture
def card():
    """Enough of one for NVRTC, which needs no driver."""
    info = discovery.select("opencl")
    return replace(info, _target=replace(info._target, compute_capability=90))


@pytest.mark.backends("opencl")
def test_without_the_extra_the_doctor_only_remarks_unless_cuda_is_asked_for(run, in_probes):
    in_probes(NO_EXTRA)
    status, out, _ = run("doctor")
    assert status == 0 and "failed" not in out
    assert "note     cuda: the package cuda-bindings is not installed" in out
    status, out, _ = run("doctor", "--backend", "cuda")
    assert status == 1 and "[cuda]" in out


@pytest.mark.needs("cuda")
@pytest.mark.backends("opencl")
def test_nvrtc_is_named_with_its_version_and_headers(card):
    (has_compiler, versions), (has_headers, folders) = nvrtc.findings(card)
    assert has_compiler and "NVRTC 1" in versions and "sm_90, cuda-bindings 1" in versions
    assert has_headers and "include" in folders


@pytest.mark.needs("cuda")
@pytest.mark.backends("opencl")
def test_missing_headers_are_named_with_the_cure(card, monkeypatch):
    monkeypatch.setattr(compiler, "_header_folders", lambda major: [])
    is_well, finding = nvrtc.findings(card)[1]
    assert not is_well and "<cuda_fp16.h>" in finding and "[cuda]" in finding


def test_without_a_card_a_cu_file_fails_with_the_cure(run, without):
    without("cuda")
    Path("scale.cu").write_text(TEMPLATE)
    status, _, err = run("build", "scale.cu")
    assert status == 1 and "scale.cu: failed" in err and "NVIDIA card" in err


@pytest.mark.backends("cuda")
def test_devices_lists_cuda_with_selectors_that_pick_it(run):
    listed = [row for row in json.loads(run("devices", "--json")[1]) if row["backend"] == "cuda"]
    cards = anyio.run(aiogpu.devices, "cuda")
    assert cards and [discovery.select(row["selector"]) for row in listed] == cards


@pytest.mark.backends("cuda")
def test_the_doctor_runs_a_cuda_kernel(run):
    status, out, _ = run("doctor", "--backend", "cuda")
    assert status == 0
    for line in ("cuda:0", "CUDA compiler: NVRTC", "CUDA headers"):
        assert f"ok       {line}" in out


@pytest.mark.backends("cuda")
def test_a_card_without_nvrtc_fails_and_its_driver_is_not_blamed(run, in_probes):
    in_probes(NO_NVRTC)
    status, out, _ = run("doctor", "--backend", "cuda")
    assert status == 1 and "failed   cuda:0" in out
    assert "extra [cuda]" in out and "Update this driver" not in out


@pytest.mark.backends("cuda")
def test_a_cu_file_goes_to_cuda_with_its_instances(run):
    Path("scale.cu").write_text(TEMPLATE)
    arguments = ("build", "scale.cu", "--instance", "scale<float>", "--instance=scale<int>")
    status, out, _ = run(*arguments)
    assert status == 0 and "3 kernels built for" in out and "(cuda)" in out
    assert "  plain(const float *x, int *y)\n" in out
    assert "  scale<float>(float *y, float factor)\n" in out
    assert "3 kernels cached for" in run(*arguments)[1]
