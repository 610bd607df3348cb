"""Flags, failures and damaged files, none of which may lose work or have it paid for twice."""

import shutil
import tracemalloc
from collections import Counter

import pytest
from kills import assert_same
from servers import Server, refuses
from toys import INPUTS, Counting, echo, share_of

from morl_lib import SQL, Compose, Endpoint, Search, Shortlist, load_run, optimize, rewards
from morl_lib.data import as_table
from morl_lib.engine.pretrained import load_tokenizer
from morl_lib.runs.identity.rescoring import MOST_OUTPUTS
from morl_lib.runs.saving.storage import cache_folder
from morl_lib.runs.task import Task
from morl_lib.study import stand_in
from morl_lib.study.evaluation import evaluate
from morl_lib.study.grid import clear_changed
from morl_lib.study.study import Study
from morl_lib.study.survey import survey

pytestmark = pytest.mark.filterwarnings("ignore:Using the")


@pytest.fixture(params=["sql", "search"])
def learn(request, tiny):
    learner = Search(tokenizer=tiny("causal"), candidates=16, finalists=3)
    if request.param == "sql":
        learner = SQL(policy=tiny("causal"), hidden_size=16, prompts=8)
    options = {"model": Counting(), "rewards": {"you": Paid()}, "max_samples": 200}
    return lambda **changes: optimize(INPUTS, **options | {"learner": learner} | changes)


class Paid:
    """A reward that counts what it has scored, and raises on the `bad` texts."""

    def __init__(self, *bad):
        self.bad, self.scored = set(bad), Counter()

    def __call__(self, outputs, inputs, references):
        if self.bad & set(outputs):
            raise ConnectionError
        self.scored.update(outputs)
        return share_of("you")(outputs, inputs, references)


def test_a_flag_is_read_for_what_it_says(learn, tmp_path):
    first = learn(out=tmp_path)
    for no in ("false", "no", "0", 0, None):
        assert learn(out=tmp_path, overwrite=no).seconds == first.seconds
    with pytest.raises(ValueError, match="overwrite must be True or False, not 'maybe'"):
        learn(out=tmp_path, overwrite="maybe")
    assert learn(out=tmp_path, overwrite="true").seconds != first.seconds


def test_a_users_reward_is_asked_about_as_many_words_as_the_budget_unless_told(tiny):
    for shortlist, words in [(Shortlist(), 600), (Shortlist(words=2000), 2000)]:
        task = {"model": echo, "rewards": {"you": (paid := Paid())}, "max_samples": 600}
        result = optimize(INPUTS, **task, learner=Search(shortlist=shortlist))
        assert paid.scored.total() == words + result.samples_used


@pytest.mark.parametrize("mended", [True, False])
def test_a_reward_that_fails_in_the_shortlist_goes_on_from_there(learn, tmp_path, mended):
    alone = learn(rewards={"you": (usual := Paid())})
    word = list(usual.scored)[150]
    with pytest.raises(ConnectionError, match=f"shortlist asked it to score the word '{word}'"):
        learn(rewards={"you": (paid := Paid(word))}, out=tmp_path)
    if mended:
        paid.bad.clear()
        assert_same(learn(rewards={"you": paid}, out=tmp_path), alone)
        assert usual.scored <= paid.scored
        assert (paid.scored - usual.scored).total() == MOST_OUTPUTS
    else:
        with pytest.warns(UserWarning, match=f"leaves out '{word}'"):
            assert learn(rewards={"you": paid}, out=tmp_path).stop_reason == "max_samples"
    learn(rewards={"you": (again := Paid())}, out=tmp_path, overwrite=True)
    assert usual.scored <= again.scored
    assert (again.scored - usual.scored).total() == MOST_OUTPUTS


@pytest.mark.filterwarnings("ignore:Words are counted")
def test_the_shortlist_does_not_copy_a_long_input_for_each_word():
    train, tokenizer = (
        as_table([f"{i} " + "long " * 4000 for i in range(40)]),
        "distilbert/distilgpt2",
    )
    build = [Task(echo, {"short": rewards.length(3)}), train, load_tokenizer(tokenizer)]
    Shortlist(words=10).build(*build)
    tracemalloc.start()
    Shortlist().build(*build)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 90e6


@pytest.fixture
def server():
    """It says a word for each token that it may, and fails at the request number `fails_at`."""

    def answer(request):
        if len(made.requests) == made.fails_at:
            return refuses("Raise max_tokens.", 401)
        return "Score: 5. " + "you " * request["max_tokens"]

    made = Server(answer)
    made.fails_at = None
    yield made
    made.shutdown()
    made.server_close()


def endpoint(server, max_tokens=1):
    return Endpoint("m", server.url, max_tokens=max_tokens, price=(1, 0), concurrency=1, retries=0)


def steady(trials):
    while trials.left >= 4:
        trials.score([f"prompt {trials.left}"], 4)
    return ["first", "second"]


def paid_run(folder, model, **options):
    task = {"rewards": {"you": share_of("you")}, "learner": steady, "max_samples": 160}
    return optimize(INPUTS, model=model, out=folder, **task | options)


def interrupt(history):
    if len(history) == 5:
        raise KeyboardInterrupt


