"""The text that a spreadsheet in US English shows for a value, given the cell's number format.

A format has sections, split by semicolons, and the value decides which one applies. A section is
a list of tokens: placeholders for digits, parts of a date, and literal text.
"""

import datetime
import locale
import re
from contextlib import suppress
from decimal import ROUND_HALF_UP, Decimal
from typing import Any

from babel import Locale, UnknownLocaleError
from babel.dates import parse_pattern

DIGITS = 15  # that a spreadsheet keeps of a number
SMALLEST_PLAIN = 1e-9  # a smaller number is shown with an exponent
DAY_ZERO = datetime.datetime(1899, 12, 30)  # a date is stored as the days since then
DAY = datetime.timedelta(days=1)
SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
PADDING = {"0": "0", "?": " ", "#": ""}  # what each placeholder shows if it gets no digit
TOKEN = re.compile(r'"[^"]*"|\[[^]]*]|[\\_*].|general|am?/pm?|e[+-]|y+|m+|d+|h+|s+|.', re.I)
CONDITION = re.compile(r"\[([<=>]+) *(-?[\d.]+)]")
ELAPSED = re.compile(r"\[(h+|m+|s+)]", re.I)
LANGUAGE = re.compile(r"\[\$[^-]*-([\dA-F]+)]", re.I)  # as Windows numbers them
# Built-in formats, as openpyxl spells them and as a spreadsheet shows them.
BUILT_IN = {
    "mm-dd-yy": "m/d/yyyy",
    "m/d/yy h:mm": "m/d/yyyy h:mm",
    r"[$-F800]dddd\,\ mmmm\ dd\,\ yyyy": "dddd, mmmm d, yyyy",
    "mmss.0": "mm:ss.0",
    r'_("$"* #,##0.00_)_("$"* \(#,##0.00\)_("$"* "-"??_)_(@_)': "$#,##0.00;$(#,##0.00);$-",
}
# The parts of a date that Babel's patterns spell in another way.
BABEL_FIELDS = {"y": "yy", "yyy": "yyyy", "ddd": "EEE", "dddd": "EEEE"}
HALVES_OF_DAY = {"am/pm": "a", "a/p": "aaaaa"}
NOT_IN_DATES = set("#abegn")  # digits, eras and other calendars


def shown(value: Any, code: str | None = None, day_zero: datetime.datetime = DAY_ZERO) -> str:
    """A value in the format `code`. If that is unknown, as fractions are, it is the plain value."""
    if value is None:
        return ""
    if code and not isinstance(value, str | bool):
        with suppress(ArithmeticError, ValueError, KeyError):
            return formatted(as_number(value), BUILT_IN.get(code, code), day_zero)
    return plain(value)


def plain(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, float):
        return str(value)
    digits = f"{value:.{DIGITS}G}"
    return f"{Decimal(digits):f}" if SMALLEST_PLAIN <= abs(value) < 1 else digits


def as_number(value: Any) -> float:
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(DAY_ZERO, value)
    if isinstance(value, datetime.date):
        value = datetime.datetime.fromisoformat(value.isoformat()) - DAY_ZERO
    return value / DAY if isinstance(value, datetime.timedelta) else value


def formatted(number: float, code: str, day_zero: datetime.datetime) -> str:
    tokens, number = section_for(number, code)
    if any(token.lower() == "general" for token in tokens):
        return "".join(plain(number) if t.lower() == "general" else literal(t) for t in tokens)
    if any(map(time_unit, tokens)):
        return date_text(number, tokens, day_zero)
    return number_text(Decimal(plain(number)), tokens)


def section_for(number: float, code: str) -> tuple[list[str], float]:
    """The section that applies, and the number. A section for negatives shows its own sign."""
    sections: list[list[str]] = [[]]
    for token in TOKEN.findall(code):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    sections = [tokens for tokens in sections if "@" not in tokens]  # that one is for text
    defaults = {2: ["[>=0]"], 3: ["[>0]", "[<0]"]}.get(len(sections[:3]), [])
    is_negative = False
    for position, tokens in enumerate(sections):
        conditions = filter(None, map(CONDITION.fullmatch, [*tokens, *defaults[position:]]))
        condition = next(conditions, None)
        if condition is None:
            return tokens, abs(number) if is_negative else number
        signs, bound = condition[1], float(condition[2])
        if ("<" if number < bound else ">" if number > bound else "=") in signs:
            return tokens, abs(number) if "<" in signs and bound <= 0 else number
        is_negative = ">" in signs and bound <= 0
    raise ValueError(f"No section of {code!r} applies to {number}.")


def literal(token: str) -> str:
    if token.startswith("[$"):  # a currency, a language, or both
        return token[2:-1].partition("-")[0]
    # "[" opens a colour or a condition, "_" leaves a gap, and "*" fills the cell's width.
    return {'"': token[1:-1], "\\": token[1:], "[": "", "_": " ", "*": ""}.get(token[0], token)


