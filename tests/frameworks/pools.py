"""A pool of two nodes on loopback."""

import contextlib
import socket

import tierio
from serving import eventually


def start_pool(new_server):
    with socket.socket() as first, socket.socket() as second:
        for reserved in (first, second):
            reserved.bind(("127.0.0.1", 0))
        urls = [f"tcp://127.0.0.1:{reserved.getsockname()[1]}" for reserved in (first, second)]
    servers = [new_server() for _ in urls]
    for server, url in zip(servers, urls, strict=True):
        sizes = ("--memory", "256M", "--disk", "1G")
        server.start(*sizes, "--listen", url, "--pool", ",".join(urls), "--pool-timeout", "30s")
    writer, reader = (server.kv() for server in servers)
    # The first node found the second absent, and takes a moment to try it again.
    keys = [str(number) for number in range(64)]

    def is_shared():
        with contextlib.suppress(tierio.DiskError):
            stored = all(writer.put_many(keys, [b"x"] * len(keys), chain=False))
            is_on_both = all(server.stats()["kv"]["keys"] for server in servers)
            return stored and is_on_both and all(reader.exists_many(keys))

    eventually(is_shared)
    return servers
