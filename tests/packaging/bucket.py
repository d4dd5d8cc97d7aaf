"""An S3 bucket inside a machine, slow enough that a stop finds files still owed to it."""

from machine import CHECKOUT, PYTHON, eventually

CREDENTIALS = """\
# A comment.
AWS_ENDPOINT_URL="http://127.0.0.1:9000"
AWS_ACCESS_KEY_ID = dummy
AWS_SECRET_ACCESS_KEY='dummy;$(false) key'
AWS_EC2_METADATA_DISABLED=true
"""


def serve_bucket(machine):
    """s3://bucket is /srv/s3/bucket."""
    machine.write("/srv/slow_s3.py", (CHECKOUT / "tools/slow_s3.py").read_text())
    machine.write("/srv/s3/bucket/weights", "of the bucket")
    server = f"{PYTHON} /srv/slow_s3.py /srv/s3 --port 9000 --link 1"
    machine.run(f"{server} >/dev/null 2>&1 & echo $! >/run/bucket.pid")
    eventually(lambda: machine.succeeds("curl --silent http://127.0.0.1:9000/_stats"))


def stop_bucket(machine):
    machine.run("kill -KILL $(</run/bucket.pid)")


def write_checkpoint(machine, mountpoint):
    machine.run(f"head -c 1M /dev/urandom >/tmp/checkpoint; cp /tmp/checkpoint {mountpoint}/")


def has_checkpoint(machine):
    return machine.succeeds("cmp /tmp/checkpoint /srv/s3/bucket/checkpoint")
