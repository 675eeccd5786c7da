"""The tests of public behaviour reach the inside only through `aiogpu._testing`."""

import ast
import re
from pathlib import Path

import pytest

from aiogpu import _testing

TESTS = Path(__file__).parent
FILES = [TESTS / name for name in ("absent.py", "conftest.py", "kernels.py")]
for folder in ("conformance", "robustness", "serving", "sharing", "threads"):
    FILES += sorted((TESTS / folder).rglob("*.py"))

NOT_OURS = {"_exit", "_run_exitfuncs", "_repr_html_"}
PRIVATE = r"_[a-zA-Z]\w*"
# Matched against the text, so that scripts in strings and paths for monkeypatch count too.
USES = [
    rf"(?<!\bself)(?<=[\w)\]])\.({PRIVATE})",
    rf"\b(?:[gs]et|del|has)attr\([^\n]*?[\"']({PRIVATE})",
    rf"\bpatch\.object\([^\n]*?[\"']({PRIVATE})",
    rf"[(,]\s*({PRIVATE})=",
    rf"\bfrom aiogpu[\w.]* import (?:\([^)]*?|[^\n]*?)\b(?!_testing\b)({PRIVATE})",
]


def trespasses(text):
    found = {name for use in USES for name in re.findall(use, text)} - NOT_OURS - {"_testing"}
    return found | set(re.findall(r"(?<!\w)_testing\.(\w+)", text)) - set(_testing.__all__)


def test_no_private_name_is_used():
    found = {str(path.relative_to(TESTS)): trespasses(path.read_text("utf-8")) for path in FILES}
    assert {name: names for name, names in found.items() if names} == {}


def test_no_helper_comes_from_a_test_of_the_inside():
    # The faulty compilers stand in for drivers, in the workers' own processes.
    allowed = {"tests.building.faults", "tests.languages.spirv_tools"}
    allowed |= {".".join(path.relative_to(TESTS.parent).with_suffix("").parts) for path in FILES}
    for path in FILES:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("tests"):
                names = {f"{node.module}.{alias.name}" for alias in node.names}
                assert node.module in allowed or names <= allowed, f"{path}:{node.lineno}"


@pytest.mark.parametrize(
    "text",
    [
        "gpu._engine",
        "y.fill(1)._command",
        "self.gpu._engine",
        "from aiogpu._engine.engine import Engine",
        "from aiogpu import Slot, _engine",
        "from aiogpu import (\n    _testing,\n    _engine,\n)",
        "from aiogpu._testing.tap import Tap",
        "_testing.devices.PIECE",
        'monkeypatch.setattr("aiogpu._engine.ring.PIECE", 1)',
        'monkeypatch.setattr(batcher, "_ready_group", None)',
        "replace(info, _discrete=True)",
    ],
)
def test_each_way_in_is_noticed(text):
    assert trespasses(text)
