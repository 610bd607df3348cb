"""Chooses the training rows that best suit one input as its examples.

An exported prompt carries copies of these functions, so they may use only the standard library,
NumPy, SciPy and `fill_fields`.
"""

import functools
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import scipy  # which imports `sparse` on first use

from morl_lib.runs.layout import fill_fields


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
