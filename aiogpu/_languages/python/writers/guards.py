"""The values that NVIDIA's optimiser must not see, whichever language it is given.

It guesses a value's range, and overlooks NaN and overflow: `abs(x)` is taken to be 0 or more. It
also loses a negation in a `min` of three. So writers add a 0 that is known only at run time.
"""

from aiogpu._languages.python import dtypes
from aiogpu._languages.python.tree import Constant, Expression, Operation


def is_negation(node: Expression) -> bool:
    """Of a signed integer, however it is spelled."""
    match node:
        case Operation(_, "-", (_,) | (Constant(_, 0), _)):
            return dtypes.is_signed(node.type) and node.wraps
        case Operation(_, "*", (Constant(_, -1), _) | (_, Constant(_, -1))):
            return dtypes.is_signed(node.type) and node.wraps
    return False


def is_float_constant(node: Expression) -> bool:
    """A comparison with one may be decided by a guessed range."""
    return isinstance(node, Constant) and dtypes.is_float(node.type)
