"""DSPy and CAPO, made to ask our model for plain text and to keep to a budget of outputs.

Each takes a `Scorer`, an instruction, rows, a number of examples and a seed, and returns the prompt
that it chose. They need `pip install "dspy[optuna]==3.5.1" promptolution==2.3.0`.
"""

import json
import logging
import os
import random
from contextlib import contextmanager, suppress
from unittest import mock

import numpy as np
from tasks import few_shot, pairs_of

from morl_lib.engine.pretrained import load_tokenizer
from morl_lib.runs.rows import with_prompts
from morl_lib.runs.task import TOKENS, Task

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # or DSPy downloads a price list

MIPRO_ROWS = 50  # the most that it validates whole; above that it wants more trials than we have
CAPO_ROWS = 80
CAPO_BLOCK = 10  # at its defaults, 10 prompts and blocks of 30, one race takes 420 outputs
CAPO_POPULATION = 4
CAPO_EXAMPLES = 5  # its default limit
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


class BudgetSpent(BaseException):
    """DSPy and promptolution would swallow an `Exception`."""


class Scorer:
    """Asks a task's model about its rows. The model is greedy, so a repeated question is free."""

    def __init__(self, task, rows, budget=np.inf):
        self.task = Task(**task).for_data(rows)
        self.rows = rows.set_index("input", drop=False)
        self.budget = budget
        self.known = {}

    def __call__(self, prompts, inputs):
        """For each pair: its `output`, whether that is `right`, and the `tokens` read."""
        pairs = list(zip(prompts, inputs, strict=True))
        new = [pair for pair in dict.fromkeys(pairs) if pair not in self.known]
        if len(self.known) + len(new) > self.budget:
            raise BudgetSpent
        if new:
            rows = self.rows.loc[[text for _, text in new]].reset_index(drop=True)
            asked = with_prompts(rows, [prompt for prompt, _ in new])
            scored = self.task.sample(asked, 1, 0, details=True)
            scored = scored.assign(tokens=scored[TOKENS])
            kept = scored[["prompt", "input", "reference", "output", "right", "tokens"]]
            self.known.update(zip(new, kept.to_dict("records"), strict=True))
        return [self.known[pair] for pair in pairs]

    def accuracy(self, prompt, inputs):
        return np.mean([record["right"] for record in self([prompt] * len(inputs), inputs)])

    def score_of(self, text, output):
        """Of an output that the model has given for this input."""
        records = reversed(self.known.values())
        return next(r["right"] for r in records if (r["input"], r["output"]) == (text, output))


def dspy_prompt(signature, demos):
    return few_shot(signature.instructions, [(demo["input"], demo["output"]) for demo in demos])


def dspy_examples(rows):
    import dspy

    return [dspy.Example(input=x, output=y).with_inputs("input") for x, y in pairs_of(rows)]


@contextmanager
def dspy_answering(answer, callbacks=()):
    """DSPy's model is `answer(prompt, input)`. Its own chat format defeats a model this small."""
    import dspy
    from dspy import lm15
    from dspy.adapters.base import Prompt

    class Adapter(dspy.Adapter):
        def format(self, signature, demos, inputs):
            question = json.dumps([dspy_prompt(signature, demos), inputs["input"]])
            return Prompt(messages=(lm15.Message.user(question),))

        def parse(self, signature, completion):
            return {"output": json.loads(completion)}

    class Engine:
        def complete(self, request):
            output = answer(*json.loads(request.messages[-1].parts[0].text))
            reply = lm15.Message.assistant([lm15.TextPart(json.dumps(output))])  # never blank
            usage = lm15.Usage()
            return lm15.Response(
                id=None, model="local", message=reply, finish_reason="stop", usage=usage
            )

    logging.getLogger("dspy").setLevel(logging.WARNING)
    model = dspy.BaseLM("local", engine=Engine(), cache=False, num_retries=0)
    with dspy.context(lm=model, adapter=Adapter(), callbacks=list(callbacks)):
        yield


