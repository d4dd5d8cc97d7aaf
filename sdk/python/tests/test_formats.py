"""Every build opens, whole, the cache directories that earlier builds wrote."""

import json
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest
import tierio
from serving import eventually, forget_settings, temporary_server
from xxhash import xxh3_64_intdigest

from benches.common import MIB
from tests.formats import contents
from tests.formats.contents import SMALL_BYTES, bytes_of
from tests.formats.filling import fill
from tests.formats.scene import read_blocks, set_scene
from tests.formats.versions import ARCHIVES, FORMATS, versions_in


@pytest.fixture
def scene(monkeypatch):
    forget_settings(monkeypatch)
    with tempfile.TemporaryDirectory(prefix="tierio-", dir="/var/tmp") as name:
        folder = Path(name) / "node"
        folder.mkdir()
        with set_scene(folder, Path(name) / "scratch") as scene:
            yield scene


def unpack(archive, folder):
    folder.mkdir(exist_ok=True)
    subprocess.run(["tar", "--extract", "--no-same-owner", "-f", archive], cwd=folder, check=True)
    return folder


def file_bytes(name):
    return bytes_of(name, contents.FILES[name])


def check_values(node):
    for namespace in ("device", "directory"):
        kv = node.node.kv(namespace)
        expected = {key: bytes_of((namespace, key), size) for key, size in contents.VALUES.items()}
        changed = [contents.REPLACED, contents.LASTING]
        changed += [contents.REPLACED_MEANWHILE] if namespace == "device" else []
        expected |= {key.encode(): bytes_of(key, SMALL_BYTES) for key in changed}
        assert kv.keys() == sorted(expected)
        assert {key: kv.get(key) for key in expected} == expected
    quotas = {row["name"]: row["quota_bytes"] for row in node.stats()["namespaces"]}
    assert {name: size for name, size in quotas.items() if size} == contents.QUOTAS


def move_tenants_socket(scene):
    """The node would make it where the archive was made."""
    saved = scene.folder / "cache/kv/tenants.json"
    if saved.exists():
        saved.write_text(
            saved.read_text().replace("/var/tmp/tierio-formats/node", str(scene.folder))
        )


def check_tenant(node):
    (tenant,) = node.stats("tenants")
    assert (tenant["memory_capacity_bytes"], tenant["disk_capacity_bytes"]) == (33 * MIB, 70 * MIB)
    kv = tierio.connect(socket=node.cache_dir / "tenant.sock").kv("directory")
    assert kv.keys() == [contents.TENANT.encode()]
    assert kv.get(contents.TENANT) == bytes_of(contents.TENANT, SMALL_BYTES)


def check_journal(node):
    """The first change of a run writes the file anew, with all that could be read of it."""
    node.node.kv("chain").delete("never put")
    journal = (node.cache_dir / "pool-journal").read_bytes()
    keys = [("chain", key.encode()) for key in ["never put", *contents.CHAIN]]
    keys += [(namespace, key) for namespace in ("device", "directory") for key in contents.VALUES]
    for namespace, key in keys:
        fingerprint = xxh3_64_intdigest(key, xxh3_64_intdigest(namespace.encode()))
        assert fingerprint.to_bytes(8, "little") in journal, (namespace, key)


def check_chain(node):
    """The head is the least recently used, so only its place in the chain keeps it."""
    kv, kept = node.node.kv("chain"), 3
    for key in contents.CHAIN:
        assert kv.get(key) == bytes_of(key, contents.LINK_BYTES)
    kv.set_quota(kept * contents.LINK_BYTES)
    assert kv.keys() == [key.encode() for key in contents.CHAIN[:kept]]


def check_kv_file(scene, node, number):
    folder = scene.mount(node, "kv://files")
    path = folder / contents.KV_FILE
    assert sorted(folder.rglob("*")) == [path.parent, path]
    assert path.read_bytes() == bytes_of(contents.KV_FILE, contents.KV_FILE_BYTES)
    assert stat.S_IMODE(path.stat().st_mode) == contents.KV_FILE_MODE
    assert path.stat().st_mtime == contents.KV_FILE_MTIME
    mode = contents.KV_DIRECTORY_MODE if number >= 3 else 0o755
    assert stat.S_IMODE(path.parent.stat().st_mode) == mode


