"""Makes the same random calls from several processes in a mount and on a disk, and compares.

It prints `stop`, `kill` or `mount` for its caller to do to the node, and waits for a line. With
`--steady` it prints nothing, and expects the mount to stay whatever is done to the node.
"""

import ast
import collections
import os
import random
import subprocess
import sys

WORKER = """
import errno, fcntl, mmap, os, random, sys, zlib
root, files, maps = sys.argv[1], {}, {}
def at(name): return f'{root}/{name}'
def data(seed, count): return random.Random(seed).randbytes(count)
def digest(content): return len(content), zlib.crc32(content)
def keep(table, slot, value): table[slot] = value
def size_and_links(status): return status.st_size, status.st_nlink
def whole(name):
    with open(at(name), 'rb') as file: return digest(file.read())
def tree():
    paths = [f'{top}/{name}' for top, _, names in os.walk(root) for name in names]
    return sorted((name, whole(name)) for name in (os.path.relpath(path, root) for path in paths))
for line in sys.stdin:
    try: answer = eval(line)
    except OSError as error: answer = errno.errorcode[error.errno]
    print(repr(answer), flush=True)
"""
DIRECTORIES = ["d", "e", "d/s"]
NAMES = ["a", "b", "c", "d/a", "d/b", "e/a", "d/s/a"]
PROCESSES, SLOTS = 3, 3
RECENT = collections.deque(maxlen=200)


class Pair:
    """A process in the mount, and its twin on the disk."""

    def __init__(self, roots):
        command = [sys.executable, "-ISc", WORKER]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        self.sides = [subprocess.Popen([*command, root], **pipes) for root in roots]
        self.files, self.maps = {}, {}

    def ask(self, side, call):
        print(call, file=self.sides[side].stdin)
        return ast.literal_eval(self.sides[side].stdout.readline() or "'died'")

    def both(self, call):
        mount, disk = self.ask(0, call), self.ask(1, call)
        RECENT.append(f"{self.sides[0].pid}: {call} -> {disk}")
        assert mount == disk, "\n".join([*RECENT, f"but in the mount: {mount}"])
        return disk

    def kill(self):
        for side in self.sides:
            side.kill()
            side.wait()


