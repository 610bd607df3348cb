"""The `morl` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from morl_lib.study.grid import run_study
from morl_lib.study.kernel import NotebookError
from morl_lib.study.project import init
from morl_lib.study.report import write_report
from morl_lib.study.study import Study
from morl_lib.study.tables import show_table1


def main(argv: Sequence[str] | None = None) -> None:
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
    report = commands.add_parser("report", help="rebuild tables and figures from saved scores")
    report.add_argument("folder", metavar="DIR", help="a study's output folder")
    new = commands.add_parser("init", help="copy the notebooks and params into a folder")
    new.add_argument("folder", metavar="DIR", type=Path)
    args = parser.parse_args(argv)

    try:
        if args.command == "init":
            init(args.folder)
            print(f"Next, in {args.folder}: `morl study params/quick.yaml`, or `jupyter lab`.")
            return
        if args.command == "study":
            done = Study.evaluated(run_study(args.profile, args.out, args.set).folder)
        else:
            write_report(done := Study.evaluated(args.folder))
    except (ValueError, OSError, NotebookError) as error:
        sys.exit(f"morl: {error}")
    except KeyboardInterrupt:
        sys.exit("morl: interrupted. Finished runs are kept; the same command goes on from them.")
    for task in done.evaluated_tasks():
        print(f"\n{show_table1(done, task)}")
    print(f"\nThe report is {done.folder / 'report.html'}")
