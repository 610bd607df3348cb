"""How a model's text is written and read. An exported prompt carries copies of these functions.

So each may use only the standard library, its arguments and the others here.
"""

import functools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from typing import Any


def fill_fields(
    template: str, fields: Mapping[str, Any], escape: Callable[[str], str] = str
) -> str:
    """Filled in one pass, so that braces anywhere else stay as they are. A list has commas."""

    def text(field: re.Match[str]) -> str:
        if field[1] not in fields:
            return field[0]
        cell = fields[field[1]]
        is_list = hasattr(cell, "__iter__") and not isinstance(cell, str)
        return escape(", ".join(cell) if is_list else str(cell))

    return re.sub(r"\{([^{}]+)\}", text, template)


def named_in(template: str, columns: Sequence[str]) -> list[str]:
    """The columns that a template fills in."""
    return [name for name in columns if f"{{{name}}}" in template]


def prompt_text(
    parts: Mapping[str, Any], template: str, examples: list[Any], escape: Callable[[str], str] = str
) -> str:
    """An instruction and its examples, as the text that stands for `{prompt}`."""
    instruction = escape(parts["instruction"])
    texts = [fill_fields(parts["form"], example, escape).strip("\n") for example in examples]
    if not texts:
        return instruction
    after = template.partition("{prompt}")[2]
    breaks = after[: len(after) - len(after.lstrip("\n"))]  # the template's own part the examples
    gap = breaks or "\n"
    if parts["repeated"] and instruction:
        return gap.join([*(instruction + breaks + text for text in texts), instruction])
    # Either way, the input then stands as those of the examples do.
    return gap.join(filter(None, [instruction, *texts])) + ("" if breaks else gap)


def conversation(
    parts: Mapping[str, Any],
    template: str,
    examples: list[Any],
    row: Mapping[str, Any],
    escape: Callable[[str], str] = str,
) -> list[tuple[str, str]]:
    """What a model reads for one row, as roles and their texts. The last is the user's."""
    if parts["layout"] != "turns":
        before, *after = (fill_fields(piece, row, escape) for piece in template.split("{prompt}"))
        return [("user", prompt_text(parts, template, examples, escape).join([before, *after]))]
    opening, _, rest = template.partition("{prompt}")
    if (
        fill_fields(opening, dict.fromkeys(row, "")) != opening
    ):  # it holds a field, so it is the user's
        opening, rest = "", opening.rstrip(" ") + rest
    question = rest.replace("{prompt}", "").strip()
    turns = [("system", (opening + escape(parts["instruction"])).strip())]
    for example in examples:
        turns.append(("user", fill_fields(question, example, escape)))
        turns.append(("assistant", escape(example["output"])))
    return [*turns, ("user", fill_fields(question, row, escape))]


def as_messages(turns: Sequence[tuple[str, str]], system: str | None) -> list[dict[str, str]]:
    """A model's own `system` message goes before the prompt's."""
    instructions = [system, *(text for role, text in turns if role == "system")]
    messages = [{"role": role, "content": text} for role, text in turns if role != "system"]
    if any(instructions):
        messages.insert(0, {"role": "system", "content": "\n\n".join(filter(None, instructions))})
    return messages


def tidy_output(output: str, kept: str | None = None) -> str:
    """An output without its reasoning, and as much of it as the pattern `kept` matches."""
    answer = re.sub(r"(?s)\A\s*<think>.*?(</think>|\Z)", "", output).strip()
    match = re.match(kept or "(?s).*", answer)
    return match[0].strip() if match else ""


def with_opened_thoughts(output: str) -> str:
    """A server's chat template may have opened the model's reasoning for it."""
    return "<think>" + output if "</think>" in output and "<think>" not in output else output


def without_trailing_spaces(text: str) -> str:
    """A tokenizer puts a space on the next word, so a model has seldom seen a text end on one."""
    return re.sub(r"(?<=\S) +\Z", "", text)


def escape_controls(text: str, controls: Sequence[str]) -> str:
    """Breaks each control token in a user's text with a noncharacter, which `encode` removes."""
    for control in controls:
        text = text.replace(control, control[0] + "\ufdd0" + control[1:])
    return text


def encode(tokenizer: Any, texts: list[str], framed: bool) -> list[list[int]]:
    """The tokens of escaped texts. If `framed`, with the tokenizer's own start and end."""
    if not texts:
        return []
    rows = tokenizer(texts, add_special_tokens=framed, verbose=False).input_ids
    for place, text in enumerate(texts):
        if "\ufdd0" in text:
            rows[place] = encode_escaped(tokenizer, text, framed)
    return list(rows)


