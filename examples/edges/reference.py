"""The same three steps in NumPy, to check the devices against."""

import numpy as np

SMOOTH = (1, 2, 1)
SLOPE = (-1, 0, 1)


def edges(rgba: np.ndarray) -> np.ndarray:
    grey = rgba[..., :3] @ np.array([77, 150, 29], np.int32) >> 8
    blurred = correlate(grey, SMOOTH, SMOOTH) >> 4
    strength = abs(correlate(blurred, SLOPE, SMOOTH)) + abs(correlate(blurred, SMOOTH, SLOPE))
    return np.asarray(np.minimum(strength, 255))


def correlate(image: np.ndarray, across: tuple[int, ...], down: tuple[int, ...]) -> np.ndarray:
    height, width = image.shape
    padded = np.pad(image, 1, mode="edge")
    total = np.zeros_like(image)
    for y, x in np.ndindex(3, 3):
        total += down[y] * across[x] * padded[y : y + height, x : x + width]
    return total
