"""What every process of the server runs at its start. tools/install-frameworks.sh registers it."""

import importlib
import os
from typing import Any
from unittest import mock

import torch
from vllm.platforms import current_platform
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec

from . import batch_kernels, offloading


def register() -> None:
    if not current_platform.is_cpu():
        return
    TieringOffloadingSpec.get_worker = offloading.get_worker
    if not torch.cpu._is_avx512_supported():
        importlib.import_module(".fp8_attention", __package__).register()
    if "LMCACHE_CONFIG_FILE" in os.environ:
        importlib.import_module(".lmcache_copies", __package__).register()
    if hasattr(type(current_platform), "uses_standalone_cpu_model_runner"):
        _do_without_triton(type(current_platform))


def _do_without_triton(platform: Any) -> None:
    """Later releases want a Triton for x86 that is not published. Their way for ARM works here."""
    check = platform.check_and_update_config

    def check_leniently(config: Any) -> None:
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            check(config)

    platform.check_and_update_config = staticmethod(check_leniently)
    platform.uses_standalone_cpu_model_runner = staticmethod(lambda: True)
    operators = importlib.import_module("vllm._cpu_ops")
    for name, kernel in vars(batch_kernels).items():
        if name.endswith("_cpu"):
            setattr(operators, name, kernel)
