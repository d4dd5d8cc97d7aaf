"""Real libraries with a mount of the whole Hub as `HF_HUB_CACHE`, and no other variable set."""

import http.server
import json
import os
import subprocess
import sys
import threading

import pytest
from serving import PROGRAM

from benches.frameworks.environment import OFFLINE

TEXT, IMAGES = "sentence-transformers/all-MiniLM-L6-v2", "timm/resnet18.a1_in1k"
# A failure to write is only logged by some of them, so whatever they log about one fails too.
PRELUDE = """
import hashlib, logging, os, pathlib, sys
import huggingface_hub as hub

class Strict(logging.Handler):
    def emit(self, record):
        if "Errno" in record.getMessage():
            print(record.getMessage(), file=sys.stderr)
            os._exit(1)

logging.getLogger("huggingface_hub").addHandler(Strict())
def show(content): print(hashlib.sha256(content).hexdigest())
"""
LIBRARIES = f"""
import timm, torch, transformers
from sentence_transformers import SentenceTransformer

torch.set_grad_enabled(False)
tokens = transformers.AutoTokenizer.from_pretrained("{TEXT}")("A cache", return_tensors="pt")
show(transformers.AutoModel.from_pretrained("{TEXT}")(**tokens)[0].numpy().tobytes())
show(SentenceTransformer("{TEXT}").encode("A cache").tobytes())
images = timm.create_model("hf-hub:{IMAGES}", pretrained=True).eval()
show(images(torch.ones(1, 3, 64, 64)).numpy().tobytes())
snapshot = hub.snapshot_download("{IMAGES}", allow_patterns=["*.json", "*.safetensors"])
show(pathlib.Path(snapshot, "config.json").read_bytes())
"""
DOWNLOAD = f"""
path = hub.hf_hub_download("{IMAGES}", "model.safetensors", force_download=sys.argv[1] == "force")
show(pathlib.Path(path).read_bytes())
"""
ABSENT = f"""
try:
    hub.hf_hub_download("{TEXT}", "absent.json")
except hub.errors.EntryNotFoundError:
    note = hub.try_to_load_from_cache("{TEXT}", "absent.json", revision="a" * 40)
    print(note is hub._CACHED_NO_EXIST)
"""


def run(script, cache, *arguments, **variables):
    env = {**os.environ, **OFFLINE, "HF_HUB_CACHE": str(cache), **variables}
    command = [sys.executable, "-c", PRELUDE + script, *arguments]
    return subprocess.check_output(command, env=env, text=True)


class EmptyHub(http.server.BaseHTTPRequestHandler):
    """Refuses everything as the Hub does an absent file. Mirrors may leave these headers out."""

    def do_GET(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()

    do_HEAD = do_GET


@pytest.fixture
def empty_hub():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), EmptyHub) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_note_of_an_absent_file_is_kept(mounts, empty_hub):
    assert run(ABSENT, mounts.add("hf://"), HF_ENDPOINT=empty_hub) == "True\n"


def test_libraries_load_online_and_offline(mounts, tmp_path):
    expected, cache = run(LIBRARIES, tmp_path / "plain"), mounts.add("hf://")
    assert run(LIBRARIES, cache, HF_HUB_OFFLINE="1") == expected
    assert run(LIBRARIES, cache) == expected
    repository = cache / f"models--{TEXT.replace('/', '--')}"
    assert not (repository / "blobs").exists(), "the mount has supplied every file"

    weights = run(DOWNLOAD, tmp_path / "plain", "usual")
    assert run(DOWNLOAD, cache, "force") == weights
    assert any((cache / f"models--{IMAGES.replace('/', '--')}/blobs").iterdir())
    assert run(DOWNLOAD, cache, "usual", HF_HUB_OFFLINE="1") == weights


def test_a_repository_that_the_mount_cannot_see_is_downloaded_into_it(mounts, empty_hub, tmp_path):
    cache, node = tmp_path / "hub", [PROGRAM, "--cache-dir", mounts.server.cache_dir]
    mounts.origins[cache] = "hf://"
    env = {**os.environ, "HF_ENDPOINT": empty_hub}
    subprocess.run([*node, "mount", "hf://", cache], env=env, check=True)
    weights = run(DOWNLOAD, tmp_path / "plain", "usual")
    assert run(DOWNLOAD, cache, "usual") == weights
    assert run(DOWNLOAD, cache, "usual", HF_HUB_OFFLINE="1") == weights
    stats = json.loads(subprocess.check_output([*node, "stats", "--json"]))
    assert stats["mounts"][0]["origin"]["fetched_bytes"] == 0
