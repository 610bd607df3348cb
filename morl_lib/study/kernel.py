"""Where a study's notebooks run: in Jupyter kernels, on this machine or on a Dask cluster."""

import itertools
import os
import signal
import socket
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple, Self

import filelock
import papermill
import torch
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync
from nbclient.exceptions import DeadKernelError

from morl_lib.runs.saving.storage import cache_folder, locked

GRACE = 10  # seconds for an interrupted notebook to save its work
WATCH_SECONDS = 0.5  # between checks for a halt, so that Ctrl-C seems immediate
RESET_SECONDS = 60  # for a kernel to drop its variables, which may hold models
CONNECT_SECONDS = 10  # for a scheduler to answer, so that a wrong address soon shows
RETRIES = 2  # of a notebook on a cluster, since a kernel may die before its worker does


class NotebookError(ChildProcessError):
    """A notebook stopped early. The message names it and the cause."""


class Manager(AsyncKernelManager):
    """Remembers its last client, which papermill leaves open on a kernel that it does not own."""

    last_client: Any = None
    launch: dict[str, Any]

    def client(self, **options: Any) -> Any:
        self.last_client = super().client(**options)
        return self.last_client

    async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
        await super().start_kernel(**options | self.launch)


class Kernel:
    """One kernel for notebook after notebook, so that packages and models load once.

    Each notebook starts with no variables. After a failure, the next gets a new process.
    Once `halted()` is true, the notebook in progress is interrupted and no other starts.
    """

    def __init__(
        self,
        notebooks: Path,
        environment: Mapping[str, str] | None = None,
        halted: Callable[[], bool] = lambda: False,
        directory: Path | None = None,
    ) -> None:
        self.notebooks = notebooks
        self.halted = halted
        self.launch = {"env": {**os.environ, **(environment or {})}, "cwd": directory}
        self.manager: Manager | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.stop()

    def execute(self, notebook: str, folder: Path, parameters: dict[str, Any]) -> None:
        """Run a notebook through papermill, and keep the executed copy in `folder`."""
        source = self.notebooks / f"{notebook}.ipynb"
        copy = folder / f"{notebook}.ipynb"
        if self.halted():
            raise NotebookError(f"{copy} was not started.")
        manager = self.manager or Manager(
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),  # so, this Python's kernel
            transport_encryption="auto",  # or the kernel warns
        )
        manager.launch = self.launch
        self.manager = manager
        with locked(folder, ".notebook.lock"), self.watching(manager):
            try:
                papermill.execute_notebook(source, copy, parameters, progress_bar=False, km=manager)
                reset = run_sync(manager.last_client.execute_interactive)
                reset("get_ipython().reset()", silent=True, timeout=RESET_SECONDS)
                manager.last_client.stop_channels()
            except BaseException as error:
                self.stop()
                if isinstance(error, papermill.PapermillExecutionError):
                    raise NotebookError(
                        f"{copy} failed with {error.ename}: {error.evalue}"
                    ) from None
                if isinstance(error, DeadKernelError):
                    cause = "its kernel died, perhaps out of memory"
                    raise NotebookError(f"{copy} failed: {cause}.") from None
                raise

    @contextmanager
    def watching(self, manager: Manager) -> Iterator[None]:
        """On a halt, interrupt the kernel, and kill it if it does not stop."""
        over = threading.Event()

        def send(number: int) -> None:
            group = getattr(manager.provisioner, "pgid", None)
            if group:
                with suppress(ProcessLookupError):
                    os.killpg(group, number)

        def watch() -> None:
            while not over.wait(WATCH_SECONDS):
                if self.halted():
                    send(signal.SIGINT)
                    while not over.wait(GRACE):
                        send(signal.SIGKILL)

        thread = threading.Thread(target=watch, daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()

    def stop(self) -> None:
        if self.manager and self.manager.last_client:
            self.manager.last_client.stop_channels()
        if self.manager and self.manager.has_kernel:
            run_sync(self.manager.shutdown_kernel)(now=True)
        self.manager = None


class Call(NamedTuple):
    notebook: str
    folder: Path
    parameters: dict[str, Any]


class Machine:
    """Up to `jobs` kernels, each with a thread of its own. A call that is alone has every core."""

    def __init__(self, notebooks: Path, jobs: int, environment: dict[str, str]) -> None:
        self.notebooks = notebooks
        self.environment = environment
        self.jobs = jobs
        self.halt = threading.Event()
        self.queue: SimpleQueue[tuple[Call, Future[None]] | None] = SimpleQueue()
        self.threads: list[threading.Thread] = []

    def submit(self, calls: list[Call]) -> list[Future[None]]:
        count = min(self.jobs, len(calls))
        if count != len(self.threads):
            self.dismiss()
            for share in shares(count):
                thread = threading.Thread(target=self.serve, args=[share], daemon=True)
                thread.start()
                self.threads.append(thread)
        futures = [Future[None]() for _ in calls]
        for pair in zip(calls, futures, strict=True):
            self.queue.put(pair)
        return futures

    def serve(self, share: dict[str, str]) -> None:
        with Kernel(self.notebooks, self.environment | share, self.halt.is_set) as kernel:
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
    """The environment of the lowest job number that no other worker on this machine holds."""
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
    """A Dask cluster. If a worker dies, another resumes from its run's checkpoint."""

    def __init__(self, notebooks: Path, address: str, environment: dict[str, str]) -> None:
        try:
            import distributed
        except ImportError:
            raise ValueError("--scheduler needs Dask: pip install 'morl-prompt[dask]'.") from None
        self.notebooks = notebooks
        self.environment = environment
        self.client = distributed.Client(address, timeout=CONNECT_SECONDS)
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
        place = (self.notebooks, self.environment | environment, Path.cwd(), self.halt.name)
        executor = self.client.get_executor(pure=False, retries=RETRIES)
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
