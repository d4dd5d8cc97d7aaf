"""How a model's identity gets from the engine to an adapter, which LMCache tells only of a path.

The connectors of `tierio.vllm_lmcache` put a label into the one part of a key that a request may
choose: its salt for the server, and a tag in the engine.
"""

import re

LABEL_PREFIX = "tierio-"
# Marks KV that nobody can ask for. It is made unique, for the stores that do not drop it.
VOID_PREFIX = "tierio-void-"
TAG = "lmcache.tag.tierio"
HOW_TO_LABEL = (
    'add "kv_connector_module_path": "tierio.vllm_lmcache" to vLLM\'s --kv-transfer-config'
)

_LABEL = re.compile(rf"[@%]{LABEL_PREFIX}[0-9a-f]{{64}}(@|$)")
_VOID = re.compile(rf"[@%]{VOID_PREFIX}")

# Whether this process has one of those connectors. It is set before LMCache makes its plug-ins.
has_connector = False


def is_void(key: str) -> bool:
    return bool(_VOID.search(key))


def labelled(key: str, model_name: str) -> str | None:
    """The key without the model's path, for which its label stands. None if it has no label."""
    rest = key.removeprefix(model_name)
    return rest if _LABEL.search(rest) else None
