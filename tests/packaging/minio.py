"""MinIO inside a machine, on all of its addresses. It checks credentials, as a mock does not."""

from machine import eventually

USER, PASSWORD = "dummy-user", "dummy-password"
KEYS = {"AWS_ACCESS_KEY_ID": USER, "AWS_SECRET_ACCESS_KEY": PASSWORD}
PORT = 9000


def start(machine, password=PASSWORD):
    machine.run(f"""
        mkdir -p /home/minio/bucket
        export MINIO_ROOT_USER={USER} MINIO_ROOT_PASSWORD={password}
        export MINIO_UPDATE=off MINIO_BROWSER=off
        /opt/python/bin/minio server --address :{PORT} /home/minio >/dev/null 2>&1 &
        echo $! >/run/minio.pid
    """)
    eventually(lambda: machine.succeeds(rclone("lsf minio:bucket", password)))


def kill(machine):
    machine.run("kill -KILL $(</run/minio.pid)")


def rclone(arguments, password=PASSWORD):
    """A command line in which `minio:` is the server."""
    options = {"TYPE": "s3", "PROVIDER": "Minio", "ENDPOINT": f"http://127.0.0.1:{PORT}"}
    options |= {"ACCESS_KEY_ID": USER, "SECRET_ACCESS_KEY": password}
    variables = " ".join(f"RCLONE_CONFIG_MINIO_{name}={value}" for name, value in options.items())
    once = "--retries 1 --low-level-retries 1"
    return f"{variables} /opt/python/bin/rclone --quiet {once} {arguments}"
