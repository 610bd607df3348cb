"""One Jupyter kernel for notebook after notebook, so that packages and models load once."""

from pathlib import Path
from typing import Any, Self

import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync
from nbclient.exceptions import DeadKernelError


class NotebookError(RuntimeError):
    """A notebook stopped early. The message names it and the cause."""


class Manager(AsyncKernelManager):
    """Remembers its last client, which papermill leaves open on a kernel that it does not own."""

    last_client: Any = None

    def client(self, **options: Any) -> Any:
        self.last_client = super().client(**options)
        return self.last_client


class Kernel:
    """Each notebook starts with no variables, and after a failure in a new process."""

    def __init__(self, notebooks: Path) -> None:
        self.notebooks = notebooks
        self.manager: Manager | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.stop()

    def execute(self, notebook: str, folder: Path, parameters: dict[str, Any]) -> None:
        """Run a notebook through papermill, and keep the executed copy in `folder`."""
        source, copy = self.notebooks / f"{notebook}.ipynb", folder / f"{notebook}.ipynb"
        folder.mkdir(parents=True, exist_ok=True)
        self.manager = self.manager or Manager(
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),  # so, this Python's kernel
            transport_encryption="auto",  # or the kernel warns
        )
        try:
            papermill.execute_notebook(
                source, copy, parameters, progress_bar=False, km=self.manager
            )
        except papermill.PapermillExecutionError as error:
            self.stop()
            raise NotebookError(f"{copy} failed with {error.ename}: {error.evalue}") from None
        except DeadKernelError:
            self.stop()
            raise NotebookError(f"{copy} failed: its kernel died, perhaps out of memory.") from None
        client = self.manager.last_client
        run_sync(client.execute_interactive)("get_ipython().reset()", silent=True, timeout=60)
        client.stop_channels()

    def stop(self) -> None:
        if self.manager and self.manager.last_client:
            self.manager.last_client.stop_channels()
        if self.manager and self.manager.has_kernel:
            run_sync(self.manager.shutdown_kernel)(now=True)
        self.manager = None
