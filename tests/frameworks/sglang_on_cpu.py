"""Runs `python -m sglang.launch_server` in this process, with stand-ins for a GPU's copies.

SGLang's scheduler, loaders, radix cache, cache controller and HTTP server run as they are.
"""

import gc
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile

import torch
from sglang_models import TUNED, tensors

from benches.isolation import join


def back_up(pool, device_pool, host_indices, device_indices, io_backend):
    for side, layers in enumerate((device_pool.k_buffer, device_pool.v_buffer)):
        for number, layer in enumerate(layers):
            pool.kv_buffer[side, host_indices, number] = layer[device_indices]


def load(pool, device_pool, host_indices, device_indices, layer_id, io_backend, is_draft=False):
    for side, layers in enumerate((device_pool.k_buffer, device_pool.v_buffer)):
        layers[layer_id][device_indices] = pool.kv_buffer[side, host_indices, layer_id]


def unpinned(make_tensor):
    return lambda *arguments, pin_memory=False, **options: make_tensor(*arguments, **options)


def stand_in_for_gpu():
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
    from sglang.srt.mem_cache.pool_host import common
    from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    common._cuda_host_register = lambda *_, **__: None
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.tensor, torch.zeros = unpinned(torch.tensor), unpinned(torch.zeros)
    # This runs a GPU's kernel, which a draft needs only if it proposes a tree of tokens.
    MHATokenToKVPool._init_kv_copy_and_warmup = lambda pool: None
    # A draft then uses its target's kind of attention, which is enough for a prefill.
    DraftBackendFactory.create_draft_extend_backend = lambda factory: None
    MHATokenToKVPoolHost.backup_from_device_all_layer = back_up
    MHATokenToKVPoolHost.load_to_device_per_layer = load


def serve(thread, arguments, environment, log_path):
    # The test ends the server and all its processes through this group.
    os.setsid()
    with open(log_path, "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    join(thread)
    # A killed server leaves its sockets behind, and this folder goes with the test.
    tempfile.tempdir = "/dev/shm"
    os.environ.clear()
    os.environ.update(environment)
    stand_in_for_gpu()
    # A spawned scheduler would lack the stand-ins, and spend ten seconds on its imports.
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None
    # SGLang collects garbage at every flush, which takes half a second among all its imports.
    gc.collect = lambda *_: 0
    sys.argv = ["sglang.launch_server", *arguments]
    runpy.run_module("sglang.launch_server", run_name="__main__")


def broadcast(thread, port, tune):
    """Is a trainer that sends one tensor, and stays until it is ended."""
    from sglang.srt.utils import init_custom_process_group

    join(thread)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    group = init_custom_process_group(
        "gloo", f"tcp://127.0.0.1:{port}", world_size=2, rank=0, group_name="weight_update_group"
    )
    torch.distributed.broadcast(tensors(tune)[TUNED], src=0, group=group)
    signal.pause()
