"""The usual names of licences, notices and use policies, which must stay with a model wherever it goes."""

from __future__ import annotations

import re
from pathlib import PurePath

FOLDERS = ("licenses", "licences")

_IN_CAPITALS = re.compile(r"(?<![A-Z])(LICEN[SC]ES?|NOTICES?|COPYING|COPYRIGHT)(?![A-Z])")
# In other cases these words also name a `drivers_license.pdf`, so they count only alone or in a known phrase.
_PHRASES = (
    r"^((un)?licen[sc]es?|notices?|copying|copyright|terms|eula|patents|authors|attributions?|aup)$",
    r"^licen[sc]e (model|code|weights|third|apache|mit|bsd|[al]?gpl|cc|llama|gemma|qwen|\d)",
    r"(model|code|weights|community|research|legal|party|apache|mit|llama|gemma|qwen|\d) ?(licen[sc]e|notice)s?$",
    r"licen[sc]e agreement|\b(use|usage) ?policy|acceptable use|responsible use|terms of (use|service)",
)
_PHRASE = re.compile("|".join(_PHRASES))
_A_KEY = re.compile(r"\b(keys?|tokens?|secrets?|serial|server)\b")
_DOCUMENTS = (".txt", ".md", ".rst", ".pdf", ".html", ".rtf", ".docx")
_PART_OF_THE_NAME = re.compile(r"\.([A-Z\d].*|model|code|weights|mit|bsd|apache\d*|[al]?gpl.*|lesser|llama.*)|")


def is_licence(name: PurePath) -> bool:
    """Whether a file is one of these by its name, or is a document in a folder of licences."""
    if name.name.startswith("."):
        return False
    if name.suffix.lower() in _DOCUMENTS:
        title = name.stem
    elif _PART_OF_THE_NAME.fullmatch(name.suffix):  # as in COPYING.LESSER, but not LICENSE.bak
        title = name.name
    else:
        return False
    words = " ".join(re.findall(r"[a-z\d]+", title.lower()))
    if _A_KEY.search(words):
        return False
    return bool(_IN_CAPITALS.search(title) or _PHRASE.search(words)) or name.parent.name.lower() in FOLDERS
