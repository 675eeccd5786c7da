"""What the reader needs to know of a device."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Offer:
    """By default, a device that has everything."""

    features: frozenset[str] | None = None
    # How many descriptors a kernel may have, by the names in `descriptors.LIMITS`.
    limits: Mapping[str, int] = field(default_factory=dict)

    def lacking(self, features: set[str]) -> set[str]:
        return set() if self.features is None else features - self.features
