"""Tells plain code what to write in place of a plain `with`."""

from typing import TYPE_CHECKING

from aiogpu._errors import ArgumentError


class AsyncOnly:
    __slots__ = ()

    if not TYPE_CHECKING:  # or a type checker would let the mistake pass

        def __enter__(self):
            raise ArgumentError(
                f"a {type(self).__name__} is entered by `async with`. From plain code, put that in "
                "an `async def`, and pass its call to `aiogpu.blocking`"
            )

        def __exit__(self, *error):
            pass
