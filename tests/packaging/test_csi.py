"""The chart's own commands, variables and volumes, under the calls that a kubelet makes."""

import json
import re
import subprocess
import tomllib
from concurrent.futures import ThreadPoolExecutor

import grpc
import minio
import pytest
from grpc import StatusCode
from kubelet import CHART, SOCKET, Host, Volume, field, render
from machine import CHECKOUT, eventually

SERVER = f"http://127.0.0.1:{minio.PORT}"
KEYS = minio.KEYS | {"AWS_ENDPOINT_URL": SERVER}
MODEL = {"origin": "s3://bucket/model"}
WEIGHT_BYTES = 8 << 20
VALUES = {
    "settings": {"memory": "128M", "disk": 1_000_000_000},
    "tenants": {"*": {"memory": "32M", "disk": "64M"}},
    "directories": ["/srv/origin"],
}
KV = "TIERIO_SOCKET=$PWD/tierio.sock tierio kv"


@pytest.fixture
def host(boot):
    machine = boot()
    minio.start(machine)
    machine.run(f"head -c {WEIGHT_BYTES} /dev/urandom >/srv/weights")
    machine.run(minio.rclone("copyto /srv/weights minio:bucket/model/weights"))
    role = [{"name": name, "value": value} for name, value in KEYS.items()]
    host = Host(
        machine, render(**VALUES, allowedServers=[SERVER], pool={"enabled": False}, env=role)
    )
    host.start("node")
    host.start("driver")
    return host


def failure(call, code, *words):
    with pytest.raises(grpc.RpcError) as caught:
        call()
    details = caught.value.details()
    assert caught.value.code() == code and all(word in details for word in words), details
    assert minio.PASSWORD not in details


def until_done(call):
    """Repeats a call that fails for now, as the kubelet does."""

    def is_done():
        try:
            call()
        except grpc.RpcError as error:
            assert error.code() in [StatusCode.ABORTED, StatusCode.UNAVAILABLE], error.details()
            return False
        return True

    eventually(is_done)


