"""The manual's programs that need an NVIDIA card."""

import re

import pytest

from tests.docs.pages import all_programs, check_program

pytestmark = pytest.mark.processes

PROGRAMS = [
    pytest.param(code, id=name, marks=pytest.mark.needs(*re.findall("import (torch|cupy)", code)))
    for name, code in all_programs(on_cuda=True).items()
]


@pytest.mark.backends("cuda")
@pytest.mark.parametrize("code", PROGRAMS)
def test_a_program_runs_and_prints_what_it_says(code, tmp_path):
    check_program(code, tmp_path)
