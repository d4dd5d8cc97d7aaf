"""The tier's KV events, as a router's ZMQ subscriber gets them from `vllm serve`."""

import contextlib
import json

import msgspec
import tierio
import zmq
from engines import CACHED_TOKENS, prompt, tier_flags
from serving import HANG_SECONDS

from benches.frameworks.drivers import documented_json


class Router:
    """Keeps the blocks that it believes to be in storage, with their tokens."""

    def __init__(self, socket):
        self.socket = socket
        self.blocks = {}
        self.on_device = set()

    def follow_until(self, count):
        while len(self.blocks) != count:
            assert self.socket.poll(HANG_SECONDS * 1000)
            _topic, _number, batch = self.socket.recv_multipart()
            for event in msgspec.msgpack.decode(batch)[1]:
                self.note(event)
        return [token for tokens in self.blocks.values() for token in tokens]

    def note(self, event):
        if event["type"] == "BlockStored" and event["medium"] == "GPU":
            self.on_device.update(event["block_hashes"])
        elif event["type"] == "BlockStored" and event["medium"] == "STORAGE":
            (block,) = event["block_hashes"]
            assert event["locality"] == "LOCAL" and block not in self.blocks
            assert event["parent_block_hash"] in (None, *self.blocks)
            self.blocks[block] = event["token_ids"]
        elif event["type"] == "BlockRemoved" and event["medium"] == "STORAGE":
            for block in event["block_hashes"]:
                del self.blocks[block]


@contextlib.contextmanager
def following():
    """Enter it before the server starts, since a publisher drops what nobody has asked for."""
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.subscribe(b"")
        socket.connect("tcp://127.0.0.1:5557")
        yield Router(socket)


def test_a_router_learns_of_stores_evictions_and_a_crash(serve, server, tiny_llama):
    events = json.dumps(documented_json("vllm", "KV events", "--kv-events-config"))
    flags = [*tier_flags("KV events", start=False), "--kv-events-config", events]
    kv, tokens = tierio.connect(server.cache_dir).kv("vllm"), prompt(0)
    with following() as router, serve(server, tiny_llama, *flags) as vllm:
        vllm.complete(tokens)
        assert router.follow_until(4) == tokens[:CACHED_TOKENS]
        assert router.blocks.keys() == router.on_device

        # The engine is idle from here on.
        kv.set_quota(kv.lengths(kv.keys())[0] * 5 // 2)
        assert router.follow_until(2) == tokens[: CACHED_TOKENS // 2]
        kv.set_quota(None)

    with following() as router, serve(server, tiny_llama, *flags) as vllm:
        assert vllm.complete(tokens).cached_tokens == CACHED_TOKENS // 2
        assert router.follow_until(4) == tokens[:CACHED_TOKENS]

        server.stop()
        server.start("--disk", "0")
        assert router.follow_until(0) == []