def start_paused(host, first, then):
    """Returns once a user's shell has run `first`. A line of input makes it go on with `then`."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = host.machine.start(f"{first}; echo; read; {then}", "ordinary", **pipes)
    process.stdout.readline()
    return process


def assert_nothing_is_mounted(host):
    eventually(lambda: host.machine.mounts() == host.stats()["mounts"] == [])
    assert host.machine.run(f"ls {host.root}/var/lib/kubelet/plugins/tierio/mounts") == ""


def test_the_chart_is_valid_and_of_this_release():
    subprocess.run(["helm", "lint", "--quiet", "--strict", CHART], check=True)
    version = tomllib.loads((CHECKOUT / "Cargo.toml").read_text())["workspace"]["package"][
        "version"
    ]
    objects = render(metrics={"podMonitor": True}, keysSecret="own")
    for role in ["node", "driver"]:
        pod = objects["DaemonSet", f"tierio-{role}"]["spec"]["template"]["spec"]
        assert pod["containers"][0]["image"] == f"tierio:{version}"
    (endpoint,) = objects["PodMonitor", "tierio"]["spec"]["podMetricsEndpoints"]
    assert endpoint["authorization"]["credentials"]["name"] == "own"
    assert json.loads(objects["ConfigMap", "tierio-dashboard"]["data"]["tierio.json"])["panels"]
    with pytest.raises(AssertionError, match="allowedServer"):
        render(allowedServer=[SERVER])


def test_the_chart_takes_every_setting_that_it_does_not_fix_and_no_other(boot):
    options = set(re.findall(r"^ +--([a-z-]+)", boot().run("tierio serve --help"), re.MULTILINE))
    fixed = {"cache-dir", "config", "device-wipe", "metrics", "metrics-key-file"}
    assert "memory" in options and render(settings=dict.fromkeys(options - fixed, "1"))
    with pytest.raises(AssertionError, match="memroy"):
        render(settings={"memroy": "1G"})


def test_pods_share_one_mount_which_ends_with_the_last(host):
    registration = field(1, "CSIPlugin") + field(2, "tierio") + field(4, "1.0.0")
    assert host.call("pluginregistration.Registration/GetInfo") == registration
    assert host.call("csi.v1.Node/NodeGetInfo") == field(1, host.name)
    host.call("pluginregistration.Registration/NotifyRegistrationStatus", field(1, 1))
    failure(lambda: host.call("csi.v1.Node/NodeStageVolume"), StatusCode.UNIMPLEMENTED)

    volumes = [Volume(host, MODEL, KEYS) for _ in range(6)]
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda volume: volume.publish().publish(), volumes))
    assert len(host.stats()["mounts"]) == 1 and len(host.machine.mounts()) == 7
    volumes.append(Volume(host, MODEL, KEYS, namespace="other", inline=False).publish())
    for volume in volumes:
        volume.run("cmp weights /srv/weights")
    fetched = sorted(mount["origin"]["fetched_bytes"] for mount in host.stats()["mounts"])
    assert fetched == [0, WEIGHT_BYTES]
    assert "Read-only" in host.machine.attempt(f"touch {volumes[0].path}/new")[2]

    # That others have the file does not let a pod in.
    wrong = Volume(host, MODEL, KEYS | {"AWS_SECRET_ACCESS_KEY": "wrong"})
    failure(wrong.publish, StatusCode.UNAVAILABLE, "cannot mount s3://bucket/model")
    volumes[0].secrets = wrong.secrets
    volumes[0].publish()
    for volume in [wrong, *reversed(volumes)]:
        volumes[0].run("cmp weights /srv/weights")
        volume.unpublish()
        volume.unpublish()
    assert_nothing_is_mounted(host)
    assert host.stop("driver", "TERM") == host.stop("node", "TERM") == 0
    assert not host.machine.path(host.root + SOCKET).exists()


def test_a_pod_gets_only_what_the_administrator_allows(host):
    unlisted = "http://127.0.0.1:9730"
    google = {"type": "service_account", "token_uri": unlisted}
    exchanged = {"type": "external_account", "credential_source": {"file": "/srv/keys/pool"}}
    for attributes, secrets, words in [
        ({"origin": "/srv/origin"}, {}, "may not name a directory"),
        ({"origin": "srv/origin"}, {}, "may not name a directory"),
        ({"origin": "kv://model"}, {}, "the node's own KV"),
        ({"tenant": "other"}, {}, "may not use the tenant other"),
        ({"tenant": "../other"}, {}, "no tenant's name"),
        (MODEL | {"credentials": "node"}, {}, "the node's credentials"),
        ({"origin": f"{unlisted}/ready"}, {}, "allowedServers"),
        ({"origin": "oci://127.0.0.1:9730/model"}, {".dockerconfigjson": "{}"}, "allowedServers"),
        (MODEL | {"AWS_ENDPOINT_URL": unlisted}, KEYS, "allowedServers"),
        (MODEL, KEYS | {"AWS_ENDPOINT_URL": f"{SERVER}@127.0.0.1:9730"}, "allowedServers"),
        (MODEL, KEYS | {"AWS_REGION": "x@127.0.0.1/"}, "AWS_REGION"),
        (MODEL, KEYS | {"AWS_VIRTUAL_HOSTED_STYLE_REQUEST": "true"}, "may not set"),
        (MODEL, KEYS | {"AWS_CONFIG_FILE": "/srv/config"}, "may not set"),
        (MODEL, KEYS | {"AWS_EC2_METADATA_DISABLED": "false"}, "may not set"),
        (MODEL | {"AWS_WEB_IDENTITY_TOKEN_FILE": "/srv/token"}, KEYS, "may not set"),
        ({"origin": "hf://a/b"}, {"HF_TOKEN_PATH": "/srv/keys/pool"}, "may not set"),
        (
            {"origin": "gs://b"},
            {"GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(google)},
            "allowedServers",
        ),
        ({"origin": "gs://b"}, {"GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(exchanged)}, "only a"),
        (MODEL, {"password": minio.PASSWORD}, "no credentials"),
        ({}, KEYS, "a Secret but no origin"),
        ({"orign": "s3://bucket"}, {}, "no origin"),
        (MODEL | {"cache-dir": "/"}, KEYS, "no attribute"),
        (MODEL | {"ttl": "soon"}, KEYS, "is not a time"),
    ]:
        failure(Volume(host, attributes, secrets).publish, StatusCode.INVALID_ARGUMENT, words)
    image = {"origin": "oci://127.0.0.1:9730/model", "credentials": "node"}
    without_tls = Volume(host, image, {"OCI_PLAIN_HTTP": "true"}, inline=False)
    failure(without_tls.publish, StatusCode.INVALID_ARGUMENT, "allowedServers")
    # The node has credentials that would work.
    anonymous = Volume(host, MODEL | {"AWS_ENDPOINT_URL": SERVER})
    failure(anonymous.publish, StatusCode.UNAVAILABLE, "cannot mount")
    assert_nothing_is_mounted(host)

    role = Volume(host, MODEL | {"credentials": "node"}, inline=False).publish()
    role.run("cmp weights /srv/weights")
    host.machine.write(f"{host.root}/srv/origin/config", "of the host")
    directory = Volume(host, {"origin": "/srv/origin"}, inline=False).publish()
    assert directory.run("cat config") == "of the host"
    owned = Volume(host, {"origin": "/srv/origin", "owner": "7:8"}, inline=False)
    failure(owned.publish, StatusCode.UNAVAILABLE, "owners of their own")
    owned = Volume(host, MODEL | {"owner": "7:8"}, KEYS).publish()
    assert owned.run("stat --format %u:%g . weights").split() == ["7:8"] * 2
    for folder in ["mounts", "tenants"]:
        assert (
            "denied"
            in directory.attempt(f"ls {host.root}/var/lib/kubelet/plugins/tierio/{folder}")[2]
        )


def test_knowing_the_name_of_a_key_gives_another_namespace_nothing(host):
    first = Volume(host, MODEL, KEYS).publish()
    first.run("cmp weights /srv/weights")
    first.unpublish()
    assert_nothing_is_mounted(host)
    # A refusal makes the node forget what a key has read, and an outage makes it rely on that.
    guess = Volume(host, MODEL, KEYS | {"AWS_SECRET_ACCESS_KEY": "wrong"}, namespace="other")
    failure(guess.publish, StatusCode.UNAVAILABLE, "cannot mount")
    minio.kill(host.machine)
    failure(guess.publish, StatusCode.UNAVAILABLE, "cannot mount")
    first.publish().run("cmp weights /srv/weights")


def test_pending_uploads_stay_in_their_namespace(host):
    owner = host.machine.run("echo $(id -u ordinary):$(id -g ordinary)")
    attributes = MODEL | {"write": "back", "owner": owner}
    first = Volume(host, attributes, KEYS).publish()
    first.run("ls")
    minio.kill(host.machine)
    first.run("echo private >note; sync note")
    host.stop("node", "KILL")
    minio.start(host.machine)
    host.start("node")
    other = Volume(host, attributes, KEYS, namespace="other").publish()
    assert other.run("ls") == "weights"
    other.unpublish()
    assert host.stats()["owed"]["files"] == 1
    until_done(first.publish)
    until_done(first.unpublish)
    assert host.machine.run(minio.rclone("cat minio:bucket/model/note")) == "private"


def test_each_namespace_has_a_tenant_that_outlasts_its_pods(host):
    first, other = (Volume(host, {}, namespace=name).publish() for name in ["team", "other"])
    first.run(f"echo value | {KV} put model key")
    assert other.attempt(f"{KV} get model key")[0] == 1
    assert "Read-only" in host.machine.attempt(f"rm {first.path}/tierio.sock")[2]
    first.publish().unpublish()
    for volume in [
        Volume(host, {}),
        Volume(host, {"tenant": "team"}, namespace="other", inline=False),
    ]:
        assert volume.publish().run(f"{KV} get model key") == "value"
    budgets = {one["name"]: one["disk_capacity_bytes"] for one in host.stats()["tenants"]}
    assert budgets == {"team": 64 << 20, "other": 64 << 20}


def test_the_last_writer_does_not_end_before_the_origin_has_its_files(host):
    owner = host.machine.run("echo $(id -u ordinary):$(id -g ordinary)")
    attributes = {"origin": "s3://bucket/model", "write": "back", "owner": owner}
    first, second = (Volume(host, attributes, KEYS).publish() for _ in range(2))
    reader = Volume(host, attributes, KEYS).publish(read_only=True)
    failure(lambda: first.publish(read_only=True), StatusCode.ALREADY_EXISTS)
    assert "Read-only" in reader.attempt("touch new")[2]
    differing = Volume(host, attributes | {"ttl": "5s"}, KEYS)
    failure(differing.publish, StatusCode.UNAVAILABLE, "strategy Recreate")
    first.run("echo early >early; cat /srv/weights >checkpoint")
    eventually(lambda: host.stats()["owed"]["files"] == 0)
    writer = start_paused(host, f"exec 3>>{second.path}/checkpoint", "echo more >&3")
    minio.kill(host.machine)
    writer.communicate("\n")
    assert writer.returncode == 0
    reader.unpublish()
    first.unpublish()
    failure(lambda: second.unpublish(seconds=0.5), StatusCode.DEADLINE_EXCEEDED)
    failure(second.unpublish, StatusCode.ABORTED)
    host.stop("driver", "KILL")
    host.start("driver")
    failure(second.unpublish, StatusCode.UNAVAILABLE, "does not have all that the pod wrote")

    # The password changes, and only a pod that has the new one takes the uploads over.
    minio.start(host.machine, "changed-password")
    eventually(lambda: host.stats()["mounts"][0]["uploads"]["error"])
    wrong = Volume(host, attributes, KEYS | {"AWS_SECRET_ACCESS_KEY": "wrong"})
    failure(wrong.publish, StatusCode.UNAVAILABLE, "cannot mount")
    assert second.path in host.machine.mounts()
    third = Volume(host, attributes, KEYS | {"AWS_SECRET_ACCESS_KEY": "changed-password"})
    for call in [third.publish, second.unpublish, third.unpublish]:
        until_done(call)
    stored = minio.rclone("cat minio:bucket/model/checkpoint", "changed-password")
    host.machine.run(f"cmp <({stored}) <(cat /srv/weights; echo more)")
    assert_nothing_is_mounted(host)


def test_open_files_outlast_the_driver_and_volumes_outlast_the_node(host):
    volume, tenant = Volume(host, MODEL, KEYS).publish(), Volume(host, {}).publish()
    tenant.run(f"echo value | {KV} put model key; {KV} flush")
    reader = start_paused(host, f"exec 3<{volume.path}/weights", "cmp - /srv/weights <&3")

    # The driver is killed while the node works on its call, and the pod is deleted meanwhile.
    pid, cut = host.stats()["node"]["pid"], Volume(host, {"origin": "s3://bucket"}, KEYS)
    host.machine.run("kill -STOP $(</run/minio.pid)")
    failure(lambda: cut.publish(seconds=0.5), StatusCode.DEADLINE_EXCEEDED)
    failure(cut.publish, StatusCode.ABORTED)
    host.stop("driver", "KILL")
    host.machine.run("kill -CONT $(</run/minio.pid)")
    host.start("driver")
    cut.unpublish()
    assert host.stats()["node"]["pid"] == pid

    host.stop("driver", "TERM")
    host.machine.run("cp /usr/bin/tierio /srv/next; echo >>/srv/next")
    host.start("driver", "/srv/next")
    eventually(lambda: host.machine.succeeds(f"test ! -e /proc/{pid}"))
    host.machine.run(f"cmp /srv/next /proc/{host.stats()['node']['pid']}/exe")
    reader.communicate("\n")
    assert reader.returncode == 0

    host.stop("node", "KILL")
    failure(volume.publish, StatusCode.UNAVAILABLE)
    host.start("node")
    until_done(volume.publish)
    until_done(tenant.publish)
    volume.run("cmp weights /srv/weights")
    assert tenant.run(f"{KV} get model key") == "value"
    volume.unpublish()
    assert_nothing_is_mounted(host)


def test_nodes_find_each_other_and_share_files_and_tenants(boot):
    machine, objects = boot(), render(**VALUES)
    machine.run("ip link add pods up type bridge; ip address add 10.0.0.254/24 dev pods")
    machine.run(f"head -c {WEIGHT_BYTES} /dev/urandom >/home/weights")
    # What the cluster's DNS answers for a headless Service.
    assert objects["Service", "tierio-pool"]["spec"]["clusterIP"] == "None"
    machine.write("/etc/hosts", "".join(f"10.0.0.{n} tierio-pool.tierio.svc\n" for n in [1, 2]))
    machine.write("/etc/host.conf", "multi on\n")
    hosts = [Host(machine, objects, f"host{number}", f"host{number}") for number in [1, 2]]
    for number, host in enumerate(hosts, 1):
        machine.run(f"""
            ip netns add {host.name}
            ip link add {host.name} up master pods type veth peer eth0 netns {host.name}
            ip -n {host.name} address add 10.0.0.{number}/24 dev eth0
            ip -n {host.name} link set eth0 up
            ip -n {host.name} link set lo up
            mkdir -p {host.root}/srv/origin
            ln /home/weights {host.root}/srv/origin/
        """)
    for number, host in enumerate(hosts, 1):
        host.start("node")
        host.start("driver")
        machine.run(f"curl --noproxy '*' --fail http://10.0.0.{number}:9730/ready")

    def members_up(host):
        return sum(member["up"] for member in host.stats()["pool"]["members"])

    eventually(lambda: list(map(members_up, hosts)) == [2, 2])
    for host in hosts:
        volume = Volume(host, {"origin": "/srv/origin"}, inline=False).publish()
        volume.run("cmp weights /home/weights")
    fetched = [host.stats()["mounts"][0]["origin"]["fetched_bytes"] for host in hosts]
    assert fetched[0] == WEIGHT_BYTES > fetched[1]
    first, second = (Volume(host, {}).publish() for host in hosts)
    first.run(f"echo value | {KV} put model key")
    assert second.run(f"{KV} get model key") == "value"
