"""The `morl` command. Each part imports what it needs, so that help and errors come at once."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from morl_lib.engine import lazy

if TYPE_CHECKING:
    from morl_lib.study.study import Study


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="morl", description="The MORL-Prompt study.")
    commands = parser.add_subparsers(dest="command", required=True)

    study = commands.add_parser("study", help="train every unfinished run, evaluate and report")
    study.add_argument("profile", help="a params file, or the name of one in params/")
    study.add_argument("--out", metavar="DIR", help="default: outputs/<profile>")
    study.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change a parameter, as in sql.replay=0; may be repeated",
    )
    study.add_argument(
        "--only",
        action="extend",
        nargs="+",
        default=[],
        metavar="NAME",
        help="train only these tasks, methods, learners or seeds, as in: style hvi seed=0,1",
    )
    study.add_argument(
        "--index", type=int, metavar="N", help="train only the Nth run of --dry-run, from 0"
    )
    study.add_argument("--train-only", action="store_true", help="do not evaluate or report")
    study.add_argument("--dry-run", action="store_true", help="list the runs and the time left")
    study.add_argument(
        "--overwrite", action="store_true", help="replace runs whose settings changed"
    )
    where = study.add_mutually_exclusive_group()
    where.add_argument(
        "--jobs", type=int, metavar="N", help="runs at a time; default: 1, or what fits a GPU"
    )
    where.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")

    report = commands.add_parser("report", help="rebuild tables and figures from saved scores")
    report.add_argument("folder", metavar="DIR", help="a study's output folder")
    report.add_argument(
        "--notebooks", metavar="DIR", type=Path, help="use your own notebooks 02 to 04, from here"
    )
    pool = commands.add_parser("pool", help="score many of a study's prompts on the same inputs")
    pool.add_argument("folder", metavar="DIR", help="a study's output folder; it gains pool/")
    pool.add_argument("task", help="one of the study's tasks")
    for name, default in {"prompts": 64, "inputs": 48, "samples": 16}.items():
        pool.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    fresh = commands.add_parser("confirm", help="rescore a pool's chosen prompts on new inputs")
    fresh.add_argument("folder", metavar="DIR", help="a study's folder; it gains confirmation/")
    fresh.add_argument("task", help="one of the study's tasks")
    fresh.add_argument("--outputs", type=int, default=20_000, help="minimum; default: 20000")
    for scoring in (pool, fresh):
        scoring.add_argument(
            "--max-cost", type=dollars, metavar="DOLLARS", help="default: the study's max_cost"
        )
    new = commands.add_parser("init", help="copy the notebooks, params and manual into a folder")
    new.add_argument("folder", metavar="DIR", type=Path, nargs="?", default=Path())
    new.add_argument(
        "--upgrade", action="store_true", help="replace notebooks 02 to 04, and keep backups"
    )
    return parser


def dollars(text: str) -> float:
    if not float(text) > 0:
        raise ValueError(text)  # argparse words the error
    return float(text)


def main(argv: Sequence[str] | None = None) -> None:
    args = make_parser().parse_args(argv)
    commands = {
        "study": study,
        "report": report,
        "pool": pool,
        "confirm": confirm,
        "init": new_project,
    }
    try:
        commands[args.command](args)
    except (ValueError, OSError) as error:
        sys.exit(f"morl: {error}")
    except KeyboardInterrupt:
        sys.exit("morl: interrupted. Run the same command to resume.")


def study(args: argparse.Namespace) -> None:
    with lazy.uncollected():
        from morl_lib.engine.settings import check_integer
        from morl_lib.study.project import find_project
        from morl_lib.study.study import Study
        from morl_lib.study.survey import forecast, select, survey

    jobs = None if args.jobs is None else check_integer("--jobs", args.jobs, 1)
    opened = Study.open(args.profile, args.out, args.set)
    if args.dry_run:
        from morl_lib.study.step_cell import steps_in

        notebook = find_project(args.profile) / "notebooks" / "01_train.ipynb"
        given = {"profile": args.profile, "out": str(opened.folder), "overrides": args.set}
        chosen = select(opened, args.only, args.index)
        statuses, changes = survey(opened, chosen, steps_in(notebook, given))
        print(forecast(opened, statuses, jobs or 1), *changes, sep="\n\n")
        return

    from morl_lib.study.grid import run_study

    options = {"only": args.only, "overwrite": args.overwrite, "scheduler": args.scheduler}
    options |= {"index": args.index, "train_only": args.train_only, "jobs": jobs}
    run_study(args.profile, args.out, args.set, **options)
    if not args.train_only and (opened.folder / "profile.json").is_file():
        show(Study.evaluated(opened.folder))


def report(args: argparse.Namespace) -> None:
    from morl_lib.study.grid import rebuild_report
    from morl_lib.study.project import own_project
    from morl_lib.study.study import Study

    evaluated = Study.evaluated(args.folder)
    rebuild_report(evaluated, (args.notebooks or own_project() / "notebooks").expanduser())
    show(evaluated)


def pool(args: argparse.Namespace) -> None:
    from morl_lib.study.pool import build_pool
    from morl_lib.study.study import Study

    evaluated = Study.evaluated(args.folder)
    path = build_pool(evaluated, args.task, args.prompts, args.inputs, args.samples, args.max_cost)
    print(f"The pool is in {path}")


def confirm(args: argparse.Namespace) -> None:
    from morl_lib.study import confirmation
    from morl_lib.study.study import Study

    path = confirmation.confirm(
        Study.evaluated(args.folder), args.task, args.outputs, args.max_cost
    )
    print(f"The scores are in {path}")


def new_project(args: argparse.Namespace) -> None:
    from morl_lib.study.project import init

    for backup in init(args.folder, args.upgrade):
        print(f"Replaced {backup.name}. Yours is now {backup}.")
    if args.upgrade:
        print(
            "Your other files are as they were. For this version's notebook 01, which holds the "
            "step, move 01_train.ipynb and 01_train.py away and run this again. The same goes for "
            "the folder `docs`."
        )
    print(f"Next, in {args.folder}: `morl study params/quick.yaml`, or `jupyter lab`.")


def show(study: "Study") -> None:
    from morl_lib.study.report import about_money, collected, saved_parts

    for headline in collected(saved_parts(study), "headlines").values():
        print(f"\n{headline['table']}\n\n{headline['finding']} {headline['details']}")
    money = about_money(study)
    if money:
        print(f"\n{money}")
    print(f"\nThe report is {study.folder / 'report.html'}")
