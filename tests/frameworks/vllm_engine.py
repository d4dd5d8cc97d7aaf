"""Two ranks of vLLM's Llama on a CPU, as far as loading goes. test_vllm_loader.py runs it.

It is a program, since vLLM takes its platform and its plug-ins once a process.
"""

import json
import multiprocessing
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from vllm import ModelRegistry, distributed
from vllm.config import LoadConfig, ModelConfig, ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.plugins import load_general_plugins

RANKS = 2


def load(folder, rank, model_path, load_config):
    config = VllmConfig(
        model_config=ModelConfig(model_path, skip_tokenizer_init=True, enforce_eager=True),
        load_config=LoadConfig(**load_config),
        parallel_config=ParallelConfig(tensor_parallel_size=RANKS),
    )
    with set_current_vllm_config(config):
        if not distributed.model_parallel_is_initialized():
            meeting = f"file://{folder}/meeting"
            distributed.init_distributed_environment(RANKS, rank, meeting, rank, "gloo")
            distributed.initialize_model_parallel(RANKS)
        loader = get_model_loader(config.load_config)
        model = loader.create_model(config, config.model_config)
        for parameter in model.parameters():
            parameter.data.fill_(torch.nan)
        loader.load_weights(model, config.model_config)
    return {name: parameter.data for name, parameter in model.named_parameters()}


def run_rank(folder, rank, cases):
    for name, case in cases.items():
        save_file(load(folder, rank, *case), folder / f"{name}.{rank}")


def main():
    folder, cases = Path(sys.argv[1]), json.loads(sys.argv[2])
    load_general_plugins()
    # Or vLLM starts another process to look at the class.
    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
    forked = multiprocessing.get_context("fork")
    second = forked.Process(target=run_rank, args=(folder, 1, cases), daemon=True)
    second.start()
    run_rank(folder, 0, cases)
    second.join()
    sys.exit(second.exitcode)


main()
