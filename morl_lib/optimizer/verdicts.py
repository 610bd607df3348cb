"""Reads the score in a judge's reply. A reply that could be read in two ways has none."""

import re

TOP = 10  # the highest score, unless the verdict states its own scale
MARKUP = r"""[ \r"'`*_#\[\]]{0,8}"""
NUMBER = r"\d+(?:\.\d+)?"
SCALE_OF = r"scale (?:of|from) [01] ?(?:to|-|–) ?"
SCALE = rf"{MARKUP}(?:,|\.? ?\()? ?(?:/|out of|of|on a {SCALE_OF}) ?(?P<top>{NUMBER})\)?"
# What may follow a score. So "9 of its facts", "7-8", "7,5" and "10%" are no scores.
CLOSE = rf"{MARKUP}(?:$|\}}|[.!](?!\w)|[,;:](?! ?\d)|[-–—](?= *[a-z])|\([a-z ,]+\))"
REASON = r"\s+(?:because\b|(?-i:[A-Z][a-z]))"
VALUE = rf"(?P<score>{NUMBER})(?:{SCALE}|(?![ .,(]*out of (?!\d+ [a-z])))"

SENTENCE = rf"(?:^|(?<=[.!?] )){MARKUP}"
JSON_KEY = r'\A(?:```\w*)?\s*\{(?:[\s\S]*,)?\s*"'
NAME = r"(?:(?:the|my) )?(?:(?:final|overall) )?(?:score|rating)"
I_GIVE = r"I(?:'d| would)? (?:say|give|rate)(?: it| this| the)?(?: output)?(?: an?)?"
# The ways to state a score, the clearest first. Only the first that a reply uses counts.
STATEMENTS = [
    # A label with no score after it, as in "Score: N/A", matches too, and is unreadable.
    rf"(?:{SENTENCE}|{JSON_KEY}){NAME}{MARKUP}[:=][\s*]*{MARKUP}(?:{VALUE}(?={CLOSE}|{REASON}))?",
    rf"{SENTENCE}(?:{NAME}(?: is)?|overall:|{I_GIVE}(?: {NAME} of)?){MARKUP}{VALUE}(?={CLOSE})",
    rf"\A{MARKUP}(?!1\.\s+\S){VALUE}(?={CLOSE})",  # "1. It is" may open a list
]
OTHER_SCALE = re.compile(rf"(?i){SCALE_OF}(?!{TOP}\b)\d|\b(?!{TOP}\b)\d+(?:-point)? scale")
YES_OR_NO = re.compile(rf"(?i)(?:\W*(?:score|answer):)?{MARKUP}(yes|no){MARKUP}(?:[.,!\n]\D*)?")


def verdict(reply: str) -> float | None:
    """The score in a judge's reply, on 0-1, or None unless it states exactly one."""
    answer = YES_OR_NO.fullmatch(reply)
    if answer:
        return float(answer[1].lower() == "yes")
    for statement in STATEMENTS:
        found = re.finditer(statement, reply, re.IGNORECASE | re.MULTILINE)
        scores = set(map(score_of, found))
        if scores:
            return scores.pop() if len(scores) == 1 else None
    return None


def score_of(statement: re.Match[str]) -> float | None:
    if statement["score"] is None:
        return None
    score = float(statement["score"])
    is_fraction = "." in statement["score"] and 0 < score <= 1  # of 1, perhaps, and not of 10
    if not statement["top"] and (is_fraction or OTHER_SCALE.search(statement.string)):
        return None
    top = float(statement["top"] or TOP)
    return score / top if top and score <= top else None
