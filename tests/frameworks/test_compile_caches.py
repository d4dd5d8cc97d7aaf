"""vLLM's, Inductor's and Triton's caches on a pooled `kv://` mount, whole and partly evicted."""

import contextlib
import os
import random
import subprocess
import sys

import pytest
from engines import FLAGS, PROMPT
from pools import start_pool
from serving import PROGRAM

from benches.frameworks.compile_caches import cache_variables, compiling_server, kernels

# It compiles for a GPU without having one, and prints whether the cache had the kernel.
TRITON = """
import hashlib, triton, triton.language as tl
from triton.backends.compiler import GPUTarget

@triton.jit
def double(values):
    places = values + tl.arange(0, 64)
    tl.store(places, 2 * tl.load(places))

triton.knobs.compilation.listener = lambda cache_hit, **_: print(cache_hit)
source = triton.compiler.ASTSource(double, {"values": "*fp32"})
kernel = triton.compile(source, target=GPUTarget("cuda", 80, 32))
print(hashlib.sha256(kernel.asm["cubin"]).hexdigest())
"""


@pytest.fixture
def on_node(network, new_server, tmp_path):
    """Mounts the caches on one of two members, always at the same path."""
    servers, mountpoint = start_pool(new_server), tmp_path / "compiled"

    @contextlib.contextmanager
    def on_node(number):
        command = [PROGRAM, "--cache-dir", servers[number].cache_dir]
        subprocess.run([*command, "mount", "kv://compiled", mountpoint], check=True)
        try:
            yield mountpoint
        finally:
            subprocess.run([*command, "unmount", mountpoint], check=True)

    return on_node


def files_in(caches):
    return sorted(path for path in caches.rglob("*") if path.is_file())


def test_triton_reuses_another_nodes_kernel_and_survives_the_loss_of_any_file(on_node, tmp_path):
    (script := tmp_path / "kernel.py").write_text(TRITON)

    def compile_in(caches):
        env = {**os.environ, **cache_variables(caches)}
        return subprocess.check_output([sys.executable, script], env=env, text=True).split()

    with on_node(0) as caches:
        was_cached, binary = compile_in(caches)
        assert was_cached == "False"
    with on_node(1) as caches:
        assert compile_in(caches) == ["True", binary]
        assert len(files_in(caches)) > 3
        for path in files_in(caches):
            path.unlink()
            assert compile_in(caches) == ["False", binary], path


def test_vllm_compiles_nothing_again_and_starts_with_any_part_evicted(
    on_node, tiny_llama, tmp_path
):
    def answer(caches):
        with compiling_server(tiny_llama, caches, tmp_path / "vllm.log", FLAGS) as server:
            return server.complete(PROMPT).logprobs

    with on_node(0) as caches:
        expected, compiled = answer(caches), kernels(caches)
        assert compiled
    with on_node(1) as caches:
        assert answer(caches) == expected
        assert kernels(caches) == compiled
        # Each file is gone in one of the two starts, while about half of the others are there.
        files = files_in(caches)
        random.Random(1).shuffle(files)
        for evicted in (files[::2], files[1::2]):
            for path in evicted:
                path.unlink(missing_ok=True)
            assert answer(caches) == expected
