from types import SimpleNamespace

import distributed
import torch

from morl_lib.study import workers


def test_runs_on_one_machine_take_a_gpu_each_and_give_it_back(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    monkeypatch.setattr(distributed, "get_client", lambda: None)
    monkeypatch.setattr(distributed, "Event", lambda *_: SimpleNamespace(is_set=bool))
    taken = []

    def run():
        workers.on_worker(workers.Call("any", tmp_path, {}), tmp_path, {}, tmp_path, "halt")

    def execute(kernel, *_):
        taken.append(kernel.launch["env"]["CUDA_VISIBLE_DEVICES"])
        if len(taken) == 1:
            run()  # while the first still holds its GPU

    monkeypatch.setattr(workers.Kernel, "execute", execute)
    run()
    run()
    assert taken == ["4", "7", "4"]
