"""Ranking and hiding devices, on lists that no one machine has."""

import dataclasses
from types import SimpleNamespace

import pytest

import aiogpu
from aiogpu._backends.registry import BACKENDS
from tests.conformance.core import one_loop

pytestmark = [pytest.mark.anyio, one_loop]

NVIDIA = 0x10DE


async def test_gpus_come_before_cpus_and_then_opencl_before_vulkan(gpu, monkeypatch):
    def listed(backend):
        devices = [
            dataclasses.replace(
                gpu.info, backend=backend, kind=kind, uuid=kind, _discrete=kind == "gpu"
            )
            for kind in ("cpu", "gpu", "gpu")  # one is registered twice
        ]
        return lambda: devices

    for name, backend in BACKENDS.items():
        monkeypatch.setitem(BACKENDS, name, dataclasses.replace(backend, list_devices=listed(name)))
    assert [(info.kind, info.backend) for info in await aiogpu.devices()] == [
        ("gpu", "opencl"),
        ("gpu", "vulkan"),
        ("cpu", "opencl"),
        ("cpu", "vulkan"),
    ]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (None, ["bb22", "aa11", "other"]),
        ("", ["other"]),
        ("-1", ["other"]),
        ("0", ["aa11", "other"]),
        ("1, 0", ["bb22", "aa11", "other"]),
        ("1,7,0", ["bb22", "other"]),
        ("GPU-aa", ["aa11", "other"]),
        ("GPU-", ["other"]),
    ],
)
async def test_vulkan_hides_the_cards_that_cuda_does(vulkan_gpu, monkeypatch, setting, expected):
    def card(name, vendor, bus):
        info = dataclasses.replace(vulkan_gpu.info, uuid=name)
        properties = SimpleNamespace(vendorID=vendor)
        return SimpleNamespace(
            usable=True, properties=properties, uuid=name, bus=bus, describe=lambda: info
        )

    await aiogpu.devices()  # NVIDIA's OpenCL reads the variable once, when it is loaded
    cards = [card("bb22", NVIDIA, (0, 9, 0)), card("aa11", NVIDIA, (0, 2, 0)), card("other", 1, ())]
    monkeypatch.setattr("aiogpu._backends.vulkan.devices.physical_devices", lambda: cards)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if setting is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert [info.uuid for info in await aiogpu.devices() if info.backend == "vulkan"] == expected
