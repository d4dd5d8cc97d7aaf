"""The DaemonSet's own command, variables and volumes, run as a kubelet would run them."""

import json
import re
import shlex
import subprocess

import yaml
from machine import CHECKOUT, eventually

MANIFEST = CHECKOUT / "packaging/kubernetes/tierio.yaml"
OBJECTS = {one["kind"]: one for one in yaml.safe_load_all(MANIFEST.read_text())}
POD = OBJECTS["DaemonSet"]["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
NAMESPACE = OBJECTS["DaemonSet"]["metadata"]["namespace"]
PROPAGATION = {None: "rprivate", "Bidirectional": "rshared"}
MODELS = "/mnt/tierio/models"
WEIGHT_BYTES = 8 << 20


def expand(text, variables):
    return re.sub(r"\$\((\w+)\)", lambda reference: variables[reference[1]], text)


def command_line():
    variables = OBJECTS["ConfigMap"]["data"] | {"ORIGIN": "/srv/origin"}
    for entry in CONTAINER["env"]:
        if "valueFrom" in entry:
            assert entry["valueFrom"] == {"fieldRef": {"fieldPath": "metadata.namespace"}}
        variables[entry["name"]] = expand(entry.get("value", NAMESPACE), variables)
    words = [expand(word, variables) for word in CONTAINER["command"] + CONTAINER["args"]]
    return shlex.join(["env", *map("=".join, variables.items()), *words])


class Host:
    """Its files are under /home/NAME, and its pod has a network and mounts of its own."""

    def __init__(self, machine, number):
        self.machine, self.name, self.address = machine, f"host{number}", f"10.0.0.{number}"
        self.root = f"/home/{self.name}"
        machine.run(f"""
            ip netns add {self.name}
            ip link add {self.name} up master pods type veth peer eth0 netns {self.name}
            ip -n {self.name} address add {self.address}/24 dev eth0
            ip -n {self.name} link set eth0 up
            ip -n {self.name} link set lo up
        """)

    def start_pod(self):
        steps = [f"echo $$ >/run/{self.name}.pid"]
        volumes = {volume["name"]: volume for volume in POD["volumes"]}
        # Only the volumes lead back to the host.
        steps += [f"mount --make-private {path}" for path in ["/", "/dev/shm", "/var/lib/tierio"]]
        for mount in CONTAINER["volumeMounts"]:
            volume, place = volumes[mount["name"]], mount["mountPath"]
            source = self.root + volume["hostPath"]["path"] if "hostPath" in volume else "/srv/keys"
            propagation = PROPAGATION[mount.get("mountPropagation")]
            steps += [f"mkdir -p {source} {place}", f"mount --rbind {source} {place}"]
            steps += [f"mount --make-{propagation} {place}"]
        script = shlex.quote("\n".join([*steps, f"exec {command_line()}"]))
        enter = f"nsenter --net=/run/netns/{self.name} unshare --mount --propagation unchanged"
        self.pod = self.machine.start(f"exec {enter} sh -ec {script}", stdout=subprocess.DEVNULL)
        eventually(lambda: self.is_ready() or self.pod.poll() is not None)
        assert self.pod.poll() is None

    def is_ready(self):
        probe = CONTAINER["readinessProbe"]["httpGet"]
        (port,) = (p["containerPort"] for p in CONTAINER["ports"] if p["name"] == probe["port"])
        url = f"http://{self.address}:{port}{probe['path']}"
        return self.machine.succeeds(f"curl --noproxy '*' --fail {url}")

    def stop_pod(self, signal):
        self.machine.run(f"kill -{signal} $(</run/{self.name}.pid)")
        eventually(lambda: self.pod.poll() is not None)
        return self.pod.returncode

    def stats(self):
        command = f"tierio stats --json --cache-dir {self.root}/var/lib/tierio"
        return json.loads(self.machine.run(command))

    def members_up(self):
        return sum(member["up"] for member in self.stats()["pool"]["members"])

    def read_weights(self):
        self.machine.run(f"cmp /srv/origin/weights {self.root}{MODELS}/weights", "ordinary")


def test_pods_find_each_other_and_their_hosts_get_the_mount(boot):
    machine = boot()
    machine.run(f"head -c {WEIGHT_BYTES} /dev/urandom >/srv/origin/weights")
    machine.run("ip link add pods up type bridge; ip address add 10.0.0.254/24 dev pods")
    for key in ["pool", "metrics"]:
        machine.write(f"/srv/keys/{key}", f"a-dummy-key-for-{key}")
    first, second = hosts = [Host(machine, 1), Host(machine, 2)]
    # What the cluster's DNS answers for a headless Service.
    assert OBJECTS["Service"]["spec"]["clusterIP"] == "None"
    name = f"{OBJECTS['Service']['metadata']['name']}.{NAMESPACE}.svc"
    machine.write("/etc/hosts", "".join(f"{host.address} {name}\n" for host in hosts))
    machine.write("/etc/host.conf", "multi on\n")

    for host in hosts:
        host.start_pod()
    assert machine.mounts() == [host.root + MODELS for host in hosts]
    eventually(lambda: first.members_up() == second.members_up() == 2)
    for host in hosts:
        host.read_weights()
    fetched = [host.stats()["mounts"][0]["origin"]["fetched_bytes"] for host in hosts]
    assert fetched[0] == WEIGHT_BYTES > fetched[1]

    # The dead mount stays on the host, and the next pod has to replace it.
    second.stop_pod("KILL")
    second.start_pod()
    second.read_weights()
    assert [host.stop_pod("TERM") for host in hosts] == [0, 0]
    assert machine.mounts() == []
