"""The manual's programs run, its links lead somewhere, and its reference leaves nothing out."""

import argparse
import re
import subprocess
import sys
from urllib.parse import unquote

import pytest

import aiogpu
from aiogpu._cli import make_parser
from tests.docs.pages import PAGES, ROOT, programs, prose
from tests.packaging.surface import public_members

PROGRAMS = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    for number, code in enumerate(programs(page), 1)
]
# A comment after `print(...)` that looks like a value, and not like a remark, is what it prints.
_PROMISED = re.compile(r"^ *print\(.*\)  # ([\[(].*[\])]|\S+)$", re.M)
REFERENCE = (ROOT / "docs" / "reference.md").read_text("utf-8")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", text) if ":" not in link]


@pytest.mark.parametrize("code", PROGRAMS)
def test_a_program_runs_and_prints_what_it_says(code, tmp_path):
    (tmp_path / "example.py").write_text(code, "utf-8")
    command = [sys.executable, "-W", "error::ResourceWarning", "example.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not re.search("Traceback|Validation (Error|Warning)", done.stdout + done.stderr)
    for line in _PROMISED.findall(code):
        assert line in done.stdout.splitlines()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    broken = []
    for link in links(page):
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    listed = {link.partition("#")[0] for link in links(PAGES[0])}
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= listed


def test_the_reference_has_every_public_name():
    names = set(aiogpu.__all__)
    for name in aiogpu.__all__:
        names.update(public_members(getattr(aiogpu, name)))
    code = " ".join(re.findall(r"`[^`\n]*`|^#.*", REFERENCE, re.M))
    assert {name for name in names if name[0] != "_"} <= set(re.findall(r"\w+", code))


def test_the_reference_has_every_command_option_and_variable():
    wanted, parsers = set(), [make_parser()]
    for parser in parsers:
        wanted.add(parser.prog)
        for action in parser._actions:
            wanted.update(set(action.option_strings) - {"-h", "--help"})
            if isinstance(action, argparse._SubParsersAction):
                parsers += action.choices.values()
    for path in (ROOT / "aiogpu").rglob("*.py"):
        wanted.update(re.findall(r'environ(?:\.get\(|\[)"(AIOGPU_\w+)', path.read_text("utf-8")))
    assert {"aiogpu cache clear", "--json", "AIOGPU_DEVICE"} <= wanted
    assert [word for word in wanted if word not in REFERENCE] == []
