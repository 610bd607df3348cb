from types import SimpleNamespace

import distributed
import nbformat
import psutil
import pytest
import torch

from morl_lib.study.kernel import Call, Kernel, NotebookError, on_worker

PROCESS = "import os; print(os.getpid())"


@pytest.fixture
def run(tmp_path):
    """Run one cell as a notebook, always through the same `Kernel`, and return what it printed."""
    spec = {"name": "python3", "language": "python", "display_name": "Python 3"}

    def run(source):
        cells = [nbformat.v4.new_code_cell(source)]
        notebook = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": spec})
        nbformat.write(notebook, tmp_path / "one.ipynb")
        kernel.execute("one", tmp_path / "out", {})
        [cell] = nbformat.read(tmp_path / "out" / "one.ipynb", 4).cells
        assert cell.execution_count == 1
        return "".join(output.text for output in cell.outputs)

    with Kernel(tmp_path) as kernel:
        yield run
        last = int(run(PROCESS))
    assert not psutil.pid_exists(last)


def test_notebooks_share_a_process_but_no_variables(run):
    assert run(f"left_over = 1; {PROCESS}") == run(PROCESS)
    assert run("print('left_over' in globals())") == "False\n"


@pytest.mark.parametrize(
    ("source", "cause"), [("1 / 0", "ZeroDivisionError"), ("import os; os._exit(1)", "kernel died")]
)
def test_a_failure_is_named_and_the_next_notebook_gets_a_new_process(run, source, cause):
    first = run(PROCESS)
    with pytest.raises(NotebookError, match=f"one.ipynb failed.*{cause}"):
        run(source)
    assert run(PROCESS) != first


def test_runs_on_one_machine_take_a_gpu_each_and_give_it_back(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    monkeypatch.setattr(distributed, "get_client", lambda: None)
    monkeypatch.setattr(distributed, "Event", lambda *_: SimpleNamespace(is_set=bool))
    taken = []

    def run():
        on_worker(Call("any", tmp_path, {}), tmp_path, {}, tmp_path, "halt")

    def execute(kernel, *_):
        taken.append(kernel.launch["env"]["CUDA_VISIBLE_DEVICES"])
        if len(taken) == 1:
            run()  # while the first still holds its GPU

    monkeypatch.setattr(Kernel, "execute", execute)
    run()
    run()
    assert taken == ["4", "7", "4"]
