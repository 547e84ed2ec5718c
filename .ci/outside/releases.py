#!/usr/bin/env python3
"""Checks today's command against that of each release, built from the release's own commit.

Each serves the other on loopback, and a snapshot that the release writes must restore today.
"""

import json
import os
import random
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

RELEASES = ["905f3335c30b08a141f28100c5e7d9665a0cdd6f"]

CHECKOUT = Path(__file__).resolve().parents[2]

# Only turns a hang into a failure.
PATIENCE = 120


def build(source: Path, command: Path) -> Path:
    """Builds the command of the checkout at `source`, and copies it to `command`."""
    target = Path(os.environ.get("CARGO_TARGET_DIR", CHECKOUT / "target"))
    arguments = ["--locked", "--features", "cli", "--target-dir", str(target)]
    subprocess.run(["cargo", "build", *arguments], cwd=source, check=True)
    shutil.copy(target / "debug/tensorduct", command)
    return command


def run(command: Path, line: str) -> str:
    print(f"{command.name} {line}", flush=True)
    return subprocess.check_output([command, *line.split()], text=True, timeout=PATIENCE)


@contextmanager
def serving(command: Path, line: str) -> Iterator[str]:
    """Runs a server and gives its address. The server must then stop with success."""
    print(f"{command.name} {line}", flush=True)
    arguments = [*line.split(), "--listen", "127.0.0.1:0", "--until-eof"]
    pipe = subprocess.PIPE
    with subprocess.Popen([command, *arguments], stdin=pipe, stdout=pipe, text=True) as server:
        try:
            assert server.stdout is not None
            yield server.stdout.readline().removeprefix("listening on ").strip()
            server.communicate(timeout=PATIENCE)
        finally:
            server.kill()
    assert server.returncode == 0, f"the server ended with {server.returncode}"


def check_pipes(server: Path, client: Path) -> None:
    with serving(server, "echo") as address:
        run(client, f"ping {address}")
        # Inline, striped, too large for credit, over lanes, and encoded. `bench` checks each echo.
        for options in ["64", "5000000", "200000000", "20000000 --lanes 4"]:
            run(client, f"bench --connect {address} --rounds 2 --bytes {options}")
        run(client, f"bench --connect {address} --rounds 2 --bytes 5000000 --encoding int8")


def check_rpc(server: Path, client: Path) -> None:
    with serving(server, "echo") as address:
        for size in [64, 5000000]:
            run(client, f"bench --via rpc --connect {address} --rounds 20 --bytes {size}")


def check_replicas(release: Path, today: Path) -> None:
    """Today's client spreads its calls over replicas that tell it nothing of their health."""
    with serving(release, "echo") as first, serving(release, "echo") as second:
        run(today, f"bench --via rpc --connect {first} --connect {second} --rounds 200 --bytes 64")


def check_transfer(server: Path, client: Path) -> None:
    data = random.Random(1).randbytes(30_000_000)
    entry = {"dtype": "U8", "shape": [len(data)], "data_offsets": [0, len(data)]}
    header = json.dumps({"x": entry}).encode()
    model, copy = Path("model"), Path("copy")
    model.write_bytes(struct.pack("<Q", len(header)) + header + data)
    copy.unlink(missing_ok=True)
    with serving(server, f"recv --out {copy}") as address:
        run(client, f"send {model} --to {address}")
    assert copy.read_bytes() == model.read_bytes(), "the file has changed"


def copy_snapshot(server: Path, client: Path, servers: int, source: str, copy: str) -> None:
    """Has `client` restore the snapshot `source` on new servers, and save it again as `copy`."""
    with ExitStack() as stack:
        line = "kv serve --clients 1 --snapshot-dir snapshots"
        addresses = ",".join(stack.enter_context(serving(server, line)) for _ in range(servers))
        run(client, f"kv restore {source} --connect {addresses}")
        run(client, f"kv save {copy} --connect {addresses}")
    assert contents(copy) == contents(source), f"{copy} differs from {source}"


def check_keyed_store(release: Path, today: Path) -> None:
    """A client that knows no keyed tables fails to list or save them, and harms no snapshot."""
    shutil.copytree(CHECKOUT / "tests/kv/golden-2", "snapshots/keyed")
    with serving(today, "kv serve --clients 1 --snapshot-dir snapshots") as address:
        run(today, f"kv restore keyed --connect {address}")
        for action in ["list", "save keyed"]:
            line = f"kv {action} --connect {address}"
            print(f"{release.name} {line}", flush=True)
            ended = subprocess.run(
                [release, *line.split()], capture_output=True, check=False, timeout=PATIENCE
            )
            assert ended.returncode == 1 and b"unknown variant" in ended.stderr, ended
    run(today, "kv snapshots verify keyed --snapshot-dir snapshots")


def contents(name: str) -> dict[str, object]:
    """Each table of a snapshot: what defines it, and each of its arrays over all shards."""
    folder = Path("snapshots", name)
    tables: dict[str, object] = {}
    for table in json.loads((folder / "manifest.json").read_text())["tables"]:
        arrays: dict[str, bytes] = {}
        for shard in table["shards"]:
            file = (folder / shard["file"]).read_bytes()
            start = 8 + struct.unpack_from("<Q", file)[0]
            for array, entry in json.loads(file[8:start]).items():
                if array != "__metadata__":
                    begin, end = entry["data_offsets"]
                    arrays[array] = arrays.get(array, b"") + file[start + begin : start + end]
        tables[table["name"]] = (table["dtype"], table["shape"], table["rule"], arrays)
    assert tables, f"{name} has no tables"
    return tables


def check_release(commit: str, today: Path) -> None:
    source = Path("source").resolve()
    source.mkdir()
    archive = subprocess.check_output(["git", "-C", CHECKOUT, "archive", commit])
    subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
    release = build(source, Path("release").resolve())

    run(release, "keygen cluster.key")
    os.environ["TENSORDUCT_KEY_FILE"] = "cluster.key"
    for server, client in [(release, today), (today, release)]:
        check_pipes(server, client)
        check_rpc(server, client)
        check_transfer(server, client)
    check_replicas(release, today)
    shutil.copytree(source / "tests/kv/golden", "snapshots/golden")
    copy_snapshot(release, release, 2, "golden", "released")
    copy_snapshot(today, today, 1, "released", "restored")
    copy_snapshot(release, today, 2, "released", "by-a-new-client")
    copy_snapshot(today, release, 3, "released", "by-an-old-client")
    check_keyed_store(release, today)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        today = build(CHECKOUT, Path(scratch, "today"))
        for commit in RELEASES:
            folder = Path(scratch, commit)
            folder.mkdir()
            os.chdir(folder)
            check_release(commit, today)
    print("Each release works with today's command")


if __name__ == "__main__":
    main()