def check_files_without_origin(scene, node):
    whole = ["whole.bin", "nested/模型.bin", "pinned.bin", "on-device.bin"]
    cached = {name: contents.FILES[name] for name in whole}
    cached["partial.bin"] = len(contents.PARTIAL_BLOCKS) * MIB
    rows = {
        row["name"].removeprefix("s3://models/"): row
        for row in json.loads(node.command("ls", "--json"))
    }
    assert {name: row["cached_bytes"] for name, row in rows.items()} == cached
    assert {name for name in rows if rows[name]["pinned"]} == {"pinned.bin", "on-device.bin"}

    scene.origin.refused = ("GET", "HEAD")
    models = scene.mount(node, "s3://models", "--timeout=30s")
    names = {str(path.relative_to(models)) for path in models.rglob("*")}
    assert names == {"nested", *contents.FILES}
    for name in whole:
        assert (models / name).read_bytes() == file_bytes(name)
    pages = [file_bytes("partial.bin")[n * MIB :][: contents.PAGE] for n in contents.PARTIAL_BLOCKS]
    assert read_blocks(models / "partial.bin", contents.PARTIAL_BLOCKS) == pages
    node.command("unmount", models)
    scene.origin.refused = ()


def check_files_with_origin(scene, node):
    models = scene.mount(node, "s3://models", "--connections=1")
    scene.origin.seen.clear()
    node.command("warm", models / "ordered.bin", models / "partial.bin")
    ranges = [asked for _, path, asked in scene.origin.seen if asked and "ordered" in path]
    spans = (map(int, asked.removeprefix("bytes=").split("-")) for asked in ranges)
    blocks = [block for first, last in spans for block in range(first // MIB, last // MIB + 1)]
    # Requests that are made together arrive in any order.
    assert set(blocks[: len(contents.ORDERED_BLOCKS)]) == set(contents.ORDERED_BLOCKS)
    for name in ("ordered.bin", "partial.bin"):
        assert (models / name).read_bytes() == file_bytes(name)


def check_owed_files(scene, node, number):
    renames = len(contents.FIRST_NAMES) if number >= 3 else 0
    assert node.stats("owed")["files"] == len(contents.OWED) + renames
    node.command("unmount", scene.mount(node, "s3://outbox", "--write=back"))
    uploaded = {
        path.name: path.read_bytes() for path in (scene.origin.args.root / "outbox").iterdir()
    }
    assert uploaded == {name: bytes_of(name, size) for name, size in contents.OWED.items()}
    eventually(lambda: not any((node.cache_dir / "writes").iterdir()))
    aborted = [path for verb, path, _ in scene.origin.seen if verb == "DELETE"]
    assert len(aborted) == 1 + renames and "large.bin?uploadId=" in aborted[0]


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_an_earlier_cache_directory_opens_whole(scene, archive):
    identity = unpack(archive, scene.folder) / "cache/node-id"
    number = ARCHIVES.index(archive) + 1
    node_id = identity.read_text().split()[0]
    move_tenants_socket(scene)
    with scene.node("--disk=256M", f"--device={scene.device}") as node:
        eventually(lambda: [device["state"] for device in node.stats("devices")] == ["up"])
        check_values(node)
        check_chain(node)
        if number >= 5:
            check_journal(node)
        if number >= 6:
            check_tenant(node)
        if number >= 7:
            written = (scene.mount(node, "hf://") / contents.HUB_LINK).read_bytes()
            assert written == bytes_of(contents.HUB_FILE, SMALL_BYTES)
        check_kv_file(scene, node, number)
        # It warns of whatever it cannot read, such as the saved members.
        assert "WARN" not in scene.log.read_text()
        check_files_without_origin(scene, node)
        check_files_with_origin(scene, node)
        check_owed_files(scene, node, number)
        for tier in [node.stats("disk"), *node.stats("devices")]:
            assert (tier["damage_found"], tier["errors"]) == (0, 0)
    assert identity.read_text().split()[0] == node_id


def test_every_format_that_this_build_writes_has_an_archive(scene):
    fill(scene)
    written = versions_in(scene.folder)
    assert {form for form, _ in written} == set(FORMATS)
    kept = set()
    for archive in ARCHIVES:
        kept |= versions_in(unpack(archive, scene.scratch / archive.name))
    assert not written - kept, "add an archive with `python -m tests.formats`"


@pytest.mark.parametrize("archive", ARCHIVES[1:], ids=lambda path: path.name)
def test_a_client_starts_the_node_as_an_earlier_build_last_ran(archive, monkeypatch):
    forget_settings(monkeypatch)
    with temporary_server() as server:
        saved = unpack(archive, server.cache_dir.with_name("archive")) / "cache/last-run.json"
        last = json.loads(saved.read_text())
        # It ran on another machine, and its port may be in use here.
        last["home"] = last["settings"]["pool"]["listen"] = last["settings"]["pool"]["members"] = (
            None
        )
        server.cache_dir.mkdir()
        (server.cache_dir / saved.name).write_text(json.dumps(last))
        tierio.connect(server.cache_dir)
        assert server.stats()["memory"]["capacity_bytes"] == 128 * MIB
