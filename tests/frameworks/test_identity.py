"""What the adapters know weights by, and which releases of the frameworks they take."""

import mmap
import os
import shutil
import subprocess
import sys
from pathlib import Path

import blake3
import pytest
from serving import PROGRAM
from tierio._identity import WeightFiles
from tierio._native import FileVersion
from tierio._versions import SUPPORTED

from benches.bucket import bucket_environment, slow_bucket

SIZE = 8 << 20


@pytest.fixture
def cache_dir(new_server):
    return new_server().cache_dir


@pytest.fixture
def weights(cache_dir):
    """On a disk, which the usual temporary directory may not be."""
    path = cache_dir.with_name("models") / "model.safetensors"
    path.parent.mkdir()
    path.write_bytes(os.urandom(SIZE))
    return path


def digest_and_reads(path, cache_dir):
    """How many times over this process read the file."""

    def read_bytes():
        return int(Path("/proc/self/io").read_text().split()[1])

    before = read_bytes()
    return FileVersion(path).digest(cache_dir, None), (read_bytes() - before) // SIZE


def test_a_file_is_hashed_whole_and_once(weights, cache_dir):
    expected = blake3.blake3(weights.read_bytes()).digest()
    assert digest_and_reads(weights, cache_dir) == (expected, 1)
    assert digest_and_reads(weights, cache_dir) == (expected, 0)
    (record,) = (cache_dir / "digests").iterdir()
    for damaged in (b"", bytes(64), record.read_bytes()[:40]):
        record.write_bytes(damaged)
        assert digest_and_reads(weights, cache_dir) == (expected, 1)
    # Where nothing can be remembered, it is only slower.
    assert digest_and_reads(weights, weights / "no directory") == (expected, 1)


@pytest.mark.parametrize("in_memory", [False, True])
def test_no_write_goes_unseen(weights, cache_dir, network, in_memory):
    path = Path(shutil.copy(weights, "/dev/shm")) if in_memory else weights
    dates = path.stat()
    with path.open("r+b", buffering=0) as file, mmap.mmap(file.fileno(), 0) as mapped:
        for number in range(8):
            if number % 4:
                mapped[SIZE // 2] ^= number
            else:
                os.pwrite(file.fileno(), b"%d" % number, 7)
                os.utime(path, ns=(dates.st_atime_ns, dates.st_mtime_ns))
            assert digest_and_reads(path, cache_dir)[0] == blake3.blake3(mapped).digest()


def test_files_that_change_while_they_are_loaded_have_no_digest(weights, cache_dir):
    config = weights.with_name("config.json")
    config.write_text("{}")
    first = WeightFiles([weights]).digest(cache_dir)
    weights.with_name("tokenizer_config.json").write_text("{}")
    noted = WeightFiles([weights])
    assert noted.digest(cache_dir) == first
    config.write_text("[]")
    assert noted.digest(cache_dir) is None and not noted.is_current()
    assert WeightFiles([weights]).digest(cache_dir) not in (None, first)


@pytest.mark.parametrize("flags", [[], ["--write", "through"]])
def test_a_mount_of_a_bucket_is_not_read(mounts, weights, cache_dir, flags, tmp_path):
    def run(*arguments):
        command = [PROGRAM, "--cache-dir", mounts.server.cache_dir, *arguments]
        return subprocess.check_output(command, env=bucket_environment(bucket.url, tmp_path))

    with slow_bucket(weights.parents[1]) as bucket:
        digests = []
        for number in range(3):
            if number == 2:
                weights.write_bytes(os.urandom(SIZE))
            mountpoint = tmp_path / str(number)
            mounts.origins[mountpoint] = None
            run("mount", "s3://models", mountpoint, *flags)
            digest, reads = digest_and_reads(mountpoint / weights.name, cache_dir)
            assert reads == 0
            digests.append((digest, run("digest", mountpoint / weights.name)))
    assert digests[0] == digests[1]
    assert digests[1][0] != digests[2][0] and digests[1][1] != digests[2][1]


def test_a_mount_of_a_directory_agrees_with_the_directory(mounts, weights, cache_dir):
    expected = blake3.blake3(weights.read_bytes()).digest()
    for reads in (1, 0):
        mounted = mounts.add(weights.parent) / weights.name
        assert digest_and_reads(mounted, cache_dir) == (expected, reads)
    value = Path(shutil.copy(weights, mounts.add("kv://weights")))
    assert digest_and_reads(value, cache_dir) == (expected, 1)


@pytest.mark.parametrize("name", ["missing", "."])
def test_the_command_names_what_it_cannot_read(cache_dir, name):
    command = [PROGRAM, "digest", "--cache-dir", cache_dir, name]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode and not done.stdout and f'cannot open "{name}"' in done.stderr


@pytest.mark.parametrize(
    ("framework", "module", "versions"),
    [
        ("vLLM", "vllm", ["0.31.9", "0.37.0.dev3+g1234567", "dev"]),
        ("LMCache", "lmcache", ["0.5.5", "0.5.8", "0.6.0"]),
    ],
)
def test_another_release_is_refused_in_one_line(tmp_path, framework, module, versions):
    for version in versions:
        (tmp_path / f"{module}.py").write_text(f"__version__ = {version!r}")
        command = [sys.executable, "-B", "-c", f"import tierio.{module}"]
        said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
        first, last = (".".join(map(str, end)) for end in SUPPORTED[framework])
        assert said.endswith(f"works with {framework} {first} to {last}, and this is {version}\n")


@pytest.mark.parametrize(("end", "list_name"), [(0, "oldest"), (1, "newest")])
def test_the_tests_run_on_both_ends_of_each_range(end, list_name):
    pins = (Path(__file__).parent / f"requirements/{list_name}.txt").read_text().replace("-cpu", "")
    for framework, ends in SUPPORTED.items():
        assert f"\n{framework.lower()}=={'.'.join(map(str, ends[end]))}" in pins
