"""A real cluster of one machine: API server, controllers, kubelet, containerd and DNS."""

import contextlib
import json
import shlex

from images import HOME
from kubelet import CHART
from machine import booted, eventually, own_cgroups

ADDRESS = "10.0.0.254"
# They have this path for their libraries, so it is the same in the machine.
TOOLS = HOME / "tools"
CONFIG = "/etc/kubernetes/admin.json"
# These are kept when the machine boots again.
KEPT = ["/var/lib/kubelet", "/var/lib/containerd", "/var/lib/etcd", "/var/lib/tierio", "/var/log"]
KEPT += ["/etc/kubernetes", "/home/minio"]
SETUP = f"export PATH={TOOLS}/bin:{TOOLS}/debian/usr/bin:/opt/python/bin:$PATH KUBECONFIG={CONFIG}"

KUBECONFIG = {
    "apiVersion": "v1",
    "kind": "Config",
    "current-context": "test",
    "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    "users": [{"name": "test", "user": {"token": "dummy"}}],
    "clusters": [
        {
            "name": "test",
            "cluster": {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True},
        }
    ],
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "clusterDNS": [ADDRESS],
    "clusterDomain": "cluster.local",
    "resolvConf": "",
    "cgroupDriver": "cgroupfs",
    "evictionHard": {"memory.available": "1Mi"},
    "imageGCHighThresholdPercent": 100,
    "failSwapOn": False,
    "makeIPTablesUtilChains": False,
    "oomScoreAdj": 0,
    "syncFrequency": "5s",
}
# The kubelet sets these for the whole kernel, so it gets plain files in their place.
KERNEL_SETTINGS = "vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops,keys/root_max*}"
CONTAINERD = f"""
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "pause:1"
restrict_oom_score_adj = true
disable_apparmor = true
cni.bin_dir = "{TOOLS}/debian/usr/lib/cni"
"""
NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [
        {
            "type": "bridge",
            "bridge": "pods",
            "ipam": {"type": "host-local", "subnet": "10.0.0.0/24", "gateway": ADDRESS},
        }
    ],
}
SERVICES = {
    "etcd": "etcd --data-dir /var/lib/etcd --unsafe-no-fsync",
    "containerd": "containerd --config /etc/containerd.toml",
    "apiserver": f"""kube-apiserver --etcd-servers http://127.0.0.1:2379 --allow-privileged
        --advertise-address {ADDRESS} --service-cluster-ip-range 10.1.0.0/24
        --cert-dir /etc/kubernetes --token-auth-file /etc/tokens.csv
        --kubelet-preferred-address-types InternalIP --service-account-issuer test
        --service-account-key-file /etc/kubernetes/accounts.key
        --service-account-signing-key-file /etc/kubernetes/accounts.key""",
    "controllers": f"kube-controller-manager --kubeconfig {CONFIG} --leader-elect=false",
    "scheduler": f"kube-scheduler --kubeconfig {CONFIG} --leader-elect=false",
    "dns": "coredns -conf /etc/Corefile",
    "kubelet": f"""kubelet --config /etc/kubelet.json --kubeconfig {CONFIG} --node-ip {ADDRESS}
        --hostname-override machine""",
}


class Cluster:
    def __init__(self, machine):
        self.machine = machine

    def run(self, script):
        return self.machine.run(f"{SETUP}; {script}", seconds=600)

    def succeeds(self, script):
        return self.machine.succeeds(f"{SETUP}; {script}")

    def start(self, *services):
        for name in services:
            self.run(f"""
                # Entering the machine does not put a process in its control groups.
                echo $$ | tee /sys/fs/cgroup/*/cgroup.procs
                {" ".join(SERVICES[name].split())} >>/var/log/{name}.log 2>&1 &
            """)

    def apply(self, *objects):
        everything = {"apiVersion": "v1", "kind": "List", "items": objects}
        self.run(f"kubectl apply --filename - <<<{shlex.quote(json.dumps(everything))}")

    def get(self, what):
        return json.loads(self.run(f"kubectl get {what} --output json"))

    def helm(self, values):
        """Installs or upgrades the chart, and waits for its driver."""
        self.run(f"""
            helm upgrade --install tierio /srv/chart --namespace tierio --create-namespace \
                --values - <<<{shlex.quote(json.dumps(values))}
            kubectl --namespace tierio rollout status daemonset/tierio-driver --timeout 3m
        """)


def mount_cgroups(machine):
    hierarchies = [controllers for controllers in own_cgroups() if controllers]
    assert hierarchies, "the cluster has only been set up for control groups of version 1"
    machine.run("mount --types tmpfs cgroups /sys/fs/cgroup")
    for controllers in hierarchies:
        place = f"/sys/fs/cgroup/{controllers.removeprefix('name=')}"
        options = f"none,{controllers}" if controllers.startswith("name=") else controllers
        machine.run(f"mount --mkdir --types cgroup --options {options} cgroup {place}")


@contextlib.contextmanager
def running(folder, images):
    """Boots a machine that keeps its state in `folder`. The block's end is a power cut."""
    shared = {place: folder / place.strip("/").replace("/", "-") for place in KEPT}
    for path in shared.values():
        path.mkdir(exist_ok=True)
    shared |= {TOOLS: TOOLS, "/srv/images": images, "/srv/chart": CHART}
    with booted(cgroups=True, shared=shared) as machine:
        mount_cgroups(machine)
        machine.write(CONFIG, json.dumps(KUBECONFIG))
        machine.write("/etc/kubelet.json", json.dumps(KUBELET))
        machine.write("/etc/containerd.toml", CONTAINERD)
        machine.write("/etc/cni/net.d/pods.conflist", json.dumps(NETWORK))
        machine.write("/etc/tokens.csv", "dummy,admin,admin,system:masters\n")
        machine.write(
            "/etc/Corefile", f". {{\nkubernetes cluster.local {{\nkubeconfig {CONFIG}\n}}\n}}"
        )
        machine.run(f"""
            # These settings are those of the machine's own network namespace.
            mount --bind /proc/sys/net /proc/sys/net
            mount --options remount,bind,rw /proc/sys/net
            mount --mkdir --types devpts --options newinstance devpts /dev/pts
            for setting in $(cd /proc/sys; ls {KERNEL_SETTINGS}); do
                install -D /proc/sys/$setting /run/settings/$setting
                mount --bind /run/settings/$setting /proc/sys/$setting
            done
            # The kubelet insists on the kernel's log, which is the real machine's.
            ln --symbolic null /dev/kmsg
            ip link add pods up address 02:00:00:00:00:01 type bridge
            ip address add {ADDRESS}/24 dev pods
            cd /etc/kubernetes
            [[ -e accounts.key ]] || openssl genrsa -out accounts.key
        """)
        cluster = Cluster(machine)
        cluster.start("etcd", "containerd", "apiserver")
        eventually(lambda: cluster.succeeds("kubectl get --raw /readyz"))
        cluster.start("controllers", "scheduler", "dns")
        if not cluster.run("ctr --namespace k8s.io images ls --quiet"):
            cluster.run(
                "for one in /srv/images/*; do ctr --namespace k8s.io images import $one; done"
            )
        cluster.start("kubelet")
        eventually(lambda: cluster.succeeds("kubectl wait --for condition=Ready node/machine"))
        yield cluster
