"""A task turns (prompt, input) pairs into scored outputs. Everything is scored through it."""

import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeGuard

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm import tqdm

from morl_lib.engine.pretrained import Pretrained
from morl_lib.engine.settings import check_choice
from morl_lib.engine.stops import STOPS, Stop, stop_for
from morl_lib.engine.text import tidy_output
from morl_lib.rewards.builtin import BuiltIn, Reward, each, extras
from morl_lib.runs import ledger, limits
from morl_lib.runs.earned import EARNED, Earnings
from morl_lib.runs.hf import HFModel, as_model
from morl_lib.runs.identity.describe import describe
from morl_lib.runs.intervals import UNCERTAINTY
from morl_lib.runs.layout import MASK, fill_fields, named_in
from morl_lib.runs.models import Model, Request, saveable
from morl_lib.runs.prompt import Example, Prompt
from morl_lib.runs.rows import GROUP, REFERENCE_LIST, references_of, with_prompts
from morl_lib.runs.vectors import remembering_vectors

StopName = Literal["sentence", "line", "paper"] | None

TEXT_COLUMNS = ["input", "reference", "output"]
TOKENS = "tokens read"
WRITTEN = "tokens written"
CUT_OFF = "cut off"
FEEDBACK = "feedback of rewards"
REFUSED = "The server refused this text."  # the feedback on its blank output
DETAILS = [TOKENS, WRITTEN, CUT_OFF, FEEDBACK]  # more columns of an output, which learners read
RESERVED = {*TEXT_COLUMNS, "split", "step", "row", "prompt", "product", "average", "loss"}
RESERVED |= {"samples_used", "seconds", REFERENCE_LIST, GROUP, EARNED, *DETAILS}
CHUNK = 1024  # outputs drawn and scored at a time


