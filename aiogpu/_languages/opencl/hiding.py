"""Keeps clang from emitting some kernels of a source, where they can't be cut out of its text.

It drops a function with internal linkage that nothing calls. The other kernels are left as written.
"""

import re
from collections.abc import Iterable

from aiogpu._languages.text import strip_comments

_CALLED = re.compile(r"(?:[;{}():,]|\belse|\bdo)\s*+(\w++)(?=\s*+\()")
_CONDITION = re.compile(r"^[ \t]*+#[ \t]*+(?:if|elif|define\b(?=.*\bdefined\b)).*+", re.M)

# For the languages in which PoCL 3 takes program-scope variables, as it does not report them.
FORBID_VARIABLES = """\
#if __OPENCL_C_VERSION__ == 200 || defined __OPENCL_CPP_VERSION__
#error the kernels may share variables
#endif
"""


def hide_kernels(names: Iterable[str], texts: Iterable[str]) -> str:
    """Lines to put ahead of a source. A call that goes unnoticed here fails to compile."""
    code = "\n".join(map(strip_comments, texts))
    kept = {*_CALLED.findall(code), *re.findall(r"\w++", " ".join(_CONDITION.findall(code)))}
    return "".join(
        f"#define {name}(...) {name}(__VA_ARGS__) __attribute__((internal_linkage))\n"
        for name in names
        if name not in kept
    )
