"""The part of a cache key that stands for the device."""

from dataclasses import replace

from aiogpu._backends.discovery import select
from aiogpu._building.keys import target_key


def test_the_key_covers_the_device_and_driver(selector):
    target = select(selector)._target
    others = [replace(target, driver="newer"), replace(target, name="other")]
    assert len({target_key(each) for each in (target, *others)}) == 3
    assert target_key(replace(target, address=(7, 7))) == target_key(target)