@dataclass(frozen=True)
class Task:
    model: Any
    """A `Model`, or what `as_model` makes one of."""
    rewards: Mapping[str, Reward]
    template: str = "{prompt} {input}"
    stop: StopName = None
    columns: Sequence[str] = ()
    """Further columns of the data, for the rewards and the template."""
    warns_of_cuts: bool = True
    """Whether the user is told when many outputs reach their limit of tokens."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "model", as_model(self.model))
        if not isinstance(self.rewards, Mapping) or not self.rewards:
            raise ValueError("`rewards` must map at least one name to a function.")
        if len(self.rewards) > limits.OBJECTIVES:
            raise ValueError(
                f"{len(self.rewards)} rewards exceed the limit of {limits.OBJECTIVES}."
            )
        measures = [*self.rewards, "product"]
        reserved = RESERVED | {f"{name}{end}" for name in measures for end in UNCERTAINTY}
        for name, reward in self.rewards.items():
            if not isinstance(name, str) or name in reserved:
                raise ValueError(f"A reward cannot be named {name!r}: avoid {sorted(reserved)}.")
            if not callable(reward):
                raise TypeError(f"The reward {name!r} must be a function, not {reward!r:.80}.")
        for field in ("{prompt}", "{input}"):
            if field not in self.template:
                raise ValueError(f"The template {self.template!r} has no {field}.")
        if self.stop is not None:
            check_choice("stop", self.stop, STOPS)
        for name in self.columns:
            if name in self.taken_names():
                raise ValueError(
                    f"The name {name!r} is taken, so `columns` and the template cannot have it. "
                    "Rename that column."
                )

    def taken_names(self) -> set[str]:
        """The names that a further column of the data may not have."""
        return {*RESERVED, *self.rewards, "prompts", "probabilities"}

    def unlisted_fields(self) -> list[str]:
        return [name for name in fields_of(self.template) if name not in self.columns]

    def for_data(self, *tables: pd.DataFrame) -> Self:
        """The task with its template's columns, and an output limit that fits the references."""
        self.check_references(*tables)
        found = [name for name in self.unlisted_fields() if any(name in t for t in tables)]
        for name in found:
            if not all(name in table for table in tables):
                raise ValueError(
                    f"The template has {{{name}}}, but some of the data lacks that column."
                )
        references = (right for table in tables for right in references_of(table) or [])
        texts = list(dict.fromkeys(text for right in references for text in each(right)))
        model = self.model.for_task(self.template, texts)
        return replace(self, model=model, columns=(*self.columns, *found))

    def describe(self) -> dict[str, Any]:
        return {
            "model": self.model.describe(),
            "rewards": {name: describe(reward) for name, reward in self.rewards.items()},
            "template": self.template,
            "stop": self.stop,
            "columns": list(self.columns),
        }

    @property
    def local_model(self) -> HFModel | None:
        """The model, if it is an `HFModel`, whose tokenizer and weights can be read."""
        return self.model if isinstance(self.model, HFModel) else None

    def models(self) -> dict[str, Any]:
        """The task's model, and each reward or its judge, by their names in a run's provenance."""
        parts: dict[str, Any] = {"task": self.model}
        for name, reward in self.rewards.items():
            parts[f"reward:{name}"] = reward.model if is_judge(reward) else reward
        return parts

    def cost(self, read: Any, written: Any) -> Any:
        """What those tokens cost: dollars if the model has a price, and otherwise their number."""
        return ledger.cost_of(read, written, self.price()) if self.price() else read + written

    def price(self) -> ledger.Price:
        price = getattr(self.model, "price", None)
        return price if price and any(price) else None

    def has_paid_rewards(self) -> bool:
        return bool(hosted(self.models().values()))

    def pretrained(self) -> dict[str, Pretrained]:
        return {name: part for name, part in self.models().items() if isinstance(part, Pretrained)}

    def check_references(self, *tables: pd.DataFrame) -> None:
        have = {"reference" in table for table in tables}
        if len(have) > 1:
            raise ValueError("Some of the data has references and some has none. Give all or none.")
        for name, reward in self.rewards.items():
            if isinstance(reward, BuiltIn) and reward.needs_references() and False in have:
                raise ValueError(
                    f"The reward {name!r} needs a `reference` column in the data. "
                    "If it has another name, give `reference_column`."
                )

    def offered(self) -> list[str]:
        """The names of the extras that a reward may ask for, as keyword-only parameters."""
        return ["prompts", *self.columns, *(["probabilities"] if self.model.label_names() else [])]

    def extras(self, name: str) -> list[str]:
        """The extras that the reward `name` asks for and gets."""
        return [extra for extra in extras(self.rewards[name]) if extra in self.offered()]

    def check_extras(self) -> None:
        offered = self.offered()
        for name, reward in self.rewards.items():
            missing = [extra for extra in extras(reward) if extra not in offered]
            if missing and not hasattr(reward, "__wrapped__"):  # a decorator may supply it
                raise ValueError(
                    f"The reward {name!r} asks for `{missing[0]}`, but the task offers {offered}. "
                    "`probabilities` needs an HFModel with `labels`, and a column of the data must "
                    "be listed in `columns`."
                )

    def check_each_reference(self, table: pd.DataFrame) -> None:
        labels = self.model.label_names()
        built_in: list[Any] = [r for r in self.rewards.values() if isinstance(r, BuiltIn)]
        for row, right in zip(table["row"], references_of(table) or [], strict=False):
            for text in each(right):
                if labels and text.strip() not in labels:
                    raise ValueError(
                        f"The reference {text!r:.80} in row {row} is none of the labels {labels}."
                    )
                for reward in built_in:
                    reward.check_reference(text)

    def prepare(self, *tables: pd.DataFrame, prompts: Sequence[str] = ("",)) -> None:
        """Check the tables against the task, and then load every model, so faults show early."""
        self.check_references(*tables)
        self.check_extras()
        for table in tables:
            self.check_each_reference(table)
            model = self.local_model
            if model:
                sizes = list(map(len, model.bare_tokens(list(map(str, prompts)))))
                pairs = with_prompts(table, [prompts[int(np.argmax(sizes))]] * len(table))
                rows = zip(table["input"], table["row"], strict=True)
                names = [f"{text[:30]!r}… in row {row}" for text, row in rows]
                model.check_length(self.requests(pairs), names)
        self.model.load()
        for reward in self.rewards.values():
            if isinstance(reward, BuiltIn):
                reward.load()

    def sample(
        self,
        pairs: pd.DataFrame,
        samples: int,
        seed: int | str,
        shared_noise: bool = True,
        progress: str | None = None,
        details: bool = False,
        earnings: Earnings | None = None,
    ) -> pd.DataFrame:
        """Each row of `pairs`, `samples` times over, with an output and its rewards.

        With `shared_noise`, the j-th output for an input has the same sampling noise under every
        prompt, so prompts differ less by luck. `progress` labels a progress bar. With `earnings`,
        the outputs get their earned product too.
        """
        pair, draw = np.divmod(np.arange(len(pairs) * samples), samples)
        table = pairs.iloc[pair].reset_index(drop=True)
        keys = zip(table["row"] if shared_noise else pair, draw, strict=True)
        seeds = [zlib.crc32(f"{seed}/{row}/{j}".encode()) for row, j in keys]
        scored = []
        is_quiet = progress is None or len(table) <= CHUNK
        bar = tqdm(desc=progress, total=len(table), unit="output", disable=is_quiet)
        with bar, ledger.current().active(), remembering_vectors() if earnings else nullcontext():
            for start in range(0, len(table), CHUNK):
                chunk = slice(start, start + CHUNK)
                needed, numbers = np.unique(pair[chunk], return_inverse=True)
                once = self.requests(pairs.iloc[needed])
                draws = zip(numbers.tolist(), seeds[chunk], strict=True)
                drawn = self.draw(table[chunk], [once[n]._replace(seed=s) for n, s in draws])
                scored.append(earnings.added_to(drawn) if earnings else drawn)
                bar.update(len(scored[-1]))
        outputs = pd.concat(scored).astype({"prompt": str})
        return outputs if details else outputs.drop(columns=DETAILS)

    def draw(self, pairs: pd.DataFrame, requests: list[Request]) -> pd.DataFrame:
        """One output for each row of `pairs`, with its details and its rewards."""
        stop = self.stop_rule()
        replies = ledger.current().ask("model", self.model, requests, stop)
        outputs = [tidy_output(reply.output, stop and stop.kept) for reply in replies]
        # An output that `stop` shortened is complete, even if the model later reached its limit.
        is_cut_off = [
            reply.cut_off and tidy_output(reply.output) == output
            for reply, output in zip(replies, outputs, strict=True)
        ]
        details = {TOKENS: [r.input_tokens for r in replies], CUT_OFF: np.array(is_cut_off, float)}
        details[WRITTEN] = [reply.output_tokens for reply in replies]
        probabilities = [reply.probabilities for reply in replies]
        drawn = pairs.assign(output=outputs, **details)
        is_refused = np.array([reply.refused for reply in replies])
        if not is_refused.any():
            return self.judge(drawn, probabilities, feedback=True)
        # A refused text has no output, so no reward is asked about it.
        scored = drawn.drop(columns=[REFERENCE_LIST, GROUP, *self.columns], errors="ignore")
        scored = scored.assign(**dict.fromkeys(self.rewards, 0.0), **{FEEDBACK: REFUSED})
        if not is_refused.all():
            judged = self.judge(drawn[~is_refused], feedback=True)
            for name in [*self.rewards, FEEDBACK]:
                scored.loc[~is_refused, name] = judged[name].to_numpy()
        return scored

    def generate(self, pairs: pd.DataFrame, seeds: list[int]) -> list[str]:
        """One output for each row of `pairs`, with no rewards."""
        stop = self.stop_rule()
        replies = ledger.current().ask("model", self.model, self.requests(pairs, seeds), stop)
        return [tidy_output(reply.output, stop and stop.kept) for reply in replies]

    def stop_rule(self) -> Stop | None:
        if self.stop is None or self.model.label_names():
            return None
        return stop_for(self.stop, self.template)

    def requests(self, pairs: pd.DataFrame, seeds: Sequence[int] = ()) -> list[Request]:
        """What the model is asked for each row."""
        escape = self.model.escape
        is_chat = self.model.is_chat()
        bare = self.template.replace(MASK, "")
        has_controls = escape(bare) != bare  # then a typed prompt may have control tokens too
        names = ["input", *self.columns]
        rows = zip(*(pairs[name].tolist() for name in names), strict=True)
        requests = []
        for place, (prompt, cells) in enumerate(zip(pairs["prompt"].tolist(), rows, strict=True)):
            row = dict(zip(names, cells, strict=True))
            seed = seeds[place] if seeds else 0
            if isinstance(prompt, Prompt) and prompt.parts != Prompt(prompt).parts:
                requests.append(self.laid_out(prompt, row, seed, escape, is_chat))
                continue
            pieces = [fill_fields(piece, row, escape) for piece in self.template.split("{prompt}")]
            text = (prompt if has_controls else escape(prompt)).join(pieces)
            requests.append(Request(text, row["input"], seed))
        return requests

    def example(self, row: Mapping[Any, Any], output: str) -> Example:
        """A row as an example in a prompt: the template's fields, and a label as its word."""
        names = ["input", *named_in(self.template, self.columns)]
        fields = {name: fill_fields("{cell}", {"cell": row[name]}) for name in names}
        words = self.local_model.labels if self.local_model else None
        word = words.get(output.strip(), output) if isinstance(words, dict) else output
        return fields | {"output": word.strip()}

    def laid_out(
        self, prompt: Prompt, row: dict[str, Any], seed: int, escape: Any, is_chat: bool
    ) -> Request:
        """The request for a prompt with examples. Only a chat model gets them as turns."""
        if prompt.parts.layout == "turns" and not is_chat:
            prompt = Prompt(prompt, prompt.parts._replace(layout="message"), prompt.pool)
        *turns, (_, text) = prompt.turns(self.template, row, escape)
        is_raw = prompt.parts.layout == "raw"
        return Request(text, row["input"], seed, tuple(turns), is_raw, prompt.words_as_json)

    def judge_without_model(self, outputs: pd.DataFrame) -> pd.DataFrame:
        """Score outputs that no model wrote. As a classifier's, each is a certain label."""
        labels = self.model.label_names()
        certain = [{label: float(label == text) for label in labels} for text in outputs["output"]]
        return self.judge(outputs.assign(prompt=""), certain)

    def judge(
        self, outputs: pd.DataFrame, probabilities: Any = None, feedback: bool = False
    ) -> pd.DataFrame:
        """Add a column for each reward to the outputs, and drop the columns only rewards read."""
        scores: dict[str, Any] = {}
        remarks: list[list[str]] = [[] for _ in range(len(outputs))]
        for name in self.rewards:
            scores[name], said = self.scores_and_feedback(name, outputs, probabilities)
            for place, text in said.items():
                remarks[place].append(f"{name}: {text}")
        if feedback:
            scores[FEEDBACK] = ["\n".join(lines) for lines in remarks]
        kept = outputs.drop(columns=[REFERENCE_LIST, GROUP, *self.columns], errors="ignore")
        return kept.assign(**scores)

    def reward(self, name: str, table: pd.DataFrame) -> np.ndarray:
        """One reward's score for each output in the table."""
        return self.scores_and_feedback(name, table, None)[0]

    def scores_and_feedback(
        self, name: str, table: pd.DataFrame, probabilities: Any
    ) -> tuple[np.ndarray, dict[int, str]]:
        """One reward's scores, and its feedback on some outputs, by their index."""
        outputs = table["output"].tolist()
        more = {}
        for extra in self.extras(name):
            column = "prompt" if extra == "prompts" else extra
            more[extra] = probabilities if extra == "probabilities" else table[column].tolist()
        reward: Any = self.rewards[name]
        inputs = table["input"].tolist()
        if is_judge(reward):
            reward = reward.model_copy(update={"model": reward.model.beside(self.model)})
            inputs = self.with_fields(table)
        try:
            values = reward(list(outputs), inputs, references_of(table), **more)
        except Exception as error:
            error.add_note(f"This came from the reward {name!r}.")
            raise
        values, feedback = without_feedback(values)
        return checked(name, values, outputs), feedback

    def with_fields(self, table: pd.DataFrame) -> list[str]:
        """Each input, under a line for each further column that the model reads."""
        names = named_in(self.template, self.columns)
        form = "".join(f"{name}: {{{name}}}\n" for name in names) + "{input}"
        return [fill_fields(form, row) for row in table[["input", *names]].to_dict("records")]

    def tensor(self, scored: pd.DataFrame, samples: int) -> Tensor:
        """The rewards in a table from `sample`, as `[pairs, samples, objectives]`."""
        rewards = torch.tensor(scored[list(self.rewards)].to_numpy())
        return rewards.reshape(-1, samples, len(self.rewards))


