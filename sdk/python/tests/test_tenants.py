"""A tenant's way in. What keeps tenants apart is tested in tests/program/tenants."""

import pytest
import tierio
from serving import eventually
from tierio._engine_connection import Connection
from tierio._engine_settings import Settings


def test_the_argument_and_the_variable_name_a_tenant_and_a_cache_directory_does_not(
    server, kv, monkeypatch
):
    socket = server.add_tenant("team")
    assert tierio.connect(socket=socket).kv("model").put("key", b"the tenant's")
    monkeypatch.setenv("TIERIO_SOCKET", str(socket))
    assert tierio.connect().kv("model").get("key") == b"the tenant's"
    assert tierio.connect(server.cache_dir).kv("model").get("key") is None
    with pytest.raises(tierio.InvalidArgument, match="names the node by itself"):
        tierio.connect(server.cache_dir, socket=socket)


def test_a_tenant_starts_no_node_and_its_adapter_misses_until_one_listens(server, monkeypatch):
    monkeypatch.setenv("TIERIO_SOCKET", str(server.cache_dir.with_name("team.sock")))
    monkeypatch.setenv("TIERIO_CACHE_DIR", str(server.cache_dir))
    with pytest.raises(tierio.Unavailable, match="no node listens"):
        tierio.connect()
    connection = Connection(Settings("model"))
    assert connection.call(lambda kv: kv.put("key", b"value"), otherwise=None) is None
    assert not server.cache_dir.exists()
    server.start()
    server.add_tenant("team")
    eventually(lambda: connection.call(lambda kv: kv.put("key", b"value"), otherwise=False))
    connection.close()
