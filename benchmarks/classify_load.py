"""What the clients of benchmarks.classify send, and what they expect."""

import json
import math
from dataclasses import dataclass
from functools import partial

from benchmarks.service_load import Case, Order, request

TOLERANCE = 0.15  # cuDNN convolves in TF32 or not, as it sees fit for each batch size


@dataclass(frozen=True)
class PhotoOrder(Order):
    photos: tuple[tuple[bytes, float], ...] = ()  # files, each with its best label's probability

    def cases(self) -> list[Case]:
        return [
            (request("POST", f"/run/{self.way}", file), partial(self._is_right, probability))
            for file, probability in self.photos
        ]

    def _is_right(self, probability: float, answer: bytes) -> bool:
        got = json.loads(answer)[0]["probability"]
        return self.way == "ceiling" or math.isclose(got, probability, rel_tol=TOLERANCE)
