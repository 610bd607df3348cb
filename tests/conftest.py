import gc
from pathlib import Path

import pytest
from servers import Server

ROOT = Path(__file__).parents[1]
gc.set_threshold(100_000)  # or the collector keeps visiting the objects of torch and transformers


def full(*values):
    """Cases of a test that only `make test-all` runs."""
    return [pytest.param(value, marks=pytest.mark.full) for value in values]


@pytest.fixture(scope="session")
def tiny():
    """The folder of a tiny model, by name."""
    folder = ROOT / "outputs" / "tiny-models"
    if not folder.is_dir():
        pytest.exit("Run `make tiny-models` first.", returncode=1)
    return lambda name: str(folder / name)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MORL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def serve(monkeypatch):
    """Starts a `Server`."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    servers = []
    yield lambda answer: servers.append(Server(answer)) or servers[-1]
    for server in servers:
        server.shutdown()
        server.server_close()
