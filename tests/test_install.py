"""The wheel, installed outside the checkout."""

import os
import subprocess
import sys
import sysconfig
import venv

import pytest
from conftest import ROOT

from morl_lib.study.cli import main
from morl_lib.study.project import init


def files_in(folder):
    return {file.relative_to(folder) for file in folder.rglob("*")}


@pytest.mark.full
def test_the_wheel_runs_a_study_in_a_new_project(tmp_path):
    def run(*command):
        environment = os.environ | {"PYTHONPATH": ""}
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    pip = [sys.executable, "-m", "pip"]
    env = tmp_path / "env"
    run(*pip, "wheel", "--no-deps", "--no-build-isolation", ROOT)
    venv.create(env, symlinks=True)
    run(*pip, "--python", env / "bin/python", "install", "--no-deps", *tmp_path.glob("*.whl"))
    # It borrows the dependencies. A path file does not pass on the link to the checkout.
    [packages] = env.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = "import importlib.util as u; print(u.find_spec('morl_lib').origin)"
    assert run(env / "bin/python", "-c", where).startswith(str(packages))

    run(env / "bin/morl", "init", "new")
    assert len(list(tmp_path.glob("new/notebooks/*.ipynb"))) == 9
    init(tmp_path / "from-checkout")
    assert files_in(tmp_path / "new") == files_in(tmp_path / "from-checkout")
    run(env / "bin/python", "new/params/tiny_models.py")
    run(env / "bin/morl", "study", "new/params/tiny.yaml", "--set", "runs=[{method: product}]")
    made = {file.name for file in (tmp_path / "new/outputs/tiny").iterdir()}
    assert {"table1.csv", "table2.tex", "figure5.png", "figure6.pdf", "report.html"} <= made


def test_init_fills_gaps_and_never_overwrites(tmp_path):
    main(["init", str(tmp_path)])
    (tmp_path / "params/cpu.yaml").unlink()
    main(["init", str(tmp_path)])
    assert (tmp_path / "params/cpu.yaml").exists()
    (tmp_path / "params/quick.yaml").write_text("mine")
    with pytest.raises(SystemExit, match=r"quick\.yaml has been changed"):
        main(["init", str(tmp_path)])
    assert (tmp_path / "params/quick.yaml").read_text() == "mine"
