"""The kernel that copies narrow rows, on drivers whose own copy is slow at them."""

from collections.abc import Callable
from typing import TypeVar

from aiogpu._errors import Error
from aiogpu._log import logger

C = TypeVar("C")


def gathering(load: Callable[[C], int], context: C) -> int:
    """Its handle, or 0: without it the driver's slow copy still works."""
    try:
        return load(context)
    except (Error, OSError) as error:
        logger().warning("copies of finely strided views will be slow", error=str(error))
        return 0
