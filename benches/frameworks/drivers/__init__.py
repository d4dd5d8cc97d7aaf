"""Each framework's storage path, driven as its engine drives it but with no GPU.

A driver makes its backend by the framework's own factory. The tests use these too.
"""

import hashlib
import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy
from numpy.typing import NDArray

MANUAL = Path(__file__).parents[3] / "docs"
# A row of bytes for each value.
Values = NDArray[numpy.uint8]


@dataclass(frozen=True)
class Model:
    """Llama-3.1-8B unless told otherwise, which has 128 KiB of KV for a token."""

    name: str = "meta-llama/Llama-3.1-8B-Instruct"
    layers: int = 32
    heads: int = 8
    head_size: int = 128
    dtype: str = "bfloat16"
    rank: int = 0
    ranks: int = 1

    @property
    def token_bytes(self) -> int:
        """Of keys and values, in a dtype of 16 bits."""
        return 2 * self.layers * self.heads * self.head_size * 2


class Driver(Protocol):
    """Has host memory for the `count` values of one prompt. Prompts are known by number."""

    count: int
    value_bytes: int

    def write(self, values: Values) -> None:
        """Fill the host memory."""

    def read(self) -> Values: ...
    def store(self, prompt: int) -> None: ...
    def lookup(self, prompt: int) -> int:
        """How many values, from the first on, are found."""

    def load(self, prompt: int) -> int:
        """How many values, from the first on, were loaded."""

    def close(self) -> None: ...


def hashes(prompt: int, count: int) -> list[bytes]:
    return [hashlib.sha256(b"%d/%d" % (prompt, index)).digest() for index in range(count)]


def leading(flags: list[bool]) -> int:
    return [*flags, False].index(False)


def documented(page: str, heading: str, number: int = 0) -> str:
    """A block of code under a heading of one of the manual's pages."""
    section = (MANUAL / f"{page}.md").read_text().split(f"\n## {heading}\n")[1]
    return str(re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)[number])


def documented_command(page: str, heading: str, number: int = 0) -> list[str]:
    return shlex.split(documented(page, heading, number).replace("\\\n", ""))


def documented_json(page: str, heading: str, flag: str, number: int = 0) -> Any:
    words = documented_command(page, heading, number)
    return json.loads(words[words.index(flag) + 1])
