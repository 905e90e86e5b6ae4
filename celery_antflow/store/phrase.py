"""What an operator has typed into a search, and how the store narrows things down for it.

Redis and Lua know the cases of ASCII alone, and stored text is escaped in several ways. So the
store only picks candidates, with a test that is too wide, and `Phrase.is_in` decides.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable

#: A run of characters that nothing escapes, or any one other character.
_PIECE = re.compile(r"[0-9A-Za-z _.:-]+|.", re.DOTALL)
_ESCAPED = re.compile(r"\\(.)", re.DOTALL)
_MOST_CLUES = 8


class Phrase:
    def __init__(self, text: str) -> None:
        self.text = text
        self._pieces: list[str] = sorted(dict.fromkeys(_PIECE.findall(text)), key=len, reverse=True)

    def is_in(self, texts: Iterable[str | None]) -> bool:
        """Tell whether any of the texts has the phrase, in any case, escaped or not."""
        wanted = self.text.casefold()
        return any(
            wanted in text or wanted in _ESCAPED.sub(r"\1", text)
            for text in map(str.casefold, filter(None, texts))
        )

    def pattern(self) -> str:
        """Return a pattern for SCAN's MATCH."""
        plain = next((it for it in self._pieces if len(it) > 1 or it.encode().isalnum()), "")
        either_case = (f"[{it.lower()}{it.upper()}]" if it.isalpha() else it for it in plain)
        return f"*{''.join(either_case)}*"

    def clues(self) -> list[list[str]]:
        """Return pieces of the phrase, each in all the ways in which JSON may spell it.

        They are for comparing with text whose ASCII letters are in lower case.
        """
        return [_spellings(piece) for piece in self._pieces[:_MOST_CLUES]]


def _spellings(piece: str) -> list[str]:
    cases = {piece, piece.lower(), piece.upper(), piece.casefold()}
    spellings = cases | {json.dumps(case)[1:-1] for case in cases}
    return sorted({spelling.encode().lower().decode() for spelling in spellings})
