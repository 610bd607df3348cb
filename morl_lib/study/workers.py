"""Where a study's notebooks run: in kernels on this machine, or on a Dask cluster."""

import os
import threading
import uuid
from concurrent.futures import Future, wait
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch

from morl_lib.study.kernel import GRACE, Kernel


class Call(NamedTuple):
    notebook: str
    folder: Path
    parameters: dict[str, Any]


class Machine:
    """Up to `jobs` kernels, each with a thread of its own. A call that is alone has every core."""

    def __init__(self, notebooks: Path, jobs: int) -> None:
        self.notebooks, self.jobs, self.halt = notebooks, jobs, threading.Event()
        self.queue: SimpleQueue[tuple[Call, Future[None]] | None] = SimpleQueue()
        self.threads: list[threading.Thread] = []

    def submit(self, calls: list[Call]) -> list[Future[None]]:
        if (count := min(self.jobs, len(calls))) != len(self.threads):
            self.dismiss()
            for share in shares(count):
                self.threads.append(threading.Thread(target=self.serve, args=[share], daemon=True))
                self.threads[-1].start()
        futures = [Future[None]() for _ in calls]
        for pair in zip(calls, futures, strict=True):
            self.queue.put(pair)
        return futures

    def serve(self, environment: dict[str, str]) -> None:
        with Kernel(self.notebooks, environment, self.halt.is_set) as kernel:
            while pair := self.queue.get():
                call, future = pair
                try:
                    kernel.execute(*call)
                    future.set_result(None)
                except Exception as error:
                    future.set_exception(error)

    def dismiss(self) -> None:
        for _ in self.threads:
            self.queue.put(None)
        while self.threads:
            self.threads.pop().join()

    def close(self) -> None:
        self.halt.set()
        self.dismiss()


def shares(jobs: int) -> list[dict[str, str]]:
    """The environment of each job: an equal share of the cores, and one of the GPUs in turn."""
    if jobs == 1:
        return [{}]
    threads = str(max(torch.get_num_threads() // jobs, 1))
    cores = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], threads)
    if not (count := torch.cuda.device_count()):
        return [cores] * jobs
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
    return [cores | {"CUDA_VISIBLE_DEVICES": gpus[job % count]} for job in range(jobs)]


class Cluster:
    """Dask gives the call of a dead worker to another, where its run goes on from a checkpoint."""

    def __init__(self, notebooks: Path, address: str) -> None:
        try:
            import distributed
        except ImportError:
            raise ValueError("--scheduler needs Dask: pip install 'morl-prompt[dask]'.") from None
        self.notebooks, self.client = notebooks, distributed.Client(address, timeout=10)
        self.halt = distributed.Event(f"morl-{uuid.uuid4()}", self.client)
        self.futures: list[Future[None]] = []
        if not (threads := self.client.nthreads().values()):
            print(f"Waiting for workers to join {address}.")
        elif max(threads) > 1:
            print("A worker takes a run for each of its threads. Most should have `--nthreads 1`.")

    def submit(self, calls: list[Call]) -> list[Future[None]]:
        folders = ("MORL_DATA_DIR", "MORL_CACHE_DIR")
        environment = {name: os.environ[name] for name in folders if name in os.environ}
        place = self.notebooks, environment, Path.cwd(), self.halt.name
        # A kernel may die before its worker does, hence the retries.
        executor = self.client.get_executor(pure=False, retries=2)
        self.futures = [executor.submit(on_worker, call, *place) for call in calls]
        return self.futures

    def close(self) -> None:
        self.halt.set()
        wait(self.futures, timeout=2 * GRACE)
        self.client.close()


def on_worker(
    call: Call, notebooks: Path, environment: dict[str, str], directory: Path, halt: str
) -> None:
    import distributed

    halted = distributed.Event(halt, distributed.get_client()).is_set
    with Kernel(notebooks, environment, halted, directory) as kernel:
        kernel.execute(*call)
