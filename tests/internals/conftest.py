import pytest

from aiogpu._testing.functions import wrapped


@pytest.fixture
def hooks():
    """By a driver function's name: what is called in its place, with it as the first argument.

    Open devices after this. The player's calls have only ints as their arguments.
    """
    table = {}

    def wrap(name, real):
        return lambda *args: table[name](real, *args) if name in table else real(*args)

    with wrapped(wrap):
        yield table
