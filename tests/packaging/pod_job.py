"""What the pod of `kubernetes_check` runs. It reports each round as a line of JSON."""

import itertools
import json
import os
import time
from pathlib import Path

import torch
from tierio.transformers import PrefixCache
from transformers import AutoModelForCausalLM

MODEL = Path("/models/model")

torch.set_num_threads(1)
model = AutoModelForCausalLM.from_pretrained(MODEL)
expected = json.loads((MODEL / "expected.json").read_text())
prompt = torch.tensor([expected["prompt"]])
prefixes = PrefixCache(model)
unread = os.open("/models/unread", os.O_RDONLY)
with open("/output/rounds", "a") as rounds:
    for number in itertools.count():
        cache = prefixes.restore(prompt)
        reused = cache.get_seq_length()
        output = model.generate(prompt, cache=cache, max_new_tokens=4, do_sample=False)
        assert output[0].tolist() == expected["output"]
        prefixes.store(output, cache)
        # Each round needs the node, for a file that was opened at the start.
        assert os.pread(unread, 8, number << 12) == number.to_bytes(8)
        os.posix_fadvise(unread, 0, 0, os.POSIX_FADV_DONTNEED)
        print(number, file=rounds, flush=True)
        print(json.dumps({"round": number, "reused": reused}), flush=True)
        time.sleep(0.5)
