"""Writes to the weights of a vLLM in its own process, as RL trainers do. A test runs it."""

import json
import os
import sys

import tierio
from engines import CACHED_TOKENS, prompt, tier_flags
from serving import eventually
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.config import KVTransferConfig
from vllm.model_executor.models.llama import LlamaForCausalLM

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
# Or vLLM starts another process to look at the class.
ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
llm = LLM(
    sys.argv[1],
    skip_tokenizer_init=True,
    enforce_eager=True,
    gpu_memory_utilization=0.02,
    kv_cache_memory_bytes=64 << 20,
    kv_transfer_config=KVTransferConfig(**json.loads(tier_flags(model_id="step-0")[1])),
)
kv = tierio.connect().kv("vllm")


def cached_tokens():
    (output,) = llm.generate({"prompt_token_ids": prompt(0)}, SamplingParams(temperature=0))
    return output.num_cached_tokens


assert cached_tokens() == 0
eventually(lambda: cached_tokens() == CACHED_TOKENS and len(kv.keys()) == 4)

model = llm.llm_engine.model_executor.driver_worker.model_runner.model
model.model.embed_tokens.weight.data.neg_()
assert llm.reset_prefix_cache()
assert cached_tokens() == 0
eventually(lambda: cached_tokens() == CACHED_TOKENS and len(kv.keys()) == 8)
