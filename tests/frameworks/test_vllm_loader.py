"""vLLM's load format "tierio", found as a plug-in and compared with vLLM's own."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import tierio
import torch
import transformers
from safetensors.torch import load_file, save_file
from serving import HANG_SECONDS, eventually
from tierio._vllm.loader import TierioLoader
from vllm.config import LoadConfig

from benches.frameworks.drivers import documented_json


def loader(**settings):
    return TierioLoader(LoadConfig(load_format="tierio", model_loader_extra_config=settings))


def weights_of(loader, folder, **traits):
    config = SimpleNamespace(model=str(folder), revision=None)
    return dict(loader.get_all_weights(config, SimpleNamespace(**traits)))


def test_two_ranks_load_llama_from_a_mount_as_from_safetensors(network, mounts, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 4096, "vocab_size": 8192}
    config = transformers.LlamaConfig(num_hidden_layers=2, num_attention_heads=8, **sizes)
    origin = tmp_path / "llama"
    model = transformers.LlamaForCausalLM(config).to(torch.bfloat16)
    model.save_pretrained(origin, max_shard_size="16MB")
    model_bytes = sum(path.stat().st_size for path in origin.glob("*.safetensors"))
    ours = {"load_format": "tierio"}
    documented = documented_json("vllm", "Weights", "--model-loader-extra-config")
    mount = str(mounts.add(origin))
    cases = {
        "theirs": [str(origin), {"load_format": "safetensors"}],
        "alone": [mount, ours],
        "together": [mount, ours | {"model_loader_extra_config": documented}],
    }
    settings = {
        "VLLM_CACHE_ROOT": str(tmp_path),
        "HF_HUB_OFFLINE": "1",
        # The ranks name their shared memory by it.
        "VLLM_DIST_IDENT": "loader",
    }
    program = [
        sys.executable,
        Path(__file__).with_name("vllm_engine.py"),
        tmp_path,
        json.dumps(cases),
    ]
    environment = os.environ | settings | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(program, env=environment, check=True, timeout=2 * HANG_SECONDS)

    for rank in (0, 1):
        theirs, *others = (load_file(tmp_path / f"{name}.{rank}") for name in cases)
        assert len(theirs) == 15
        for parameters in others:
            torch.testing.assert_close(parameters, theirs, rtol=0, atol=0)

    def models_read():
        direct = mounts.server.stats()["direct"]
        return (direct["disk_bytes"] + direct["memory_bytes"]) / model_bytes

    # Once by each rank alone, and once between them, but for the small tensors.
    eventually(lambda: models_read() >= 3)
    assert models_read() < 3.25


def test_it_skips_what_vllm_skips_and_adds_secondary_weights(tmp_path):
    names = ["a.weight", "mtp.weight", *(f"mlp.experts.{n}.up.weight" for n in range(3))]
    save_file({name: torch.randn(2) for name in names}, tmp_path / "model.safetensors")
    ours = loader(read_ahead=1 << 20, device="cpu", enable_weights_track=False)
    ours.local_expert_ids = {1}
    second = ours.Source(str(tmp_path), None, prefix="second.", is_unused_weight=names[1:].count)
    traits = {"is_unused_checkpoint_weight": names[1].__eq__, "secondary_weights": [second]}
    assert list(weights_of(ours, tmp_path, **traits)) == [names[0], names[3], "second.a.weight"]


def test_other_formats_are_left_to_vllm(tmp_path, caplog):
    torch.save({"a": torch.ones(2)}, tmp_path / "pytorch_model.bin")
    assert weights_of(loader(), tmp_path)["a"].tolist() == [1, 1]
    assert "not plain safetensors" in caplog.text


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"threads": 4}, "no setting 'threads'"), ({"distributed": "no"}, "must be bool")],
)
def test_a_bad_setting_is_refused(settings, words):
    with pytest.raises(tierio.InvalidArgument, match=words):
        loader(**settings)
