"""Runs the chart's pods in a machine, and calls the driver as a kubelet does."""

import json
import re
import shlex
import subprocess
import uuid
from urllib.parse import quote

import grpc
import yaml
from machine import CHECKOUT, HANG_SECONDS, eventually

CHART = CHECKOUT / "packaging/helm/tierio"
KUBELET = "/var/lib/kubelet"
SOCKET = f"{KUBELET}/plugins_registry/tierio@csi.sock"
PROPAGATION = {None: "rprivate", "HostToContainer": "rslave", "Bidirectional": "rshared"}
SINGLE_NODE_WRITER = 1


def render(**values):
    """Gives the chart's objects by their kind and name."""
    command = ["helm", "template", "tierio", CHART, "--namespace=tierio", "--values=-"]
    done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    objects = filter(None, yaml.safe_load_all(done.stdout))
    return {(one["kind"], one["metadata"]["name"]): one for one in objects}


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, value):
    """Encodes a field of a protocol buffer, by its number in the CSI specification."""
    if isinstance(value, dict):
        return b"".join(field(number, field(1, k) + field(2, v)) for k, v in value.items())
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    value = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(value)) + value


class Host:
    """Its files are under /home/NAME. Its pods have mounts of their own, and may have a network."""

    def __init__(self, machine, objects, name="host", network=None):
        self.machine, self.objects, self.name, self.network = machine, objects, name, network
        self.root, self.pods = f"/home/{name}", {}
        machine.run(f"mkdir -p {self.root}{KUBELET}/{{pods,plugins_registry}}")
        for key in ["pool", "metrics"]:
            machine.write(f"/srv/keys/{key}", f"a-dummy-key-for-{key}")

    def start(self, role, program="tierio"):
        pod = self.objects["DaemonSet", f"tierio-{role}"]["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        steps = [f"echo $$ >/run/{self.name}-{role}.pid"]
        # Only the volumes lead back to the host.
        steps += [f"mount --make-private {path}" for path in ["/", "/dev/shm", "/var/lib/tierio"]]
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        for mount in container["volumeMounts"]:
            volume, place = volumes[mount["name"]], mount["mountPath"]
            source = self.root + volume["hostPath"]["path"] if "hostPath" in volume else "/srv/keys"
            propagation = PROPAGATION[mount.get("mountPropagation")]
            steps += [f"mkdir -p {source} {place}", f"mount --rbind {source} {place}"]
            steps += [f"mount --make-{propagation} {place}"]
        steps += ["mount --make-rprivate /home", "umount --lazy /home"]
        variables = {one["name"]: one.get("value", self.name) for one in container["env"]}
        assert container["command"] == ["tierio"]
        words = [re.sub(r"\$\((\w+)\)", lambda m: variables[m[1]], w) for w in container["args"]]
        steps += ["exec " + shlex.join(["env", *map("=".join, variables.items()), program, *words])]
        enter = f"nsenter --net=/run/netns/{self.network}" if self.network else ""
        script = shlex.quote("\n".join(steps))
        self.pods[role] = process = self.machine.start(
            f"exec {enter} unshare --mount --propagation unchanged sh -ec {script}"
        )
        is_up = {
            "node": lambda: self.machine.succeeds(self.tierio("stats")),
            "driver": self.answers,
        }
        eventually(lambda: process.poll() is not None or is_up[role]())
        assert process.poll() is None

    def stop(self, role, signal):
        self.machine.run(f"kill -{signal} $(</run/{self.name}-{role}.pid)")
        return self.pods[role].wait(HANG_SECONDS)

    def tierio(self, arguments):
        return f"tierio --cache-dir {self.root}/var/lib/tierio {arguments}"

    def stats(self):
        return json.loads(self.machine.run(self.tierio("stats --json")))

    def call(self, method, request=b"", seconds=HANG_SECONDS):
        """The kubelet connects for each call, and names the socket itself only as it registers."""
        is_registration = method.startswith("pluginregistration")
        authority = quote(SOCKET, safe="@") if is_registration else "localhost"
        options = [("grpc.default_authority", authority), ("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(
            f"unix:{self.machine.path(self.root + SOCKET)}", options
        ) as link:
            return link.unary_unary(f"/{method}")(request, timeout=seconds)

    def answers(self):
        try:
            return bool(self.call("csi.v1.Identity/GetPluginInfo"))
        except grpc.RpcError:
            return False


class Volume:
    """One pod's volume. `path` is where the host has it."""

    def __init__(self, host, attributes, secrets=None, *, namespace="team", inline=True):
        self.host, self.secrets, pod = host, secrets or {}, str(uuid.uuid4())
        about = {"pod.namespace": namespace, "pod.uid": pod, "ephemeral": str(inline).lower()}
        self.attributes = attributes | {f"csi.storage.k8s.io/{k}": v for k, v in about.items()}
        folder = f"{KUBELET}/pods/{pod}/volumes/kubernetes.io~csi/volume"
        self.id, self.target = f"csi-{pod}", f"{folder}/mount"
        self.path = host.root + self.target
        host.machine.path(host.root + folder).mkdir(parents=True)

    def publish(self, *, read_only=False, **options):
        self.host.call("csi.v1.Node/NodeGetCapabilities")
        capability = field(2, b"") + field(3, field(1, SINGLE_NODE_WRITER))
        request = field(1, self.id) + field(4, self.target) + field(5, capability)
        request += field(6, int(read_only)) + field(7, self.secrets) + field(8, self.attributes)
        self.host.call("csi.v1.Node/NodePublishVolume", request, **options)
        return self

    def unpublish(self, **options):
        request = field(1, self.id) + field(2, self.target)
        self.host.call("csi.v1.Node/NodeUnpublishVolume", request, **options)
        assert not self.host.machine.path(self.path).exists()

    def attempt(self, script):
        """Runs a script in the volume, as a user without privileges."""
        return self.host.machine.attempt(f"cd {self.path}; {script}", "ordinary")

    def run(self, script):
        return self.host.machine.run(f"cd {self.path}; {script}", "ordinary")
