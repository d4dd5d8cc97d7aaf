"""Direct storage among signals, forks and threads."""

import contextlib
import http.server
import os
import resource
import signal
import subprocess
import sys
import threading

import pytest
import safetensors.torch
import tierio.torch
import torch
from serving import HANG_SECONDS, PROGRAM

MODEL = safetensors.torch.save({"weight": torch.ones(2 << 20)})
STALLS_FROM = 2 << 20


@contextlib.contextmanager
def mounted(server, origin):
    mountpoint, node = server.cache_dir.with_name("mnt"), ["--cache-dir", server.cache_dir]
    server.start("--memory", "64M")
    subprocess.run([PROGRAM, "mount", origin, mountpoint, *node], check=True)
    try:
        yield mountpoint
    finally:
        subprocess.run(["fusermount3", "-uz", mountpoint], check=True)


@pytest.fixture
def stalled(server):
    """A model in a mount, whose origin sends its start and then nothing."""
    released = threading.Event()

    class Origin(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            first, _, last = self.headers.get("Range", "=0-").split("=")[1].partition("-")
            start, end = int(first), min(int(last or len(MODEL)) + 1, len(MODEL))
            if self.command == "GET" and end > STALLS_FROM:
                released.wait()
                return
            self.send_response(206 if "Range" in self.headers else 200)
            self.send_header("ETag", '"1"')
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{len(MODEL)}")
            self.send_header("Content-Length", str(end - start))
            self.end_headers()
            self.wfile.write(MODEL[start:end] if self.command == "GET" else b"")

        def do_HEAD(self):
            self.do_GET()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Origin) as origin:
        threading.Thread(target=origin.serve_forever, daemon=True).start()
        try:
            with mounted(server, f"http://127.0.0.1:{origin.server_port}/m") as mountpoint:
                yield mountpoint / "m"
        finally:
            released.set()
            origin.shutdown()


@contextlib.contextmanager
def alarm(handler):
    previous = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.5)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def test_ctrl_c_ends_every_kind_of_read_from_an_origin_that_has_stalled(stalled):
    file, room = tierio.open(stalled), bytearray(len(MODEL))

    def on_a_queue():
        with tierio.Queue() as queue:
            queue.submit_read(file, [room], [0])

    for read in (lambda: file.read_into(room), on_a_queue, lambda: tierio.torch.load_file(stalled)):
        with pytest.raises(KeyboardInterrupt), alarm(signal.default_int_handler):
            read()
    with pytest.raises(tierio.InvalidArgument, match="its own"), alarm(lambda *_: file.close()):
        file.read_into(room)
    file.close()


def test_a_forked_child_that_exits_leaves_its_parents_draft_alone(server):
    with mounted(server, "kv://files") as mountpoint:
        with tierio.open(mountpoint / "f", "w") as file:
            file.write_from(b"first ")
            if (child := os.fork()) == 0:
                file.discard()
                os._exit(0)
            os.waitpid(child, 0)
            file.write_from(b"second", 6)
        assert (mountpoint / "f").read_bytes() == b"first second"


def test_an_iterator_holds_few_files_and_is_refused_in_a_forked_child(tmp_path):
    for number in range(300):
        safetensors.torch.save_file(
            {f"{number}": torch.ones(1)}, tmp_path / f"{number}.safetensors"
        )
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 150, limits[1]))
    try:
        tensors = tierio.torch.iter_tensors(tmp_path, read_ahead=1e8)
        next(tensors)
        if (child := os.fork()) == 0:
            try:
                next(tensors)
            finally:
                os._exit(not isinstance(sys.exception(), tierio.InvalidArgument))
        assert (os.waitpid(child, 0)[1], len(list(tensors))) == (0, 299)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_thread_loads_after_the_main_thread_has_returned(tmp_path):
    (tmp_path / "m").write_bytes(MODEL)
    script = (
        "import threading, tierio.torch\n"
        "def load():\n"
        "    threading.main_thread().join()\n"
        "    print(int(tierio.torch.load_file('m')['weight'].sum()))\n"
        "threading.Thread(target=load).start()"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, timeout=HANG_SECONDS
    )
    assert int(output) == 2 << 20
