"""How a piece of a strided transfer is cut up."""

import numpy as np

from aiogpu._arguments.indexing import boxes


def test_a_run_of_elements_is_a_few_boxes():
    host = np.arange(3 * 8 * 9).reshape(3, 8, 9)[:, 1::2, 2:7]
    for first in range(host.size):
        for end in range(first, host.size + 1):
            found = list(boxes(host.shape, host.strides, first, end))
            parts = [
                np.ndarray(box, int, host.base, 11 * host.itemsize + offset, host.strides)
                for offset, box in found
            ]
            assert [n for part in parts for n in part.flat] == list(host.flat[first:end])
            assert len(found) <= 5
