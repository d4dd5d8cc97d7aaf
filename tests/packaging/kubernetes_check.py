"""The chart and our image in a real cluster. `make test-kubernetes` runs it, and CI does not."""

import json
import tempfile
import zipfile
from pathlib import Path

import images
import minio
import pytest
import torch
import yaml
from cluster import ADDRESS, running
from machine import CHECKOUT, HERE, eventually
from transformers import LlamaConfig, LlamaForCausalLM

SERVER = f"http://{ADDRESS}:{minio.PORT}"
VALUES = {
    "settings": {"memory": "512M", "disk": "4G"},
    "tenants": {"*": {"memory": "128M", "disk": "256M"}},
    "allowedServers": [SERVER],
    "directories": ["/opt/python"],
    "resources": {"node": {"requests": {"cpu": "10m"}}},
}
USER = 1000
NODE = "--namespace tierio daemonset/tierio-node"


def kubernetes_object(kind, name, **fields):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}


def pod(name, command, volumes):
    """Each volume is mounted under its name."""
    container = {
        "name": "job",
        "image": "tierio:0.1.0",
        "command": command,
        "env": [
            {"name": "TIERIO_SOCKET", "value": "/tierio/tierio.sock"},
            {"name": "PYTHONPATH", "value": "/models/site"},
            {"name": "USER", "value": "engine"},
            {"name": "HOME", "value": "/tmp"},
        ],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [{"name": one, "mountPath": f"/{one}"} for one in volumes],
    }
    context = {"runAsNonRoot": True, "runAsUser": USER, "runAsGroup": USER}
    spec = {
        "containers": [container],
        "volumes": [{"name": one, **source} for one, source in volumes.items()],
        "securityContext": context | {"seccompProfile": {"type": "RuntimeDefault"}},
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": 1,
    }
    return kubernetes_object("Pod", name, spec=spec)


def inline(**attributes):
    secret = {"nodePublishSecretRef": {"name": "bucket"}} if attributes else {}
    return {"csi": {"driver": "tierio", "volumeAttributes": attributes, **secret}}


def workload():
    claim = {"accessModes": ["ReadOnlyMany"], "storageClassName": ""}
    python = {"driver": "tierio", "volumeHandle": "python"}
    python["volumeAttributes"] = {"origin": "/opt/python"}
    volumes = {
        "python": {"persistentVolumeClaim": {"claimName": "python"}},
        "models": inline(origin="s3://bucket/models"),
        "output": inline(origin="s3://bucket/output", write="back", owner=f"{USER}:{USER}"),
        "tierio": inline(),
    }
    size = {"storage": "1Gi"}
    return [
        kubernetes_object("Secret", "bucket", stringData=minio.KEYS | {"AWS_ENDPOINT_URL": SERVER}),
        kubernetes_object(
            "PersistentVolume", "python", spec=claim | {"capacity": size, "csi": python}
        ),
        kubernetes_object(
            "PersistentVolumeClaim", "python", spec=claim | {"resources": {"requests": size}}
        ),
        pod("engine", ["/python/bin/python", "/models/job.py"], volumes),
        pod("refused", ["true"], {"host": inline(origin="/opt/python")}),
    ]


def fill(folder):
    """Makes a model and what it answers, and adds our wheel and the job."""
    torch.manual_seed(1)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes)).eval()
    prompt = torch.randint(10, 30000, (1, 600))
    output = model.generate(prompt, max_new_tokens=4, do_sample=False)
    model.save_pretrained(folder / "model")
    expected = {"prompt": prompt[0].tolist(), "output": output[0].tolist()}
    (folder / "model/expected.json").write_text(json.dumps(expected))
    (folder / "unread").write_bytes(b"".join(n.to_bytes(8) * 512 for n in range(4096)))
    (folder / "job.py").write_text((HERE / "pod_job.py").read_text())
    (wheel,) = (CHECKOUT / "target/wheels").glob("*.whl")
    zipfile.ZipFile(wheel).extractall(folder / "site")


