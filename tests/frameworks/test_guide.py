"""The commands of docs/serving.md, with the real `vllm` command, a real model and MinIO."""

import os
import re
import shlex
import subprocess
import sys

from serving import HANG_SECONDS, PROGRAM, eventually

from benches.bucket import bucket_environment
from benches.frameworks.drivers import MANUAL
from benches.frameworks.vllm_on_cpu.server import CPU_ENVIRONMENT, CPU_FLAGS, kill_group

URL = "http://127.0.0.1:9000"
KEY = "only-for-this-test"


def upload(model, home):
    store = f":s3,provider=Minio,endpoint='{URL}',access_key_id={KEY},secret_access_key={KEY}"
    copy = ["rclone", "copy", "--copy-links", model, f"{store}:my-bucket/models/llama"]
    # It cannot add a bundle of certificates to its own HTTP client.
    return subprocess.run(copy, env={"PATH": os.environ["PATH"], "HOME": home}).returncode == 0


def test_a_newcomer_sees_a_hit(model_dir, network, new_server, tmp_path):
    commands = re.findall(r"```sh\n(.*?)```", (MANUAL / "serving.md").read_text(), re.DOTALL)
    vllm = tmp_path / "bin/vllm"
    vllm.parent.mkdir()
    real = shlex.join([sys.executable, "-m", "vllm.entrypoints.cli.main"])
    vllm.write_text(f'#!/bin/sh\nexec {real} "$@" {shlex.join(CPU_FLAGS)} --max-model-len=1024\n')
    vllm.chmod(0o755)
    env = {
        **bucket_environment(URL, tmp_path),
        **CPU_ENVIRONMENT,
        **dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], KEY),
        **dict.fromkeys(["MINIO_ROOT_USER", "MINIO_ROOT_PASSWORD"], KEY),
        "MINIO_UPDATE": "off",
        "PATH": f"{vllm.parent}:{PROGRAM.parent}:{os.environ['PATH']}",
        "PYTHONPATH": os.environ["PYTHONPATH"],
        "TIERIO_CACHE_DIR": str(new_server().cache_dir),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    }
    minio = ["minio", "server", "--quiet", "--address=127.0.0.1:9000", tmp_path / "minio"]
    script = ["bash", "-c", "".join(commands)]
    with subprocess.Popen(minio, env=env) as store, (tmp_path / "output").open("w") as output:
        try:
            eventually(lambda: upload(model_dir, tmp_path))
            shell = subprocess.Popen(script, env=env, cwd=tmp_path, stdout=output, process_group=0)
            try:
                assert shell.wait(6 * HANG_SECONDS) == 0
            finally:
                kill_group(shell.pid)
                subprocess.run(["umount", "--lazy", "--quiet", tmp_path / "models"])
        finally:
            store.kill()
    said = (tmp_path / "output").read_text()
    first, second = map(int, re.findall(r'"cached_tokens":(\d+)', said))
    assert "model.safetensors" in said and first == 0 and second >= 512, said
    assert re.search(r"gets: \d+ keys, 100% found", said), said
