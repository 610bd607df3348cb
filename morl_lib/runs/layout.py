"""Writes out what a model reads: a template's fields, a prompt's examples, and chat messages.

An exported prompt carries copies of these functions, so they may use only the standard library.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from typing import Any

from morl_lib.engine.text import system_in_first_turn

MASK = "<mask>"  # in a template: where a masked model gives its answer


def fill_fields(
    template: str, fields: Mapping[str, Any], escape: Callable[[str], str] = str
) -> str:
    """Fill in the template's fields in one pass, so that other braces stay as they are."""

    def text(field: re.Match[str]) -> str:
        if field[1] not in fields:
            return field[0]
        return escape(cell_text(fields[field[1]]))

    return re.sub(r"\{([^{}]+)\}", text, template)


def cell_text(cell: Any) -> str:
    """A cell as a model reads it: a list of texts with commas, and other nested values as JSON."""
    if isinstance(cell, str) or not hasattr(cell, "__iter__"):
        return str(cell)
    if not isinstance(cell, dict) and all(isinstance(item, str) for item in cell):
        return ", ".join(cell)
    return json.dumps(cell, ensure_ascii=False)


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
    breaks = after[: len(after) - len(after.lstrip("\n"))]  # these also separate the examples
    gap = breaks or "\n"
    if parts["repeated"] and instruction:
        return gap.join([*(instruction + breaks + text for text in texts), instruction])
    # Either way, the input is then laid out like the examples' inputs.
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


def with_nearest(fixed: list[Any], nearest: list[Any], count: int) -> list[Any]:
    """The fixed examples and then the nearest. The best goes last, where it has most effect."""
    others = [example for example in nearest if example not in fixed]
    return [*fixed, *reversed(others[:count])]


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
    first, *rest = messages
    if first["role"] == "system":
        altered = [first | {"content": "a" + first["content"]}, *rest]
        try:
            text = str(tokenizer.apply_chat_template(messages, **options))
            if text != tokenizer.apply_chat_template(altered, **options):  # else it was dropped
                return text
        except Exception:  # some templates, such as Gemma 2's, refuse a system message
            pass
    return str(tokenizer.apply_chat_template(system_in_first_turn(messages), **options))


def rough_tokens(text: str) -> int:
    """A count without a tokenizer: of pieces of words, punctuation marks and line breaks."""
    return len(re.findall(r"[A-Za-z]{1,8}|\d{1,3}|[^ \t]", text))
