"""Draws a trace for a notebook: rows of bars in SVG, and totals. No scripts."""

import math
from collections.abc import Iterator

from aiogpu import _html
from aiogpu._html import badge, count_text, escape, note, size_text, time_text
from aiogpu._tracing.events import Collector, Event
from aiogpu._tracing.layout import Row, Slice, arrange

DRAWN = 2000  # events; more would hold the loop up, and could not be told apart
_TRACKS = 6  # of one row; any more are drawn over these
_TOTALS = 10
_LEFT, _PLOT, _RIGHT, _AXIS, _TRACK, _BAR, _GAP = 130, 660, 24, 20, 22, 16, 6
_LETTER = 6.5  # about the width of one
_KINDS = {
    "build": "#78808f",
    "upload": "#0d9488",
    "download": "#c2710c",
    "fill": "#5f8f1f",
    "copy": "#a16f52",
}
_KERNELS = ("#3b76e8", "#9457e0", "#d0448f", "#0b8fc2", "#6561e6", "#b548c9")

Colours = dict[tuple[str, str], str]


def timeline_html(collector: Collector, state: str) -> str:
    rows, totals = arrange(collector, DRAWN), dict(collector.totals)
    count = len(collector.events)
    badges = [badge(count_text(count, "event"), _html.BLUE)]
    if state == "recording":
        badges.append(badge(state, _html.AMBER))
    if collector.dropped:
        badges.append(badge(f"full: {collector.dropped:,} more were not kept", _html.AMBER))
    if not rows:
        return _html.card("Trace", collector.device, badges, note("No work has ended."))

    ranked = sorted(totals, key=lambda key: -totals[key].running)
    kernels = [key for key in ranked if key[0] not in _KINDS]
    colours = {key: _KERNELS[index % len(_KERNELS)] for index, key in enumerate(kernels)}
    table = [[note(label) for label in ("", "count", "total", "each", "bytes")]]
    for key in ranked[:_TOTALS]:
        total = totals[key]
        swatch = f'<span style="color:{_KINDS.get(key[0]) or colours[key]}">■</span>'
        times = map(time_text, (total.running, total.running / total.count))
        size = size_text(total.size) if total.size else ""
        table.append([f"{swatch} {escape(key[1], 60)}", f"{total.count:,}", *times, size])
    remark = "A line under a row is time spent queued. Point at a bar for details."
    if count > DRAWN:
        remark += f" The first {DRAWN:,} events are drawn; save() writes them all."
    parts = (_svg(rows, colours), note(remark), _html.grid(table, numbers=True) if totals else "")
    return _html.card("Trace", collector.device, badges, *parts)


def _svg(rows: list[Row], colours: Colours) -> str:
    span = max(1, *(piece.end for row in rows for track in row.tracks for piece in track))
    scale, width = _PLOT / span, _LEFT + _PLOT + _RIGHT
    shapes, top = [], _AXIS
    for row in rows:
        shapes.append(_line(0, top, _LEFT + _PLOT, top))
        shapes.append(_text(0, top + _GAP + 12, row.name))
        for index, track in enumerate(map(list, row.tracks)):
            y = top + _GAP + index % _TRACKS * _TRACK
            shapes += _waits(track, scale, y + _BAR + 2)
            shapes += (_bar(group, scale, y, colours) for group in _groups(track, scale))
        top += _GAP + min(len(row.tracks), _TRACKS) * _TRACK + 2
    axis = []
    for moment in range(0, span + 1, _step(span)):
        x = _LEFT + moment * scale
        axis.append(_line(x, _AXIS - 4, x, top))
        axis.append(_text(x, 11, time_text(moment / 1e9), 'text-anchor="middle" opacity=".7"'))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" aria-label="timeline" '
        f'width="{width}" viewBox="0 0 {width} {top}" font-size="11" fill="currentColor" '
        f'style="max-width:100%;height:auto;display:block">{"".join(axis + shapes)}</svg>'
    )


def _step(span: int) -> int:
    """A round distance between ticks."""
    power: int = 10 ** max(math.floor(math.log10(span / 8)), 0)
    return next(power * factor for factor in (1, 2, 5, 10) if span <= 8 * power * factor)


def _groups(track: list[Slice], scale: float) -> Iterator[list[Slice]]:
    """Like slices that fall within a pixel or two are drawn as one."""
    group = [track[0]]
    for piece in track[1:]:
        first = group[0]
        one, other = first.event, piece.event
        alike = (one.kind, one.name, one.status) == (other.kind, other.name, other.status)
        if not alike or (piece.end - first.start) * scale > 2:
            yield group
            group = []
        group.append(piece)
    yield group


def _waits(track: list[Slice], scale: float, y: int) -> Iterator[str]:
    merged: list[list[int]] = []
    for queued, start in sorted((piece.queued, piece.start) for piece in track):
        if merged and queued <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], start)
        else:
            merged.append([queued, start])
    for queued, start in merged:
        if (width := (start - queued) * scale) >= 1:
            x = _LEFT + queued * scale
            yield f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="2" opacity=".35"/>'


def _bar(group: list[Slice], scale: float, y: int, colours: Colours) -> str:
    first, event = group[0], group[0].event
    x = _LEFT + first.start * scale
    width = max((group[-1].end - first.start) * scale - 0.5, 1.2 if event.ran else 3)
    running = time_text(sum(piece.end - piece.start for piece in group) / 1e9)
    tip = [event.name + f" ({len(group)} times)" * (len(group) > 1)]
    if event.status != "done":
        tip.append(event.status)
    if event.ran:
        tip.append(f"ran {running}" + ", from the cache" * event.cached)
    if event.kind != "build":
        tip.append(f"queued {time_text((first.start - first.queued) / 1e9)}")
    if size := sum(piece.event.size for piece in group):
        tip.append(size_text(size))
    title, letters = escape("\n".join(tip)), int((width - 8) / _LETTER)
    label = ""
    if letters >= min(len(event.name), 5):
        name = event.name if len(event.name) <= letters else event.name[: letters - 1] + "…"
        label = _text(x + 4, y + 12, name, 'fill="#fff"')
    return (
        f'<g><title>{title}</title><rect x="{x:.1f}" y="{y}" width="{width:.1f}" '
        f'height="{_BAR}" rx="{2 * (width > 6)}" fill="{_colour(event, colours)}"/>{label}</g>'
    )


def _colour(event: Event, colours: Colours) -> str:
    if event.status != "done":
        return _html.RED if event.status == "failed" else _html.GREY
    return _KINDS.get(event.kind) or colours.get((event.kind, event.name), _html.GREY)


def _line(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<path d="M{x1:.1f} {y1}L{x2:.1f} {y2}" stroke="{_html.RULE}"/>'


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {attributes}>{escape(text)}</text>'
