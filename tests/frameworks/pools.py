"""A pool of two nodes on loopback."""

import socket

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
    eventually(
        lambda: (
            all(writer.put_many(keys, [b"x"] * len(keys), chain=False))
            and all(reader.exists_many(keys))
            and all(server.stats()["kv"]["keys"] for server in servers)
        )
    )
    return servers
