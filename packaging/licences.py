#!/usr/bin/env python3
"""Checks the licences of the Rust dependencies, or prints the notices that go with a build."""

import argparse
import json
import re
import subprocess
import sys
import tomllib
from collections import defaultdict, deque
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

POLICY = Path(__file__).with_suffix(".toml")
NOTICE_NAME = re.compile(r"(licen[cs]e|copying|copyright|notice|unlicense)(?!.*\.rs$)", re.I)
HEADING = """\
Third-party notices

tierio is built with the Rust standard library (MIT OR Apache-2.0, copyright
The Rust Project Developers) and with the crates below. Each group of crates is
followed by a licence or notice that they came with.
"""


class Crate(NamedTuple):
    name: str
    version: str
    licence: str
    directory: Path

    @property
    def release(self) -> str:
        return f"{self.name} {self.version}"

    def __str__(self) -> str:
        return f"{self.release} ({self.licence or 'no licence field'})"


def dependencies(manifest: Path, targets: list[str], *, with_tests: bool) -> list[Crate]:
    command = ["cargo", "metadata", "--quiet", "--locked", "--format-version=1"]
    command += [f"--manifest-path={manifest}", *(f"--filter-platform={t}" for t in targets)]
    command += ["--all-features"] if with_tests else []
    metadata = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    edges = {node["id"]: node["deps"] for node in metadata["resolve"]["nodes"]}
    ours = set(metadata["workspace_members"])
    reached, waiting = set(ours), list(ours)
    while waiting:
        for edge in edges[waiting.pop()]:
            is_built = any(kind["kind"] != "dev" for kind in edge["dep_kinds"])
            if edge["pkg"] not in reached and (with_tests or is_built):
                reached.add(edge["pkg"])
                waiting.append(edge["pkg"])
    return sorted(
        Crate(one["name"], one["version"], one["license"] or "", Path(one["manifest_path"]).parent)
        for one in metadata["packages"]
        if one["id"] in reached and one["id"] not in ours
    )


def is_allowed(expression: str, allowed: Collection[str]) -> bool:
    """For an SPDX expression, or Cargo's older form with slashes. A malformed one is not."""
    words = deque(re.findall(r"[()]|[^\s()]+(?: WITH [^\s()]+)?", expression.replace("/", " OR ")))

    def take(word: str) -> bool:
        return bool(words and words[0] == word and words.popleft())

    def choice() -> bool:
        options = [combination()]
        while take("OR"):
            options.append(combination())
        return any(options)

    def combination() -> bool:
        parts = [term()]
        while take("AND"):
            parts.append(term())
        return all(parts)

    def term() -> bool:
        if take("("):
            inner = choice()
            return take(")") and inner
        return bool(words) and words.popleft() in allowed

    return choice() and not words


def notices(crates: list[Crate]) -> str:
    holders: defaultdict[str, dict[Crate, None]] = defaultdict(dict)
    for crate in crates:
        # At any depth, since some crates carry a C library with notices of its own.
        files = [path for path in crate.directory.rglob("*") if NOTICE_NAME.match(path.name)]
        texts = [path.read_text("utf-8", "replace") for path in sorted(files) if path.is_file()]
        for text in texts or ["Published under the licence named above, without its text."]:
            holders["\n".join(line.rstrip() for line in text.splitlines()).strip()][crate] = None
    groups = ("\n".join([*map(str, group), "", text, ""]) for text, group in holders.items())
    return f"\n{'=' * 79}\n\n".join([HEADING, *groups])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["check", "notices"])
    parser.add_argument("--manifest-path", type=Path, default=POLICY.parents[1] / "Cargo.toml")
    arguments = parser.parse_args()
    policy = tomllib.loads(POLICY.read_text())
    is_check = arguments.action == "check"
    try:
        crates = dependencies(arguments.manifest_path, policy["targets"], with_tests=is_check)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"cannot list the dependencies: {error}")
    crates = [
        crate._replace(licence=crate.licence or policy["stated-in-a-file"].get(crate.release, ""))
        for crate in crates
    ]
    if refused := [crate for crate in crates if not is_allowed(crate.licence, policy["allowed"])]:
        sys.exit("\n".join(f"{POLICY.name} does not allow {crate}" for crate in refused))
    if not is_check:
        sys.stdout.buffer.write(notices(crates).encode())


if __name__ == "__main__":
    main()
