"""The rules by which an output ends, each as a pattern for the part that is kept."""

import re
from typing import NamedTuple


class Stop(NamedTuple):
    """Where an output ends."""

    kept: str
    """A pattern for the part that is kept."""
    marks: str
    """A pattern for the characters near which that part may end."""


QUOTES = {'"': '"', "'": "'", "“": "”", "«": "»", "`": "`"}
TITLES = ["Mr", "Mrs", "Ms", "Dr", "Prof", "St", "vs"]
# A full stop that ends no title, and nothing like "e.g." or "U.S.".
NO_ABBREVIATION = r"(?<!\b[A-Za-z]\.[A-Za-z]\.)" + "".join(rf"(?<!\b{title}\.)" for title in TITLES)
MONTHS = ["Jan", "Feb", "Mar", "Apr", "Aug", "Sep", "Sept", "Oct", "Nov", "Dec"]
SHORT_FORMS = ["Inc", "Ltd", "Co", "Corp", "Jr", "etc", "approx", "No", *MONTHS]
# Those may end a sentence too, so they go on only before a small letter or a digit.
# The end of the text decides nothing, since the sampler asks about outputs that are unfinished.
NO_ABBREVIATION += "".join(rf"(?!(?<=\b{word}\.) (?:[a-z\d]|\Z))" for word in SHORT_FORMS)
NO_ABBREVIATION += r"(?!(?<=\b[A-Z]\.) [A-Z](?:\.|\Z))(?<!\b[A-Z]\. [A-Z]\.)"  # "J. K. Rowling"
FULL_WIDTH_MARKS = "\u3002\uff01\uff1f"  # of Chinese and Japanese, which no space follows
SENTENCE_END = (
    rf"""(?:(?<=[.!?।؟]){NO_ABBREVIATION}|(?<=[.!?]["”')]))(?=\s)|(?<=[{FULL_WIDTH_MARKS}])"""
)
QUOTATION = r'(?<![^\s(])"[^"]*"?'  # one that the output itself opens
CLOSING_QUOTE = r'(?<=[^\s(])(?=")'
SENTENCE_MARKS = rf'["”.!?।؟{FULL_WIDTH_MARKS}]'

STOPS = {
    "line": Stop(r"[^\r\n]*", r"[\r\n]"),
    "sentence": Stop(
        rf'(?:{QUOTATION}|[^"])*?(?:{SENTENCE_END}|{CLOSING_QUOTE}|\Z)', SENTENCE_MARKS
    ),
    "paper": Stop(r'[^".!?]*[.!?]?', r'[".!?]'),  # RLPrompt's: any such mark, even that of "4.50"
}
QUOTED_SENTENCE = Stop(rf'[^"]*?(?:{SENTENCE_END}|(?=")|\Z)', SENTENCE_MARKS)


def stop_for(name: str, template: str) -> Stop:
    """The rule of that name. If the template opens a double quote, any other ends a sentence."""
    return QUOTED_SENTENCE if name == "sentence" and open_quote(template) == '"' else STOPS[name]


def open_quote(template: str) -> str | None:
    """If the template ends on an opening quote, the mark that would close it."""
    last = template[-1]
    if last not in QUOTES or template.endswith(("}" + last, last * 2)):
        return None
    without_apostrophes = re.sub(r"\w'\w", "", template)
    is_open = QUOTES[last] != last or without_apostrophes.count(last) % 2 == 1
    return QUOTES[last] if is_open else None
