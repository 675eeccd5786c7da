"""Reads the manual's pages."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)


def programs(page):
    """The page's Python blocks."""
    return [code for kind, code in _FENCED.findall(page.read_text("utf-8")) if kind == "python"]


def prose(page):
    return _FENCED.sub("", page.read_text("utf-8"))