def encode_escaped(tokenizer: Any, text: str, framed: bool) -> list[int]:
    """The text between its true control tokens is read as plain text."""
    controls = [token for token in tokenizer.added_tokens_decoder.values() if token.special]
    controls.sort(key=lambda token: -len(token.content))
    patterns = [r"\s*" * t.lstrip + re.escape(t.content) + r"\s*" * t.rstrip for t in controls]
    tokens = []
    for place, piece in enumerate(re.split(f"({'|'.join(patterns)})", text)):
        is_control = place % 2 == 1
        options = {"add_special_tokens": False, "split_special_tokens": not is_control}
        tokens += tokenizer(piece.replace("\ufdd0", ""), verbose=False, **options).input_ids
    bare = tokenizer("a", add_special_tokens=False).input_ids
    frame = tokenizer("a", add_special_tokens=framed).input_ids
    start = frame.index(bare[0])
    return [*frame[:start], *tokens, *frame[start + len(bare) :]]


def word_tokens(tokenizer: Any, word: str) -> list[int]:
    """As it stands after another word, if it starts with a space."""
    before = "a" if word.startswith(" ") else ""
    skipped, tokens = tokenizer([before, before + word], add_special_tokens=False).input_ids
    return list(tokens[len(skipped) :])


def chat_text(tokenizer: Any, messages: list[dict[str, str]]) -> str:
    """The chat up to the start of a reply. Its date is fixed, so that a seed fixes the outputs."""
    options: dict[str, Any] = {
        "tokenize": False,
        "add_generation_prompt": True,
        "enable_thinking": False,
    }
    template = tokenizer.get_chat_template()
    if "strftime_now" in template:  # transformers takes no function for it, so a macro stands in
        day = date(2025, 1, 1)
        filled = "".join(f"|replace('%{code}', '{day:%{code}}')" for code in "aAbBdHmMSyY")
        filled += "|replace('%-d', '1')"
        macro = "{% macro strftime_now(form) %}{{ form" + filled + " }}{% endmacro %}"
        options["chat_template"] = macro + template
    try:
        return str(tokenizer.apply_chat_template(messages, **options))
    except Exception:
        if messages[0]["role"] != "system":
            raise
    system, first, *rest = messages  # some templates, such as Gemma 2's, refuse a system message
    first = first | {"content": f"{system['content']}\n\n{first['content']}"}
    return str(tokenizer.apply_chat_template([first, *rest], **options))


def rough_tokens(text: str) -> int:
    """A count without a tokenizer: of pieces of words, punctuation marks and line breaks."""
    return len(re.findall(r"[A-Za-z]{1,8}|\d{1,3}|[^ \t]", text))


def nearest_among(pool: list[Any]) -> Callable[[Mapping[str, Any]], list[Any]]:
    """A function from a row to the 32 others in `pool` that are most like it, the nearest first.

    Likeness is the cosine of the TF-IDF vectors of their character n-grams. All digits count as
    one, since a number's place says more about an answer than its value.
    """
    names = [name for name in pool[0] if name != "output"]

    def key(row: Mapping[str, Any]) -> str:
        text = " | ".join(fill_fields("{cell}", {"cell": row.get(name, "")}) for name in names)
        return " ".join(unicodedata.normalize("NFC", text).casefold().split())

    def grams(text: str) -> Counter[str]:
        text = " " + re.sub(r"\d", "0", text) + " $"
        return Counter(text[i : i + n] for n in (2, 3, 4) for i in range(len(text) - n + 1))

    texts = [key(row) for row in pool]
    counts = [grams(text) for text in texts]
    spread = Counter(gram for count in counts for gram in count)

    def vector(count: Counter[str]) -> dict[str, float]:
        weights = {
            gram: (1 + math.log(n)) * math.log((len(texts) + 2) / (spread[gram] + 1))
            for gram, n in count.items()
        }
        norm = math.hypot(*weights.values()) or 1
        return {gram: weight / norm for gram, weight in weights.items()}

    postings: dict[str, list[tuple[int, float]]] = {}
    for place, count in enumerate(counts):
        for gram, weight in vector(count).items():
            postings.setdefault(gram, []).append((place, weight))

    @functools.lru_cache(4096)
    def places(text: str) -> list[int]:
        likeness = [0.0] * len(texts)
        for gram, weight in vector(grams(text)).items():
            for place, other in postings.get(gram, []):
                likeness[place] += weight * other
        others = [place for place in range(len(texts)) if texts[place] != text]
        return sorted(others, key=lambda place: -likeness[place])[:32]

    return lambda row: [pool[place] for place in places(key(row))]


def with_nearest(fixed: list[Any], nearest: list[Any], count: int) -> list[Any]:
    """The nearest example goes last, since the last sways a model most."""
    others = [example for example in nearest if example not in fixed]
    return [*fixed, *reversed(others[:count])]
