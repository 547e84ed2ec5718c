"""The Python process of `bench soak`. It takes its plan as JSON, and reports in lines of JSON."""

import json
import os
import random
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import tensorduct as td

# These are those of bench/src/soak.
LIMIT = 2.0
PATIENCE = 20.0
TICK = 0.05
ELEMENTS = 50_000

T = TypeVar("T")

# The ticks that are left for each thread's wait, and what it is for.
waiting: dict[int, tuple[int, str]] = {}
lock = threading.Lock()


def say(**report: object) -> None:
    os.write(1, json.dumps(report).encode() + b"\n")


def wait(what: str, work: Callable[..., T], *arguments: Any, **keywords: Any) -> T | None:
    """Reports how `work` ended, and gives `None` if it failed."""
    with lock:
        waiting[threading.get_ident()] = (int(1.5 * PATIENCE / TICK), what)
    try:
        result = work(*arguments, **keywords)
    except td.Error as error:
        say(Waited={"what": f"Python {what}", "ok": False})
        say(Failed=f"{what}: {error}")
        if isinstance(error, td.Protocol | td.InvalidInput | td.Authentication):
            say(Fault=str(error))
        return None
    finally:
        with lock:
            del waiting[threading.get_ident()]
    say(Waited={"what": f"Python {what}", "ok": True})
    return result


def watch() -> None:
    """Counts time in ticks, so that a freeze of this process is left out. Reports its gauges."""
    while True:
        for _ in range(int(1 / TICK)):
            time.sleep(TICK)
            with lock:
                for thread, (ticks, what) in waiting.items():
                    waiting[thread] = (ticks - 1, what)
                    if ticks == 0:
                        say(Fault=f"a {what} outlasted its deadline")
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        counts = [len(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd")]
        say(Gauges=[pages * os.sysconf("SC_PAGESIZE") // 1024, *counts])


def take_part(endpoint: td.Endpoint, plan: dict[str, Any]) -> None:
    total = np.zeros(1, np.int64)
    settings = {"listen": plan["listen"], "meet": plan["members"], "size": len(plan["members"])}
    settings |= {"elastic": True, "timeout": PATIENCE, "join_timeout": PATIENCE}
    while True:
        group = wait("group connect", td.Group.join, endpoint, **settings)
        while group is not None and group.is_open:
            time.sleep(TICK)
            synced = wait("sync", group.sync, {"total": total}, check=True)
            if synced is None or (rank := group.rank) is None:
                continue
            bits = np.full(ELEMENTS, 1 << rank, np.int64)
            if (outcome := wait("all-reduce", group.all_reduce, bits, "sum")) is not None:
                expected = sum(1 << rank for rank in outcome.contributors)
                if (bits != expected).any():
                    say(Fault="an all-reduce is not the sum of its contributors")
                total += expected


def call_replicas(endpoint: td.Endpoint, plan: dict[str, Any]) -> None:
    client = td.rpc.Client(endpoint, td.rpc.Replicas(endpoint, plan["servers"]), timeout=PATIENCE)
    while True:
        time.sleep(TICK)
        sent = np.full(1000, random.getrandbits(60))
        reply = wait("call to a replica", client.call, "echo", sent, idempotent=True)
        if reply is None or not np.array_equal(reply, sent):
            say(Fault="a call to the replicas failed, or its echo differs")


def use_keyed_table(endpoint: td.Endpoint, plan: dict[str, Any]) -> None:
    """Keeps making rows on server 0, whose memory stays level only if the old ones expire."""
    spec = td.kv.TableSpec(f"keyed-{plan['rank']}", row_shape=(16,), expiry_steps=50)

    def add_to_new_rows(table: td.kv.Table) -> bool:
        ids = [random.getrandbits(64) for _ in range(100)]
        table.push(ids, np.ones((100, 16), np.float32)).wait()
        if (np.asarray(table.peek(ids)) != 1).any():
            say(Fault="a keyed row does not show its one add")
        return True

    def connect() -> td.kv.Table:
        return td.kv.Client.connect(endpoint, plan["servers"][0], timeout=LIMIT).create(spec)

    while True:
        table = wait("KV connect", connect)
        while table is not None and wait("keyed push", add_to_new_rows, table):
            time.sleep(TICK)


def main() -> None:
    plan = json.loads(sys.argv[1])
    endpoint = td.Endpoint(key_file=plan["key"], connect_timeout=LIMIT, liveness=LIMIT)
    threading.excepthook = lambda failure: say(Fault=repr(failure.exc_value))
    threading.Thread(target=watch, daemon=True).start()
    for work in [take_part, call_replicas, use_keyed_table]:
        threading.Thread(target=work, args=(endpoint, plan), daemon=True).start()
    sys.stdin.read()


if __name__ == "__main__":
    main()
