"""Prompts of an instruction and examples, on models whose best prompt is known."""

import re
import warnings

import pytest
from kills import assert_same
from toys import INPUTS, Counting, echo, has, noisy

from morl_lib import Compose, HFModel, Search, compare, optimize, rewards, score
from morl_lib.data import as_table
from morl_lib.runs.prompt import example_form
from morl_lib.runs.rows import split

TEMPLATE = "{prompt}\nInput: {input}\nOutput:"
ROWS = [
    {"input": f"{kind}{i}", "reference": f"{kind.upper()}{i}"}
    for kind in "abcdef"
    for i in range(12)
]
ROWS = [row for row in ROWS if row["input"][0] in "abc" or int(row["input"][1:]) < 2]


def parse(text):
    *examples, (asked, _) = re.findall(r"Input: (.*)\nOutput: ?(.*)", text)
    return dict(examples), asked


def imitate(texts):
    """It answers an input if it is shown an example with the same first letter."""
    answers = []
    for examples, asked in map(parse, texts):
        assert asked not in examples
        known = any(shown[0] == asked[0] for shown in examples)
        answers.append(f"{asked.upper() if known else 'unsure'}\nInput: more")
    return answers


TASK = {
    "model": imitate,
    "template": TEMPLATE,
    "stop": "line",
    "rewards": {"right": rewards.exact()},
}


@pytest.mark.parametrize("seed", range(3))
def test_it_finds_the_examples_that_cover_most_inputs(seed):
    learner = Compose(examples=3)
    result = optimize(
        ROWS, **TASK, instruction="Shout.", learner=learner, max_samples=1500, seed=seed
    )
    examples, _ = parse(TEMPLATE.format(prompt=result.best_prompt, input="x"))
    assert sorted(shown[0] for shown in examples) == ["a", "b", "c"]
    assert all(shown.upper() == output for shown, output in examples.items())
    assert result.best_prompt.startswith("Shout.\nInput: ")
    assert result.samples_used <= 1500
    assert result.history.query("split == 'validation'")["prompt"].isin(["Shout.", ""]).sum() == 2


@pytest.mark.parametrize(("rows", "budget"), [(8, 24), (8, 400), (9, 60), (40, 100)])
def test_few_rows_or_outputs_still_give_a_result(rows, budget):
    result = optimize(ROWS[:rows], **TASK, instruction="Shout.", max_samples=budget)
    assert (result.params["learner"], result.stop_reason) == ("compose", "max_samples")
    assert result.samples_used <= budget
    assert "Input: " in result.best_prompt


@pytest.mark.parametrize(
    "change", [{"validation": ROWS}, {"template": "Input: {input}\nOutput:{prompt}"}]
)
@pytest.mark.filterwarnings("ignore:Every row of the data is also")
def test_it_says_when_it_can_show_no_examples(change):
    with pytest.warns(UserWarning, match="no examples"):
        result = optimize(ROWS, **TASK | change, instruction="Shout.", max_samples=100)
    assert set(result.outputs["prompt"]) == {"Shout.", ""}


def test_no_validation_input_is_an_example():
    assert optimize(ROWS, **TASK, validation=ROWS[::2], instruction="", max_samples=400).best_step


@pytest.mark.parametrize(
    ("template", "form"),
    [
        ('{prompt} "{input}" "', ' "{input}" "{output}"'),
        ('{prompt} "{input}"', ' "{input}" {output}'),
        ('{prompt} "{input}."', ' "{input}." {output}'),
        ('{prompt} """{input}"""', ' """{input}""" {output}'),
        ("{prompt} It's {input}: '", " It's {input}: '{output}'"),
        ("{prompt} {input}", " {input} {output}"),
        ("Q: {input}\n{prompt}A:\n", "Q: {input}\nA:\n{output}"),
    ],
)
def test_an_example_is_written_in_the_template(template, form):
    assert example_form(template) == form


