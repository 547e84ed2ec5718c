"""What the benchmarks of the Python package share."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorduct as td

ROOT = Path(__file__).resolve().parents[2]
SITES = ROOT / "bench/wan/sites"
RANKS = ROOT / "bench/wan/ranks"


@contextlib.contextmanager
def throwaway_key() -> Iterator[None]:
    """Sets a new key for this process and its children."""
    with tempfile.TemporaryDirectory() as folder:
        key_file = os.environ["TENSORDUCT_KEY_FILE"] = f"{folder}/cluster.key"
        td.generate_key(key_file)
        yield


def json_of(*command: object) -> Any:
    """Runs `command`, and reads the last line that it prints."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def report(
    name: str, value: float, least: float = -float("inf"), most: float = float("inf")
) -> None:
    """Prints a figure beside its bar."""
    bar = f"≥ {least:g}" if most == float("inf") else f"≤ {most:g}"
    print(
        f"| {name} | {value:.3g} | {bar} | {'met' if least <= value <= most else 'MISSED'} |",
        flush=True,
    )
