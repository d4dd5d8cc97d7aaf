"""The limit of a link: a client that receives a model and drops it."""

import http.client
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

from ..common import MIB
from .scenes import Link


def receive(link: Link, shards: list[Path], environment: dict[str, str]) -> dict[str, float]:
    """It is told how many connections fill the link, which the others have to find out."""
    streams = link.mb_per_second // link.stream_mb_per_second
    connections, piece = (streams * 4 // 3, 2 * MIB) if streams > 16 else (16, 16 * MIB)
    server, local = urlsplit(environment["AWS_ENDPOINT_URL"]).netloc, threading.local()

    def connect() -> http.client.HTTPConnection:
        if not link.has_tls:
            return http.client.HTTPConnection(server)
        trust = ssl.create_default_context(cafile=environment["AWS_CA_BUNDLE"])
        return http.client.HTTPSConnection(server, context=trust)

    def get(shard: Path, start: int) -> int:
        if not hasattr(local, "connection"):
            local.connection, local.buffer = connect(), memoryview(bytearray(piece))
        last = min(start + piece, shard.stat().st_size) - 1
        path = f"/{shard.parent.name}/{shard.name}"
        local.connection.request("GET", path, headers={"Range": f"bytes={start}-{last}"})
        return int(local.connection.getresponse().readinto(local.buffer))

    pieces = [(shard, at) for shard in shards for at in range(0, shard.stat().st_size, piece)]
    began, cpu_before = time.perf_counter(), time.process_time()
    with ThreadPoolExecutor(connections) as threads:
        received = sum(threads.map(get, *zip(*pieces, strict=True)))
    figures = {"seconds": time.perf_counter() - began, "cpu": time.process_time() - cpu_before}
    if received != sum(shard.stat().st_size for shard in shards):
        raise SystemExit("the bare client did not get the whole model")
    return figures
