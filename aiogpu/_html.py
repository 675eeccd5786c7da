"""Pieces of the notebook displays.

Styles are inline, since notebooks strip style sheets from untrusted output. Text takes the page's
colour, and the rest is translucent or of middle brightness, to suit light and dark themes alike.
"""

import html
from collections.abc import Iterable, Sequence

BLUE, GREEN, AMBER, RED, GREY = "#3b82f6", "#16a34a", "#d97706", "#ef4444", "#8b8f98"
RULE = "#8884"
_MONO = "font-family:ui-monospace,Menlo,Consolas,monospace;font-size:12px"


def escape(value: object, limit: int = 2000) -> str:
    """Any value as inert text, fit for an element or an attribute."""
    text = str(value)
    if len(text) > limit:
        text = text[:limit] + "…"
    # A lone surrogate, as from a file's name, could not be sent to the browser.
    return html.escape(text.encode(errors="replace").decode())


def badge(text: str, colour: str = GREY) -> str:
    return (
        f'<span style="padding:0 8px;border-radius:9px;font-size:11px;white-space:nowrap;'
        f'border:1px solid {colour};background:{colour}26">{escape(text)}</span>'
    )


def code(text: object) -> str:
    return f'<span style="{_MONO}">{escape(text)}</span>'


def note(text: str) -> str:
    return f'<span style="opacity:.7">{escape(text)}</span>'


def block(markup: str) -> str:
    return (
        f'<div style="{_MONO};white-space:pre;overflow:auto;max-height:20em;padding:6px 10px;'
        f'border-radius:4px;background:#8882;tab-size:4">{markup}</div>'
    )


def folded(summary: str, markup: str) -> str:
    return (
        '<details><summary style="cursor:pointer;display:list-item;opacity:.7">'
        f"{escape(summary)}</summary>{markup}</details>"
    )


def grid(rows: Iterable[Sequence[str]], numbers: bool = False) -> str:
    """Rows of markup. Not a table, which every notebook stripes and aligns in its own way."""
    cells, columns = [], 1
    for row in rows:
        columns = len(row)
        for index, cell in enumerate(row):
            align = "right" if numbers and index else "left"
            cells.append(f'<div style="text-align:{align}">{cell}</div>')
    return (
        f'<div style="display:grid;grid-template-columns:repeat({columns},auto);gap:1px 18px;'
        f'justify-content:start;align-items:baseline">{"".join(cells)}</div>'
    )


def facts(pairs: Iterable[tuple[str, str]]) -> str:
    """Labels, each with its markup."""
    return grid((note(label), markup) for label, markup in pairs)


def card(kind: str, title: str, badges: Iterable[str], *parts: str, colour: str = BLUE) -> str:
    body = "".join(f'<div style="margin-top:6px">{part}</div>' for part in parts if part)
    # The classes keep MathJax away from dollar signs in users' text.
    return (
        '<div class="aiogpu tex2jax_ignore mathjax_ignore" style="width:fit-content;max-width:100%;'
        "box-sizing:border-box;font:13px/1.5 system-ui,sans-serif;overflow-wrap:anywhere;"
        f"padding:8px 14px;border:1px solid {RULE};border-left:3px solid {colour};"
        'border-radius:6px"><div style="display:flex;flex-wrap:wrap;gap:4px 8px;'
        f'align-items:center">{note(kind)} <b>{escape(title)}</b> {" ".join(badges)}</div>'
        f"{body}</div>"
    )


def size_text(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if size < 1024 or unit == "GiB":
            break
        size /= 1024
    return f"{size:,.1f}".removesuffix(".0") + f" {unit}"


def time_text(seconds: float) -> str:
    if seconds >= 100:
        return f"{seconds:,.0f} s"
    for unit, scale in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= 0.9995 * scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds * 1e9:.0f} ns" if seconds else "0"


def count_text(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
