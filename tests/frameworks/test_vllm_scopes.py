"""The scopes of requests that only vLLM's Python interface, or a model with eyes, can make."""

from types import SimpleNamespace

from engines import save_lora
from tierio._vllm.scopes import Scopes
from vllm.config import CacheConfig, MultiModalConfig
from vllm.lora.request import LoRARequest


def start(cache_dir, has_caches=True):
    config = SimpleNamespace(
        lora_config=None,
        cache_config=CacheConfig(enable_prefix_caching=has_caches),
        model_config=SimpleNamespace(
            multimodal_config=MultiModalConfig(mm_processor_cache_gb=int(has_caches))
        ),
    )
    return Scopes("0" * 64, config, cache_dir)


def scope(engine, lora=None, media=()):
    return engine.for_request(SimpleNamespace(lora_request=lora, mm_features=media))


def test_images_that_vllm_only_numbers_are_not_shared(tmp_path):
    def names(has_caches, media):
        return {scope(start(tmp_path, has_caches), media=media).name for _ in range(2)}

    assert len(names(True, ["image"])) == len(names(False, [])) == 1
    assert len(names(False, ["image"])) == 2


def test_a_request_that_replaces_an_adapter_gets_a_new_scope(tmp_path):
    engine, other = start(tmp_path), tmp_path / "other"
    seen = [scope(engine, LoRARequest("tuned", 1, str(save_lora(tmp_path / "first", seed=0))))]
    for seed in (1, 2):
        lora = LoRARequest("tuned", 1, str(save_lora(other, seed)), load_inplace=True)
        latest = scope(engine, lora)
        assert latest.verify() and scope(engine, lora).name == latest.name
        assert all(earlier.is_spoiled and earlier.name != latest.name for earlier in seen)
        seen.append(latest)


def test_replacing_an_adapter_spoils_its_requests_with_numbered_images(tmp_path):
    engine = start(tmp_path, has_caches=False)
    first, second = (str(save_lora(tmp_path / str(seed), seed)) for seed in (0, 1))
    earlier = scope(engine, LoRARequest("tuned", 1, first), media=["image"])
    assert earlier.verify()
    scope(engine, LoRARequest("tuned", 1, second, load_inplace=True))
    assert not earlier.verify()