def number_text(number: Decimal, tokens: list[str]) -> str:
    if "/" in tokens and count_places(tokens):
        raise ValueError("Fractions are not shown.")
    mantissa, marker, power = partition(tokens, "E+", "E-", "e+", "e-")
    whole, point, decimals = partition(mantissa, ".")
    layout = "".join("0" if token in PADDING else token[0] for token in mantissa)
    thousands = "".join(re.findall(r"(?<=0),+(?![,0])", layout))  # each divides by 1000
    size = abs(number).scaleb(2 * tokens.count("%") - 3 * len(thousands))
    places = count_places(decimals)
    exponent = exponent_of(size, whole, places) if marker else 0
    size = rounded(size.scaleb(-exponent), places)

    before, _, after = f"{size:f}".partition(".")
    digits = list(before.lstrip("0").zfill(whole.count("0")))
    if "0,0" in layout:
        for position in range(len(digits) - 4, -1, -3):
            digits[position] += ","
    parts = filled(whole if count_places(whole) or not point else [*whole, "#"], digits)
    parts += [point, *reversed(filled(decimals[::-1], list(after.rstrip("0"))[::-1]))]
    if marker:
        sign = "-" if exponent < 0 else marker[1].strip("-")
        parts += [marker[0], sign, *filled(power, list(str(abs(exponent))))]
    return ("-" if number < 0 and size else "") + "".join(parts)


def partition(tokens: list[str], *separators: str) -> tuple[list[str], str, list[str]]:
    for position, token in enumerate(tokens):
        if token in separators:
            return tokens[:position], token, tokens[position + 1 :]
    return tokens, "", []


def count_places(tokens: list[str]) -> int:
    return sum(token in PADDING for token in tokens)


def rounded(number: Decimal, places: int) -> Decimal:
    return number.quantize(Decimal(1).scaleb(-places), ROUND_HALF_UP)


def exponent_of(size: Decimal, whole: list[str], places: int) -> int:
    """The power of ten in scientific notation. Under `##0.0E+0` it is a multiple of three."""
    step = count_places(whole) or 1
    exponent = size.adjusted() // step * step if size else 0
    overflows = rounded(size.scaleb(-exponent), places) >= 10**step
    return exponent + step if overflows else exponent


def filled(tokens: list[str], digits: list[str]) -> list[str]:
    """Each token's text. Digits fill the placeholders from the end; the first takes any rest."""
    spare = len(digits) - count_places(tokens)
    texts = []
    taken = 0
    for position, token in enumerate(tokens):
        if token in PADDING:
            end = max(spare + count_places(tokens[: position + 1]), 0)
            texts.append("".join(digits[taken:end]) or PADDING[token])
            taken = end
        else:
            texts.append("" if token == "," else literal(token))
    return texts


def time_unit(token: str) -> str:
    """The letter of a part of a date or a time, or "" for any other token."""
    letter = token[1 if ELAPSED.fullmatch(token) else 0].lower()
    return letter if letter in "ymdhs" else ""


def date_text(days: float, tokens: list[str], day_zero: datetime.datetime) -> str:
    if NOT_IN_DATES.intersection(map(str.lower, tokens)):
        raise ValueError("The format has an unknown part of a date.")
    places = tokens.count("0")  # of a second
    milliseconds = round(days * SECONDS["d"] * 1000)  # the finest that a spreadsheet keeps
    seconds = rounded(Decimal(milliseconds) / 1000, places)
    is_duration = any(map(ELAPSED.fullmatch, tokens))
    sign = "-" if is_duration and seconds < 0 else ""
    seconds = -seconds if sign else seconds
    moment = day_zero + datetime.timedelta(seconds=float(seconds))
    decimals = iter(f"{moment:%f}".ljust(places, "0"))
    language = language_of(tokens)
    texts = []
    for position, token in enumerate(tokens):
        if ELAPSED.fullmatch(token):
            count = int(seconds // SECONDS[time_unit(token)])
            texts.append(str(count).zfill(len(token.strip("[]"))))
        elif time_unit(token) or token.lower() in HALVES_OF_DAY:
            texts.append(parse_pattern(babel_field(tokens, position)).apply(moment, language))
        else:
            texts.append(next(decimals) if token == "0" else literal(token))
    return sign + "".join(texts)


def babel_field(tokens: list[str], position: int) -> str:
    """A part of a date as Babel spells it. `m` is minutes after hours or before seconds."""
    field = tokens[position].lower()
    before = "".join(map(time_unit, tokens[:position]))
    after = "".join(map(time_unit, tokens[position + 1 :]))
    is_month = field.startswith("m") and not (before.endswith("h") or after.startswith("s"))
    has_24_hours = field.startswith("h") and HALVES_OF_DAY.keys().isdisjoint(map(str.lower, tokens))
    if is_month or has_24_hours:
        return field.upper()
    return (BABEL_FIELDS | HALVES_OF_DAY).get(field, field)


def language_of(tokens: list[str]) -> Locale:
    """The language of months and weekdays, which a format may name, as `[$-407]` names German."""
    for found in filter(None, map(LANGUAGE.fullmatch, tokens)):
        with suppress(KeyError, UnknownLocaleError):
            return Locale.parse(locale.windows_locale[int(found[1], 16)])
    return Locale("en", "US")
