"""The committed study, as a fresh clone has it."""

import shutil

import pytest
from conftest import ROOT

from morl_lib.cli import main
from morl_lib.profiles.profile import load_profile
from morl_lib.study.report import precisions
from morl_lib.study.study import Study

PUBLISHED = ROOT / "outputs" / "published"
STUDIES = {"cpu": PUBLISHED, "ablation": PUBLISHED / "ablation"}
TABLES = ["table[1-4].csv", "table[1-4].tex", "findings.csv"]
NOT_COMMITTED = ["texts.parquet", "*.safetensors", "resume"]


@pytest.mark.parametrize("name", STUDIES)
def test_the_tables_follow_from_the_committed_scores(name, tmp_path):
    left_out = shutil.ignore_patterns(*TABLES, *NOT_COMMITTED)
    copy = shutil.copytree(STUDIES[name], tmp_path / name, ignore=left_out)
    main(["report", str(copy)])
    rebuilt = [path for pattern in TABLES for path in copy.glob(pattern)]
    assert len(rebuilt) == sum(len(list(STUDIES[name].glob(table))) for table in TABLES) >= 8
    for path in rebuilt:
        assert path.read_bytes() == (STUDIES[name] / path.name).read_bytes(), path.name


@pytest.mark.parametrize("name", STUDIES)
def test_the_params_file_is_the_one_that_was_published(name):
    assert Study.evaluated(STUDIES[name]).profile == load_profile(name)


def test_the_report_names_the_rows_that_were_scored_in_another_precision():
    common, odd = precisions(Study.evaluated(PUBLISHED)).items()
    assert common[0] == "bfloat16"
    assert odd == ("float32", ["translation/sql-average/seed2", "translation/sql-product/seed1"])
