"""What only the library may use: the targets' own operations, and facts about types.

| Name | Gives |
|---|---|
| `width(x)`, `is_signed(x)` | of a number or a dtype |
| `least(dtype)`, `most(dtype)` | an integer type's limits |
| `has_float64()`, `rounds_division()` | of the device |
| `signed(x)`, `unsigned(x)`, `convert(x, dtype)` | C's casts |
| `bits(x)`, `from_bits(n)` | a float's bits as an unsigned integer, and back |
| `quotient(a, b)`, `left(a, n)`, `right(a, n)` | C's `/`, `<<` and `>>` |
| `sqrt(x)`, `floor(x)` | the target's own, as floats |
| `load(array, offset)`, `store(array, offset, x)` | what the array is stored as |
| `claim(array, n)` | whether it was the first to put something other than 0 at index 0 |
| `polynomial(x, (terms32, terms64))` | with the terms for the type of `x`, lowest first |
"""

from typing import TYPE_CHECKING, Any

Number = Any

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
