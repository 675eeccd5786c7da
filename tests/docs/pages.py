"""Reads the manual's pages."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
# A comment after `print(...)` that looks like a value, and not like a remark, is what it prints.
_PROMISED = re.compile(r"^ *print\(.*\)  # ([\[(].*[\])]|\S+)$", re.M)


def programs(page):
    """The page's Python blocks."""
    return [code for kind, code in _FENCED.findall(page.read_text("utf-8")) if kind == "python"]


def all_programs(on_cuda):
    return {
        f"{page.name}-{number}": code
        for page in PAGES
        for number, code in enumerate(programs(page), 1)
        if ('aiogpu.open("cuda")' in code) == on_cuda
    }


def check_program(code, folder):
    (folder / "example.py").write_text(code, "utf-8")
    command = [sys.executable, "-W", "error::ResourceWarning", "example.py"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    output = done.stdout + done.stderr
    assert done.returncode == 0, output
    assert not re.search("Traceback|Validation (Error|Warning)", output), output
    for line in _PROMISED.findall(code):
        assert line in done.stdout.splitlines(), output


def prose(page):
    return _FENCED.sub("", page.read_text("utf-8"))
