"""Names the characters that come with code copied from a web page or a word processor."""

import re
import unicodedata
from collections.abc import Iterable, Mapping

from aiogpu._errors import Diagnostic
from aiogpu._languages.text import blank_comments

FOREIGN = re.compile(r"[^\x00-\x7f]")
_DEFINE = re.compile(r"[ \t]*+#[ \t]*+define\b")
_PLAIN = {
    **dict.fromkeys("\u2018\u2019\u2032\u00b4", "'"),
    **dict.fromkeys("\u201c\u201d\u201e\u2033", '"'),
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-"),
    **dict.fromkeys("\u00b7\u00d7\u2217", "*"),
    "\u2264": "<=",
    "\u2265": ">=",
    "\u2260": "!=",
}


def foreign_character(found: Iterable[Diagnostic], sources: Mapping[str, str]) -> str | None:
    """A note on a character beyond ASCII in the code of a line with an error, or of a macro."""
    errors = [each for each in found if each.severity == "error"]
    for name, text in sources.items():
        failed = {each.line for each in errors if each.file == name}
        if text.isascii() or not errors:
            continue
        code, start = blank_comments(text), 0
        for number, line in enumerate(text.split("\n"), 1):
            match = FOREIGN.search(code, start, start + len(line))
            # Some compilers take letters in names, so one in a macro proves nothing.
            if match and (number in failed or (_DEFINE.match(line) and not match[0].isalpha())):
                where = f"line {number}" if len(sources) == 1 else f"line {number} of {name}"
                return f"note: {where} holds {_describe(match[0])}"
            start += len(line) + 1
    return None


def _describe(character: str) -> str:
    name = unicodedata.name(character, f"character U+{ord(character):04X}").lower()
    plain = _PLAIN.get(character) or unicodedata.normalize("NFKC", character)
    if character.isspace():
        cure = "replace it with a plain space"
    elif unicodedata.category(character) == "Cf":  # takes no room
        cure = "delete it"
    else:
        cure = f"replace it with {plain}" if plain.isascii() else "write code in ASCII"
    return f"{'an' if name[0] in 'aeio' else 'a'} {name}; {cure}"
