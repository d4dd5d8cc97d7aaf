"""A disposable copy of this machine, for installing things on."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
CHECKOUT = HERE.parents[1]
# Tells a hang from a slow machine. No test measures speed.
HANG_SECONDS = 180
# The Python that runs the tests, which has PyTorch.
PYTHON = "/opt/python/bin/python"
PATH = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# What it may take to reach the Hub and the package registries.
INHERITED = ("HF_ENDPOINT", "SSL_CERT_", "PIP_", "HTTPS_PROXY", "NO_PROXY")


def eventually(condition):
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Machine:
    def __init__(self, init_pid):
        self.init_pid = init_pid

    def path(self, inside):
        return Path(f"/proc/{self.init_pid}/root{inside}")

    def write(self, inside, text):
        self.path(inside).parent.mkdir(parents=True, exist_ok=True)
        self.path(inside).write_text(text)

    def start(self, script, user="root", **options):
        variables = {k: v for k, v in os.environ.items() if k.upper().startswith(INHERITED)}
        home = "/root" if user == "root" else f"/home/{user}"
        variables |= {"PATH": PATH, "HOME": home, "AWS_EC2_METADATA_DISABLED": "true"}
        variables |= {"PYTHONDONTWRITEBYTECODE": "1"}
        command = ["nsenter", "--all", f"--target={self.init_pid}"]
        command += ["setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups"]
        command += ["bash", "-euo", "pipefail", "-c", f"cd; {script}"]
        options.setdefault("stdin", subprocess.DEVNULL)
        return subprocess.Popen(command, env=variables, text=True, **options)

    def attempt(self, script, user="root", seconds=HANG_SECONDS):
        """Gives the exit status, the output and the complaints."""
        process = self.start(script, user, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        output, complaints = process.communicate(timeout=seconds)
        return process.returncode, output.strip(), complaints.strip()

    def run(self, script, user="root", seconds=HANG_SECONDS):
        status, output, complaints = self.attempt(script, user, seconds)
        assert status == 0, f"{script}\n{output}\n{complaints}"
        return output

    def succeeds(self, script):
        return self.attempt(script)[0] == 0

    def mounts(self):
        table = Path(f"/proc/{self.init_pid}/mounts").read_text().splitlines()
        places = (row[1] for row in map(str.split, table) if row[2] == "fuse.tierio")
        return sorted(place.replace(r"\040", " ") for place in places)


def own_cgroups():
    """This process's control groups by their controllers, where version 2 has none."""
    table = [row.split() for row in Path("/proc/mounts").read_text().splitlines()]
    groups = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        kind, wanted = (
            ("cgroup", set(controllers.split(","))) if controllers else ("cgroup2", set())
        )
        for row in table:
            if row[2] == kind and wanted <= set(row[3].split(",")):
                groups.setdefault(controllers, Path(row[1] + path))
    return groups


@contextlib.contextmanager
def cgroup_under(parent):
    """For the machine to take as the root of its own."""
    group = Path(tempfile.mkdtemp(prefix="tierio-test-", dir=parent))
    try:
        for name in ["cpuset.cpus", "cpuset.mems"]:
            if (group / name).exists():
                (group / name).write_text((parent / name).read_text())
        yield group
    finally:
        eventually(lambda: not any(path.read_text() for path in group.rglob("cgroup.procs")))
        for directory, _, _ in os.walk(group, topdown=False):
            os.rmdir(directory)


@contextlib.contextmanager
def booted(*, systemd=False, cgroups=False, online=False, shared=None):
    """`shared` maps places inside to directories here. All its processes end with the block.

    With `cgroups` it has a group of its own in every hierarchy, and may mount those.
    """
    assert os.geteuid() == 0, "namespaces need root; use `make test-packaging`"
    shared = {"/opt/python": sys.base_prefix, **(shared or {})}
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="tierio-", dir="/var/tmp"))
        command = ["unshare", "--mount", "--pid", "--uts", "--ipc", "--kill-child"]
        command += [] if online else ["--net"]
        if systemd or cgroups:
            parents = own_cgroups()
            assert cgroups or "" in parents, "systemd needs cgroup2, which is not mounted"
            command += ["--cgroup"]
            for parent in parents.values() if cgroups else [parents[""]]:
                members = stack.enter_context(cgroup_under(parent)) / "cgroup.procs"
                command = ["sh", "-c", 'echo $$ >"$0" && exec "$@"', members, *command]
        command += [HERE / "machine.sh", scratch, CHECKOUT, "systemd" if systemd else "shell"]
        command += [path for inside, here in shared.items() for path in (here, inside)]
        parent = subprocess.Popen(
            command, env={"PATH": PATH}, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
        )
        stack.enter_context(parent)
        assert parent.stdout.readline() == b"up\n", "the machine did not start"
        machine = Machine(int(Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text()))
        # Its parent then returns once the kernel has ended everything else in there.
        stack.callback(lambda: parent.poll() is None and os.kill(machine.init_pid, signal.SIGKILL))
        if not online:
            machine.run("ip link set lo up")
        if systemd:
            eventually(lambda: machine.succeeds("systemctl is-active multi-user.target"))
        yield machine