class Model:
    def __init__(self, roots, seed, has_links):
        self.roots, self.random, self.has_links = roots, random.Random(seed), has_links
        self.pairs = [Pair(roots) for _ in range(PROCESSES)]
        # Unlike on a disk, a file that is begun anew is protected from its writer's death.
        self.emptied = set()

    def span(self):
        limit = self.random.choice([100, 10_000, 300_000, 1_500_000])
        return self.random.randrange(limit), self.random.randrange(1, limit)

    def note_if_emptied(self, pair, status):
        found = pair.ask(1, f"tuple({status})")
        if isinstance(found, tuple) and found[6] == 0:
            self.emptied.add(found[1])

    def sync(self, pair, only_emptied):
        held = [f"files[{slot}]" for slot in pair.files]
        for file in held:
            if not only_emptied or pair.ask(1, f"os.fstat({file}).st_ino") in self.emptied:
                pair.both(f"os.fsync({file})")
        for slot in pair.maps:
            pair.both(f"maps[{slot}].flush()")

    def use_names(self, pair):
        pick = self.random.choice
        name, other, directory = pick(NAMES), pick(NAMES), pick(DIRECTORIES)
        calls = [
            f"os.rename(at({name!r}), at({other!r}))",
            f"os.unlink(at({name!r}))",
            f"os.mkdir(at({directory!r}))",
            f"os.mkdir(at({directory!r}))",
            f"os.rmdir(at({directory!r}))",
            f"os.rename(at({directory!r}), at({pick(DIRECTORIES[:2])!r}))",
            f"sorted(os.listdir(at({pick(['', *DIRECTORIES])!r})))",
            f"size_and_links(os.stat(at({name!r})))",
            f"whole({name!r})",
            f"os.truncate(at({name!r}), {self.span()[0]})",
            *[f"os.link(at({name!r}), at({other!r}))"] * self.has_links,
        ]
        pair.both(pick(calls))
        self.note_if_emptied(pair, f"os.stat(at({name!r}))")

    def open(self, pair, slot):
        flags = self.random.choice([os.O_RDONLY, os.O_WRONLY, os.O_RDWR, os.O_RDWR])
        for flag, chance in [
            (os.O_CREAT, 0.7),
            (os.O_TRUNC, 0.3),
            (os.O_APPEND, 0.2),
            (os.O_EXCL, 0.1),
        ]:
            flags |= flag * (flags != os.O_RDONLY and self.random.random() < chance)
        if (
            pair.both(f"keep(files, {slot}, os.open(at({self.random.choice(NAMES)!r}), {flags}))")
            is None
        ):
            pair.files[slot] = flags
            self.note_if_emptied(pair, f"os.fstat(files[{slot}])")

    def use_file(self, pair, slot):
        file, (offset, count), seed = f"files[{slot}]", self.span(), self.random.getrandbits(32)
        lock = self.random.choice(
            ["fcntl.LOCK_SH | fcntl.LOCK_NB", "fcntl.LOCK_EX | fcntl.LOCK_NB", "fcntl.LOCK_UN"]
        )
        call = self.random.choice(
            [
                f"os.write({file}, data({seed}, {count}))",
                f"os.pwrite({file}, data({seed}, {count}), {offset})",
                f"digest(os.read({file}, {count}))",
                f"digest(os.pread({file}, {count}, {offset}))",
                f"os.ftruncate({file}, {self.random.choice([0, offset, offset])})",
                f"size_and_links(os.fstat({file}))",
                f"os.fsync({file})",
                f"fcntl.flock({file}, {lock})",
                f"fcntl.lockf({file}, {lock}, {count}, {offset})",
                f"os.close(files.pop({slot}))",
                f"keep(maps, {slot}, mmap.mmap({file}, 0))",
            ]
        )
        if "mmap" in call and (slot in pair.maps or not pair.ask(1, f"os.fstat({file}).st_size")):
            return
        answer = pair.both(call)
        if "close" in call:
            del pair.files[slot]
        elif "mmap" in call and answer is None:
            pair.maps[slot] = True
        elif "truncate" in call:
            self.note_if_emptied(pair, f"os.fstat({file})")

    def use_map(self, pair, slot):
        mapped = f"maps[{slot}]"
        size = pair.ask(1, f"min({mapped}.size(), len({mapped}))")
        if not size or self.random.random() < 0.1:
            pair.both(f"maps.pop({slot}).close()")
            del pair.maps[slot]
            return
        start = self.random.randrange(size)
        end = min(size, start + self.span()[1])
        write = f"keep({mapped}, slice({start}, {end}), data({start}, {end - start}))"
        pair.both(self.random.choice([write, f"digest({mapped}[{start}:{end}])"]))

    def restart(self, how):
        for pair in self.pairs:
            self.sync(pair, only_emptied=how == "stop")
        order(how)
        for pair in self.pairs:
            pair.kill()
        order("mount")
        self.pairs = [Pair(self.roots) for _ in range(PROCESSES)]
        self.pairs[0].both("tree()")
        # A bucket has an empty directory only after an unmount.
        for directory in [*DIRECTORIES, "e/s"]:
            for root in self.roots:
                os.makedirs(f"{root}/{directory}", exist_ok=True)

    def step(self):
        number, slot, choice = (
            self.random.randrange(PROCESSES),
            self.random.randrange(SLOTS),
            self.random.random(),
        )
        pair = self.pairs[number]
        if choice < 0.001 and "--steady" not in sys.argv:
            self.restart(self.random.choice(["stop", "kill"]))
        elif choice < 0.008:
            RECENT.append(f"{pair.sides[0].pid} is killed")
            self.sync(pair, only_emptied=True)
            pair.kill()
            self.pairs[number] = Pair(self.roots)
        elif choice < 0.3:
            self.use_names(pair)
        elif choice < 0.45 and slot in pair.maps:
            self.use_map(pair, slot)
        elif slot in pair.files:
            self.use_file(pair, slot)
        else:
            self.open(pair, slot)


def order(text):
    RECENT.append(text)
    print(text, flush=True)
    input()


def main():
    mount, disk, seed, steps = sys.argv[1:5]
    model = Model([os.path.abspath(mount), os.path.abspath(disk)], seed, "--links" in sys.argv)
    try:
        for _ in range(int(steps)):
            model.step()
        if "--steady" in sys.argv:
            for pair in model.pairs:
                model.sync(pair, only_emptied=False)
            model.pairs[0].both("tree()")
        else:
            model.restart("stop")
    finally:
        for pair in model.pairs:
            pair.kill()


if __name__ == "__main__":
    main()
