"""Elements that are misaligned, and indices that are checked."""

import numpy as np

from aiogpu._languages.python.library import raw
from aiogpu._languages.python.library.raw import Number


def load_bytes(array: Number, offset: Number, word: Number) -> Number:
    value = word(0)
    for at in range(raw.width(array.dtype) // 8):
        value |= raw.left(word(raw.load(array, offset + at)), 8 * at)
    return value


def store_bytes(array: Number, offset: Number, value: Number, size: Number) -> None:
    for at in range(size):
        raw.store(array, offset + at, raw.right(value, 8 * at))


def is_inside(faults: Number, site: Number, index: Number, length: Number) -> Number:
    """Notes the first index that is not."""
    if index >= 0 and index < length:
        return True
    if raw.claim(faults, site):
        faults[1] = index
        faults[2] = np.int32(index >> 32)
        faults[3] = length
    return False
