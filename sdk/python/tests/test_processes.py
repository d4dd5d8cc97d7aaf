"""Threads, forks, and clients that die."""

import multiprocessing
import os
import signal
import threading
import time

import pytest
import tierio
from serving import HANG_SECONDS, eventually

fork = multiprocessing.get_context("fork")


def test_a_call_that_waits_lets_other_threads_run(server, kv):
    kv.put("k", b"v")
    server.freeze()
    # Only a thread that gets the GIL during the call can wake the node.
    threading.Timer(0.3, server.thaw).start()
    assert kv.get("k") == b"v"


def test_a_signal_handler_that_raises_ends_a_call_that_waits(server, kv):
    kv.put("k", b"v")
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    server.freeze()
    try:
        for call in (lambda: kv.get("k"), kv.flush, server.kv):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.3)
                call()
    finally:
        signal.signal(signal.SIGALRM, before)
        server.thaw()
    assert kv.get("k") == b"v"


def test_children_forked_while_threads_are_in_calls_use_the_same_client(kv):
    def churn(name, until):
        value = name.encode() * 5000
        while not until():
            kv.put(name, value)
            assert kv.pin(name) and kv.get(name) == value and kv.unpin(name)

    def child(name, queue):
        rounds = iter(range(20))
        churn(name, lambda: next(rounds, None) is None)
        with pytest.raises(tierio.InvalidArgument, match="fork"):
            queue.submit_flush()
        queue.close()

    stop, queue = threading.Event(), kv.queue()
    threads = [threading.Thread(target=churn, args=(f"t{n}", stop.is_set)) for n in range(3)]
    for thread in threads:
        thread.start()
    try:
        for number in range(30):
            process = fork.Process(target=child, args=(f"c{number}", queue), daemon=True)
            process.start()
            process.join(HANG_SECONDS)
            assert process.exitcode == 0
        assert all(thread.is_alive() for thread in threads)
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    queue.submit_exists(["c29"])
    assert queue.poll(None)[0].result == [True]


def test_a_killed_client_loses_its_pins_even_if_its_child_keeps_the_socket(server, kv):
    kv.put("k", b"v")
    read_end, write_end = os.pipe()

    def client():
        own = server.kv()
        os.close(write_end)
        own.pin("k")
        if os.fork() == 0:
            os.read(read_end, 1)
            os._exit(0)
        own.put("forked", b"")
        time.sleep(HANG_SECONDS)

    process = fork.Process(target=client, daemon=True)
    process.start()
    try:
        eventually(lambda: kv.exists("forked"))
        assert server.stats()["kv"]["pinned_keys"] == 1
        process.kill()
        eventually(lambda: server.stats()["kv"]["pinned_keys"] == 0)
    finally:
        os.close(write_end)
        os.close(read_end)


def test_clients_that_start_a_node_at_once_share_one(server):
    def client(number):
        tierio.connect(server.cache_dir).kv("model").put(f"k{number}", b"v")

    processes = [fork.Process(target=client, args=(number,)) for number in range(8)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert len(server.kv().keys()) == 8


def mapped_arenas():
    with open("/proc/self/maps") as maps:
        return {line.split()[4] for line in maps if "tierio-arena" in line}


def test_a_client_lets_go_of_a_dead_nodes_memory(server):
    # Those of earlier tests' clients that have yet to be collected.
    others = mapped_arenas()
    server.start("--memory", "256M")
    kv = server.kv()
    for _ in range(3):
        kv.put("k", b"v")
        kv.pin("k")
        server.stop()
        server.start()
    kv.put("k", b"v")
    assert len(mapped_arenas() - others) == 1
