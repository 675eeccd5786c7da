"""All that the tests of public behaviour may ask of the inside. The product never imports it.

Each name is defined by what a caller or the driver sees, not by how the runtime works. So a new
runtime rewrites the bodies here, and those tests stay as they are.
"""

from aiogpu._testing.contexts import kept_contexts
from aiogpu._testing.devices import (
    activity,
    hold_completions,
    is_catching_up,
    lose,
    poll,
    releases_done,
    sizes,
    trim,
)
from aiogpu._testing.objects import device_threads, live_objects, memory_of, watch
from aiogpu._testing.overrides import overridden
from aiogpu._testing.process import (
    build_requests,
    build_workers,
    hide_pip_drivers,
    redirect_interrupts,
    start_workers_with,
)
from aiogpu._testing.tap import Calls, Tap

__all__ = [
    "Calls",
    "Tap",
    "activity",
    "build_requests",
    "build_workers",
    "device_threads",
    "hide_pip_drivers",
    "hold_completions",
    "is_catching_up",
    "kept_contexts",
    "live_objects",
    "lose",
    "memory_of",
    "overridden",
    "poll",
    "redirect_interrupts",
    "releases_done",
    "sizes",
    "start_workers_with",
    "trim",
    "watch",
]
