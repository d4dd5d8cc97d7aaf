"""What each version of each name holds."""

import struct

from benches.common import KIB, MIB
from benches.pattern import number_of, pattern, require_same

HEADER = struct.Struct("<q")
VALUE_SIZES = [0, 40, 2000, 5000, 70_000, 70_000, 70_000, 300_000, 300_000, 1_100_000]
# Now and then a value that is striped, or a file that goes to the bucket in parts.
LARGE_BYTES, LARGE_EVERY = 8 * MIB + 300 * KIB, 150
SHARDS = 4


def value(name, version):
    """Of a key or a written file. It tells its own version."""
    mixed = number_of(f"size of {name} {version}")
    is_large = mixed // 1000 % LARGE_EVERY == 0
    size = LARGE_BYTES if is_large else VALUE_SIZES[mixed % len(VALUE_SIZES)]
    return HEADER.pack(version) + pattern(f"{name} {version}", size)


def check_value(name, data, floor, versions):
    """`floor` is from before the read began."""
    assert len(data) >= HEADER.size, f"{name} has only {len(data)} bytes"
    (version,) = HEADER.unpack_from(data)
    require_same(data, value(name, version), f"version {version} of {name}")
    assert version <= versions.begun, f"version {version} of {name} was never written"
    assert version >= floor, f"{name} is at version {version}, after {floor} had returned"


def model_name(number):
    """Half are shards, which are prefetched together."""
    if number % 2:
        return f"files/{number}.bin"
    model, shard = divmod(number // 2, SHARDS)
    return f"model-{model}/model-{shard + 1:05}-of-{SHARDS:05}.safetensors"


def model_size(number, version):
    """Half of the files keep their size when they are replaced."""
    limit = 12 * MIB if number % 8 else 9 * KIB
    return 1 + number_of(f"size of {number} {version * (number // 2 % 2)}") % limit


def model_bytes(number, version, length, offset=0):
    return pattern(f"model {number} {version}", length, offset)
