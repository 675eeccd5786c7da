"""The manual's programs run, its links lead somewhere, and its reference leaves nothing out."""

import argparse
import re
from urllib.parse import unquote

import pytest

import aiogpu
from aiogpu._cli import make_parser
from tests.docs.pages import PAGES, ROOT, all_programs, check_program, prose
from tests.packaging.surface import public_members

PROGRAMS = all_programs(on_cuda=False)
REFERENCE = (ROOT / "docs" / "reference.md").read_text("utf-8")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", text) if ":" not in link]


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_runs_and_prints_what_it_says(name, tmp_path):
    check_program(PROGRAMS[name], tmp_path)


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
