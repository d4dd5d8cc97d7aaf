"""Valkey at its fastest from Python: a Unix socket, no client library, and no spare copy."""

import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..common import running


def command(*words: bytes) -> bytes:
    return b"*%d\r\n" % len(words) + b"".join([b"$%d\r\n%b\r\n" % (len(w), w) for w in words])


class Valkey:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.replies = connection.makefile("rb")

    def ask(self, request: bytes) -> bytes:
        self.connection.sendall(request)
        return self.replies.readline()

    def put_many(self, keys: Sequence[bytes], values: Sequence[memoryview]) -> None:
        for key, value in zip(keys, values, strict=True):
            head = b"*3\r\n$3\r\nSET\r\n$%d\r\n%b\r\n$%d\r\n" % (len(key), key, len(value))
            self.connection.sendmsg([head, value, b"\r\n"])
        if self.replies.read(5 * len(keys)) != b"+OK\r\n" * len(keys):
            raise SystemExit("Valkey refused a value")

    def get_many_into(self, keys: Sequence[bytes], buffers: Sequence[memoryview]) -> None:
        self.ask(command(b"MGET", *keys))
        for buffer in buffers:
            self.replies.readline()
            self.replies.readinto(buffer)
            self.replies.readline()


@contextmanager
def valkey(folder: Path) -> Iterator[Valkey]:
    address = folder / "valkey.sock"
    options = ["--port", "0", "--unixsocket", str(address), "--save", "", "--dir", str(folder)]
    with running(["valkey-server", *options]) as server, socket.socket(socket.AF_UNIX) as client:
        while client.connect_ex(str(address)):
            if server.poll() is not None:
                raise SystemExit("Valkey did not start")
            time.sleep(0.01)
        yield Valkey(client)
