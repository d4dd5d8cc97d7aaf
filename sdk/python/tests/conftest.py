"""These test the installed package and the command that came with it. Run them by `make test`."""

import os

import pytest
from serving import forget_settings, temporary_server

# Or PyTorch's OpenMP leaves a file in /dev/shm for every forked client.
os.environ["KMP_INIT_AT_FORK"] = "FALSE"


def pytest_addoption(parser):
    parser.addoption("--device", help="a real accelerator, such as cuda, in place of the stand-ins")


@pytest.fixture
def server(monkeypatch):
    forget_settings(monkeypatch)
    with temporary_server() as server:
        yield server


@pytest.fixture
def kv(server):
    server.start("--memory", "256M")
    return server.kv()