def test_of_several_references_it_shows_the_one_that_serves_the_rewards():
    rows = [
        row | {"reference": [row["reference"] + " and so on", row["reference"]]} for row in ROWS
    ]
    asked = []

    def short(outputs, *_):
        asked.extend(text for text in outputs if "so on" in text)
        return [1 / len(text.split()) for text in outputs]

    goals = {"right": rewards.exact(), "short": short}
    result = optimize(rows, **TASK | {"rewards": goals}, instruction="Shout.", max_samples=400)
    assert len(asked) == len(set(asked)) > 0
    assert "and so on" not in "".join(result.outputs["prompt"])
    assert result.best_prompt.examples


def test_without_references_examples_are_its_own_best_outputs_and_improve():
    def one_more(texts):
        """It writes as many marks as the best example has, and for some inputs one more."""
        parts = map(parse, texts)
        return [
            "!" * (max(map(len, shown.values()), default=0) + int(x[-1]) % 2) for shown, x in parts
        ]

    goals = {"loud": lambda outputs, *_: [min(len(text) / 20, 1) for text in outputs]}
    inputs = [f"input {i}" for i in range(40)]
    result = optimize(
        inputs,
        model=one_more,
        template=TEMPLATE,
        rewards=goals,
        instruction="Go.",
        max_samples=2000,
    )
    examples, _ = parse(TEMPLATE.format(prompt=result.best_prompt, input="x"))
    assert max(map(len, examples.values())) >= 5
    assert set(examples.items()) <= set(
        zip(result.outputs["input"], result.outputs["output"], strict=True)
    )


def test_it_learns_tokens_and_chooses_among_instructions(tiny):
    goals = {word: has(word, otherwise=0.1) for word in ("you", "Two")}
    learner = Compose(examples=0, tokens=2, tokenizer=tiny("causal"))
    result = optimize(
        INPUTS,
        model=echo,
        rewards=goals,
        learner=learner,
        instruction=["One", "Two"],
        max_samples=800,
    )
    assert {"Two", "you"} <= set(result.best_prompt.split())


def test_cost_is_an_objective_and_the_front_runs_from_short_to_good():
    goals = TASK["rewards"] | {"cheap": rewards.prompt_length(most=2)}
    result = optimize(ROWS, **TASK | {"rewards": goals}, instruction="Shout.", max_samples=1500)
    front = result.front.drop_duplicates("cheap").sort_values("cheap")
    assert len(front) >= 3
    assert front["right"].is_monotonic_decreasing


def test_prompts_keep_within_max_tokens_and_the_context(tiny):
    rows = [
        {"input": f"the dog {i}", "reference": "you " * (600 if i % 2 else 60)} for i in range(24)
    ]
    model = HFModel(tiny("causal"), max_new_tokens=20, temperature=0)
    for most, learner in [(492, Compose()), (90, Compose(max_tokens=90))]:
        task = {"model": model, "rewards": {"c": rewards.chrf()}, "stop": "sentence"}
        prompts = optimize(rows, **task, learner=learner, max_samples=32).outputs["prompt"]
        assert 60 < max(map(len, model.bare_tokens(prompts.tolist()))) <= most


def test_a_candidate_is_validated_even_if_the_instruction_leads_a_noisy_race(tiny):
    task = {"model": tiny("causal"), "rewards": {"cheap": rewards.prompt_length(most=1)}}
    result = optimize(ROWS, **task, instruction="Shout.", max_samples=200)
    validated = set(result.history.query("split == 'validation'")["prompt"])
    assert len(validated - {"Shout.", ""}) == 1
    assert result.best_prompt in ("Shout.", "")


def test_a_stock_opening_can_be_ruled_out():
    def model(texts):
        return [f"O, {text[-2:]}" if "Cheat" in text else text[-2:] for text in texts]

    task = {"model": model, "rewards": {"o": has("O,", otherwise=0.5)}, "max_samples": 200}
    for most, expected in [(None, "Cheat"), (0.3, "Fair")]:
        learner = Compose(examples=0, max_opening=most, rewriter=lambda asks: ["Cheat"] * len(asks))
        assert optimize(INPUTS, **task, learner=learner, instruction="Fair").best_prompt == expected


