"""Gets of 1 MiB values from a storage server on another host."""

import os
from pathlib import Path

from .. import common
from . import remote


def run(folder: Path, url: str, rounds: int) -> None:
    # Nodes that listened could not share the address, and are to hold nothing anyway.
    os.environ.pop("TIERIO_LISTEN", None)
    with remote.stored(folder, url, common.random_bytes(remote.TOTAL_BYTES)) as reader:
        turns = {
            "One batch at a time": lambda: {"get": reader.seconds()},
            "On a queue": lambda: {"get": reader.seconds(queued=True)},
            "Into a shared buffer": lambda: {"get": reader.seconds(direct=True)},
        }
        times = common.take_turns(turns, rounds)
        common.print_head("Remote 1 MiB gets", "Rate")
        for name, figures in times.items():
            common.print_row(name, remote.rate(figures["get"]))
        for member in reader.node.stats("pool")["members"]:
            why = f", since {member['fallback']}" if member["fallback"] else ""
            print(f"\nValues from {member['address']} came over {member['fabric']}{why}.")
