"""These test the installed package with the real frameworks. Run them by `make test-frameworks`."""

import contextlib
import os
from pathlib import Path

import pytest
from engines import FLAGS, save_model
from mounting import Mounts
from serving import forget_settings, temporary_server

from benches.frameworks.environment import OFFLINE, ON_CPU
from benches.frameworks.vllm_on_cpu.server import vllm_serve
from benches.isolation import enter_mount_namespace, isolated

MODEL = "HuggingFaceTB/SmolLM2-135M"

# Set before any framework is imported, and inherited by the processes that tests start.
os.environ.update(
    OFFLINE | ON_CPU,
    # Sums are then made in one order, so logits can be compared exactly.
    OMP_NUM_THREADS="1",
    # Or PyTorch's OpenMP leaves a file in /dev/shm for every forked process.
    KMP_INIT_AT_FORK="FALSE",
)


@pytest.fixture
def new_server(monkeypatch):
    """Makes nodes that are not started yet, each with a cache directory of its own."""
    forget_settings(monkeypatch)
    with contextlib.ExitStack() as servers:
        yield lambda: servers.enter_context(temporary_server())


@pytest.fixture
def server(new_server, monkeypatch):
    """A running node, which is the default one of this process and its children."""
    server = new_server()
    monkeypatch.setenv("TIERIO_CACHE_DIR", str(server.cache_dir))
    # In the environment, so that they also hold after a restart.
    monkeypatch.setenv("TIERIO_MEMORY", "512M")
    monkeypatch.setenv("TIERIO_DISK", "2G")
    server.start()
    return server


@pytest.fixture
def mounts(new_server):
    """Those of a running node. It needs root."""
    enter_mount_namespace()
    mounts = Mounts(new_server())
    mounts.start_node()
    yield mounts
    mounts.detach()


@pytest.fixture
def network():
    """Ask for it before any node that is to reach a port."""
    with isolated():
        yield


@pytest.fixture
def serve(network, tmp_path, monkeypatch):
    """Starts `vllm serve` on a CPU, for a block. It is a client of `node`."""
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "vllm"))

    def serve(node, model, *flags, **env):
        env = {"TIERIO_CACHE_DIR": str(node.cache_dir), **env}
        return vllm_serve(model, [*FLAGS, *flags], tmp_path / "vllm.log", env)

    return serve


@pytest.fixture
def tiny_llama(tmp_path):
    return save_model(tmp_path / "models/llama")


@pytest.fixture(scope="session")
def model_dir():
    """The model's files, in Hugging Face's usual cache."""
    # Not at the top, since it reads the environment when it is imported.
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "merges.txt"]))
