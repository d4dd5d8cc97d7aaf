"""Which version of which format each file of a cache directory has, by the file's own word."""

import json
import re
from pathlib import Path

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))


def after(magic, width):
    def version(head):
        assert head.startswith(magic)
        return int.from_bytes(head[len(magic) :][:width], "little")

    return version


def in_json(field):
    return lambda head: json.JSONDecoder().raw_decode(head.decode())[0][field]


def mirror_or_pack(head):
    assert head.startswith((b"TIOMAP\0", b"TIOPACK"))
    return head[:8]


def unversioned(head):
    """Another file's version covers it, or else the directory's."""
    return None


FORMATS = {
    r"device": after(b"tierio drive", 4),
    r"cache/format": lambda head: int(head.removeprefix(b"tierio cache ")),
    r"cache/mirrors/\w\w/\w+-\w+\.map": mirror_or_pack,
    r"cache/mirrors/\w\w/\w+-\w+\.data": unversioned,
    r"cache/names/\w+/\w+": after(b"TIONAME", 1),
    r"cache/hub/\w+/.+": unversioned,
    r"cache/orders/\w+": after(b"TIOORDR", 1),
    r"cache/kv/store": after(b"tierio store", 4),
    r"cache/kv/ledger": unversioned,
    r"cache/kv/ledger-\d+": unversioned,
    r"cache/kv/missed": unversioned,
    r"cache/kv/devices\.json": in_json("version"),
    r"cache/kv/quotas\.json": in_json("version"),
    r"cache/kv/tenants\.json": in_json("version"),
    r"cache/kv/directories-\w+\.jsonl": in_json("version"),
    r"cache/writes/\w+\.record": in_json("format"),
    r"cache/writes/\w+\.trace": in_json("format"),
    r"cache/writes/\w+\.data": unversioned,
    r"cache/writes/\w+\.staged": unversioned,
    r"cache/last-run\.json": unversioned,
    r"cache/pool-journal": after(b"tierio journal", 2),
    r"cache/node-id": unversioned,
    r"cache/members\.json": in_json("version"),
    r"cache/node\.lock": unversioned,
}


def versions_in(folder):
    """Gives pairs of a format and a version."""
    found = set()
    for path in folder.rglob("*"):
        if path.is_file():
            name = str(path.relative_to(folder))
            known = [form for form in FORMATS if re.fullmatch(form, name)]
            assert known, f"{name} is of a new kind: add it to FORMATS, and make an archive"
            with path.open("rb") as file:
                found.add((known[0], FORMATS[known[0]](file.read(1 << 16))))
    return found
