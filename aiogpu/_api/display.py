"""How our objects look in a notebook. Nothing here asks the device anything."""

from aiogpu import _html
from aiogpu._api.statistics import statistics_of
from aiogpu._backends.registry import descriptor_of
from aiogpu._core import View
from aiogpu._engine.builds import Build
from aiogpu._engine.engine import Engine
from aiogpu._errors import BuildError
from aiogpu._html import badge, card, code, count_text, escape, facts, folded, note, size_text
from aiogpu._languages.signature import Signature

_KERNELS_SHOWN = 50
_COLOURS = {"done": _html.GREEN, "failed": _html.RED, "withdrawn": _html.GREY}


def device_html(engine: Engine, is_open: bool) -> str:
    info = engine.info
    limits = info.limits
    badges = [badge(descriptor_of(info.backend).title, _html.BLUE), badge(info.kind.upper())]
    if engine.stopped is not None:
        badges.append(badge("lost", _html.RED) if is_open else badge("closed"))
    rows = [("driver", info.driver), ("memory", size_text(info.memory))]
    if engine.usable():
        now = statistics_of(engine, is_open)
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


def program_html(build: Build, log: str, cached: bool) -> str:
    status = build.status
    kernels, colour = list(build.loaded.values()), _COLOURS.get(status, _html.AMBER)
    badges = [badge({"done": "built", "running": "building"}.get(status, status), colour)]
    if cached:
        badges.append(badge("cached"))
    parts = ["".join(_kernel_html(checks.signature) for checks, _ in kernels[:_KERNELS_SHOWN])]
    if len(kernels) > _KERNELS_SHOWN:
        parts.append(note(f"and {len(kernels) - _KERNELS_SHOWN} more"))
    error = build.outcome.error if build.outcome else None
    if error is not None:
        parts.append(escape(str(error).partition("\n")[0]))
    if isinstance(error, BuildError):
        parts.append(error._details_html())
    elif log.strip():
        parts.append(folded("compiler log", _html.block(escape(log, 20_000))))
    unnamed = build.name == "<source>" and status == "done"
    title = count_text(len(kernels), "kernel") if unnamed else build.name
    return card("Program", title, badges, *parts, colour=colour)


def resource_html(buffer: View, kind: str, title: str) -> str:
    badges = [badge(size_text(buffer._nbytes), _html.BLUE)]
    if buffer._memory is None or buffer._readonly:
        badges.append(badge("released" if buffer._memory is None else "readonly"))
    where = note(f"on {buffer._engine.info.name}")
    return card(kind, title, badges, where)


def _kernel_html(signature: Signature) -> str:
    parameters = ", ".join(map(str, signature.parameters))
    line = f"<b>{code(signature.name)}</b>{code(f'({parameters})')}"
    if signature.local_size:
        line += " " + note(f"local size {signature.local_size}")
    if signature.unsupported:
        line += f" {badge('unsupported', _html.AMBER)} {note(signature.unsupported)}"
    return f"<div>{line}</div>"
