"""Emulated hosts, and the programs that the benchmark runs on them."""

import json
import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

WAN = Path(__file__).parents[1] / "wan"

# Only turns a hang into a failure.
PATIENCE = 600

Process = subprocess.Popen[str]


@dataclass
class Host:
    prefix: list[str]
    ip: str

    def bytes_crossed(self) -> int:
        """What has passed its link in both directions, with every header."""
        files = [f"/sys/class/net/wan0/statistics/{way}_bytes" for way in ("tx", "rx")]
        return sum(map(int, subprocess.check_output([*self.prefix, "cat", *files]).split()))

    @contextmanager
    def running(self, *command: str | Path) -> Iterator[Process]:
        with subprocess.Popen([*self.prefix, *command], stdout=subprocess.PIPE, text=True) as child:
            try:
                yield child
            finally:
                child.kill()


LOOPBACK = Host([], "127.0.0.1")


@contextmanager
def _emulating(command: list[str | Path], names: list[str]) -> Iterator[list[Host]]:
    script = "".join(f'echo "$IP_{name} $ON_{name}"; ' for name in names) + "cat"
    environment = os.environ | {"WAN_SEED": str(time.time_ns() % 65536)}
    with subprocess.Popen(
        [*command, "sh", "-c", script],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        env=environment,
    ) as emulator:
        assert emulator.stdout is not None
        lines = [emulator.stdout.readline().split() for _ in names]
        assert all(lines), "the emulator did not start; it needs root, iproute2 and cc"
        yield [Host(words[1:], words[0]) for words in lines]


@contextmanager
def link(profile: str) -> Iterator[list[Host]]:
    """Two hosts at the ends of a link of `wan/wan`."""
    with _emulating([WAN / "wan", profile], ["A", "B"]) as hosts:
        yield hosts


@contextmanager
def sites(count: int, profile: str) -> Iterator[list[Host]]:
    """Hosts around the network of `wan/sites`."""
    with _emulating([WAN / "sites", str(count), profile], list(map(str, range(count)))) as hosts:
        yield hosts


@dataclass
class Command:
    """The `tensorduct` command, over the network even on one host."""

    program: Path

    @contextmanager
    def receiving(self, host: Host, out: Path) -> Iterator[tuple[Process, str]]:
        flags = ["--listen", f"{host.ip}:0", "--no-shared-memory"]
        with host.running(self.program, "recv", "--out", out, *flags) as receiver:
            assert receiver.stdout is not None
            yield receiver, receiver.stdout.readline().removeprefix("listening on ").strip()

    def send(
        self, hosts: list[Host], source: Path, outs: list[Path], *flags: str | Path
    ) -> tuple[float, list[dict[str, Any]]]:
        """Sends from the first host to the next ones. Returns the seconds, and the outcomes."""
        with ExitStack() as stack:
            started = [stack.enter_context(self.receiving(*at)) for at in zip(hosts[1:], outs)]
            to = [f"--to={address}" for _, address in started]
            seconds, output = timed(
                [*hosts[0].prefix, self.program, "send", source, "--json", *to, *flags]
            )
            assert all(receiver.wait(PATIENCE) == 0 for receiver, _ in started)
        for out in outs:
            check_same(source, out)
        return seconds, [json.loads(line) for line in output.splitlines()]


def rsync(hosts: list[Host], source: Path, out: Path, scratch: Path) -> float:
    """The seconds that rsync takes over ssh, with its fastest cipher, and no wait for the disk."""
    key = scratch / "ssh-key"
    if not key.exists():
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    Path("/run/sshd").mkdir(exist_ok=True)
    options = [f"AuthorizedKeysFile={key}.pub", "StrictModes=no", "PidFile=none", "LogLevel=QUIET"]
    server: list[str | Path] = ["/usr/sbin/sshd", "-D", "-f", "/dev/null", "-h", key]
    ssh = f"ssh -F /dev/null -i {key} -c aes128-gcm@openssh.com -o LogLevel=ERROR"
    ssh += " -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null"
    with hosts[1].running(*server, *(f"-o{option}" for option in options)):
        time.sleep(0.3)
        ends = [f"{source}/", f"{hosts[1].ip}:{out}/"]
        seconds, _ = timed([*hosts[0].prefix, "rsync", "-aL", "-e", ssh, *ends])
    check_same(source, out)
    return seconds


def timed(command: list[str | Path]) -> tuple[float, str]:
    os.sync()
    began = time.monotonic()
    output = subprocess.check_output(command, text=True, timeout=PATIENCE)
    return time.monotonic() - began, output


def check_same(source: Path, out: Path) -> None:
    subprocess.run(["diff", "-rq", source, out], check=True)
