"""Identifiers for the generated text."""

import re


class Names:
    """Each ends in one underscore, as no keyword, built-in or macro of a target does."""

    def __init__(self, outer: "Names | None" = None) -> None:
        self._given: dict[object, str] = dict(outer._given) if outer else {}
        self._taken = set(self._given.values())
        self._counts: dict[str, int] = {}

    def of(self, thing: object, wish: str) -> str:
        if thing not in self._given:
            # C and GLSL keep double underscores for themselves, and GLSL two prefixes too.
            stem = "_".join(re.findall("[A-Za-z0-9]+", wish))[:60]
            if not stem[:1].isalpha() or f"{stem.lower()}_".startswith("gl_"):
                stem = f"v{stem}"
            name = f"{stem}_"
            while name in self._taken:
                self._counts[stem] = self._counts.get(stem, 1) + 1
                name = f"{stem}_{self._counts[stem]}_"
            self._given[thing] = name
            self._taken.add(name)
        return self._given[thing]
