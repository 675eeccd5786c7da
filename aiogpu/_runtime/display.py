"""How devices, programs and buffers look in a notebook. Nothing here asks the device anything."""

from __future__ import annotations

from itertools import islice
from typing import TYPE_CHECKING

from aiogpu import _html
from aiogpu._errors import BuildError
from aiogpu._html import badge, card, code, count_text, escape, facts, folded, note, size_text

if TYPE_CHECKING:
    from aiogpu._languages.signature import Signature
    from aiogpu._runtime.buffer import Buffer
    from aiogpu._runtime.device import Device
    from aiogpu._runtime.program import Program

_KERNELS_SHOWN = 50
_BACKENDS = {"opencl": "OpenCL", "vulkan": "Vulkan"}
_COLOURS = {"done": _html.GREEN, "failed": _html.RED, "withdrawn": _html.GREY}


def device_html(device: Device) -> str:
    info, engine = device.info, device._engine
    limits = info.limits
    badges = [badge(_BACKENDS[info.backend], _html.BLUE), badge(info.kind.upper())]
    if engine.stopped is not None:
        badges.append(badge("lost", _html.RED) if device._unclosed.alive else badge("closed"))
    rows = [("driver", info.driver), ("memory", size_text(info.memory))]
    if engine.usable():  # the counters belong to the device's loop
        now = device.statistics()
        rows += [
            ("buffers", f"{size_text(now.bytes_in_use)}, and {size_text(now.bytes_pooled)} pooled"),
            ("work", f"{now.launches:,} launched, {now.queued + now.in_flight:,} unfinished"),
            ("builds", f"{now.builds:,} done, {now.cache_hits:,} from the cache"),
        ]
    more = [
        ("UUID", info.uuid),
        ("largest buffer", size_text(limits.max_buffer_size)),
        ("largest kernel argument", size_text(limits.max_binding_size)),
        ("work-items in a group", f"{limits.max_local_items:,}"),
        ("local memory", size_text(limits.max_local_memory)),
        ("alignment", size_text(limits.alignment)),
        ("features", ", ".join(sorted(info.features)) or "none"),
    ]
    return card(
        "Device",
        info.name,
        badges,
        facts((label, escape(text)) for label, text in rows),
        folded("limits and features", facts((label, escape(text)) for label, text in more)),
    )


def program_html(program: Program) -> str:
    build, status = program._build, program.status
    plans, colour = build.loaded_plans, _COLOURS.get(status, _html.AMBER)
    badges = [badge({"done": "built", "running": "building"}.get(status, status), colour)]
    if program.cached:
        badges.append(badge("cached"))
    parts = [
        "".join(_kernel_html(plan.signature) for plan in islice(plans.values(), _KERNELS_SHOWN))
    ]
    if len(plans) > _KERNELS_SHOWN:
        parts.append(note(f"and {len(plans) - _KERNELS_SHOWN} more"))
    error = build.outcome.error if build.outcome else None
    if error is not None:
        parts.append(escape(str(error).partition("\n")[0]))
    if isinstance(error, BuildError):
        parts.append(error._details_html())
    elif program.log.strip():
        parts.append(folded("compiler log", _html.block(escape(program.log, 20_000))))
    unnamed = build.name == "<source>" and status == "done"
    title = count_text(len(plans), "kernel") if unnamed else build.name
    return card("Program", title, badges, *parts, colour=colour)


def buffer_html(buffer: Buffer) -> str:
    view = buffer._span
    badges = [badge(size_text(buffer.nbytes), _html.BLUE)]
    if view is None or view.readonly:
        badges.append(badge("released" if view is None else "readonly"))
    where = note(f"on {buffer._engine.info.name}")
    return card("Buffer", f"{buffer.shape} {buffer.dtype}", badges, where)


def _kernel_html(signature: Signature) -> str:
    parameters = ", ".join(map(str, signature.parameters))
    line = f"<b>{code(signature.name)}</b>{code(f'({parameters})')}"
    if signature.local_size:
        line += " " + note(f"local size {signature.local_size}")
    if signature.unsupported:
        line += f" {badge('unsupported', _html.AMBER)} {note(signature.unsupported)}"
    return f"<div>{line}</div>"
