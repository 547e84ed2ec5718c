"""Runs functions and programs as real processes."""

import contextlib
import multiprocessing
import socket
import subprocess
import sys
import textwrap
import traceback

# Each process is forked from a server that has imported these once.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["numpy", "pytest", "torch", "torch._dynamo", "tensorduct"])

COMMAND = [sys.executable, "-m", "tensorduct"]


class Child:
    """Runs `function(link, *args)`. It can `link.send` values, which `recv` gives here."""

    def __init__(self, function, *args):
        self.link, theirs = CONTEXT.Pipe()
        self.process = CONTEXT.Process(target=_run, args=(function, theirs, args), daemon=True)
        self.process.start()
        theirs.close()

    def recv(self):
        assert self.link.poll(120), "the process says nothing"
        value = self.link.recv()
        assert not isinstance(value, _Failure), value
        return value

    def result(self):
        value = self.recv()
        self.process.join()
        assert self.process.exitcode == 0
        return value

    def kill(self):
        self.process.kill()
        self.process.join()


class _Failure(str):
    pass


def _run(function, link, args):
    try:
        link.send(function(link, *args))
    except BaseException:  # noqa: BLE001  (the test reports it)
        link.send(_Failure(traceback.format_exc()))


def on_ranks(size, function, *args):
    """The results of `function(link, rank, *args)` in `size` processes."""
    children = [Child(function, rank, *args) for rank in range(size)]
    try:
        # A rank that fails may leave the others waiting, so the first to speak is heard first.
        waiting = {child.link: rank for rank, child in enumerate(children)}
        results = [None] * size
        while waiting:
            for link in multiprocessing.connection.wait(list(waiting)):
                rank = waiting.pop(link)
                results[rank] = children[rank].recv()
        for child in children:
            child.process.join()
            assert child.process.exitcode == 0
        return results
    finally:
        for child in children:
            child.kill()


def free_address():
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextlib.contextmanager
def running(command):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(list(map(str, command)), text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def run(command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def script(source, *args):
    """The command that runs `source` in a new interpreter."""
    return [sys.executable, "-c", "import tensorduct as td\n" + textwrap.dedent(source), *args]


@contextlib.contextmanager
def serving(*arguments):
    """Runs a server of the `tensorduct` command, and gives its address."""
    with running([*COMMAND, *arguments, "--listen", "127.0.0.1:0"]) as server:
        yield server.stdout.readline().removeprefix("listening on ").strip()
