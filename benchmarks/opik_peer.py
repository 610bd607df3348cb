"""Opik's `EvolutionaryOptimizer`, with no network. It needs `opik-optimizer==3.2.0`.

It evolves a text by splicing and swapping words, and by asking a model for rewrites in JSON, which
ours is too small to write. So each word of the text here is the number of a training row, and the
text stands for the prompt with those examples. Opik's own search and its front are unchanged.
"""

import os
from contextlib import suppress
from unittest import mock

import numpy as np
from optimisers import BudgetSpent
from tasks import few_shot, pairs_of

os.environ |= {  # by default it reports to its maker, and keeps its data on their server
    "OPIK_SENTRY_ENABLE": "false",
    "OPIK_ANALYTICS_ENABLE": "false",
    "OPIK_TRACK_DISABLE": "true",
    "OPIK_URL_OVERRIDE": "http://localhost:5173/api",
}

ROWS = 50  # as for MIPROv2, so the budget pays for 20 prompts
POPULATION = 8  # at its default of 30, the budget would end within the first generation


def opik(scorer, instruction, rows, examples, seed):
    """The best prompt on its front of right answers against length."""
    from opik import Dataset
    from opik_optimizer import ChatPrompt, EvolutionaryOptimizer, llm_calls
    from opik_optimizer.algorithms.evolutionary_optimizer.ops import population_ops

    rng = np.random.default_rng(seed)
    inputs = rows["input"][:ROWS].tolist()
    pairs = pairs_of(rows[ROWS:])
    means = {}

    def random_rows(count):
        return " ".join(f"{row:03}" for row in rng.choice(len(pairs), count, replace=False))

    class Offline(EvolutionaryOptimizer):
        def _create_optimization_run(self, *args, **kwargs):
            return None

        def evaluate_prompt(self, prompt, *args, **kwargs):
            [chat] = prompt.values()
            [message] = chat.get_messages()
            numbers = message["content"].replace(".", " ").split()
            text = few_shot(instruction, [pairs[int(n)] for n in numbers if n.isdigit()])
            means[text] = scorer.accuracy(text, inputs)
            return float(means[text])

    def right(dataset_item, llm_output):
        raise AssertionError("`evaluate_prompt` scores every output.")

    sizes = np.linspace(examples / 2, examples * 3 / 2, POPULATION - 1).round().clip(min=1)
    population = [ChatPrompt(system=random_rows(int(size))) for size in [examples, *sizes]]
    dataset = mock.Mock(Dataset)
    dataset.name = "rows"
    dataset.get_items.return_value = [{"id": text, "input": text} for text in inputs]
    optimiser = Offline(
        population_size=POPULATION, enable_llm_crossover=False, verbose=0, seed=seed
    )
    with (
        mock.patch.object(population_ops, "initialize_population", lambda **_: population),
        mock.patch.object(llm_calls, "call_model", lambda **_: random_rows(1)),  # as a "synonym"
        suppress(BudgetSpent),
    ):
        optimiser.optimize_prompt(population[0], dataset, right, max_trials=scorer.budget)
    return max(means, key=lambda text: (means[text], -len(text)))
