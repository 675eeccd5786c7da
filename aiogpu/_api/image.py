"""Images in device memory."""

from typing import Any

from aiogpu._api import display
from aiogpu._api.resource import Resource
from aiogpu._arguments.images import colour_of


class Image(Resource):
    """An image on a device, from `gpu.image`.

    Its contents are an array with any layers first, then its shape, then any channels.
    """

    __slots__ = ()

    @property
    def shape(self) -> tuple[int, ...]:
        """(w,), (h, w) or (d, h, w)."""
        return self._shape[self._kind.layered :][: self._kind.dimensions]

    @property
    def layers(self) -> int | None:
        return self._shape[0] if self._kind.layered else None

    @property
    def format(self) -> str:
        return str(self._kind.format.name)

    def __repr__(self) -> str:
        return f"<aiogpu.Image {self._title()}{self._state()}>"

    def _repr_html_(self) -> str:
        return display.resource_html(self, "Image", self._title())

    def _title(self) -> str:
        return f"{self.shape} {self.format}" + f" in {self.layers} layers" * bool(self.layers)

    def _pattern(self, value: Any) -> bytes:
        return colour_of(value, self._kind.format)
