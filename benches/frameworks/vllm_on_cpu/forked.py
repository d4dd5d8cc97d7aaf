"""Runs `vllm` in a fork of a process that has imported it, which spares most of a start."""

import importlib
import multiprocessing
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...isolation import join

# Importing these is most of a start. None of them looks at the settings that servers differ in.
PRELOADED = [
    "vllm.entrypoints.cli.main",
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.run_batch",
    "vllm.model_executor.models.llama",
    "vllm.v1.engine.core",
    "vllm.v1.worker.cpu_worker",
]


def run_vllm(arguments: Sequence[str], env: Mapping[str, str], log: Path, caller: Path) -> None:
    """`caller` is the directory in /proc of the thread whose namespaces it joins."""
    os.setsid()
    join(caller)
    with log.open("ab") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    os.environ.clear()
    os.environ.update(env)

    from huggingface_hub import constants
    from vllm import ModelRegistry
    from vllm.entrypoints.cli.main import main
    from vllm.model_executor.models.llama import LlamaForCausalLM
    from vllm.platforms import current_platform
    from vllm.v1.engine import utils

    # It has read the environment already.
    importlib.reload(constants)
    # On a CPU vLLM spawns its engine, which would import everything again.
    utils.get_mp_context = lambda: multiprocessing.get_context("fork")
    # This trips over numba, which a forked engine would have inherited with LMCache.
    current_platform.register_triton_kernel_overrides()
    current_platform.register_triton_kernel_overrides = lambda: None
    # Or it starts another process to look at the class.
    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
    sys.argv = ["vllm", *arguments]
    main()
