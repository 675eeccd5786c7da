"""Kernels in Python, whose source is a cell."""

import pytest

pytestmark = pytest.mark.needs("ipykernel")

KERNEL = """@aiogpu.kernel
def put(y):
    i = aiogpu.lang.index()
    y[i] = {}
"""
LAUNCH = "y = await gpu.zeros(3, 'i4')\nput(3, y)\nprint((await y.read()).tolist())"


def test_a_kernel_is_launched_from_a_later_cell(notebook):
    notebook.ok(KERNEL.format("i * i"))
    assert notebook.ok(LAUNCH).text == "[0, 1, 4]\n"


def test_a_kernel_is_launched_from_its_own_cell_which_awaits(notebook):
    assert notebook.ok(KERNEL.format("i - 1") + LAUNCH).text == "[-1, 0, 1]\n"


def test_a_function_and_a_constant_come_from_earlier_cells(notebook):
    notebook.ok("OFFSET = 10")
    notebook.ok("def shifted(value):\n    return value + OFFSET")
    notebook.ok(KERNEL.format("shifted(i)"))
    assert notebook.ok(LAUNCH).text == "[10, 11, 12]\n"


def test_a_cell_that_is_edited_and_run_again_gives_the_new_kernel(notebook):
    for value, expected in [("i + 2", [2, 3, 4]), ("i * 2", [0, 2, 4]), ("i + 2", [2, 3, 4])]:
        notebook.ok(KERNEL.format(value))
        assert notebook.ok(LAUNCH).text == f"{expected}\n"


def test_an_edited_function_counts_once_the_kernels_cell_is_run_again(notebook):
    notebook.ok("def scaled(value):\n    return 3 * value")
    notebook.ok(KERNEL.format("scaled(i)"))
    notebook.ok("def scaled(value):\n    return 5 * value")
    assert notebook.ok(LAUNCH).text == "[0, 3, 6]\n"
    notebook.ok(KERNEL.format("scaled(i)"))
    assert notebook.ok(LAUNCH).text == "[0, 5, 10]\n"


def test_an_error_shows_the_line_of_the_kernels_cell(notebook):
    notebook.ok("# a line ahead of it\n" + KERNEL.format("i * factr"))
    for code, error in [(LAUNCH, "DependencyError"), ("await put.build(y)", "BuildError")]:
        cell = notebook.run(code)
        assert cell.error == error
        assert ":5:16" in cell.traceback and "y[i] = i * factr" in cell.traceback
    notebook.ok(KERNEL.format("i * 7"))
    assert notebook.ok(LAUNCH).text == "[0, 7, 14]\n"


def test_an_error_in_a_function_shows_the_line_of_that_cell(notebook):
    notebook.ok("def broken(value):\n    return value + ofset")
    notebook.ok(KERNEL.format("broken(i)"))
    cell = notebook.run(LAUNCH)
    assert ":2:20" in cell.traceback and "return value + ofset" in cell.traceback
