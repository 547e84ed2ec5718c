"""The package as a guest in someone else's process."""

import json
import logging
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import tensorduct as td
from processes import COMMAND, free_address, run, running, script


def output_of(command):
    done = run(command, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_it_imports_neither_torch_nor_numpy_and_starts_no_thread():
    source = """
        import os, sys, tensorduct.aio
        print({"torch", "numpy"} & set(sys.modules), len(os.listdir("/proc/self/task")))
    """
    assert output_of(script(source)) == "set() 1\n"


def test_the_command_is_installed_and_starts_its_own_server():
    command = Path(sys.executable).with_name("tensorduct")
    assert (
        json.loads(output_of([command, "bench", "--bytes=400", "--rounds=2", "--json"]))["rounds"]
        == 2
    )
    failed = run([*COMMAND, "nonsense"])
    assert failed.returncode == 1 and failed.stderr.startswith("error: unrecognized subcommand")


def test_holding_the_gil_for_many_liveness_timeouts_drops_no_connection():
    source = """
        import ctypes, sys
        pipe = td.Endpoint(liveness=0.5).connect(sys.argv[1])
        pipe.send({"x": td.Tensor(bytes(10**7), "uint8", [10**7])})
        ctypes.PyDLL(None).sleep(3)
        pipe.send(metadata="awake")
        pipe.close()
    """
    listener = td.Endpoint(liveness=0.5).listen("127.0.0.1:0")
    with running(script(source, listener.address)) as child:
        assert [message.metadata for message in listener.accept()] == [b"", b"awake"]
        assert child.wait() == 0


SETUP = """
    endpoint = td.Endpoint()
    listener = endpoint.listen("127.0.0.1:0")
    near, far = endpoint.connect(listener.address), listener.accept()
    one = td.Tensor(bytes(4), "float32", [1])
"""

PAIR = """
    from concurrent.futures import ThreadPoolExecutor
    join = lambda e, a: td.Group.join(e, a, listener.address, 2)
    with ThreadPoolExecutor() as pool:
        groups = list(pool.map(join, [endpoint, td.Endpoint()], [listener.address, "127.0.0.1:0"]))
"""

WAITS = {
    "accept": "listener.accept()",
    "recv": "far.recv()",
    "flush": "near.send(); near.flush()",
    "join": "td.Group.join(endpoint, '127.0.0.1:0', [], 2, name='other')",
    "all_reduce": "groups[0].all_reduce(one)",
    "started": "groups[0].start.all_reduce(one).wait()",
    "serve": "td.rpc.serve(endpoint, listener.address, {}).wait()",
    "kv": "s = td.kv.Server.serve(endpoint, listener.address, clients=2); "
    "td.kv.Client.connect(endpoint, s.address, rank=0).barrier()",
    "store": "td.graph.Store.attach('no such store')",
}


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait(wait):
    interrupt = """
    import signal, threading
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The signal may reach any thread.
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    """
    source = f"{SETUP}{PAIR}{interrupt}\n    {WAITS[wait]}"
    done = run(script(source), timeout=50)
    assert done.returncode == -signal.SIGINT and "KeyboardInterrupt" in done.stderr


def test_ctrl_c_just_before_a_message_comes_does_not_lose_it():
    source = """
    import signal, threading, time
    signal.signal(signal.SIGINT, signal.default_int_handler)
    def interrupt_and_send():
        time.sleep(0.01)
        signal.raise_signal(signal.SIGINT)
        near.send(metadata="kept")
    for _ in range(5):
        try:
            threading.Thread(target=interrupt_and_send).start()
            far.recv()
        except KeyboardInterrupt:
            print(far.recv(10).metadata)
    """
    assert output_of(script(SETUP + source)) == "b'kept'\n" * 5


def test_the_exit_is_quiet_with_threads_in_every_wait():
    threads = f"""
    import threading, time
    for wait in {list(WAITS.values())}:
        threading.Thread(target=exec, args=(wait, globals()), daemon=True).start()
    time.sleep(0.3)
    print("the end")
    """
    assert output_of(script(SETUP + PAIR + threads)) == "the end\n"


@pytest.mark.parametrize(
    "how", ["main(kept, kept)", "main([], [])", "main(kept, [])", "fork(main, kept, kept)"]
)
def test_pushes_that_are_queued_at_the_exit_arrive(endpoint, how):
    source = f"""
        import multiprocessing, sys
        kept = []
        def main(endpoints, tables):
            endpoints.append(td.Endpoint())
            table = td.kv.Client.connect(endpoints[0], sys.argv[1]).table("t")
            tables.append(table)
            for _ in range(20):
                table.push([0], td.Tensor(bytes([1]) * 10**6, "uint8", [1, 10**6]))
        def fork(*arguments):
            multiprocessing.get_context("fork").Process(target=main, args=arguments[1:]).start()
        {how}
    """
    server = td.kv.Server.serve(endpoint, "127.0.0.1:0", clients=1)
    server.create(td.kv.TableSpec("t", (1, 10**6), "uint8"))
    output_of(script(source, server.address))
    assert np.asarray(td.kv.Client.connect(endpoint, server.address).table("t").pull()).min() == 20


def test_a_group_that_is_dropped_just_before_the_exit_delivers_what_it_had_queued(endpoint):
    address = free_address()
    source = """
        import sys
        endpoint = td.Endpoint()
        def main():
            group = td.Group.join(endpoint, "127.0.0.1:0", sys.argv[1], 2, rank=1)
            group.barrier()
            group.start.send(td.Tensor(bytes([1]) * 10**8, "uint8", [10**8]), 0)
        main()
    """
    with running(script(source, address)) as child:
        with td.Group.join(endpoint, address, address, 2, rank=0) as group:
            receiving = group.start.recv(1)
            group.barrier()
            received = np.asarray(receiving.wait().tensors[0])
        assert child.wait(100) == 0
    assert received.min() == 1


@pytest.mark.parametrize("how", ["main()", "fork(main)", "fork(main_in_a_late_thread)"])
def test_a_message_that_is_queued_at_the_exit_arrives_though_its_endpoint_is_gone(endpoint, how):
    source = f"""
import multiprocessing, sys, threading
kept = []
def main(wait=lambda: None):
    import tensorduct as td
    kept.append(td.Endpoint().connect(sys.argv[1]))
    connected.set()
    wait()
    kept[0].send({{"x": td.Tensor(bytes(5 * 10**6), "uint8", [5 * 10**6])}})
def main_in_a_late_thread():
    threading.Thread(target=main, args=[threading.main_thread().join]).start()
    connected.wait()
def fork(target):
    multiprocessing.get_context("fork").Process(target=target).start()
connected = threading.Event()
{how}
"""
    listener = endpoint.listen("127.0.0.1:0")
    with running([sys.executable, "-c", source, listener.address]) as child:
        assert listener.accept().recv()["x"].nbytes == 5 * 10**6
        assert (child.wait(), child.stderr.read()) == (0, "")


def test_a_handler_can_still_use_the_network_while_the_program_exits(endpoint):
    source = """
        import sys, threading, time
        started = threading.Event()
        def relay(request):
            started.set()
            time.sleep(0.3)
            return td.rpc.Client(endpoint, sys.argv[1]).call("len", request)
        endpoint = td.Endpoint()
        print(td.rpc.serve(endpoint, "127.0.0.1:0", {"relay": relay}).address, flush=True)
        started.wait()
    """
    server = td.rpc.serve(endpoint, "127.0.0.1:0", {"len": len})
    with running(script(source, server.address)) as child:
        assert td.rpc.Client(endpoint, child.stdout.readline().strip()).call("relay", "abc") == 3
        assert (child.wait(), child.stderr.read()) == (0, "")


def test_forked_children_can_use_a_busy_sampler_and_draw_differently():
    source = """
    import os, threading, warnings
    warnings.simplefilter("ignore", DeprecationWarning)
    graph = td.graph.Graph.from_edges(1000, list(range(1000)), [0] * 1000)
    sampler = td.graph.Sampler(graph, [5])
    many = td.Tensor(bytes(8 * 10**5), "int64", [10**5])
    def keep_busy():
        while True:
            sampler.sample(many)
    threading.Thread(target=keep_busy, daemon=True).start()
    for _ in range(3):
        if os.fork() == 0:
            print(sampler.sample([0]).nodes.tobytes().hex(), flush=True)
            os._exit(0)
        os.wait()
    os._exit(0)
    """
    first, second = output_of(script(source)), output_of(script(source))
    assert first == second and len(set(first.split())) == 3


def test_a_forked_child_cannot_use_what_it_inherits_and_does_not_disturb_it():
    source = """
    import gc, os, sys, warnings
    warnings.simplefilter("ignore", DeprecationWarning)
    server = td.rpc.serve(endpoint, listener.address, {"same": lambda request: request})
    client = td.rpc.Client(endpoint, server.address)
    big = client.call("same", td.Tensor(bytes(10**7), "uint8", [10**7]))
    if os.fork() == 0:
        for use in [far.recv, near.send, listener.accept, endpoint.close, server.wait,
                    lambda: client.call("same"), groups[0].barrier]:
            try:
                use()
            except td.Closed as error:
                assert "forked" in str(error)
            else:
                sys.exit("it was usable")
        fresh = td.rpc.Client(td.Endpoint(), server.address)
        assert fresh.call("same", big).nbytes == 10**7
        del near, far, listener, endpoint, client, groups, use
        gc.collect()
        sys.exit()
    assert os.wait()[1] == 0
    near.send(metadata="still here")
    print(far.recv().metadata, client.call("same", 1))
    """
    assert output_of(script(SETUP + PAIR + source)) == "b'still here' 1\n"


def test_forked_siblings_are_different_clients_of_a_store():
    source = """
    import os, warnings
    warnings.simplefilter("ignore", DeprecationWarning)
    server = td.kv.Server.serve(endpoint, listener.address, clients=1)
    table = td.kv.Client.connect(endpoint, server.address).create(td.kv.TableSpec("t", [1], "uint8"))
    for _ in range(3):
        if os.fork() == 0:
            own = td.kv.Client.connect(td.Endpoint(), server.address).table("t")
            own.push([0], td.Tensor(b"\\1", "uint8", [1])).wait()
            os._exit(0)
        assert os.wait()[1] == 0
    print(table.pull().tobytes()[0])
    """
    assert output_of(script(SETUP + source)) == "3\n"


def test_no_thread_or_descriptor_is_left_once_everything_is_dropped():
    source = f"""
    import os, time
    counts = lambda: [len(os.listdir(f"/proc/self/{{kind}}")) for kind in ["task", "fd"]]
    def use(local):
        exec({(SETUP + PAIR).replace(chr(10) + "    ", chr(10))!r}, local)
        for operation in [group.start.barrier() for group in local["groups"]]:
            operation.add_done_callback(int)
        with td.rpc.serve(local["endpoint"], "127.0.0.1:0", {{"len": len}}) as server:
            td.rpc.Client(local["endpoint"], server.address).call("len", [])
        local.clear()
    before = counts()
    for _ in range(5):
        use({{"td": td}})
    while counts()[0] > 1:
        time.sleep(0.01)
    # tokio keeps one pair of sockets for signals.
    print(counts()[1] - before[1] <= 2)
    """
    assert output_of(script(source)) == "True\n"


def test_events_reach_logging(caplog):
    logged = threading.Event()
    handler = logging.Handler()
    handler.emit = lambda record: "one-way" in record.getMessage() and logged.set()
    logging.getLogger().addHandler(handler)
    try:
        endpoint = td.Endpoint()
        with td.rpc.serve(endpoint, "127.0.0.1:0", {"fail": lambda _: 1 / 0}) as server:
            td.rpc.Client(endpoint, server.address).notify("fail")
            assert logged.wait(30)
    finally:
        logging.getLogger().removeHandler(handler)
    assert ("tensorduct", logging.WARNING, "a one-way call failed") in caplog.record_tuples


def test_asyncio_and_torch_are_imported_at_their_first_use():
    program = """
        import sys
        assert "torch" not in sys.modules and not hasattr(td, "nothing")
        print(td.aio.rpc.serve.__name__, td.torch.DiLoCo.__name__)
    """
    assert output_of(script(program)) == "serve DiLoCo\n"
