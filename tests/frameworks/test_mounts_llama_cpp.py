"""llama.cpp's server, with its model on one mount and its saved slots on a kv:// one."""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from gguf_model import write_gguf
from serving import HANG_SECONDS, PROGRAM, eventually

LLAMA_SERVER = Path(sys.prefix).with_name("llama.cpp") / "bin" / "llama-server"
# The answer is only in the part that is saved, so it shows that the restored KV is used.
SAVED = "Mara keeps bees on a hill above the harbour. The name of her boat is Silver Heron."
PROMPT = SAVED + " Every morning Mara walks down to her boat, which is called"


class Llama:
    def __init__(self, address):
        self.address = address

    def request(self, path, **body):
        with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(HANG_SECONDS)
            connection.sock.connect(self.address)
            connection.request(*(("POST", path, json.dumps(body)) if body else ("GET", path)))
            return json.load(connection.getresponse())

    def is_ready(self):
        try:
            return self.request("/health").get("status") == "ok"
        except OSError:
            return False

    def complete(self, prompt, tokens):
        return self.request("/completion", prompt=prompt, n_predict=tokens, temperature=0)

    def slot(self, action):
        return self.request(f"/slots/0?action={action}", filename="story.bin")


@contextlib.contextmanager
def llama_server(model, *options):
    with tempfile.TemporaryDirectory() as directory:
        llama = Llama(f"{directory}/llama.sock")
        command = [LLAMA_SERVER, "--model", model, "--host", llama.address, "--offline"]
        command += ["--parallel", "1", "--ctx-size", "256", "--threads", "1", "--no-warmup"]
        with subprocess.Popen([*command, *options]) as process:
            try:
                eventually(lambda: llama.is_ready() or process.poll() is not None)
                assert process.poll() is None
                yield llama
            finally:
                process.kill()


@pytest.fixture(scope="module")
def model(model_dir):
    with tempfile.TemporaryDirectory(prefix="tierio-", dir="/var/tmp") as directory:
        path = Path(directory) / "model.gguf"
        write_gguf(model_dir, path)
        yield path


def test_a_mounted_model_says_what_the_file_does(mounts, model):
    with llama_server(model) as llama:
        expected = llama.complete(PROMPT, 12)["content"]
    assert "Silver Heron" in expected

    mounted = mounts.add(model.parent) / model.name
    for how_it_reads in ["--mmap", "--no-mmap", "--direct-io"]:
        with llama_server(mounted, how_it_reads) as llama:
            assert llama.complete(PROMPT, 12)["content"] == expected, how_it_reads


def test_a_saved_slot_outlasts_the_server_and_the_node(mounts, model):
    all_slots, mounted = mounts.add("kv://slots"), mounts.add(model.parent) / model.name

    def arguments():
        digest = [PROGRAM, "digest", "--cache-dir", mounts.server.cache_dir, mounted]
        slots = all_slots / subprocess.check_output(digest, text=True).strip()
        slots.mkdir(exist_ok=True)
        return mounted, "--slot-save-path", slots

    with llama_server(*arguments()) as llama:
        # The second save replaces the first in place.
        for prompt in ["Another story", SAVED]:
            llama.complete(prompt, 1)
            saved = llama.slot("save")
        before = llama.complete(PROMPT, 12)
    assert mounts.server.stats()["kv"]["value_bytes"] == saved["n_written"]

    mounts.restart_node()
    with llama_server(*arguments()) as llama:
        assert llama.slot("restore")["n_read"] == saved["n_written"]
        after = llama.complete(PROMPT, 12)
    assert after["timings"]["cache_n"] == saved["n_saved"] > 0
    assert after["content"] == before["content"] and "Silver Heron" in after["content"]
