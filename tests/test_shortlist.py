import pytest
from toys import INPUTS, echo, has, share_of

from morl_lib import SQL, Shortlist, optimize, rewards
from morl_lib.data import as_table
from morl_lib.engine.pretrained import load_tokenizer
from morl_lib.runs.task import Task


def words(shortlist, scorers, policy="distilbert/distilgpt2"):
    """The shortlist, less the inputs' commonest word."""
    task, tokenizer = Task(pytest.fail, scorers), load_tokenizer(policy)
    table = as_table(["I don't know the way, or the day.", "By the way"])
    return set(tokenizer.decode(shortlist.build(task, table, tokenizer)).split()) - {"the"}


def test_each_rewards_best_words_are_found_without_the_task_model():
    scorers = {"one": has("thou"), "two": has("hath")}
    assert words(Shortlist(per_reward=9, common=2), scorers) == {"thou", "hath", "way"}


@pytest.mark.parametrize("spelling", ["castle", "Castle"])
def test_the_spelling_that_a_reward_prefers_is_kept(spelling):
    assert words(Shortlist(per_reward=1, common=1), {"one": has(spelling)}) == {spelling}


def test_spellings_of_one_word_take_one_place():
    found = words(Shortlist(per_reward=2, common=1), {"one": has("castle", "Castle", "thou")})
    assert {word.lower() for word in found} == {"castle", "thou"}


def test_word_scores_are_cached_for_each_built_in_reward(tiny, monkeypatch):
    def build(label):
        scorer = rewards.classifier(tiny("sentiment"), label=label)
        return words(Shortlist(per_reward=5, common=1), {"r": scorer}, tiny("causal"))

    positive = build("positive")
    assert build("negative") != positive
    monkeypatch.setattr(Task, "reward", lambda *_: pytest.fail("Words were scored again."))
    assert build("positive") == positive


def test_other_tokens_join_during_training(tiny):
    shortlist = Shortlist(per_reward=1, common=1, growth=3)
    learner = SQL(policy=tiny("causal"), hidden_size=16, shortlist=shortlist, validations=1)
    scorers = {"you": share_of("you")}
    result = optimize(INPUTS, model=echo, rewards=scorers, learner=learner, max_samples=400)
    assert len(set(result.checkpoint["tokens"].tolist())) == 2 + 3 * result.best_step
    first, *_, last = result.outputs.query("split == 'train'").groupby("step")["prompt"]
    assert len(set("".join(first[1]).split())) == 2 < len(set("".join(last[1]).split()))


def test_bertscore_is_not_asked_about_single_words(tiny):
    scorers = {"content": rewards.bertscore(tiny("encoder"), layer=1, baseline=0), "r": has("you")}
    assert words(Shortlist(per_reward=9, common=1), scorers, tiny("causal")) == {"you"}