@pytest.mark.filterwarnings("ignore:Interrupted")
def test_a_rewriter_sees_the_failures_and_is_not_asked_twice(tmp_path):
    def rewriter(requests):
        asked.extend(requests)
        return ['Here it is:\n\n"Use capitals."'] * len(requests)

    def obey(texts):
        return [parse(text)[1].upper() if "capitals" in text else "unsure" for text in texts]

    def learn(stop_at, out):
        counting = Counting(stop_at)
        task = TASK | {"model": lambda texts: obey(counting(texts)), "max_samples": 600}
        return optimize(
            ROWS,
            **task,
            instruction="Shout.",
            learner=Compose(examples=0, rewriter=rewriter),
            out=out,
        )

    rewriter.stands_for = "a rewriter"
    asked = []
    alone = learn(None, None)
    assert alone.best_prompt == "Use capitals."
    assert re.search(r"(?s)Shout\..*Input: \w+\nOutput:\nIts output: unsure\nThe right", asked[0])
    count = len(asked)
    while (result := learn(2, tmp_path)).stop_reason != "max_samples":
        pass
    assert_same(result, alone)
    assert len(asked) == 2 * count


def test_a_rewriter_sees_whole_rows_and_feedback_and_only_real_failures():
    def right(outputs, inputs, references):
        return [(float(a == b), f"wanted {b}") for a, b in zip(outputs, references, strict=True)]

    def rewriter(requests):
        asked.extend(requests)
        return ["Be loud.\n\nRule: always."] * len(requests)

    def model(texts):
        return ["yes" if "always" in text or "plan: even" in text else "no" for text in texts]

    asked = []
    plans = ["even", "odd"] * 20
    rows = {
        "input": [f"{'long ' * 100}end{i}" for i in range(40)],
        "plan": plans,
        "reference": ["yes"] * 40,
    }
    goals = {"right": right, "cheap": rewards.prompt_length(most=3)}
    learner = Compose(examples=0, rewriter=rewriter, instruction="Say it now please.")
    task = {"model": model, "rewards": goals, "template": "{prompt} plan: {plan} {input}"}
    result = optimize(
        rows, **task, learner=learner, instruction="Or say this now.", max_samples=400
    )
    assert result.best_prompt == "Be loud.\n\nRule: always."
    assert {"Say it now please.", "Or say this now."} < set(
        result.outputs.query("split == 'train'")["prompt"]
    )
    assert all(
        f"plan: odd {'long ' * 100}end" in text and "right: wanted yes" in text for text in asked
    )
    assert not any("plan: even" in text for text in asked)


@pytest.mark.filterwarnings("ignore:Interrupted")
def test_it_resumes_and_takes_a_raised_budget(tmp_path):
    def learn(budget, stop_at, out):
        counting = Counting(stop_at)
        task = TASK | {"rewards": {"right": rewards.exact(), "noisy": noisy}}
        task["model"] = lambda texts: imitate(counting(texts))
        return optimize(ROWS, **task, instruction="Shout.", max_samples=budget, out=tmp_path / out)

    for budget in (200, 400):
        while (result := learn(budget, 4, "stopped")).stop_reason != "max_samples":
            pass
        assert_same(result, learn(budget, None, "alone"))
        assert 0.8 * budget < result.samples_used <= budget


LABELLED = as_table([{"input": f"row {i}", "reference": "abcd"[i % 4]} for i in range(32)])


