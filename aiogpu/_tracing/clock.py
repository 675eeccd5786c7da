"""Maps a device's clock to the host's.

No call for this works on every driver. But a batch has always ended by the time that the host
sees it end, so each batch bounds the offset between the clocks from above, and the tightest bound
is the estimate. Work may so appear a little late, but never before it was queued or after it was
seen to end.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import pairwise

# How fast two clocks may part. A bound loosens at this rate, so that long traces stay aligned.
_DRIFT = 1e-4


class Clock:
    def __init__(self) -> None:
        self._marks: list[tuple[float, float]] = []  # a time on the device, and the offset's bound
        self._shift = 0.0

    def note(
        self, timings: Sequence[tuple[float, float]], seen: float
    ) -> list[tuple[float, float]]:
        """Takes a batch's timings, and returns them as a mapping needs them; empty if unsound."""
        if not timings or not all(0 < start <= end for start, end in timings):
            return []
        last = max(end for _, end in timings)
        if self._marks and last + self._shift < self._marks[-1][0]:
            # The device's counter has wrapped around. The host's clock bridges the gap.
            self._shift = seen - self._marks[-1][1] - last
        shift = self._shift
        self._marks.append((last + shift, seen - last - shift))
        return [(start + shift, end + shift) for start, end in timings]

    def mapping(self, limit: int | None = None) -> Callable[[float], float]:
        """From the device's seconds to the host's, keeping their order, by the first batches."""
        marks = self._marks[:limit]
        times, bounds = [time for time, _ in marks], [bound for _, bound in marks]
        forwards = range(len(marks))
        for order in (forwards, forwards[::-1]):
            for near, here in pairwise(order):
                loosened = bounds[near] + _DRIFT * abs(times[here] - times[near])
                bounds[here] = min(bounds[here], loosened)

        def to_host(time: float) -> float:
            after = bisect_left(times, time)
            around = range(max(after - 1, 0), min(after + 1, len(times)))
            return time + min(bounds[i] + _DRIFT * abs(time - times[i]) for i in around)

        return to_host
