"""Where a study's notebooks run: in kernels on this machine, or on a Dask cluster."""

import itertools
import os
import socket
import threading
import uuid
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import filelock
import torch

from morl_lib.base.storage import cache_folder
from morl_lib.study.kernel import GRACE, Kernel


class Call(NamedTuple):
    notebook: str
    folder: Path
    parameters: dict[str, Any]


class Machine:
    """Up to `jobs` kernels, each with a thread of its own. A call that is alone has every core."""

    def __init__(self, notebooks: Path, jobs: int) -> None:
        self.notebooks = notebooks
        self.jobs = jobs
        self.halt = threading.Event()
        self.queue: SimpleQueue[tuple[Call, Future[None]] | None] = SimpleQueue()
        self.threads: list[threading.Thread] = []

    def submit(self, calls: list[Call]) -> list[Future[None]]:
        count = min(self.jobs, len(calls))
        if count != len(self.threads):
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
            for call, future in iter(self.queue.get, None):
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
    return [cores | gpu_for(job) for job in range(jobs)]


def gpu_for(job: int) -> dict[str, str]:
    """The environment in which a job sees only its own GPU. Jobs take the visible ones in turn."""
    count = torch.cuda.device_count()
    if not count:
        return {}
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
    return {"CUDA_VISIBLE_DEVICES": gpus[job % count]}


@contextmanager
def free_gpu() -> Iterator[dict[str, str]]:
    """`gpu_for` the lowest job number that no other worker on this machine holds."""
    if torch.cuda.device_count() < 2:
        yield {}
        return
    for job in itertools.count():
        lock = filelock.FileLock(cache_folder() / "jobs" / f"{socket.gethostname()}-{job}.lock")
        try:
            held = lock.acquire(blocking=False)
        except filelock.Timeout:
            continue
        with held:
            yield gpu_for(job)
        return


class Cluster:
    """Dask gives the call of a dead worker to another, where its run goes on from a checkpoint."""

    def __init__(self, notebooks: Path, address: str) -> None:
        try:
            import distributed
        except ImportError:
            raise ValueError("--scheduler needs Dask: pip install 'morl-prompt[dask]'.") from None
        self.notebooks = notebooks
        self.client = distributed.Client(address, timeout=10)
        self.halt = distributed.Event(f"morl-{uuid.uuid4()}", self.client)
        self.futures: list[Future[None]] = []
        threads = self.client.nthreads().values()
        if not threads:
            print(f"Waiting for workers to join {address}.")
        elif max(threads) > 1:
            print("A worker takes a run for each of its threads. Most should have `--nthreads 1`.")

    def submit(self, calls: list[Call]) -> list[Future[None]]:
        folders = ("MORL_DATA_DIR", "MORL_CACHE_DIR")
        environment = {name: os.environ[name] for name in folders if name in os.environ}
        place = (self.notebooks, environment, Path.cwd(), self.halt.name)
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
    with free_gpu() as gpu, Kernel(notebooks, environment | gpu, halted, directory) as kernel:
        kernel.execute(*call)