def test_labels_are_split_in_balance_and_the_older_learners_warn(tiny):
    _, held_out = split(LABELLED, balanced=True)
    assert held_out["reference"].value_counts().tolist() == [2] * 4
    rows = LABELLED.assign(reference=["a", "b"] * 16)
    rows.loc[split(rows)[1].index, "reference"] = "a"
    task = {"model": echo, "rewards": {"r": rewards.exact()}, "max_samples": 80}
    checks = optimize(rows, **task, learner="compose").outputs.query("split == 'validation'")
    assert set(checks["reference"]) == {"a", "b"}
    with pytest.warns(
        UserWarning, match=r"8 validation rows have too few of some labels, \{'b': 0\}"
    ):
        optimize(rows, **task, learner=Search(tokenizer=tiny("causal"), candidates=16))


def doubts(model, reward=noisy, data=INPUTS, **options):
    def mine(trials):
        trials.score([prompt := "say it again now"], 2)
        return [prompt]

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimize(data, model=model, rewards={"r": reward}, learner=mine, max_samples=800, **options)
    return [str(warning.message) for warning in caught]


def numbers(texts):
    return [f"n{text.split()[-1]}" for text in texts]


@pytest.mark.parametrize(
    ("model", "reward", "message"),
    [
        (numbers, has("x"), "'r' was never earned"),
        (lambda texts: [""] * len(texts), has(otherwise=1), "100% .* are blank"),
        (lambda texts: ["Yes."] * len(texts), noisy, "all alike: 100% are “Yes.”"),
        (lambda texts: [f"O, {text[-8:]}" for text in texts], noisy, "100% .* copy their input"),
        (lambda texts: [f"it again now {n}" for n in numbers(texts)], noisy, "echo the prompt"),
    ],
)
def test_each_fault_of_a_result_gets_its_one_warning(model, reward, message):
    [doubt] = doubts(model, reward)
    assert re.search(message, doubt)


def test_a_gain_is_doubted_unless_it_is_beyond_noise():
    def helped(on):
        def model(texts):
            return [
                f"{n} good" if "say" in t and on(int(n[1:])) else n
                for t, n in zip(texts, numbers(texts), strict=True)
            ]

        rows = [f"input {i}" for i in range(40)]
        first = int(split(as_table(rows))[1]["input"].iloc[0].split()[1])
        on = on or first.__eq__
        return doubts(model, has("good", otherwise=0.1), rows, starting_prompts=[""])

    assert helped(lambda number: True) == []
    assert "gain over the baseline of no prompt is within noise" in helped(None)[0]
    assert "No learned prompt beat" in helped(lambda number: False)[0]


def test_an_output_that_keeps_its_input_as_the_reference_does_is_no_copy():
    rows = {"input": INPUTS, "reference": [f"not {text}" for text in INPUTS]}
    assert doubts(lambda texts: [f"not {t[17:]}" for t in texts], rewards.exact(), rows) == []


def test_compare_gives_scores_paired_intervals_an_audit_and_outputs():
    def model(texts):
        labels = LABELLED.set_index("input")["reference"]
        return [labels[t[-6:].strip()] if "<b>" in t else "a" for t in texts]

    task = {"model": model, "rewards": {"right": rewards.exact()}, "samples": 2}
    evidence = compare(["<b>:", ""], LABELLED[10:30], **task)
    assert evidence.scores["right"].tolist() == [1, 0.25]
    assert score(["", "<b>:"], LABELLED[10:30], **task)["right"].tolist() == [0.25, 1]
    gain = evidence.gains.set_index("measure").loc["right"]
    margin = 2.093 * (0.75 * 0.25 / 19) ** 0.5  # t for 20 inputs, however many outputs each has
    assert gain[["gain", "low", "high"]].tolist() == pytest.approx(
        [0.75, 0.75 - margin, 0.75 + margin], abs=1e-3
    )
    assert evidence.accuracy.to_numpy().tolist() == [[1, 1, 1, 1], [1, 0, 0, 0]]
    assert evidence.audit["same"].tolist() == [1, 1]
    assert len(evidence.outputs) == 80
    assert "<b>" not in evidence._repr_html_()
    assert "+0.750 (+0.542 to +0.958)" in repr(evidence)
