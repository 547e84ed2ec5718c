"""GPU tensors and the command, with a stand-in for NVIDIA's driver. No GPU is needed."""

import ctypes.util
import json
import os
import sys
import textwrap
from pathlib import Path

import pytest
from processes import COMMAND, free_address, run, running, script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in is built for Linux")

PRELUDE = """
import ctypes
import numpy as np

driver = ctypes.CDLL("libcuda.so")
pointer_of = ctypes.pythonapi.PyCapsule_GetPointer
pointer_of.restype, pointer_of.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]

class OnGpu:
    '''An array's memory as a GPU's. If `is_busy`, a kernel runs until `finish`.'''

    def __init__(self, array, is_busy=False):
        self.array, self.is_busy = array, is_busy

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream, max_version=None):
        self.stream = ctypes.c_void_p(stream)
        driver.test_hold(self.stream, self.is_busy)
        capsule = self.array.__dlpack__()
        tensor = pointer_of(capsule, b"dltensor")
        ctypes.c_uint64.from_address(tensor).value |= 1 << 55
        ctypes.c_int32.from_address(tensor + 8).value = 2
        return capsule

    def finish(self):
        driver.test_hold(self.stream, False)

def raises(kind, words, function, *args, **keywords):
    try:
        function(*args, **keywords)
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"no {kind}")

endpoint = td.Endpoint()
listener = endpoint.listen("127.0.0.1:0")
near = endpoint.connect(listener.address)
far = listener.accept()
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).with_name("cuda_driver.c")
    built = run(["cc", "-shared", "-fPIC", "-O1", source, "-o", folder / "libcuda.so"])
    assert built.returncode == 0, built.stderr
    return folder


@pytest.fixture
def driver(library, endpoint, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library), prepend=os.pathsep)


def check(source, *args):
    result = run(script(PRELUDE + textwrap.dedent(source), *args), timeout=120)
    assert result.returncode == 0, result.stderr


def test_a_pipe_reads_and_writes_gpu_memory_only_after_its_streams_work(driver):
    check("""
        for count in [1, 5_000_000]:
            source = OnGpu(np.zeros(count, np.float32), is_busy=True)
            target = OnGpu(np.zeros(count, np.float32), is_busy=True)
            sent = near.send({"x": source})
            raises(td.TimedOut, "message", far.recv, 0.1, into={"x": target})
            source.array[:] = np.arange(1, count + 1)
            source.finish()
            sent.wait()
            raises(td.TimedOut, "message", far.recv, 0.1)
            assert not target.array.any()
            target.finish()
            arrived = far.recv()["x"]
            assert (target.array == source.array).all()

            assert arrived.__dlpack_device__() == (2, 0) and "cuda:0" in repr(arrived)
            raises(td.InvalidInput, "CUDA", arrived.tobytes)
            far.send({"x": arrived})
            assert (np.from_dlpack(near.recv()["x"]) == source.array).all()
        """)


def test_a_receive_that_is_tried_again_and_again_gets_its_message(driver):
    check("""
        values = np.arange(3_000_000, dtype=np.float32)
        target = OnGpu(np.zeros_like(values))
        near.send({"x": values})
        while True:
            try:
                far.recv(0.001, into={"x": target})
                break
            except td.TimedOut:
                pass
        assert (target.array == values).all()
        """)


def test_a_tensor_is_exported_while_its_gpu_is_pytorchs_current_one(driver):
    check("""
        import contextlib, sys, types
        current = []

        @contextlib.contextmanager
        def device(number):
            current.append(number)
            yield
            current.pop()

        class OfTorch(OnGpu):
            def __dlpack__(self, **keywords):
                assert current == [0]
                return super().__dlpack__(**keywords)

        cuda = types.SimpleNamespace(device=device, is_initialized=lambda: True)
        from_dlpack = lambda _: OfTorch(np.full(3, 7.0))
        sys.modules["torch"] = types.SimpleNamespace(cuda=cuda, from_dlpack=from_dlpack)
        near.send({"x": OfTorch(np.ones(3))})
        far.send(far.recv(into={"x": OfTorch(np.zeros(3))}))
        assert np.from_dlpack(near.recv()["x"]).tolist() == [7] * 3 and not current
        del sys.modules["torch"]
        """)


def test_gpu_tensors_that_cannot_be_used_are_named(driver):
    check("""
        array = np.zeros((4, 4), np.float32)
        raises(td.InvalidInput, "not contiguous", near.send, {"x": OnGpu(array.T)})
        near.send({"a": array, "b": array})
        twice = {"a": OnGpu(array), "b": OnGpu(array)}
        raises(td.InvalidInput, "shares memory", far.recv, into=twice)
        """)


def test_calls_tables_and_groups_take_and_fill_gpu_memory(driver):
    check(
        """
        values = np.arange(600_000, dtype=np.float32).reshape(-1, 2)
        server = td.rpc.serve(endpoint, "127.0.0.1:0", {"echo": lambda request: request})
        client = td.rpc.Client(endpoint, server.address)
        target = OnGpu(np.zeros_like(values))
        reply = client.call("echo", {"x": OnGpu(values), "n": 7}, into=[target])
        assert reply["n"] == 7 and (target.array == values).all()
        raises(td.InvalidInput, "2 tensors", client.call, "echo", [values, values], into=[target])

        store = td.kv.Server.serve(endpoint, "127.0.0.1:0", clients=1)
        tables = td.kv.Client.connect(endpoint, [store.address], rank=0)
        table = tables.create(td.kv.TableSpec("t", values.shape))
        ids = np.arange(len(values))
        table.push(ids, OnGpu(values * 2))
        table.pull(ids, into=target)
        assert (target.array == values * 2).all()

        import concurrent.futures, sys
        def member(rank):
            listen = sys.argv[1] if rank == 0 else "127.0.0.1:0"
            with td.Group.join(td.Endpoint(), listen, [sys.argv[1]], 2, rank=rank) as group:
                own = OnGpu(values + rank)
                group.all_reduce(own, "sum")
                return (own.array == values * 2 + 1).all()
        assert list(concurrent.futures.ThreadPoolExecutor(2).map(member, [0, 1])) == [True, True]
        """,
        free_address(),
    )


@pytest.mark.parametrize("flags", ["", "--no-shared-memory", "--via rpc", "--encoding int8"])
def test_bench_echoes_from_gpu_to_gpu(driver, flags):
    line = f"bench --device cuda --bytes 5000000 --rounds 3 --json {flags}"
    result = run([*COMMAND, *line.split()])
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["device"] == "cuda:0"


@pytest.mark.parametrize("operation", ["all-reduce", "reduce-scatter"])
def test_group_bench_runs_on_a_gpu(driver, monkeypatch, operation):
    line = f"group bench --device cuda --op {operation} --bytes 3000000 --meet {free_address()}"
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    with running([*COMMAND, *line.split()]) as other:
        monkeypatch.setenv("RANK", "0")
        result = run([*COMMAND, *line.split()])
        assert (result.returncode, other.wait(60)) == (0, 0), result.stderr


@pytest.mark.parametrize(
    "variable, device, words",
    [
        ("TEST_NO_DEVICE", "cuda", "no CUDA device 0; this process sees 0"),
        ("TEST_NOTHING", "cuda:3", "no CUDA device 3; this process sees 1"),
        ("TEST_BROKEN", "cuda", "CUDA cannot start: CUDA_ERROR_UNKNOWN"),
        ("TEST_FULL", "cuda", "CUDA cannot allocate 40000000 bytes: it is out of memory"),
    ],
)
def test_a_gpu_that_is_absent_or_full_is_one_line(driver, monkeypatch, variable, device, words):
    monkeypatch.setenv(variable, "1")
    result = run([*COMMAND, "bench", "--device", device])
    assert (result.returncode, result.stderr.count("\n")) == (1, 1) and words in result.stderr


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="this host has a CUDA driver")
def test_the_lack_of_a_driver_is_one_line():
    result = run([*COMMAND, "bench", "--device", "cuda"])
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "no CUDA driver" in result.stderr
