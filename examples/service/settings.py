"""The service's limits. They travel in the environment, which every worker process inherits."""

import math
import os
from dataclasses import dataclass, fields
from typing import Self


@dataclass(frozen=True)
class Settings:
    deadline: float = 10.0  # seconds for a request, its upload included
    max_requests: int = 32  # under way in one worker
    max_bytes: int = 16 << 20
    max_pixels: int = 16 << 20
    threads: int = 4  # that decode and encode, in one worker

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 < value < math.inf:
                raise ValueError(f"SERVICE_{name.upper()} must be positive and finite, not {value}")

    @classmethod
    def from_environment(cls) -> Self:
        """SERVICE_DEADLINE sets `deadline`, and so on."""
        values = {}
        for field in fields(cls):
            variable = f"SERVICE_{field.name.upper()}"
            try:
                values[field.name] = type(field.default)(os.environ.get(variable, field.default))
            except ValueError as error:
                raise ValueError(f"{variable}: {error}") from None
        return cls(**values)
