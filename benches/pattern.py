"""Bytes that follow from a name and their place, so that any of them can be checked alone."""

import hashlib

import numpy

# Odd, so that no two words of one name are alike.
_STRIDE = numpy.uint64(0x9E3779B97F4A7C15)


def number_of(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "little")


def pattern(name: str, length: int, offset: int = 0) -> bytes:
    words = numpy.arange(offset // 8, (offset + length + 7) // 8, dtype="<u8")
    words *= _STRIDE
    words += numpy.uint64(number_of(name))
    return words.view("u1")[offset % 8 :][:length].tobytes()


def require_same(actual: bytes, expected: bytes, what: str) -> None:
    if actual == expected:
        return
    shared = min(len(actual), len(expected))
    wrong = numpy.flatnonzero(
        numpy.frombuffer(actual, "u1", shared) != numpy.frombuffer(expected, "u1", shared)
    )
    where = f", from {wrong[0]} to {wrong[-1]}" if len(wrong) else ""
    raise AssertionError(
        f"{what}: {len(actual)} bytes of {len(expected)} came, and {len(wrong)} are wrong{where}"
    )
