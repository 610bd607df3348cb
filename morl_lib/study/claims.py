"""The claims of the paper's section 5, and the comparisons that decide each."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from morl_lib.study.findings import PRODUCT, WEAKEST, Claim, Comparison, compare
from morl_lib.study.paper import TASKS, follows_paper, others
from morl_lib.study.study import Study

Judge = Callable[[str, str, str, str], Comparison]  # of a task, a measure and two methods
BALANCE = f"The paper measures balance by the product, which is {PRODUCT}"
OURS = (
    "The weakest objective is our own measure, and decides nothing (*): the lowest of an input's "
    "mean rewards, averaged over inputs."
)


class Rule(NamedTuple):
    title: str
    caption: str
    comparisons: list[tuple[str, str, str, str]]
    """Each is a task, a measure, the method that should be higher, and the other."""

    def judged_by(self, judge: Judge) -> Claim:
        made = [judge(*each) for each in self.comparisons]
        marked = [each._replace(decisive=each.measure != WEAKEST) for each in made]
        return Claim(self.title, self.caption, marked)


RULES = [
    Rule(
        "1. product has the highest expected product.",
        f"The product is {PRODUCT}",
        [(task, "product", "product", other) for task in TASKS for other in others("product")],
    ),
    Rule(
        "2. average has the highest average on style, by giving up an objective.",
        f"Giving one up shows as a lower product than that of the method product. {OURS}",
        [
            *(("style", "average", "average", other) for other in others("average")),
            ("style", "product", "product", "average"),
            ("style", WEAKEST, "product", "average"),
        ],
    ),
    Rule(
        "3. hvi and product do better than mgda.",
        f"The product is {PRODUCT}",
        [(task, "product", method, "mgda") for task in TASKS for method in ("hvi", "product")],
    ),
    Rule(
        "4. hvi and product balance the objectives better than average.",
        f"{BALANCE} {OURS}",
        [
            (task, measure, method, "average")
            for measure in ("product", WEAKEST)
            for task in TASKS
            for method in ("hvi", "product")
        ],
    ),
    Rule(
        "5. mgda balances them a little better than average.",
        f"{BALANCE} {OURS}",
        [(task, measure, "mgda", "average") for measure in ("product", WEAKEST) for task in TASKS],
    ),
]


def claims(study: Study) -> list[Claim]:
    """As the study's trained runs judge them."""
    judge = partial(compare, study)
    return [rule.judged_by(judge) for rule in RULES] if follows_paper(study) else []