def mipro(scorer, instruction, rows, examples, seed):
    """MIPROv2 chooses among sets of examples. It has no model to propose instructions.

    It bootstraps examples by asking the model until an answer is right, which on a hard task takes
    its whole budget. So a training row is answered with its reference, at no charge.
    """
    import dspy
    from dspy.utils.callback import BaseCallback

    validation = rows[:MIPRO_ROWS]
    references = dict(pairs_of(rows[MIPRO_ROWS:]))
    means = {}

    def answer(prompt, text):
        return references[text] if text in references else scorer([prompt], [text])[0]["output"]

    def right(row, guess, trace=None):
        return 1 if row.input in references else scorer.score_of(row.input, guess.output)

    class Batching(BaseCallback):
        """DSPy asks one text at a time, so an evaluation's are asked together beforehand."""

        def on_evaluate_start(self, call_id, instance, inputs):
            prompt = dspy_prompt(inputs["program"].signature, inputs["program"].demos)
            means[prompt] = scorer.accuracy(prompt, validation["input"])

    class ExamplesOnly(dspy.MIPROv2):
        def _propose_instructions(self, *args, **kwargs):
            return {0: [instruction]}

    sets = scorer.budget // MIPRO_ROWS
    with dspy_answering(answer, [Batching()]):
        optimiser = ExamplesOnly(
            metric=right,
            max_bootstrapped_demos=1,
            max_labeled_demos=examples,
            auto=None,
            num_candidates=sets,
            num_threads=1,
            max_errors=1,
            seed=seed,
        )
        with suppress(BudgetSpent):
            optimiser.compile(
                dspy.Predict(dspy.Signature("input -> output", instruction)),
                trainset=dspy_examples(rows[MIPRO_ROWS:]),
                valset=dspy_examples(validation),
                num_trials=5 * sets,  # it often tries a set again, which is free
                minibatch=False,
            )
    return max(means, key=means.get)  # the first of the best, as it chooses


def knn_prompts(instruction, rows, count, inputs):
    """What KNNFewShot writes for each input, from the references of its nearest rows."""
    import dspy
    from transformers import AutoModel

    encoder = AutoModel.from_pretrained(ENCODER).requires_grad_(False)

    def embed(texts):
        tokens = load_tokenizer(ENCODER)(texts, padding=True, return_tensors="pt")
        sums = (encoder(**tokens).last_hidden_state * tokens.attention_mask[..., None]).sum(1)
        return (sums / sums.norm(dim=1, keepdim=True)).numpy()

    with dspy_answering(lambda prompt, text: prompt):
        optimiser = dspy.KNNFewShot(
            count,
            dspy_examples(rows),
            dspy.Embedder(embed, caching=False),
            max_bootstrapped_demos=0,
            max_labeled_demos=count,
        )
        program = optimiser.compile(dspy.Predict(dspy.Signature("input -> output", instruction)))
        return [program(input=text).output for text in inputs]


def capo(scorer, instruction, rows, examples, seed):
    """CAPO evolves and races sets of examples. It has no model to rewrite the instruction."""
    from promptolution.llms.base_llm import BaseLLM
    from promptolution.optimizers import CAPO
    from promptolution.predictors.base_predictor import BasePredictor
    from promptolution.tasks import RewardTask
    from promptolution.utils import capo_utils
    from promptolution.utils.prompt import Prompt

    class Echo(BaseLLM):
        def _get_response(self, prompts, system_prompts):
            return prompts

    class Predictor(BasePredictor):
        def predict(self, prompts, xs, system_prompts=None):
            outputs = [record["output"] for record in scorer(prompts, xs)]
            return outputs, outputs

        def _extract_preds(self, preds):
            return preds

    random.seed(seed)  # it takes no seed
    np.random.seed(seed)  # noqa: NPY002
    logging.getLogger("promptolution").setLevel(logging.ERROR)
    table = rows[["input", "reference"]].assign(text=rows["input"])
    task = RewardTask(
        table[:CAPO_ROWS],
        lambda output, text: scorer.score_of(text, output),
        x_column="input",
        y_column="reference",
        reward_columns=["text"],
        task_description=instruction,
        n_subsamples=CAPO_BLOCK,
        eval_strategy="sequential_block",
        seed=seed,
    )
    most_examples = max(examples * 3 // 2, CAPO_EXAMPLES)  # it starts from none to so many
    form = few_shot("", [("<input>", "<output>")])
    with (
        mock.patch.object(capo_utils, "CAPO_FEWSHOT_TEMPLATE", form),
        mock.patch.object(
            Prompt, "construct_prompt", lambda p: p.instruction + "".join(p.few_shots)
        ),
    ):
        optimiser = CAPO(
            Predictor(Echo()),
            task,
            Echo(),
            [instruction] * CAPO_POPULATION,
            crossover_template="<mother>",
            mutation_template="<instruction>",
            upper_shots=min(most_examples, len(table) - CAPO_ROWS),
            length_penalty=0,  # all are judged on right answers, so none trades them for tokens
            create_fs_reasoning=False,
            df_few_shots=table[CAPO_ROWS:],
        )
        with suppress(BudgetSpent):
            optimiser.optimize(n_steps=scorer.budget)
            raise RuntimeError("CAPO has hidden an error, or it would have spent its budget.")
        return optimiser.prompts[0].construct_prompt()
