"""The example notebooks and the manual's cells, in a real kernel."""

import base64
import io
import re

import nbformat
import numpy as np
import pytest
from PIL import Image

from tests.notebook.kernel import ROOT

pytestmark = pytest.mark.needs("ipykernel", "ipywidgets", "matplotlib", "tqdm")


def execute(kernel, name):
    document = nbformat.read(ROOT / "examples" / name, as_version=4)
    return [kernel.ok(cell.source) for cell in document.cells if cell.cell_type == "code"]


def pictures(cells, kind):
    found = [data[kind] for cell in cells for data in cell.shown if kind in data]
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(each)))) for each in found]


@pytest.mark.parametrize("name", ["tour.ipynb", "pipeline.ipynb"])
def test_a_notebook_is_valid_and_has_no_outputs(name):
    document = nbformat.read(ROOT / "examples" / name, as_version=4)
    nbformat.validate(document)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in document.cells)


def test_the_tour(fresh_notebook):
    cells = execute(fresh_notebook, "tour.ipynb")
    html = "".join(cell.html for cell in cells)
    for text in ("Device", "built", "(400, 720) float32", "factr", "stream 3", "<svg", "closed"):
        assert text in html
    assert "int32" in "".join(cell.text for cell in cells)
    julia, streams, tiles = pictures(cells, "image/png")
    assert (julia.shape, tiles.shape) == ((400, 720, 4), (120, 720, 4))
    # A Julia set looks the same when turned half-way round.
    assert np.array_equal(julia[1:, 1:], julia[:0:-1, :0:-1])
    assert min(each[..., :3].std() for each in (julia, streams, tiles)) > 20
    assert len({tile.tobytes() for tile in np.hsplit(tiles, 6)}) == 6


def test_the_pipeline(fresh_notebook):
    cells = execute(fresh_notebook, "pipeline.ipynb")
    frames = pictures(cells, "image/jpeg")
    assert len({frame.tobytes() for frame in frames}) == 60
    red, green, blue = frames[-1].mean(axis=(0, 1))
    assert frames[-1].shape == (360, 640, 3) and red < green < blue
    kinds = {kind for cell in cells for data in cell.shown for kind in data}
    assert "application/vnd.jupyter.widget-view+json" in kinds
    assert fresh_notebook.ok("print(progress.n)").text == "60\n"
    assert "uploads" in cells[-2].html and "downloads" in cells[-2].html


@pytest.mark.parametrize("selector", ["opencl"])
def test_the_cells_in_the_manual(fresh_notebook):
    page = (ROOT / "docs" / "notebooks.md").read_text(encoding="utf-8")
    cells = [fresh_notebook.ok(code) for code in re.findall(r"```ipython\n(.*?)```", page, re.S)]
    assert "[0 1 4 9]" in "".join(cell.text for cell in cells)
    assert "<svg" in "".join(cell.html for cell in cells)