def rounds(cluster):
    lines = cluster.run("kubectl logs engine || true").splitlines()
    return [json.loads(line) for line in lines if line.startswith("{")]


def await_more_rounds(cluster):
    before = len(rounds(cluster))
    eventually(lambda: len(rounds(cluster)) > before + 2)


def restarts(cluster):
    return cluster.get("pod engine")["status"]["containerStatuses"][0]["restartCount"]


def stats(cluster):
    return json.loads(cluster.run(f"kubectl exec {NODE} -- tierio stats --json"))


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(prefix="tierio-", dir="/var/tmp") as name:
        yield Path(name)


def install(cluster):
    fill(cluster.machine.path("/home/models"))
    minio.start(cluster.machine)
    cluster.run(minio.rclone("copy /home/models minio:bucket/models"))
    cluster.run(minio.rclone("touch minio:bucket/output/.keep"))
    cluster.helm(VALUES)
    cluster.run("kubectl label namespace default pod-security.kubernetes.io/enforce=restricted")
    cluster.apply(*workload())


def upgrade(cluster):
    def pods():
        return {one["metadata"]["name"] for one in cluster.get("pods --namespace tierio")["items"]}

    before, keys = pods(), cluster.get("secret --namespace tierio tierio-keys")["data"]
    cluster.helm(VALUES | {"image": {"tag": "next"}})
    assert [name.startswith("tierio-node") for name in pods() & before] == [True]
    assert cluster.get("secret --namespace tierio tierio-keys")["data"] == keys
    await_program(cluster)


def await_program(cluster):
    """Waits until the node runs the program of the driver's image."""
    compare = "cmp /usr/bin/tierio /proc/{}/exe"
    driver = "kubectl exec --namespace tierio daemonset/tierio-driver --"
    eventually(
        lambda: cluster.succeeds(f"{driver} {compare.format(stats(cluster)['node']['pid'])}")
    )


def test_a_pod_without_privileges_goes_on_through_an_upgrade_and_comes_back_after_a_reboot(folder):
    (archives := folder / "images").mkdir()
    images.build(archives)
    with running(folder, archives) as cluster:
        install(cluster)
        await_more_rounds(cluster)
        first, *later = (one["reused"] for one in rounds(cluster))
        assert first == 0 and min(later) >= 512
        assert "may not name a directory" in cluster.run("kubectl events --for pod/refused")
        eventually(lambda: [one["up"] for one in stats(cluster)["pool"]["members"]] == [True])
        example = (CHECKOUT / "examples/vllm.yaml").read_text()
        assert all(yaml.safe_load_all(example))
        cluster.machine.write("/srv/vllm.yaml", example)
        cluster.run("kubectl apply --dry-run=server --warnings-as-errors --filename /srv/vllm.yaml")

        upgrade(cluster)
        await_more_rounds(cluster)
        # The program that the node now runs has lost its container.
        cluster.run(
            "kubectl delete pods --namespace tierio --selector app.kubernetes.io/component=driver"
        )
        cluster.run(f"kill -KILL {stats(cluster)['node']['pid']}")
        await_more_rounds(cluster)
        assert restarts(cluster) == 0 and rounds(cluster)[-1]["reused"] >= 512
        cluster.run("kubectl exec engine -- tierio kv flush")

    with running(folder, archives) as cluster:
        minio.start(cluster.machine)
        eventually(lambda: restarts(cluster) > 0 and rounds(cluster))
        assert rounds(cluster)[0]["reused"] >= 512
        await_program(cluster)

        # The kubelet restarts the job, whose files have died, on the mounts of the next node.
        before = restarts(cluster)
        cluster.run(
            "kubectl delete pods --namespace tierio --selector app.kubernetes.io/component=node"
        )
        eventually(lambda: restarts(cluster) > before and rounds(cluster))
        await_more_rounds(cluster)

        last = rounds(cluster)[-1]["round"]
        cluster.run("kubectl delete pods engine refused")
        assert int(cluster.run(minio.rclone("cat minio:bucket/output/rounds")).split()[-1]) >= last
        eventually(lambda: cluster.machine.mounts() == [])
