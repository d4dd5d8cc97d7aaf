"""What the README has a new user do, with a smaller model."""

import json
import shlex

from machine import PYTHON

MODEL = "hf://sentence-transformers/all-MiniLM-L6-v2"
WEIGHT_BYTES = 90_000_000

LOAD = """
import sys, torch, transformers
model = transformers.AutoModel.from_pretrained(sys.argv[1])
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
cat, kitten, tax = (
    model(**tokenizer(text, return_tensors="pt")).last_hidden_state.mean(1)
    for text in ["A cat sleeps.", "A kitten is napping.", "The tax is due in May."]
)
assert torch.cosine_similarity(cat, kitten) > 0.5 > torch.cosine_similarity(cat, tax)
"""
USE_KV = """
import tierio
kv = tierio.connect().kv("llama-8b")
kv.put_many(["block-0", "block-1"], [b"any buffer", b"or tensor"])
print(kv.longest_prefix(["block-0", "block-1", "block-2"]))
"""


def load_model(machine, mountpoint, user):
    machine.run(f"HF_HUB_OFFLINE=1 {PYTHON} -c {shlex.quote(LOAD)} {mountpoint}", user)


def fetched_bytes(machine, tierio, user):
    (mount,) = json.loads(machine.run(f"{tierio} stats --json", user))["mounts"]
    return mount["origin"]["fetched_bytes"]


def mount_and_load(machine, tierio, user):
    machine.run(f"{tierio} mount {MODEL} model", user)
    load_model(machine, "model/", user)
    assert fetched_bytes(machine, tierio, user) > WEIGHT_BYTES
    machine.run(f"{tierio} unmount model", user)
    assert machine.mounts() == []


def use_kv(machine, venv, user):
    """The venv is not activated, so the module has to find its own program."""
    assert machine.run(f"{venv}/bin/python -c {shlex.quote(USE_KV)}", user) == "2"
    assert machine.run(f"{venv}/bin/tierio kv get llama-8b block-1", user) == "or tensor"
