"""The form in which a series' names are stored for searching, and in which a search is typed.

`series.search_text` is stored, so a change to `fold` needs a migration that fills it again.
"""

import re
import unicodedata

# Keeps an entry of the index within PostgreSQL's limit.
_MAX_PART_LENGTH = 200
# Unicode does not decompose these into a letter and an accent.
_PLAIN_LETTERS = {
    "æ": "ae",
    "ð": "d",
    "đ": "d",
    "ħ": "h",
    "\N{LATIN SMALL LETTER DOTLESS I}": "i",
    "ł": "l",
    "ø": "o",
    "œ": "oe",
    "þ": "th",
}
_APOSTROPHES = re.compile("['`\u00b4\u02bc\u2018\u2019]")
_SEPARATORS = re.compile(r"[\s^=,.\-\u2010-\u2015]+")


def search_text(patient_id: str, name: str, description: str) -> str:
    """Return all that a series can be found by."""
    return " ".join(fold(part)[:_MAX_PART_LENGTH] for part in (patient_id, name, description))


def fold(text: str) -> str:
    """Return text without case, accents and apostrophes, and with a space for each separator."""
    decomposed = unicodedata.normalize("NFKD", _APOSTROPHES.sub("", text)).casefold()
    letters = []
    for letter in decomposed:
        if not unicodedata.combining(letter):
            letters.append(_PLAIN_LETTERS.get(letter, letter))
    return _SEPARATORS.sub(" ", "".join(letters)).strip()
