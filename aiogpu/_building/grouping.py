"""How many kernels go in one driver program."""

from itertools import pairwise

# On a CPU driver a program has a high fixed cost, so a second one pays only with several kernels.
_KERNELS_PER_CPU_PROGRAM = 4
# A GPU driver's cost is mostly per kernel. Small programs let the workers finish together.
_PROGRAMS_PER_GPU_WORKER = 3
# A program of up to this many kernels is ready about as soon as an excerpt of it would be.
FEW_KERNELS = 8


def group(units: int, split: bool | None, kind: str, workers: int) -> list[list[int]]:
    """Which units each program gets.

    Groups go by count, not by size, so that editing a kernel leaves the other groups as they were.
    """
    if split is not None:
        count = units if split else 1
    elif kind == "cpu":
        count = min(workers, units // _KERNELS_PER_CPU_PROGRAM)
    else:
        count = min(units, workers * _PROGRAMS_PER_GPU_WORKER)
    count = max(count, 1)
    bounds = [units * i // count for i in range(count + 1)]
    return [list(range(start, end)) for start, end in pairwise(bounds)]