def is_judge(reward: Any) -> TypeGuard[Any]:
    """Whether a reward asks a `Model` for its scores."""
    return isinstance(reward, BuiltIn) and isinstance(getattr(reward, "model", None), Model)


def without_feedback(values: Any) -> tuple[Any, dict[int, str]]:
    """A reward's answer as plain numbers, and its feedback by the output's index."""
    if not isinstance(values, list | tuple):
        return values.tolist() if isinstance(values, Tensor) else values, {}
    if set(map(type, values)) == {float}:
        return values, {}
    numbers = []
    feedback = {}
    for place, value in enumerate(values):
        said = getattr(value, "feedback", None)
        if isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[1], str | None):
            value, said = value
        if said:
            feedback[place] = saveable(said)
        numbers.append(value.tolist() if isinstance(value, Tensor) else value)
    return numbers, feedback


def checked(name: str, values: Any, outputs: list[str]) -> np.ndarray:
    """A reward's scores as an array. It raises unless each output has a number in [0, 1]."""
    try:
        scores = np.array(values, dtype=float)
    except (TypeError, ValueError):
        raise ValueError(
            f"The reward {name!r} returned {values!r:.80}, not numbers, "
            f"for the outputs {outputs!r:.200}."
        ) from None
    if scores.shape != (len(outputs),):
        raise ValueError(
            f"The reward {name!r} must return one number for each of {len(outputs)} outputs, "
            f"but returned {values!r:.80} (shape {scores.shape}) for {outputs!r:.200}."
        )
    bad = np.flatnonzero(~((scores >= 0) & (scores <= 1)))
    if bad.size:
        raise ValueError(
            f"The reward {name!r} returned {list(values)[bad[0]]!r}, not a number in [0, 1], "
            f"for the output {outputs[bad[0]]!r:.200}."
        )
    return scores


def objectives(scored: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Each output's rewards, with their product and their average."""
    rewards = scored[names]
    return rewards.assign(product=rewards.prod(axis=1), average=rewards.mean(axis=1))


def mean_scores(prompts: list[str], scored: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Each prompt's mean rewards. `scored` holds as many outputs of each, in order."""
    position = np.arange(len(scored)) // (len(scored) // len(prompts))
    means = objectives(scored, names).groupby(position).mean()
    has_layouts = any(isinstance(prompt, Prompt) for prompt in prompts)
    column = pd.Series(prompts, name="prompt", dtype=object if has_layouts else str)
    return column.to_frame().join(means)


def hosted(parts: Iterable[Any]) -> list[Any]:
    """The models that a server runs, among some models and rewards."""
    models = (part.model if is_judge(part) else part for part in parts)
    return [model for model in models if isinstance(model, Model) and model.is_hosted()]


def fields_of(template: str) -> list[str]:
    """Names between the template's braces, which are filled if the data has such a column."""
    names = re.findall(r"\{( *\w[\w .-]*)\}", template)
    return [name for name in dict.fromkeys(names) if name not in {"prompt", "row", *TEXT_COLUMNS}]
