"""Translating kernels in Python. A worker does it, as a thread would keep the GIL."""

import json
from functools import lru_cache
from typing import Any

from aiogpu._backends.info import DeviceInfo
from aiogpu._backends.registry import descriptor_of
from aiogpu._building.keys import digest
from aiogpu._building.message import MalformedError, Message
from aiogpu._building.workshop import Workshop
from aiogpu._languages.python.request import Machine, Request, Translation, unpack_translation

_CUDA_STATIC_SHARED = 48 << 10
_USUAL_FEATURES = ("float64", "int64", "int64_atomics", "int64_shared_atomics")


@lru_cache(16)
def machine_of(info: DeviceInfo) -> Machine:
    language, limits = descriptor_of(info.backend).toolchain.driver_language, info.limits
    memory = limits.max_local_memory
    return Machine(
        language,
        info.name,
        sorted(info.features),
        {"cuda": True, "spirv": info.kind == "cpu"}.get(
            language, "rounded_division" in info.features
        ),
        limits.max_groups,
        limits.max_local_size,
        limits.max_local_items,
        min(memory, _CUDA_STATIC_SHARED) if language == "cuda" else memory,
        language == "spirv" and "Mesa" in info.driver,
    )


def usual_machine(backend: str) -> Machine:
    """For showing the text where no device of that backend is open."""
    language = descriptor_of(backend).toolchain.driver_language
    features = (*_USUAL_FEATURES, "storage8", "storage16")
    groups = (65535 if language == "spirv" else 2**31 - 1, 65535, 65535)
    return Machine(
        language, backend, features, language != "spirv", groups, (1024, 1024, 64), 1024, 48 << 10
    )


async def translated(shop: Workshop, device: str, request: Request) -> Translation:
    return unpack_translation(await _ask(shop, device, request, "text"))


async def result_type(shop: Workshop, device: str, request: Request) -> str:
    return str((await _ask(shop, device, request, "type"))["type"])


async def _ask(shop: Workshop, device: str, request: Request, wanted: str) -> dict[str, Any]:
    def checked(reply: Message) -> Message:
        if wanted not in reply.fields:
            raise MalformedError("not a translation")
        return reply

    fields = {**vars(request), "machine": vars(request.machine)}
    data = json.dumps(fields).encode()
    key = digest("python", device, wanted, data)
    if (reply := shop.get(key, checked)) is None:
        message = Message({"do": "python", "wanted": wanted}, (data,))
        shop.put(key, reply := await shop.read(message, request.functions[0]["name"]))
    return reply.fields
