"""Measures `send` and `recv` on emulated links, beside rsync over ssh. It needs root.

MODEL is a folder with one `model.safetensors` of bf16 weights. Every copy is compared with its source.
"""

import argparse
import os
import random
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from hosts import LOOPBACK, PATIENCE, Command, Process, check_same, link, rsync, sites, timed

WEIGHTS = "model.safetensors"

# What `ocean` and `lossy` carry, in bytes a second.
LINK_RATE = 125e6


def size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def show(what: str, value: float, bar: str = "") -> None:
    print(f"| {what} | {value:.4g} | {bar} |", flush=True)


def peak_memory(process: Process) -> float:
    """Waits for `process`, and returns the most MiB that it had resident."""
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss / 1024


class Bench:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self.command = Command(arguments.program.resolve())
        self.model: Path = arguments.model.resolve()
        self.stepped: list[Path] = [path.resolve() for path in arguments.stepped]
        self.repeats = range(arguments.repeats)
        self.scratch = scratch
        os.environ["TENSORDUCT_KEY_FILE"] = key = str(scratch / "cluster.key")
        subprocess.run([self.command.program, "keygen", key], check=True, capture_output=True)

    def fresh(self, name: str, holding: Path | None = None) -> Path:
        """A destination that is empty, or is a copy of `holding`."""
        shutil.rmtree(self.scratch / name, ignore_errors=True)
        (self.scratch / name).mkdir()
        if holding:
            shutil.copytree(holding, self.scratch / name / "model")
        return self.scratch / name / "model"

    def model_of_500_mb(self) -> Path:
        """The model, with the start of its weights again as a second shard."""
        folder = self.fresh("large", self.model)
        with open(folder / WEIGHTS, "rb") as weights:
            (folder / "second-shard").write_bytes(weights.read(max(0, 500_000_000 - size(folder))))
        return folder

    def one(self) -> None:
        source = self.model_of_500_mb()
        for profile in ("ocean", "lossy"):
            ours, theirs = [], []
            for _ in self.repeats:
                with link(profile) as hosts:
                    ours.append(self.command.send(hosts, source, [self.fresh("out")])[0])
                with link(profile) as hosts:
                    theirs.append(rsync(hosts, source, self.fresh("out"), self.scratch))
            show(f"{profile}: seconds", median(ours))
            show(f"{profile}: share of the link", size(source) / median(ours) / LINK_RATE, "≥ 0.75")
            show(f"{profile}: speed ÷ rsync's", median(theirs) / median(ours), "≥ 1")

    def four(self) -> None:
        for profile in ("near", "far", "200,100,0.01,50"):
            times: dict[int, list[float]] = {1: [], 4: []}
            loads = []
            for _, count in ((repeat, count) for repeat in self.repeats for count in times):
                outs = [self.fresh(f"out{number}") for number in range(count)]
                with sites(5, profile) as hosts:
                    seconds, outcomes = self.command.send(hosts, self.model, outs)
                times[count].append(seconds)
                loads.append(sum(it["bytes_sent"] - it["bytes_relayed"] for it in outcomes))
            show(f"{profile}: seconds for one", median(times[1]))
            show(f"{profile}: time for four ÷ one", median(times[4]) / median(times[1]), "≤ 1.35")
            show(f"{profile}: copies that the sender sent", median(loads[1::2]) / size(self.model))

    def crossing(self, name: str, source: Path, bar: str, *flags: str | Path) -> None:
        """Brings a receiver that holds the model up to `source`, with each program."""
        with link("ocean") as hosts:
            seconds, _ = self.command.send(hosts, source, [self.fresh("out", self.model)], *flags)
            ours = hosts[0].bytes_crossed()
        with link("ocean") as hosts:
            out = self.fresh("out", self.model)
            if source != self.model:
                os.utime(out / WEIGHTS, (0, 0))
            rsync(hosts, source, out, self.scratch)
            theirs = hosts[0].bytes_crossed()
        show(f"{name}: % of the bytes that cross", 100 * ours / size(source), bar)
        show(f"{name}: seconds", seconds)
        show(f"{name}: % with rsync", 100 * theirs / size(source))

    def again(self) -> None:
        self.crossing("the same folder", self.model, "≤ 0.5")

    def sparse(self) -> None:
        source = self.fresh("changed", self.model)
        file = bytearray((source / WEIGHTS).read_bytes())
        values = memoryview(file)[8 + int.from_bytes(file[:8], "little") :].cast("H")
        rng = random.Random(1)
        for index in rng.sample(range(len(values)), len(values) // 100):
            values[index] ^= rng.randrange(1, 1 << 16)
        (source / WEIGHTS).write_bytes(file)
        self.crossing("1% changed", source, "≤ 4", "--base", self.model)
        for folder in self.stepped:
            self.crossing(folder.name, folder, "", "--base", self.model)

    def resume(self) -> None:
        source, out = self.model_of_500_mb(), self.fresh("out")
        with link("ocean") as hosts:
            with (
                self.command.receiving(hosts[1], out) as (_, address),
                hosts[0].running(self.command.program, "send", source, "--to", address),
            ):
                while hosts[0].bytes_crossed() < size(source) * 0.75:
                    time.sleep(0.02)
            assert not out.exists()
            self.command.send(hosts, source, [out])
            show(
                "killed at three quarters: bytes in all ÷ the folder",
                hosts[0].bytes_crossed() / size(source),
                "≤ 1.25",
            )

    def small(self) -> None:
        rng = random.Random(1)
        many, single = self.fresh("many"), self.fresh("single")
        for number in range(10_000):
            (many / str(number % 100)).mkdir(parents=True, exist_ok=True)
            (many / str(number % 100) / f"{number}.bin").write_bytes(rng.randbytes(4000))
        single.mkdir()
        (single / "all.bin").write_bytes(rng.randbytes(40_000_000))
        times: dict[Path, list[float]] = {many: [], single: []}
        theirs, disk = [], []
        for _ in self.repeats:
            for source, seconds in times.items():
                with link("ocean") as hosts:
                    seconds.append(self.command.send(hosts, source, [self.fresh("out")])[0])
            with link("ocean") as hosts:
                theirs.append(rsync(hosts, many, self.fresh("out"), self.scratch))
            disk.append(timed(["sh", "-c", 'cp -r "$0" "$1" && sync', many, self.fresh("out")])[0])
        ours = median(times[many])
        show("10,000 files: seconds", ours)
        show("10,000 files: seconds of a local copy", median(disk))
        show(
            "10,000 files: time ÷ one file's, with the disk's time left in",
            ours / median(times[single]),
            "≤ 3",
        )
        show("10,000 files: speed ÷ rsync's", median(theirs) / ours)

    def memory(self) -> None:
        source, out = self.fresh("huge"), self.fresh("out")
        source.mkdir()
        for number in range(-(-10_000_000_000 // (self.model / WEIGHTS).stat().st_size)):
            (source / f"{number}.safetensors").symlink_to(self.model / WEIGHTS)
        began = time.monotonic()
        with (
            self.command.receiving(LOOPBACK, out) as (receiver, address),
            LOOPBACK.running(
                "timeout", str(PATIENCE), self.command.program, "send", source, "--to", address
            ) as sender,
        ):
            show("10 GB on loopback: the sender's MiB", peak_memory(sender), "≤ 512")
            show("10 GB on loopback: seconds", time.monotonic() - began)
            show("10 GB on loopback: the receiver's MiB", peak_memory(receiver), "≤ 512")
        check_same(source, out)


def main() -> None:
    # Memory comes first, since the peak of a child starts at that of this process.
    names = ["memory", "one", "four", "again", "sparse", "resume", "small"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="a release build of the command")
    parser.add_argument("model", type=Path)
    parser.add_argument("--stepped", type=Path, nargs="*", default=[], help="from step.py")
    parser.add_argument("--only", choices=names, nargs="*", default=names)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    print("| Figure | Measured | Bar |\n|---|---|---|")
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as scratch:
            case: Callable[[], None] = getattr(Bench(arguments, Path(scratch)), name)
            case()


if __name__ == "__main__":
    main()
