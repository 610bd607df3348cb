"""One Jupyter kernel for notebook after notebook, so that packages and models load once."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync
from nbclient.exceptions import DeadKernelError

from morl_lib.base.storage import locked

GRACE = 10  # seconds for an interrupted notebook to save its work


class NotebookError(RuntimeError):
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
    """Each notebook starts with no variables, and after a failure in a new process.

    Once `halted()` is true, the notebook in progress is interrupted and no other starts.
    """

    def __init__(
        self,
        notebooks: Path,
        environment: Mapping[str, str] | None = None,
        halted: Callable[[], bool] = lambda: False,
        directory: Path | None = None,
    ) -> None:
        self.notebooks, self.halted = notebooks, halted
        self.launch = {"env": {**os.environ, **(environment or {})}, "cwd": directory}
        self.manager: Manager | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.stop()

    def execute(self, notebook: str, folder: Path, parameters: dict[str, Any]) -> None:
        """Run a notebook through papermill, and keep the executed copy in `folder`."""
        source, copy = self.notebooks / f"{notebook}.ipynb", folder / f"{notebook}.ipynb"
        if self.halted():
            raise NotebookError(f"{copy} was not started.")
        self.manager = manager = self.manager or Manager(
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),  # so, this Python's kernel
            transport_encryption="auto",  # or the kernel warns
        )
        manager.launch = self.launch
        with locked(folder, ".notebook.lock"), self.watching(manager):
            try:
                papermill.execute_notebook(source, copy, parameters, progress_bar=False, km=manager)
                reset = run_sync(manager.last_client.execute_interactive)
                reset("get_ipython().reset()", silent=True, timeout=60)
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
        over = threading.Event()

        def send(number: int) -> None:
            if group := getattr(manager.provisioner, "pgid", None):
                with suppress(ProcessLookupError):
                    os.killpg(group, number)

        def watch() -> None:
            while not over.wait(0.5):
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
