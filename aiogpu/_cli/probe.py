"""The doctor's work with drivers. It runs in a process of its own, which a driver may end."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import anyio
import numpy as np

from aiogpu._api import opening
from aiogpu._backends import discovery
from aiogpu._backends.info import DeviceInfo, Limits
from aiogpu._backends.registry import descriptor_of
from aiogpu._building.records import pack_target, unpack_target
from aiogpu._cli import nvrtc
from aiogpu._errors import DeviceNotFoundError, Error, UnsupportedError

Report = Callable[..., None]


def main(folder: str) -> None:
    """Reads `request`. Writes `reply` line by line, so that a crash leaves the step it came in."""
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a driver's core takes long to dump
    with open(os.path.join(folder, "request")) as file:
        request = json.load(file)
    with open(os.path.join(folder, "reply"), "w") as reply:

        def report(**fields: Any) -> None:
            print(json.dumps(fields), file=reply, flush=True)

        try:
            # An empty cache, or an old entry would pass for a compiler that works.
            _answer(request, os.path.join(folder, "cache"), report)
        except (Error, OSError) as error:
            report(problem=str(error))
        report(step="exiting")


def _answer(request: dict[str, Any], cache: str, report: Report) -> None:
    report(step="listing devices")
    found = discovery.discover(request["backends"])
    report(devices=list(map(pack_info, found.devices)), problems=found.problems)
    if len(request["backends"]) > 1:
        try:
            info = discovery.select(None)
            report(default=f"{info.name} ({info.backend})")
        except DeviceNotFoundError as error:
            report(no_default=str(error))
    for wanted in map(unpack_info, request["devices"]):
        info = discovery.select(wanted)
        uses_nvrtc = descriptor_of(info.backend).toolchain.driver_language == "cuda"
        if uses_nvrtc and len(request["backends"]) == 1:
            report(step="trying NVRTC")
            try:
                report(findings=nvrtc.findings(info))
            except UnsupportedError as error:
                report(problem=str(error), has_cure=True)
                return
        anyio.run(_try_device, info, cache, report)


async def _try_device(info: DeviceInfo, cache: str, report: Report) -> None:
    values = np.arange(256, dtype=np.int32)
    report(step=f"opening {info.name}")
    async with opening.open(info, cache_dir=cache) as gpu:

        def expect(got: np.ndarray, right: np.ndarray, problem: str) -> None:
            if not np.array_equal(got, right):
                raise Error(problem)

        report(step="copying a buffer")
        buffer, other = await gpu.array(values), await gpu.array(-values)
        await other.copy_from(buffer)
        expect(await other.read(), values, "A buffer was copied, but holds something else.")
        report(step="filling a buffer")
        await other[64:].fill(0x01020304)
        await other[128:].fill(0)
        filled = np.select([values < 64, values < 128], [values, 0x01020304])
        expect(await other.read(), filled, "A buffer was filled, but holds something else.")
        report(step="building a small kernel")
        source = descriptor_of(info.backend).checkup.kernel
        [kernel] = (await gpu.build(source)).kernels.values()
        report(step="running a small kernel")
        await kernel(buffer.size, buffer, 7)
        expect(await buffer.read(), values * values + 7, "The kernel ran, but its result is wrong.")
        report(step=f"closing {info.name}")


def pack_info(info: DeviceInfo) -> dict[str, Any]:
    return {**asdict(info), "features": [], "_target": pack_target(info._target)}


def unpack_info(fields: dict[str, Any]) -> DeviceInfo:
    target = unpack_target(fields["_target"])
    limits: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in fields["limits"].items()}
    own = {"limits": Limits(**limits), "features": target.features, "_target": target}
    return DeviceInfo(**{**fields, **own})
