"""What each task of `peers.py` takes without a language model. Needs `sklearn-crfsuite`."""

import difflib
import json
import re

from tasks import pairs_of

WORD = re.compile(r"\w+|[^\w\s]")
NEIGHBOURS = (-2, -1, 0, 1, 2)  # the words that the tagger sees, by their distance
OUTSIDE = "none"  # the tag of a word that is in no slot


def spell(rows, inputs):
    return [" ".join(word) for word in inputs]


def words_by_letter(rows, inputs):
    """An input is a sentence, and then a letter in brackets."""

    def answer(text):
        sentence, _, letter = text.removesuffix("]").rpartition("[")
        words = re.findall(r"[a-z']+", sentence.lower())
        return " ".join(word for word in words if word.startswith(letter))

    return [answer(text) for text in inputs]


def nearest_answer(rows, inputs):
    """The reference of the row that is spelt most like the input."""
    answers = dict(pairs_of(rows))
    return [answers[difflib.get_close_matches(text, answers, 1, 0)[0]] for text in inputs]


def shape(word):
    """As in "Aa" for a name, and "0a" for 7pm."""
    kinds = "".join("0" if c.isdigit() else "A" if c.isupper() else "a" for c in word)
    return re.sub(r"(.)\1+", r"\1", kinds)


def features(text):
    """For each word: itself and its neighbours, with their endings and shapes."""
    words = WORD.findall(text)
    described = [{"bias": 1} for _ in words]
    for place, own in enumerate(described):
        for distance in NEIGHBOURS:
            word = words[place + distance] if 0 <= place + distance < len(words) else ""
            own[f"word {distance}"] = word.lower()
            own[f"ending {distance}"] = word.lower()[-3:]
            own[f"shape {distance}"] = shape(word)
    return described


def tags(text, reference):
    """Each word's slot. Like the optimisers, it has the slots' values, and not their places."""
    words = list(WORD.finditer(text))
    found = [OUTSIDE] * len(words)
    for slot, value in json.loads(reference).items():
        span = re.search(rf"(?<!\w){re.escape(value)}(?!\w)", text)
        for place, word in enumerate(words):
            if span and span.start() <= word.start() < span.end():
                found[place] = slot
    return found


def tagger(rows, inputs):
    """A conditional random field, at its default settings, tags each word with its slot."""
    from sklearn_crfsuite import CRF

    pairs = pairs_of(rows)
    model = CRF().fit([features(text) for text, _ in pairs], [tags(*pair) for pair in pairs])

    def answer(text):
        spans = {}
        for word, slot in zip(
            WORD.finditer(text), model.predict_single(features(text)), strict=True
        ):
            if slot != OUTSIDE:
                spans.setdefault(slot, []).append(word)
        slots = {slot: text[own[0].start() : own[-1].end()] for slot, own in sorted(spans.items())}
        return json.dumps(slots, ensure_ascii=False)

    return [answer(text) for text in inputs]


BASELINES = {
    "letters_list": spell,
    "orthography_starts_with": words_by_letter,
    "synonyms": nearest_answer,
    "bookings": tagger,
}
