"""Choices that depend on a driver which the tests may not have."""

from types import SimpleNamespace

import pytest

from aiogpu._backends.opencl.quirks import Quirks, quirks_of
from aiogpu._backends.vulkan.context import choose_queues

ALL, COMPUTE, COPY = 7, 6, 4


@pytest.mark.parametrize(
    ("families", "expected"),
    [
        ([(ALL, 1)], [(0, 0), (0, 0), (0, 0)]),
        ([(ALL, 2)], [(0, 0), (0, 0), (0, 1)]),
        ([(ALL, 16), (COMPUTE, 8)], [(0, 0), (0, 1), (0, 2)]),
        ([(ALL, 16), (COPY, 2), (COMPUTE, 8)], [(0, 0), (1, 0), (1, 1)]),
        ([(COPY, 1), (COMPUTE, 4)], [(1, 0), (0, 0), (0, 0)]),
    ],
)
def test_transfers_get_queues_of_their_own_where_there_are_any(families, expected):
    listed = [SimpleNamespace(queueFlags=flags, queueCount=count) for flags, count in families]
    assert choose_queues(listed) == expected


def test_only_clvk_prefers_command_buffers():
    assert quirks_of("clvk").prefers_command_buffers
    assert not quirks_of("NVIDIA CUDA").prefers_command_buffers
    assert quirks_of("Portable Computing Language") == Quirks()
