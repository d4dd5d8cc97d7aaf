"""What every archive holds. Archives cannot be made again, so nothing here may change."""

from benches.common import KIB, MIB

PAGE = 4 * KIB

# In the bucket `models`, by size.
FILES = {
    "whole.bin": MIB + 5000,
    "nested/模型.bin": 100,
    "pinned.bin": 70_000,
    "on-device.bin": MIB + 7,
    "partial.bin": 24 * MIB,
    "ordered.bin": 32 * MIB,
}
PARTIAL_BLOCKS = (0, 20)
# The file was read in this order and evicted.
ORDERED_BLOCKS = (*range(16, 24), *range(4, 12))

# In the bucket `outbox`. The last was on its way in parts.
OWED = {"new.bin": 5000, "replaced.bin": MIB + 1, "large.bin": 9 * MIB}
# From archive 3 on, this rename is owed too.
FIRST_NAMES = {"new.bin": "new.tmp"}
DRAFT = "draft.bin"

# In the namespaces `device` and `directory`, which say where they were stored.
VALUES = {b"empty": 0, b"tiny": 40, b"page": PAGE, b"\x00\xff": 70_000, b"extents": 2 * MIB + 9}
REPLACED, DELETED, EXPIRED, LASTING = "replaced", "deleted", "expired", "lasting"
# In `device`. These were changed while the device was away.
REPLACED_MEANWHILE, DELETED_MEANWHILE = "replaced meanwhile", "deleted meanwhile"
SMALL_BYTES = 3000

CHAIN, LINK_BYTES = [f"link-{number}" for number in range(8)], 2 * PAGE
TENANT, TENANT_BUDGETS = "team", ("--memory=33M", "--disk=70M")
QUOTAS = {"limited": 5 * MIB}

# In the namespace `files`. It was written under another name.
KV_FILE, KV_FILE_BYTES, KV_FILE_MODE, KV_FILE_MTIME = "folder/renamed", 70_000, 0o604, 1_500_000_000
# From archive 3 on.
KV_DIRECTORY_MODE = 0o710

# From archive 7 on. A program wrote it to `hf://`, beside a link to it.
HUB_FILE, HUB_LINK = "own/blob", "own/link"


def bytes_of(name, size):
    """No two pages are alike, and yet they pack into next to nothing."""
    pages = (f"{name!r} {page}\n".encode().ljust(PAGE, b".") for page in range(-(-size // PAGE)))
    return b"".join(pages)[:size]
