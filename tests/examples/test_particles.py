"""The fountain, whose count of particles stays on the device."""

import pytest
from numpy.testing import assert_array_equal

from examples import particles
from examples.particles import CAPACITY, MAX_RATE, STEPS, in_order
from tests.building.cuda_bench import CudaBench


def test_the_fullest_fountain_fits_and_all_of_it_lands():
    alive, _ = particles.simulate_with_numpy([MAX_RATE] * 7 + [0] * 7)
    assert alive[0] == STEPS * MAX_RATE
    assert max(alive) < CAPACITY
    # Nothing is left after fewer steps than would fill the buffer.
    assert alive[7 + CAPACITY // MAX_RATE // STEPS - 1] == 0


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["trio"])
@pytest.mark.parametrize(
    "rates",
    [[MAX_RATE, 1, 333, 0, 65], [7, 0, 0, 0, 0, 0, 0, 0, 3], [0]],
    ids=["rises and falls", "dies out and starts again", "empty"],
)
async def test_the_same_particles_live_as_with_numpy(gpu, rates):
    alive, found = await particles.simulate(gpu, rates)
    counted, expected = particles.simulate_with_numpy(rates)
    assert alive == counted
    assert_array_equal(in_order(found), in_order(expected))


def test_it_reports(selector, capfd):
    assert particles.main(["--device", selector]) == 0
    assert "agrees with NumPy" in capfd.readouterr().out


@pytest.mark.backends("vulkan")
def test_too_few_groups_are_noticed(capfd, monkeypatch):
    monkeypatch.setitem(particles.GLSL, "tally", particles.GLSL["tally"].replace("+ GROUP - 1", ""))
    monkeypatch.setattr(particles, "RATES", (100,))
    assert particles.main(["--device", "vulkan"]) == 1
    assert "DIFFERS FROM NumPy" in capfd.readouterr().out


@pytest.mark.needs("cuda")
def test_the_cuda_kernels_compile(tmp_path):
    with CudaBench(tmp_path) as bench:
        built = bench.build(particles.CUDA, defines=particles.DEFINES)
    assert set(built.signatures) == {"move", "emit", "tally"}
