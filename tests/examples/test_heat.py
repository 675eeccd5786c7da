"""The heat solver."""

import numpy as np
import pytest
from PIL import Image

import aiogpu
from aiogpu import lang
from examples import heat


def test_numpy_spreads_a_point_as_the_heat_equation_says():
    start = np.zeros((81, 81))
    start[40, 40] = 1
    spread = heat.solve_with_numpy(start, "copper", 1)[-1].sum(axis=0)
    variance = (spread * (np.arange(81) - 40) ** 2).sum()
    assert variance == pytest.approx(2 * heat.DIFFUSIVITY["copper"] * heat.DT * heat.STEPS)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_each_metal_matches_numpy_and_keeps_its_heat(gpu):
    start = heat.branded_plate(37)
    histories = await heat.solve(gpu, start, 2)
    for metal in heat.DIFFUSIVITY:
        expected = heat.solve_with_numpy(start, metal, 2)
        np.testing.assert_allclose(histories[metal], expected, atol=heat.TOLERANCE)
        assert histories[metal][-1].mean() == pytest.approx(start.mean(), rel=1e-4)
    assert gpu.statistics().launches == 2 * 2 * heat.STEPS


def arguments(selector, path):
    return ["--device", selector, "--size", "37", "--replays", "1", "--output", str(path)]


def test_it_plots_and_reports(selector, tmp_path, capfd):
    assert heat.main(arguments(selector, tmp_path / "plot.png")) == 0
    assert "agrees with NumPy" in capfd.readouterr().out
    with Image.open(tmp_path / "plot.png") as plot:
        assert len(plot.getcolors(1 << 24)) > 256


def test_a_wrong_kernel_is_noticed(tmp_path, capfd, monkeypatch):
    @aiogpu.kernel
    def leaky(now, later, rate):
        x, y = lang.index(2)
        height, width = now.shape
        around = now[y, max(x - 1, 0)] + now[y, min(x + 1, width - 1)]
        around += now[max(y - 1, 0), x] + now[min(y + 1, height - 1), x]
        later[y, x] = now[y, x] + rate * (around - 4.001 * now[y, x])

    monkeypatch.setattr(heat, "diffuse", leaky)
    assert heat.main(arguments("vulkan", tmp_path / "plot.png")) == 1
    assert "DIFFERS FROM NumPy" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("device", "name", "reason"),
    [("vulkan:99", "plot.png", "no device matches"), ("vulkan", "no/plot.png", "can't write")],
)
def test_a_bad_option_is_explained(device, name, reason, tmp_path, capfd):
    with pytest.raises(SystemExit):
        heat.main(arguments(device, tmp_path / name))
    assert reason in capfd.readouterr().err
