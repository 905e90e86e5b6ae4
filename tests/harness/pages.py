"""The examples of the README and the docs, as they are printed."""

import re
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]


def examples(page, language="python"):
    """`page` is a path from the repository's root."""
    text = (REPOSITORY / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
