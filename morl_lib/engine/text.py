"""How a model's text is written and read. An exported prompt carries copies of these functions.

So each may use only its arguments, the others here and the standard library, and those for nearest
examples NumPy and SciPy.
"""

import functools
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import date
from typing import Any

import numpy as np
import scipy  # which imports `sparse` on first use


def fill_fields(
    template: str, fields: Mapping[str, Any], escape: Callable[[str], str] = str
) -> str:
    """Fill in the template's fields in one pass, so that other braces stay as they are."""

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
    has_field = fill_fields(opening, dict.fromkeys(row, "")) != opening
    if has_field:  # then it is the user's, and no system message
        rest = opening.rstrip(" ") + rest
        opening = ""
    question = rest.replace("{prompt}", "").strip()
    turns = [("system", (opening + escape(parts["instruction"])).strip())]
    for example in examples:
        turns.append(("user", fill_fields(question, example, escape)))
        turns.append(("assistant", escape(example["output"])))
    return [*turns, ("user", fill_fields(question, row, escape))]


def as_messages(turns: Sequence[tuple[str, str]], system: str | None) -> list[dict[str, str]]:
    """Turns as chat messages. A model's own `system` message goes before the prompt's."""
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
    """Put back a `<think>` tag, which a server's chat template may have written itself."""
    return "<think>" + output if "</think>" in output and "<think>" not in output else output


def without_trailing_spaces(text: str) -> str:
    """Drop a text's last spaces, since a tokenizer puts a space on the next word."""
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
    """A text's tokens, where only the control tokens that were not escaped count as such."""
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
    """A word's tokens. If it starts with a space, they are those after another word."""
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
    """A function from a row to the others in `pool` that suit it best as examples, best first.

    A good example has an input like the row's, is short, and above all has the right kind of
    output, since a model imitates that. Kernel ridge regression predicts which outputs do.
    """
    shape_share = 0.3  # of two inputs' likeness; the rest is their spelling
    ridge = 0.5
    output_weight = 2  # against the likeness of the inputs
    length_weight = 0.3  # for each unit of the logarithm of an example's length
    most_characters = 1000  # of an input, so that long ones take seconds and not minutes
    most_examples = 32
    names = [name for name in pool[0] if name != "output"]

    def text_of(row: Mapping[str, Any]) -> str:
        text = " | ".join(fill_fields("{cell}", {"cell": row.get(name, "")}) for name in names)
        return " ".join(unicodedata.normalize("NFC", text).split())

    texts = [text_of(row) for row in pool]
    spellings, spelling_of = tf_idf(spelling_grams(text[:most_characters]) for text in texts)
    shapes, shape_of = tf_idf(shape_grams(text[:most_characters]) for text in texts)
    pairs = zip(texts, pool, strict=True)
    outputs, _ = tf_idf((added_words(text, row["output"]) for text, row in pairs), by_rarity=False)

    def likeness(some_spellings: Any, some_shapes: Any) -> Any:
        """`[pool, some]`."""
        by_spelling = (spellings @ some_spellings.T).toarray()
        by_shape = (shapes @ some_shapes.T).toarray()
        return (1 - shape_share) * by_spelling + shape_share * by_shape

    output_likeness = (outputs @ outputs.T).toarray()
    inverse = np.linalg.inv(likeness(spellings, shapes) + ridge * np.eye(len(pool)))
    lengths = [len(text + row["output"]) + 1 for text, row in zip(texts, pool, strict=True)]
    length_penalties = length_weight * np.log(lengths)
    folded = np.array([text.casefold() for text in texts], dtype=object)

    @functools.lru_cache(4096)
    def places(text: str) -> list[int]:
        own = np.flatnonzero(folded == text.casefold())
        start = text[:most_characters]
        vectors = spelling_of(spelling_grams(start)), shape_of(shape_grams(start))
        input_likeness = likeness(*vectors)[:, 0]
        weights = inverse @ input_likeness
        # As if fitted without the row itself, whose output would give its answer away.
        weights -= inverse[:, own] @ np.linalg.solve(inverse[np.ix_(own, own)], weights[own])
        merits = input_likeness + output_weight * weights @ output_likeness
        merits -= length_penalties
        order = np.argsort(-merits.round(9), kind="stable")  # so that all machines tie alike
        return list(order[~np.isin(order, own)][:most_examples])

    return lambda row: [pool[place] for place in places(text_of(row))]


def spelling_grams(text: str) -> list[str]:
    """A text's character n-grams. All digits are alike, as their place matters most."""
    text = " " + re.sub(r"\d", "0", text.casefold()) + " $"
    return [text[i : i + n] for n in (2, 3, 4) for i in range(len(text) - n + 1)]


def shape_grams(text: str) -> list[str]:
    """The n-grams of a text's shape, in which "Ann Lee, 12pm" is "Aa Aa, 00a"."""

    def kind(character: str) -> str:
        if character.isalpha():
            return "A" if character.isupper() else "a"
        return "0" if character.isdigit() else character

    shape = "^" + re.sub(r"(\D)\1+", r"\1", "".join(map(kind, text))) + "$"
    return [shape[i : i + n] for n in (3, 4, 5, 6) for i in range(len(shape) - n + 1)]


def added_words(text: str, output: str) -> list[str]:
    """What an output does not copy from its input, such as a label or the keys of an object."""
    if len(output.split()) == 1:  # a label, of which every sign counts
        return [output]
    given = set(re.findall(r"\w+", text.casefold()))
    return [word for word in re.findall(r"\w+", output.casefold()) if word not in given] or [""]


def tf_idf(
    documents: Iterable[list[str]], by_rarity: bool = True
) -> tuple[Any, Callable[[list[str]], Any]]:
    """The documents' unit vectors as a sparse matrix, and a function for another document's."""
    counts = [Counter(map(sys.intern, terms)) for terms in documents]
    spread = Counter(term for count in counts for term in count)
    columns = {term: column for column, term in enumerate(spread)}

    def vector(terms: Any) -> Any:
        count = Counter(terms)
        weights = 1 + np.log(list(count.values()))
        if by_rarity:
            weights *= np.log([(len(counts) + 2) / (spread[term] + 1) for term in count])
        weights /= np.linalg.norm(weights) or 1
        places = np.array([columns.get(term, -1) for term in count], int)
        is_known = places >= 0
        cells = weights[is_known], places[is_known], [0, is_known.sum()]
        return scipy.sparse.csr_array(cells, shape=(1, len(columns)))

    return scipy.sparse.vstack(list(map(vector, counts)), format="csr"), vector


def with_nearest(fixed: list[Any], nearest: list[Any], count: int) -> list[Any]:
    """The fixed examples and then the nearest. The best goes last, where it sways most."""
    others = [example for example in nearest if example not in fixed]
    return [*fixed, *reversed(others[:count])]
