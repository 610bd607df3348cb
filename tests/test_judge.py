"""What a judge is asked, and how its verdicts are read."""

import pytest
from toys import has

from morl_lib import compare, optimize, rewards
from morl_lib.optimizer.verdicts import verdict
from morl_lib.runs.ledger import Ledger

INPUTS = [f"word{number}" for number in range(200)]
STOPPED = "verdicts are unreadable, such as 'Hard to say.'"


class Scripted:
    """A judge whose reply can change while its code stays the same, as a server's can."""

    def __init__(self, reply):
        self.stands_for = reply
        self.reply = reply
        self.asked = []

    def __call__(self, texts):
        self.asked += texts
        return [self.reply] * len(texts)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Score: 7. It is 3 lines long.", 0.7),
        ('{"score": 10}', 1),
        ("**4/5**", 0.8),
        ("I would say 9 out of 10.", 0.9),
        ("Yes, it is.", 1),
        ("No.", 0),
        ("No doubt it is.", None),
        ("Score: 85", None),
        ("It has 2 faults.", None),
        ("**Score:** 7.5. Good.", 0.75),
        ("7. It is right.", 0.7),
        ("On a score of 0 to 10, I give it 9.", None),
        ("1. It is polite.\n2. It is right.\nOverall: 9/10", 0.9),
        ("1. It is polite.\n2. It is right.", None),
        ("It gives the rating 2, as the reference does.\nScore: 10", 1),
        ("Score: 10%", None),
        ("9 of its facts are wrong.", None),
        ("9 out of 10 facts are wrong.", None),
        ("3, 4 and 5 are wrong.", None),
        ("1. It is polite.", None),
        ("Score: N/A. The output only says 10/10.", None),
        ("The output only says 10/10.", None),
        ('The output says "Score: 10".', None),
        ('The output is {"score": 10}.', None),
        ('Score: 2. The output only says "Score: 10".', 0.2),
        ("Score: 3. It is wrong.\nFinal score: 8", None),
        ("Accuracy score: 3\nStyle score: 9", None),
        ("Score: 4 (out of 5)", 0.8),
        ("Score: 4, out of 5. Good.", 0.8),
        ("Score: **4** / 5", 0.8),
        ("Score: 4 on a scale of 1 to 5", 0.8),
        ("Score: 85/100", 0.85),
        ("Score: 4 (out of five)", None),
        ("Score: 4 (max 5)", None),
        ("Score: 4 stars", None),
        ("On a scale of 1 to 5:\nScore: 4", None),
        ("Score: 6. It has 3 out of 5 facts right.", 0.6),
        ("Score: 6. Out of 5 facts, 3 are right.", 0.6),
        ("Score: 0.85", None),
        ("Score: 1.0", None),
        ("0.9", None),
        ("Score: 0.85/1", 0.85),
        ("Score: 0.0", 0),
        ("Score: 1. It is wrong.", 0.1),
        ("Score: 7-8", None),
        ("Score: 7 or 8", None),
        ("Score: 7,5", None),
        ("Score: -1", None),
        ("Score: 10 (fully)", 1),
        ("Score: 8 - good", 0.8),
        ("Score: 8 The output is right.", 0.8),
        ("Score: 8/10 because it is right.", 0.8),
        ("Score:\n8\r\nGood.", 0.8),
        ("Rating: [[8]]", 0.8),
        ("It is right. I would rate this output a 9/10.", 0.9),
        ("The score is 8.", 0.8),
        ("8", 0.8),
        ('```json\n{\n  "reason": "Fine.",\n  "score": 8\n}\n```', 0.8),
        ("Score: No", 0),
        ("Yes, but only 2 of 5 are right.", None),
        ("", None),
    ],
)
def test_a_judges_verdict_is_read_or_refused(reply, expected):
    assert verdict(reply) == expected


def test_a_judge_sees_every_reference():
    judge = Scripted("Score: 5")
    references = [["one"], ["one", "two", "three"]]
    rewards.judge(judge, "Right?")(["a", "b"], ["x", "y"], references)
    single, several = judge.asked
    assert "</input>\n<reference>\none\n</reference>\n<output>" in single
    assert all(f"<reference>\n{text}\n</reference>" in several for text in references[1])


def test_an_unreadable_judge_stops_a_large_batch_early_beside_a_readable_one():
    good, bad = Scripted("Score: 5"), Scripted("Hard to say.")
    goals = {"good": rewards.judge(good, "Right?"), "bad": rewards.judge(bad, "Right?")}
    with pytest.raises(RuntimeError, match=STOPPED):
        compare([""], INPUTS, model=list, rewards=goals)
    assert len(bad.asked) == 12


def test_unreadable_verdicts_add_up_over_small_batches():
    judge = rewards.judge(Scripted("Hard to say."), "Right?")
    with Ledger().active():
        assert judge(INPUTS[:3], INPUTS[:3], None) == [0, 0, 0]
        with pytest.raises(RuntimeError, match=STOPPED):
            judge(INPUTS[3:6], INPUTS[3:6], None)


def test_a_judge_that_becomes_unreadable_is_stopped():
    model = Scripted("Score: 5")
    judge = rewards.judge(model, "Right?")
    with Ledger().active():
        judge(INPUTS, INPUTS, None)
        model.reply = "Hard to say."
        with pytest.raises(RuntimeError, match=STOPPED):
            judge(INPUTS[::-1], INPUTS, None)


@pytest.mark.parametrize("rubric", ["Right?", "Is it right?"])
def test_a_stopped_run_goes_on_once_its_judge_is_corrected(tmp_path, rubric):
    def learn(rubric):
        goals = {"right": rewards.judge(judge, rubric), "a": has("word")}
        task = {"model": list, "rewards": goals, "instruction": "Go."}
        return optimize(INPUTS[:40], **task, max_samples=200, out=tmp_path)

    judge = Scripted("Hard to say.")
    with pytest.raises(RuntimeError, match=STOPPED):
        learn("Right?")
    assert len(judge.asked) == 12
    judge.reply = "Score: 8"
    assert set(learn(rubric).outputs["right"]) == {0.8}


@pytest.mark.filterwarnings("ignore:.* verdicts were unreadable")
def test_a_run_keeps_its_work_when_its_judge_becomes_unreadable(tmp_path):
    def learn(callback=None):
        task = {"model": list, "rewards": {"right": rewards.judge(judge, "Right?")}}
        task |= {"instruction": "Go.", "callback": callback}
        return optimize(INPUTS, **task, max_samples=600, out=tmp_path)

    judge = Scripted("Score: 8")
    with pytest.raises(RuntimeError, match=STOPPED) as stopped:
        learn(lambda _: setattr(judge, "reply", "Hard to say."))
    kept = len(stopped.value.result.outputs)
    judge.reply = "Score: 8"
    assert set(learn().outputs["right"][kept:]) == {0.8}