@pytest.mark.filterwarnings("ignore:Interrupted", "ignore:The budget ended before any validation")
@pytest.mark.parametrize("before", [None, 1.0])
@pytest.mark.parametrize("cap", [0.01, 0.0025, 0.001])
def test_an_unfinished_run_goes_on_within_a_first_or_lower_max_cost(server, tmp_path, before, cap):
    paid_run(tmp_path, endpoint(server), max_cost=before, callback=interrupt)
    sent = len(server.requests)
    result = paid_run(tmp_path, endpoint(server), max_cost=cap)
    affordable = round(cap * 1e4)
    assert result.stop_reason in ("max_cost", "max_samples")
    assert 0.8 * affordable <= len(server.requests) <= max(affordable, sent)
    assert paid_run(tmp_path, endpoint(server), max_cost=cap).seconds == result.seconds


@pytest.mark.parametrize("fails_at", [3, 30, 152], ids=["unsaved", "training", "validating"])
def test_a_run_that_stopped_on_an_error_takes_a_larger_max_tokens(server, tmp_path, fails_at):
    server.fails_at = fails_at
    with pytest.raises(ConnectionError):
        paid_run(tmp_path, endpoint(server, 2))
    if fails_at > 4:
        with pytest.raises(FileExistsError, match=r"model\.max_tokens: saved 2, now 1"):
            paid_run(tmp_path, endpoint(server, 1))
    result = paid_run(tmp_path, endpoint(server, 4))
    assert result.validated["you"].tolist() == pytest.approx([0.8] * len(result.validated))
    assert len(result.validated)
    assert result.usage.loc["model", "input_tokens"] == 100 * (len(server.requests) - 1)
    with pytest.raises(FileExistsError, match=r"model\.max_tokens: saved 4, now 5"):
        paid_run(tmp_path, endpoint(server, 5))


@pytest.mark.filterwarnings("ignore:No prompt")
@pytest.mark.parametrize("role", ["judge", "rewriter"])
def test_so_does_a_judge_or_a_rewriter(server, tmp_path, role):
    def run(max_tokens):
        helper = endpoint(server, max_tokens)
        if role == "judge":
            return paid_run(tmp_path, echo, rewards={"good": rewards.judge(helper, "Good?")})
        return paid_run(tmp_path, echo, learner=Compose(rewriter=helper), instruction="Say.")

    server.fails_at = 20 if role == "judge" else 1
    with pytest.raises(ConnectionError):
        run(100)
    assert load_run(tmp_path).stop_reason == "error"
    assert run(200).stop_reason == "max_samples"


def cut_short(path):
    path.write_bytes(path.read_bytes()[:20])


@pytest.mark.parametrize(
    "name", ["scores.parquet", "texts.parquet", "history.parquet", "result.json"]
)
@pytest.mark.filterwarnings("ignore:.* is damaged")
def test_a_damaged_result_is_rebuilt_with_nothing_drawn(learn, tmp_path, name):
    first = learn(out=tmp_path)
    cut_short(tmp_path / name)
    with pytest.raises(ValueError, match=rf"(?s){name} is damaged.*repeat the call"):
        load_run(tmp_path)
    assert_same(learn(model=(model := Counting()), out=tmp_path), first)
    assert model.drawn == 0
    assert_same(load_run(tmp_path), first)


def test_damaged_params_are_named_and_can_be_overwritten(learn, tmp_path):
    first = learn(out=tmp_path)
    cut_short(tmp_path / "params.json")
    with pytest.raises(ValueError, match=r"params\.json is damaged.*overwrite=True"):
        learn(out=tmp_path)
    assert_same(learn(out=tmp_path, overwrite=True), first)


def test_the_cache_and_a_studys_scores_mend_themselves(tiny, tmp_path):
    study = Study.open("tiny", tmp_path / "study", ["runs=[{method: product, tasks: [style]}]"])
    [run] = study.grid()
    first = study.train(run)
    evaluate(study)
    scores = study.saved(run, "scores")
    files = [path for path in cache_folder().rglob("[!.]*") if path.is_file()]
    assert {".npy", ".safetensors"} < {path.suffix for path in files}
    for path in [*files, study.evaluation_path(run) / "scores.parquet"]:
        path.write_bytes(b"")
    cut_short(study.evaluation_path(study.baselines("style")[0]) / "evaluation.json")
    stand_in.trained.cache_clear()
    evaluate(study)
    assert study.saved(run, "scores").equals(scores)
    assert_same(study.train(run, overwrite=True), first)


@pytest.mark.parametrize("name", ["params.json", "result.json", "scores.parquet"])
def test_a_study_can_overwrite_a_run_that_is_beyond_repair(tiny, tmp_path, name):
    study = Study.open("tiny", tmp_path, ["runs=[{method: product, tasks: [translation]}]"])
    [run] = study.grid()
    first = study.train(run)
    shutil.rmtree(study.path(run) / "resume")
    cut_short(study.path(run) / name)
    statuses, [fault] = survey(study, [run])
    assert (statuses[run], f"{name} is damaged" in fault) == ("changed", True)
    clear_changed(study, [run], step_of=lambda run: None)
    assert_same(study.train(run), first)
