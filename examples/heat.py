"""Heat spreads through two metal plates. One recorded graph steps both, and NumPy checks it.

    python examples/heat.py --device vulkan --output heat.png

The plot needs Matplotlib: pip install ".[demo]".
"""

import argparse
import sys
from collections.abc import Sequence

import anyio
import numpy as np
from matplotlib.figure import Figure

import aiogpu
from aiogpu import Slot, lang

DIFFUSIVITY = {"copper": 111.0, "iron": 23.0}  # mm²/s, and a cell is a millimetre wide
DT = 0.002  # seconds; the scheme is stable while diffusivity * DT stays under 1/4
STEPS = 100  # in one replay; even, so that the result ends in the buffer where it began
TOLERANCE = 0.01  # °C

History = list[np.ndarray]  # the plate at the start, and after each replay


@aiogpu.kernel
def diffuse(now: np.ndarray, later: np.ndarray, rate: float) -> None:
    x, y = lang.index(2)
    height, width = now.shape
    # A neighbour beyond the edge is the cell itself, so the edges are insulated.
    left, right = now[y, max(x - 1, 0)], now[y, min(x + 1, width - 1)]
    above, below = now[max(y - 1, 0), x], now[min(y + 1, height - 1), x]
    here = now[y, x]
    later[y, x] = here + rate * (left + right + above + below - 4 * here)


def branded_plate(n: int) -> np.ndarray:
    """A plate at 20 °C with a hot ring, and a hot bar that touches its edge."""
    y, x = np.mgrid[:n, :n] / n
    plate = np.full((n, n), 20, np.float32)
    plate[abs(np.hypot(x - 0.4, y - 0.42) - 0.22) < 0.035] = 400
    plate[(x > 0.55) & (abs(y - 0.82) < 0.04)] = 300
    return plate


async def solve(gpu: aiogpu.Device, start: np.ndarray, replays: int) -> dict[str, History]:
    n = len(start)
    # A slot's recorded value fixes its shape and dtype. Each replay can put another in its place.
    plate = Slot("plate", await gpu.array(start))
    spare = Slot("spare", await gpu.empty(start.shape, start.dtype))
    rate = Slot("rate", 0.0)
    with gpu.record() as graph:
        for _ in range(STEPS // 2):
            diffuse((n, n), plate, spare, rate)
            diffuse((n, n), spare, plate, rate)

    histories = {metal: [start] for metal in DIFFUSIVITY}

    async def follow(metal: str) -> None:
        own, scratch = await gpu.array(start), await gpu.empty(start.shape, start.dtype)
        for _ in range(replays):
            graph.replay(plate=own, spare=scratch, rate=DIFFUSIVITY[metal] * DT)
            histories[metal].append(await own.read())

    # The plates share no buffer, so neither waits for the other.
    async with anyio.create_task_group() as tasks:
        for metal in DIFFUSIVITY:
            tasks.start_soon(follow, metal)
    return histories


def solve_with_numpy(start: np.ndarray, metal: str, replays: int) -> History:
    history, plate = [start], start.astype(np.float64)
    for _ in range(replays):
        for _ in range(STEPS):
            wide = np.pad(plate, 1, mode="edge")
            around = wide[1:-1, :-2] + wide[1:-1, 2:] + wide[:-2, 1:-1] + wide[2:, 1:-1]
            plate = plate + DIFFUSIVITY[metal] * DT * (around - 4 * plate)
        history.append(plate)
    return history


def plot(histories: dict[str, History], expected: dict[str, History], title: str) -> Figure:
    figure = Figure(figsize=(12.5, 4.9), layout="constrained")
    figure.suptitle(title)
    halves = figure.add_gridspec(1, 2, width_ratios=(2.6, 1))
    left, right = figure.add_subfigure(halves[0]), figure.add_subfigure(halves[1])
    panels, chart = left.subplots(len(histories), 4), right.subplots()
    for row, (metal, history) in zip(panels, histories.items(), strict=True):
        times = np.arange(len(history)) * STEPS * DT
        moments = np.ceil(np.array([0, 0.1, 0.4, 1]) * (len(history) - 1)).astype(int)
        for panel, index in zip(row, moments, strict=True):
            image = panel.imshow(history[index], cmap="inferno", vmin=20, vmax=400)
            panel.set(xticks=[], yticks=[], title=f"{metal}, {times[index]:.1f} s")
        (line,) = chart.plot(times, np.max(expected[metal], (1, 2)), label=f"{metal}, NumPy")
        hottest = np.max(history, (1, 2))
        chart.plot(times, hottest, "o", color=line.get_color(), label=f"{metal}, device")
    left.colorbar(image, ax=panels, label="°C", shrink=0.85, pad=0.02)
    chart.set(xlabel="seconds", ylabel="°C", title="the hottest point")
    chart.legend(frameon=False)
    chart.spines[["top", "right"]].set_visible(False)
    return figure


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Heat spreads through two metal plates.")
    parser.add_argument("--device", help='a selector, such as "opencl", "vulkan" or "cuda"')
    parser.add_argument("--size", type=int, default=128, help="cells along a side")
    parser.add_argument("--replays", type=int, default=10, help=f"of {STEPS} steps each")
    parser.add_argument("--output", default="heat.png")
    options = parser.parse_args(argv)
    if options.size < 1 or options.replays < 1:
        parser.error("--size and --replays must be positive")
    start = branded_plate(options.size)

    async def on_device() -> tuple[str, dict[str, History]]:
        async with aiogpu.open(options.device) as gpu:
            return f"{gpu.info.name} ({gpu.backend})", await solve(gpu, start, options.replays)

    try:
        device, histories = anyio.run(on_device)
    except aiogpu.DeviceNotFoundError as missing:
        parser.error(str(missing))
    expected = {metal: solve_with_numpy(start, metal, options.replays) for metal in histories}
    error = np.abs(np.subtract(list(histories.values()), list(expected.values()))).max()
    figure = plot(histories, expected, f"Heat diffusion on {device}")
    try:
        figure.savefig(options.output)
    except (OSError, ValueError) as refusal:
        parser.error(f"can't write {options.output}: {refusal}")
    print(f"{options.replays * STEPS:,} steps of each plate on {device}; wrote {options.output}")
    agrees = error <= TOLERANCE
    print(f"{'agrees with' if agrees else 'DIFFERS FROM'} NumPy: at most {error:.1e} °C apart")
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
