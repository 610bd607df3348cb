"""From a text to a model's tokens, and from its output to the text that is scored.

Unlike a plain tokenizer call, this can treat a special token in a user's text as ordinary text.
An exported prompt carries copies of these functions, so they may use only the standard library.
"""

import re
from collections.abc import Sequence
from typing import Any


def tidy_output(output: str, kept: str | None = None) -> str:
    """Remove an output's `<think>` block, and keep the part that the regex `kept` matches."""
    answer = re.sub(r"(?s)\A\s*<think>.*?(</think>|\Z)", "", output).strip()
    match = re.match(kept or "(?s).*", answer)
    return match[0].strip() if match else ""


def with_opened_thoughts(output: str) -> str:
    """Restore the opening `<think>`, which is missing if a server's chat template wrote it."""
    return "<think>" + output if "</think>" in output and "<think>" not in output else output


def without_trailing_spaces(text: str) -> str:
    """Drop trailing spaces, since a tokenizer makes a space part of the next word's token."""
    return re.sub(r"(?<=\S) +\Z", "", text)


def escape_controls(text: str, controls: Sequence[str]) -> str:
    """Escape each special token in a user's text by inserting U+FDD0, which `encode` removes."""
    for control in controls:
        text = text.replace(control, control[0] + "\ufdd0" + control[1:])
    return text


def encode(tokenizer: Any, texts: list[str], framed: bool) -> list[list[int]]:
    """Tokenize texts that may be escaped. `framed` adds the tokenizer's start and end tokens."""
    if not texts:
        return []
    rows = tokenizer(texts, add_special_tokens=framed, verbose=False).input_ids
    for place, text in enumerate(texts):
        if "\ufdd0" in text:
            rows[place] = encode_escaped(tokenizer, text, framed)
    return list(rows)


def encode_escaped(tokenizer: Any, text: str, framed: bool) -> list[int]:
    """Tokenize a text, treating its escaped special tokens as ordinary text."""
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
    """A word's tokens. A word that starts with a space is tokenized as if it followed another."""
    before = "a" if word.startswith(" ") else ""
    skipped, tokens = tokenizer([before, before + word], add_special_tokens=False).input_ids
    return list(tokens[len(skipped) :])


def system_in_first_turn(messages: list[dict[str, str]]) -> list[dict[str, str]]:
    """For a model with no system role: put the system message at the start of the first turn."""
    if messages[0]["role"] != "system":
        return messages
    system, first, *rest = messages
    return [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]
