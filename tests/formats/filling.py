"""Has the installed build write a cache directory with something of every format in it."""

import contextlib
import json
import os

import tierio

from benches.common import MIB

from . import contents
from .contents import SMALL_BYTES, bytes_of
from .scene import DEVICE_BYTES, eventually, read_blocks

CENTURY_SECONDS = 100 * 365 * 86400


def put_values(node, namespace):
    kv = node.node.kv(namespace)
    for key, size in contents.VALUES.items():
        assert kv.put(key, bytes_of((namespace, key), size))
    assert kv.put(contents.LASTING, bytes_of(contents.LASTING, SMALL_BYTES), ttl=CENTURY_SECONDS)
    assert kv.put(contents.EXPIRED, b"old", ttl=2)
    assert all(kv.put_many([contents.REPLACED, contents.DELETED], [b"old"] * 2, chain=False))
    kv.flush()
    change(kv, contents.REPLACED, contents.DELETED)


def change(kv, replaced, deleted):
    assert kv.put(replaced, bytes_of(replaced, SMALL_BYTES))
    kv.delete(deleted)
    kv.flush()


def fill_device(scene):
    with scene.device.open("wb") as file:
        file.truncate(DEVICE_BYTES)
    with scene.node("--disk=0", f"--device={scene.device}:fast") as node:
        node.command("pin", scene.mount(node, "s3://models") / "on-device.bin")
        for key in (contents.REPLACED_MEANWHILE, contents.DELETED_MEANWHILE):
            assert node.node.kv("device").put(key, b"old")
        put_values(node, "device")


def cache_files(scene, node):
    models = scene.mount(node, "s3://models")
    assert len([path for path in models.rglob("*") if path.is_file()]) == len(contents.FILES)
    node.command("warm", models / "whole.bin", models / "nested")
    node.command("pin", models / "pinned.bin")
    read_blocks(models / "ordered.bin", contents.ORDERED_BLOCKS)
    read_blocks(models / "partial.bin", contents.PARTIAL_BLOCKS)
    node.command("unmount", models)
    eventually(lambda: not node.stats("memory")["unwritten_bytes"])
    node.command("evict", "s3://models/ordered.bin")
    rows = {row["name"]: row for row in json.loads(node.command("ls", "--json"))}
    assert rows["s3://models/partial.bin"]["cached_bytes"] == len(contents.PARTIAL_BLOCKS) * MIB


def write_kv_file(scene, node):
    path = scene.mount(node, "kv://files") / contents.KV_FILE
    path.parent.mkdir(contents.KV_DIRECTORY_MODE)
    draft = path.with_name("first-name")
    draft.write_bytes(bytes_of(contents.KV_FILE, contents.KV_FILE_BYTES))
    node.command("kv", "flush")
    draft.chmod(contents.KV_FILE_MODE)
    os.utime(draft, (contents.KV_FILE_MTIME, contents.KV_FILE_MTIME))
    draft.rename(path)


def write_to_hub(scene, node):
    hub = scene.mount(node, "hf://")
    path = hub / contents.HUB_FILE
    path.parent.mkdir()
    path.write_bytes(bytes_of(contents.HUB_FILE, SMALL_BYTES))
    (hub / contents.HUB_LINK).symlink_to(path.name)


def owe_files(scene, node):
    """Gives a draft that is still open."""
    outbox = scene.mount(node, "s3://outbox", "--write=back")
    scene.origin.refused = ("PUT",)
    for name, size in contents.OWED.items():
        first_name = contents.FIRST_NAMES.get(name, name)
        (outbox / first_name).write_bytes(bytes_of(name, size))
    for name, first_name in contents.FIRST_NAMES.items():
        (outbox / first_name).rename(outbox / name)
    eventually(lambda: any((node.cache_dir / "writes").glob("*.trace")))
    draft = (outbox / contents.DRAFT).open("wb", buffering=0)
    draft.write(b"never published")
    return draft


def add_tenant(node):
    socket = node.cache_dir / "tenant.sock"
    node.command("tenant", "add", contents.TENANT, "--socket", socket, *contents.TENANT_BUDGETS)
    kv = tierio.connect(socket=socket).kv("directory")
    assert kv.put(contents.TENANT, bytes_of(contents.TENANT, SMALL_BYTES))


def fill(scene):
    """The device is away in the node's second life, so KV goes to the directory too."""
    fill_device(scene)
    away = scene.device.rename(scene.scratch / "device")
    with scene.node("--disk=256M") as node:
        change(node.node.kv("device"), contents.REPLACED_MEANWHILE, contents.DELETED_MEANWHILE)
        cache_files(scene, node)
        write_kv_file(scene, node)
        write_to_hub(scene, node)
        links = [bytes_of(key, contents.LINK_BYTES) for key in contents.CHAIN]
        assert all(node.node.kv("chain").put_many(contents.CHAIN, links))
        for namespace, size in contents.QUOTAS.items():
            node.node.kv(namespace).set_quota(size)
        add_tenant(node)
        draft = owe_files(scene, node)
        put_values(node, "directory")
        node.kill()
        with contextlib.suppress(OSError):
            draft.close()
    away.rename(scene.device)
