"""Rules for where an output ends. They are regexes, since `stop_strings` would stop at "Dr."."""

import re
from typing import NamedTuple


class Stop(NamedTuple):
    """A rule for where an output ends."""

    kept: str
    """A regex that matches the part of an output to keep."""
    marks: str
    """A regex for the characters that may end that part. The sampler checks only near these."""


QUOTES = {'"': '"', "'": "'", "“": "”", "«": "»", "`": "`"}
TITLES = ["Mr", "Mrs", "Ms", "Dr", "Prof", "St", "vs"]
# The full stop of a title, or of a form like "e.g." or "U.S.", does not end a sentence.
NO_ABBREVIATION = r"(?<!\b[A-Za-z]\.[A-Za-z]\.)" + "".join(rf"(?<!\b{title}\.)" for title in TITLES)
MONTHS = ["Jan", "Feb", "Mar", "Apr", "Aug", "Sep", "Sept", "Oct", "Nov", "Dec"]
SHORT_FORMS = ["Inc", "Ltd", "Co", "Corp", "Jr", "etc", "approx", "No", *MONTHS]
# A short form ends a sentence unless a lowercase letter or a digit follows it. If only a space
# follows, the sentence stays open, because the sampler also checks unfinished outputs.
NO_ABBREVIATION += "".join(rf"(?!(?<=\b{word}\.) (?:[a-z\d]|\Z))" for word in SHORT_FORMS)
NO_ABBREVIATION += r"(?!(?<=\b[A-Z]\.) [A-Z](?:\.|\Z))(?<!\b[A-Z]\. [A-Z]\.)"  # "J. K. Rowling"
FULL_WIDTH_MARKS = "\u3002\uff01\uff1f"  # of Chinese and Japanese, which no space follows
SENTENCE_END = (
    rf"""(?:(?<=[.!?।؟]){NO_ABBREVIATION}|(?<=[.!?]["”')]))(?=\s)|(?<=[{FULL_WIDTH_MARKS}])"""
)
QUOTATION = r'(?<![^\s(])"[^"]*"?'  # a quotation that the output itself opens
CLOSING_QUOTE = r'(?<=[^\s(])(?=")'
SENTENCE_MARKS = rf'["”.!?।؟{FULL_WIDTH_MARKS}]'

STOPS = {
    "line": Stop(r"[^\r\n]*", r"[\r\n]"),
    "sentence": Stop(
        rf'(?:{QUOTATION}|[^"])*?(?:{SENTENCE_END}|{CLOSING_QUOTE}|\Z)', SENTENCE_MARKS
    ),
    "paper": Stop(r'[^".!?]*[.!?]?', r'[".!?]'),  # RLPrompt's rule, which also cuts "4.50"
}
QUOTED_SENTENCE = Stop(rf'[^"]*?(?:{SENTENCE_END}|(?=")|\Z)', SENTENCE_MARKS)


def stop_for(name: str, template: str) -> Stop:
    """The named rule. If the template leaves a `"` open, "sentence" also stops at the next `"`."""
    return QUOTED_SENTENCE if name == "sentence" and open_quote(template) == '"' else STOPS[name]


def open_quote(template: str) -> str | None:
    """If the template ends on an opening quote, the mark that would close it."""
    last = template[-1]
    if last not in QUOTES or template.endswith(("}" + last, last * 2)):
        return None
    without_apostrophes = re.sub(r"\w'\w", "", template)
    is_open = QUOTES[last] != last or without_apostrophes.count(last) % 2 == 1
    return QUOTES[last] if is_open else None
