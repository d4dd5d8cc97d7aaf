"""The plug-in that every SGLang process runs, and what it learns from SGLang's own loaders.

Each case runs in a process of its own, since a plug-in changes SGLang for good.
"""

import concurrent.futures
import importlib
import os
import sys
from types import SimpleNamespace

import pytest
import tierio
from sglang_models import write_model
from sglang_server import processes


def in_new_process(work, *arguments):
    with concurrent.futures.ProcessPoolExecutor(1, processes) as process:
        return process.submit(work, *arguments).result()


def start_scheduler(model, version, arguments):
    """Gives the hooks that were placed, and the modules of ours that were imported."""
    import sglang
    from sglang.srt import plugins, runtime_context
    from sglang.srt.server_args import ServerArgs

    os.environ["HF_HUB_OFFLINE"] = "1"
    sglang.__version__ = version or sglang.__version__
    plugins.load_plugins()
    given = ServerArgs(model_path=str(model), device="cpu", **arguments)
    assert runtime_context.publish(given, role="scheduler") is runtime_context.get_context()
    ours = {name for name in sys.modules if name.startswith("tierio._sglang")}
    return set(plugins.HookRegistry._hooks), ours


def dynamic(config):
    return {
        "enable_hierarchical_cache": True,
        "hicache_storage_backend": "dynamic",
        "hicache_storage_backend_extra_config": config,
    }


def test_it_leaves_other_users_and_releases_alone(tmp_path):
    model, ours = write_model(tmp_path / "model"), '{"module_path": "tierio.sglang"}'
    waiting = ({"sglang.srt.runtime_context.publish"}, {"tierio._sglang", "tierio._sglang.plugin"})
    for arguments in [{}, dynamic('{"module_path": "other"}')]:
        assert in_new_process(start_scheduler, model, None, arguments) == waiting
    assert in_new_process(start_scheduler, model, "1.1.0", dynamic(ours)) == (set(), waiting[1])

    (tmp_path / "backend.json").write_text(ours)
    _, modules = in_new_process(start_scheduler, model, None, dynamic(f"@{tmp_path}/backend.json"))
    assert "tierio._sglang.hooks" in modules


def import_backend(version):
    importlib.import_module("sglang").__version__ = version
    importlib.import_module("tierio.sglang")


@pytest.mark.parametrize("version", ["0.5.22", "1.1.0"])
def test_the_backends_refuse_other_releases(version):
    with pytest.raises(
        tierio.InvalidArgument, match=f"SGLang 0.5.23 to 1.0, and this is {version}"
    ):
        in_new_process(import_backend, version)


def judge_loads(folder, cache_dir):
    """Has SGLang's loaders find the files in some cases, and gives the verdict on each."""
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_loader.loader import get_model_loader
    from tierio._sglang import weights as module

    start_scheduler(folder, None, dynamic('{"module_path": "tierio.sglang"}'))
    # There is one rank, and so nobody to confer with.
    module._confer = lambda verdict: verdict

    def judge(load_format="auto", meanwhile=lambda: None):
        weights = module.weights
        weights.__init__()
        config = LoadConfig(load_format=load_format)
        loader = get_model_loader(config)
        runner = SimpleNamespace(
            model_config=ModelConfig(str(folder)),
            load_config=config,
            loader=loader,
            kv_cache_dtype=None,
        )
        weights.before_load(runner)
        if load_format != "remote":
            loader.download_model(runner.model_config)
        meanwhile()
        return weights.verdict(cache_dir)

    verdicts = {"first": judge(), "again": judge("safetensors"), "remote": judge("remote")}
    verdicts["replaced meanwhile"] = judge(meanwhile=lambda: write_model(folder, tune=1))
    verdicts["tuned"] = judge()
    verdicts["sharded"] = judge("sharded_state")
    side_file = folder / "mtp.pt"
    verdicts["added meanwhile"] = judge(meanwhile=lambda: side_file.write_text("one"))
    verdicts["side file"] = judge()
    side_file.write_text("another")
    verdicts["other side file"] = judge()
    return verdicts


def test_files_are_known_only_if_they_stood_still(tmp_path, server):
    verdicts = in_new_process(judge_loads, write_model(tmp_path / "model"), server.cache_dir)
    assert "RemoteModelLoader" in verdicts.pop("remote").gap
    assert verdicts["first"] == verdicts.pop("again")
    assert verdicts["tuned"] == verdicts.pop("sharded")
    assert not any(verdict.gap for verdict in verdicts.values())
    assert len(set(verdicts.values())) == len(verdicts)
